"""From keys to row numbers by linear probing, and from row numbers to weights.

Threads may race for an entry, also from several processes: one claims it, writes the key, fills in
the row, and only then publishes the row number. `reindex` needs both indexes to itself.
"""

from typing import Any

import numpy as np

from psbench_kernels import Array
from psbench_kernels.cuda.grids import over_cells, over_items
from psbench_kernels.cuda.jit import cuda, device_function
from psbench_kernels.cuda.kernel import Kernel
from psbench_kernels.cuda.keys import home, mix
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
    real = len(keys) if count is None else count[0]
    for i in range(cuda.grid(1), len(keys), cuda.gridsize(1)):
        numbers[i] = _enter(index, size, rows, keys[i], width, seed, unit) if i < real else -1


@device_function
def _enter(
    index: Array, size: Array, rows: Array, key: np.uint64, width: int, seed: np.uint64, unit: float
) -> Any:
    """The key's row number.

    A thread that claims an entry publishes it without waiting for any other. Those that spin
    on it may be in its warp, which is safe because threads are scheduled apart since sm_70.
    """
    slot, done = home(key, len(index)), False
    state = EMPTY
    while not done:
        # A plain load may be out of date, but a published state never changes.
        state = index[slot, 1]
        if state < FIRST_ROW:
            state = cuda.atomic.cas(index, (slot, 1), EMPTY, CLAIMED)
        if state == EMPTY:
            number, counter = cuda.atomic.add(size, 0, 1), mix(key ^ seed)
            for column in range(width):
                counter += GOLDEN
                draw = np.int64(mix(counter) >> np.uint64(40)) - DRAW_RANGE
                rows[number, column] = np.float32(draw) * unit
            index[slot, 0], state = key, np.uint64(number) + FIRST_ROW
            cuda.threadfence()  # the key and the row before the state
            cuda.atomic.exch(index, (slot, 1), state)
            done = True
        elif state != CLAIMED:
            done = _published_key(index, slot) == key
            slot = (slot + 1) & (len(index) - 1)
    return np.int64(state - FIRST_ROW)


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


def gather(rows: Array, numbers: Array, out: Array) -> None:
    count, width = out.shape
    _gather(over_cells(count, width, _IN_FLIGHT), rows, numbers, out)


@Kernel
def _gather(rows: Array, numbers: Array, out: Array) -> None:
    count, width = out.shape
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    # These become registers, as the loops over them unroll.
    wanted = cuda.local.array(_IN_FLIGHT, np.int64)
    loaded = cuda.local.array(_IN_FLIGHT, out.dtype)
    for column in range(x, width, x_step):
        for i in range(y, count, _IN_FLIGHT * y_step):
            for k in range(_IN_FLIGHT):
                wanted[k] = numbers[min(i + k * y_step, count - 1)]
            for k in range(_IN_FLIGHT):
                loaded[k] = rows[wanted[k], column] if wanted[k] >= 0 else np.float32(0)
            for k in range(_IN_FLIGHT):
                if i + k * y_step < count:
                    out[i + k * y_step, column] = loaded[k]
