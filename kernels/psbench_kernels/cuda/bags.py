"""From rows to samples, and the pairs of a sample's slots.

Sums start from `np.float32(0)`, which takes the precision of what is added to it.
"""

from typing import Any

import numpy as np

from psbench_kernels import Array
from psbench_kernels.cuda.grids import over_cells
from psbench_kernels.cuda.jit import cuda, device_function
from psbench_kernels.cuda.kernel import Kernel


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
