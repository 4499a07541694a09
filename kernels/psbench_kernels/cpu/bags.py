"""From rows to samples, and gradients back again."""

from functools import partial
from typing import Any

import numpy as np

from psbench_kernels import Array
from psbench_kernels.cpu.jit import inlined, kernel
from psbench_kernels.cpu.memory import AHEAD, address, advance, prefetch_row
from psbench_kernels.cpu.rowops import add_row, clear_row, copy_row
from psbench_kernels.cpu.simd import across_row, total
from psbench_kernels.cpu.threads import by_rows, cuts, parts_for, together


@inlined
def _slot_stride(bagged: Array) -> int:
    return bagged.strides[1] // bagged.itemsize


@inlined
def _bag_end(offsets: Array | None, bag: int, even_size: int) -> int:
    if offsets is None:
        return (bag + 1) * even_size
    return address(offsets, bag + 1)[0] - offsets[0]


@inlined
def _value(values: Array | None, i: int) -> Any:
    if values is None:
        return np.float32(1)
    return address(values, i)[0]


def of_samples(
    inverse: Array, offsets: Array | None, values: Array | None, samples: int, cut: slice
) -> tuple[Array, Array | None, Array | None]:
    """The bags of some of the samples."""
    if offsets is None:
        each = len(inverse) // max(samples, 1)
        keys = slice(cut.start * each, cut.stop * each)
    else:
        slots, first = (len(offsets) - 1) // max(samples, 1), offsets[0]
        offsets = offsets[cut.start * slots : cut.stop * slots + 1]
        keys = slice(offsets[0] - first, offsets[-1] - first)
    return inverse[keys], offsets, None if values is None else values[keys]


def pool(
    rows: Array, inverse: Array, offsets: Array | None, values: Array | None, out: Array
) -> None:
    if (parts := min(parts_for(len(inverse) * out.shape[2]), len(out) // 2)) < 2:
        return _pool(rows, inverse, offsets, values, out)
    bags = partial(of_samples, inverse, offsets, values, len(out))
    return together([partial(_pool, rows, *bags(cut), out[cut]) for cut in cuts(len(out), parts)])


@kernel
def _pool(
    rows: Array, inverse: Array, offsets: Array | None, values: Array | None, out: Array
) -> None:
    samples, slots, width = out.shape
    numbers, count = address(inverse, 0), len(inverse)
    even_size, stride = count // max(samples * slots, 1), _slot_stride(out)
    if offsets is None and values is None and even_size == 1:  # one key a bag
        for sample in range(samples):
            for slot in range(slots):
                i = sample * slots + slot
                prefetch_row(rows, numbers[min(i + AHEAD, count - 1)], width)
                copy_row(
                    width, advance(address(out, sample), slot * stride), address(rows, numbers[i])
                )
        return
    i = 0
    for sample in range(samples):
        for slot in range(slots):
            bag = advance(address(out, sample), slot * stride)
            end = _bag_end(offsets, sample * slots + slot, even_size)
            if width == 1:  # linear weights: they are in cache, and their sum stays in a register
                weights = rows.dtype.type(0)
                while i < end:
                    weights += address(rows, numbers[i])[0] * _value(values, i)
                    i += 1
                bag[0] = weights
                continue
            clear_row(width, bag)
            while i < end:
                prefetch_row(rows, numbers[min(i + AHEAD, count - 1)], width)
                add_row(width, bag, address(rows, numbers[i]), _value(values, i))
                i += 1


def merge(
    grads: Array,
    inverse: Array,
    offsets: Array | None,
    values: Array | None,
    scale: float,
    out: Array,
) -> None:
    """Threads share long rows by columns. Short ones are faster on one, which has them in cache."""
    if (parts := parts_for(out.shape[1])) == 1:
        return _merge(grads, inverse, offsets, values, scale, out)
    bags, columns = (inverse, offsets, values, scale), cuts(out.shape[1], parts)
    return together([partial(_merge, grads[..., cut], *bags, out[:, cut]) for cut in columns])


@kernel
def _merge(
    grads: Array,
    inverse: Array,
    offsets: Array | None,
    values: Array | None,
    scale: float,
    out: Array,
) -> None:
    samples, slots, width = grads.shape
    numbers, count = address(inverse, 0), len(inverse)
    even_size, stride = count // max(samples * slots, 1), _slot_stride(grads)
    if offsets is None and values is None and even_size == 1:  # one key a bag
        weight = out.dtype.type(scale)
        for sample in range(samples):
            for slot in range(slots):
                i, bag = sample * slots + slot, advance(address(grads, sample), slot * stride)
                prefetch_row(out, numbers[min(i + AHEAD, count - 1)], width)
                add_row(width, address(out, numbers[i]), bag, weight)
        return
    i = 0
    for sample in range(samples):
        for slot in range(slots):
            bag = advance(address(grads, sample), slot * stride)
            end = _bag_end(offsets, sample * slots + slot, even_size)
            if width == 1:
                grad = bag[0] * out.dtype.type(scale)
                while i < end:
                    address(out, numbers[i])[0] += grad * _value(values, i)
                    i += 1
            while i < end:
                prefetch_row(out, numbers[min(i + AHEAD, count - 1)], width)
                add_row(width, address(out, numbers[i]), bag, scale * _value(values, i))
                i += 1


@across_row
def _interact(at: Any, pooled: Any, slots: int, stride: int, sums: Any, logit: Any) -> None:
    # Each slot meets the sum of those before it, so no large terms have to cancel.
    before = pooled[at]
    pairs = before * 0
    for slot in range(1, slots):
        vector = pooled[at + slot * stride]
        pairs += vector * before
        before += vector
    sums[at] = before
    logit[0] += total(pairs)


@by_rows("sums", "logits", "pooled")
@kernel
def interact(pooled: Array, sums: Array, logits: Array) -> None:
    samples, slots, width = pooled.shape
    stride = _slot_stride(pooled)
    for i in range(samples):
        _interact(width, address(pooled, i), slots, stride, address(sums, i), address(logits, i))


@across_row
def _add_others(at: Any, out: Any, own: Any, sums: Any, weight: float) -> None:
    out[at] += (sums[at] - own[at]) * weight


@by_rows("pooled", "sums", "logit_grads", "out")
@kernel
def interact_backward(pooled: Array, sums: Array, logit_grads: Array, out: Array) -> None:
    samples, slots, width = pooled.shape
    pooled_stride, out_stride = _slot_stride(pooled), _slot_stride(out)
    for i in range(samples):
        weight = logit_grads[i]
        for slot in range(slots):
            own = advance(address(pooled, i), slot * pooled_stride)
            target = advance(address(out, i), slot * out_stride)
            _add_others(width, target, own, address(sums, i), weight)
