"""From keys to row numbers by linear probing, and from row numbers to weights.

Threads may race for an entry, also from several processes: one claims it, its block fills in
the row, and only then it publishes the row number. `reindex` needs both indexes to itself.
"""

from typing import Any

import numpy as np

from psbench_kernels import Array
from psbench_kernels.buffers import Padded, unpacked
from psbench_kernels.cuda.grids import THREADS, over_cells, over_items
from psbench_kernels.cuda.jit import cuda, device_function
from psbench_kernels.cuda.kernel import Kernel
from psbench_kernels.cuda.keys import home, mix
from psbench_kernels.cuda.padding import real_length
from psbench_kernels.hashing import CLAIMED, DRAW_RANGE, EMPTY, FIRST_ROW, GOLDEN

_ZERO = np.uint64(0)
_IN_FLIGHT = 4  # rows that a thread loads before it stores any: one cannot fill the memory bus


def find(index: Array, keys: Array, numbers: Array) -> None:
    _find(over_items(len(keys)), index, keys, numbers)


@Kernel
def _find(index: Array, keys: Array, numbers: Array) -> None:
    for i in range(cuda.grid(1), len(keys), cuda.gridsize(1)):
        key = keys[i]
        slot = home(key, len(index))
        state = index[slot, 1]
        # An entry that is only claimed has no row yet, whatever its key.
        while state != EMPTY and (state == CLAIMED or _published_key(index, slot) != key):
            slot = (slot + 1) & (len(index) - 1)
            state = index[slot, 1]
        numbers[i] = -1 if state == EMPTY else np.int64(state - FIRST_ROW)


def find_or_insert(
    index: Array,
    size: Array,
    rows: Array,
    keys: Array,
    count: Array | None,
    numbers: Array,
    width: int,
    seed: np.uint64,
    scale: float,
) -> None:
    making = int(width), np.uint64(seed), rows.dtype.type(scale / DRAW_RANGE)
    _find_or_insert(over_items(len(keys)), index, size, rows, keys, count, numbers, *making)


@Kernel
def _find_or_insert(
    index: Array,
    size: Array,
    rows: Array,
    keys: Array,
    count: Array | None,
    numbers: Array,
    width: int,
    seed: np.uint64,
    unit: float,
) -> None:
    """A block makes its new rows together: they are neighbours, and take one atomic to reserve.

    It publishes every entry that it has claimed before it looks again at those of other blocks, so
    two blocks never wait for each other.
    """
    counters = cuda.shared.array(THREADS, np.uint64)  # that the new rows are drawn from
    made = cuda.shared.array(1, np.int32)
    first_new = cuda.shared.array(1, np.int64)
    thread, real = cuda.threadIdx.x, real_length(keys, count)
    for start in range(cuda.blockIdx.x * THREADS, real, cuda.gridsize(1)):
        i = start + thread
        key = keys[min(i, real - 1)]
        slot, state = home(key, len(index)), CLAIMED if i < real else FIRST_ROW
        while True:
            if state == CLAIMED:
                slot, state = _probe(index, key, slot)
            if thread == 0:
                made[0] = 0
            if not cuda.syncthreads_or(np.int32(state < FIRST_ROW)):
                break
            place = 0
            if state == EMPTY:
                place = cuda.atomic.add(made, 0, 1)
                counters[place] = mix(key ^ seed)
            cuda.syncthreads()
            if thread == 0 and made[0]:
                first_new[0] = cuda.atomic.add(size, 0, made[0])
            cuda.syncthreads()
            for cell in range(thread, made[0] * width, THREADS):
                row = cell // width
                column = cell - row * width
                bits = mix(counters[row] + GOLDEN * np.uint64(column + 1))
                draw = np.int64(bits >> np.uint64(40)) - DRAW_RANGE
                rows[first_new[0] + row, column] = np.float32(draw) * unit
            if state == EMPTY:
                index[slot, 0] = key
            cuda.threadfence()  # the key and the row before the state
            cuda.syncthreads()
            if state == EMPTY:
                state = np.uint64(first_new[0] + place) + FIRST_ROW
                cuda.atomic.exch(index, (slot, 1), state)
        if i < real:
            numbers[i] = np.int64(state - FIRST_ROW)


@device_function
def _probe(index: Array, key: np.uint64, slot: int) -> Any:
    """The slot at which it stopped, and that entry's state: the key's row, EMPTY if this thread
    has claimed it, or CLAIMED if another has, whose key is not known yet."""
    while True:
        # A plain load may be out of date, but a published state never changes.
        state = index[slot, 1]
        if state < FIRST_ROW:
            state = cuda.atomic.cas(index, (slot, 1), EMPTY, CLAIMED)
        if state < FIRST_ROW or _published_key(index, slot) == key:
            return slot, state
        slot = (slot + 1) & (len(index) - 1)


@device_function
def _published_key(index: Array, slot: int) -> Any:
    """A key is written once, over zero. So only zero can be out of date, and needs the fence."""
    key = index[slot, 0]
    if key == _ZERO:
        cuda.threadfence()
        key = cuda.atomic.add(index, (slot, 0), _ZERO)  # a load that no cache answers
    return key


def reindex(old: Array, new: Array) -> None:
    _reindex(over_items(len(old)), old, new)


@Kernel
def _reindex(old: Array, new: Array) -> None:
    # The keys are distinct, so nobody reads one, and an entry is published as it is claimed.
    for i in range(cuda.grid(1), len(old), cuda.gridsize(1)):
        key, state = old[i, 0], old[i, 1]
        if state != EMPTY:
            slot = home(key, len(new))
            while cuda.atomic.cas(new, (slot, 1), EMPTY, state) != EMPTY:
                slot = (slot + 1) & (len(new) - 1)
            new[slot, 0] = key


def gather(rows: Array, numbers: Array | Padded, out: Array) -> None:
    _gather(over_cells(*out.shape, _IN_FLIGHT), rows, *unpacked(numbers), out)


@Kernel
def _gather(rows: Array, numbers: Array, limit: Array | None, out: Array) -> None:
    count, width = real_length(out, limit), out.shape[1]
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    # These become registers, as the loops over them unroll.
    wanted = cuda.local.array(_IN_FLIGHT, np.int64)
    loaded = cuda.local.array(_IN_FLIGHT, out.dtype)
    for column in range(x, width, x_step):
        # A block takes neighbouring rows, so that those which get only padding end at once.
        first = (y - cuda.threadIdx.y) * _IN_FLIGHT + cuda.threadIdx.y
        for i in range(first, count, _IN_FLIGHT * y_step):
            for k in range(_IN_FLIGHT):
                wanted[k] = numbers[min(i + k * cuda.blockDim.y, count - 1)]
            for k in range(_IN_FLIGHT):
                loaded[k] = rows[wanted[k], column] if wanted[k] >= 0 else np.float32(0)
            for k in range(_IN_FLIGHT):
                if i + k * cuda.blockDim.y < count:
                    out[i + k * cuda.blockDim.y, column] = loaded[k]
