"""From rows to samples, and gradients back again.

Sums start from `np.float32(0)`, which takes the precision of what is added to it.
"""

from typing import Any

import numpy as np

from psbench_kernels import Array
from psbench_kernels.cuda.grids import THREADS, over_cells
from psbench_kernels.cuda.jit import cuda, device_function
from psbench_kernels.cuda.kernel import Kernel

# How much a block of `merge` can sum in shared memory, and how many bags a thread should take
# for that to pay.
_CACHED_ROWS, _CACHED_CELLS = THREADS, 16 * THREADS
_BAGS_A_THREAD = 8
_FREE = -1


@device_function
def bag_start(offsets: Array | None, bag: int, even_size: int) -> Any:
    if offsets is None:
        return bag * even_size
    return offsets[bag] - offsets[0]


@device_function
def weighted(value: Any, values: Array | None, i: int) -> Any:
    if values is None:
        return value
    return value * values[i]


def pool(
    rows: Array, inverse: Array, offsets: Array | None, values: Array | None, out: Array
) -> None:
    samples, slots, width = out.shape
    even_size = len(inverse) // max(samples * slots, 1)
    _pool(over_cells(samples * slots, width), rows, inverse, offsets, values, even_size, out)


@Kernel
def _pool(
    rows: Array,
    inverse: Array,
    offsets: Array | None,
    values: Array | None,
    even_size: int,
    out: Array,
) -> None:
    samples, slots, width = out.shape
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    for column in range(x, width, x_step):
        for bag in range(y, samples * slots, y_step):
            total = np.float32(0)
            end = bag_start(offsets, bag + 1, even_size)
            for i in range(bag_start(offsets, bag, even_size), end):
                total += weighted(rows[inverse[i], column], values, i)
            sample = bag // slots
            out[sample, bag - sample * slots, column] = total


def merge(
    grads: Array,
    inverse: Array,
    offsets: Array | None,
    values: Array | None,
    scale: float,
    out: Array,
) -> None:
    samples, slots, width = grads.shape
    even_size = len(inverse) // max(samples * slots, 1)
    grid = over_cells(samples * slots, width, _BAGS_A_THREAD)
    fitting = min(_CACHED_ROWS, _CACHED_CELLS // grid.threads[0])
    lines = 1 << (fitting.bit_length() - 1)
    _merge(grid, grads, inverse, offsets, values, even_size, lines, out.dtype.type(scale), out)


@Kernel
def _merge(
    grads: Array,
    inverse: Array,
    offsets: Array | None,
    values: Array | None,
    even_size: int,
    lines: int,
    scale: float,
    out: Array,
) -> None:
    """Atomics on one address take turns, so a block sums the rows it meets first in shared memory.

    Row `r` may take line `r % lines` of that cache, and keeps it. A hot row is among the first,
    and so reaches `out` once a block. A row that finds its line taken goes straight to `out`.
    """
    owners = cuda.shared.array(_CACHED_ROWS, np.int32)
    sums = cuda.shared.array(_CACHED_CELLS, out.dtype)
    samples, slots, width = grads.shape
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    lane, lanes = cuda.threadIdx.x, cuda.blockDim.x
    for line in range(cuda.threadIdx.y, lines, cuda.blockDim.y):
        sums[line * lanes + lane] = 0
        if lane == 0:
            owners[line] = _FREE
    cuda.syncthreads()

    for column in range(x, width, x_step):
        for bag in range(y, samples * slots, y_step):
            sample = bag // slots
            grad = grads[sample, bag - sample * slots, column] * scale
            end = bag_start(offsets, bag + 1, even_size)
            for i in range(bag_start(offsets, bag, even_size), end):
                row, share = inverse[i], weighted(grad, values, i)
                # The cache holds one column for each lane: the first that the lane takes.
                if column == x and _holds_line(owners, row & (lines - 1), row):
                    cuda.atomic.add(sums, (row & (lines - 1)) * lanes + lane, share)
                else:
                    cuda.atomic.add(out, (np.int64(row), column), share)
    cuda.syncthreads()

    for line in range(cuda.threadIdx.y, lines, cuda.blockDim.y):
        if owners[line] != _FREE and x < width:
            cuda.atomic.add(out, (np.int64(owners[line]), x), sums[line * lanes + lane])


@device_function
def _holds_line(owners: Array, line: int, row: int) -> bool:
    owner = owners[line]
    if owner == _FREE:
        owner = cuda.atomic.cas(owners, line, np.int32(_FREE), np.int32(row))
        if owner == _FREE:
            return True
    return owner == row


def interact(pooled: Array, sums: Array, logits: Array) -> None:
    samples, _, width = pooled.shape
    _interact(over_cells(samples, width), pooled, sums, logits)


@Kernel
def _interact(pooled: Array, sums: Array, logits: Array) -> None:
    samples, slots, width = pooled.shape
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    for column in range(x, width, x_step):
        for sample in range(y, samples, y_step):
            # Each slot meets the sum of those before it, so no large terms have to cancel.
            before = pairs = np.float32(0)
            for slot in range(slots):
                value = pooled[sample, slot, column]
                pairs += value * before
                before += value
            sums[sample, column] = before
            cuda.atomic.add(logits, sample, pairs)


def interact_backward(pooled: Array, sums: Array, logit_grads: Array, out: Array) -> None:
    samples, slots, width = pooled.shape
    _interact_backward(over_cells(samples * slots, width), pooled, sums, logit_grads, out)


@Kernel
def _interact_backward(pooled: Array, sums: Array, logit_grads: Array, out: Array) -> None:
    samples, slots, width = pooled.shape
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    for column in range(x, width, x_step):
        for bag in range(y, samples * slots, y_step):
            sample = bag // slots
            slot = bag - sample * slots
            others = sums[sample, column] - pooled[sample, slot, column]
            out[sample, slot, column] += others * logit_grads[sample]
