"""DeepFM's gradient, but for the three products with its first layer, which cuBLAS does.

The general kernels on `reference` define the result. In the order of a step:

1. `look_up` writes each sample's `inputs`: its slots' embeddings, its features, and a 1.
2. `upper` goes from the first layer's products to the loss, and back to their gradient.
3. `merge` sums the rows' gradients, adding the pairs' share as it reads.

`rows` holds an embedding and a linear weight, with the embedding from column `first` (0 or 1).
`tail` is the dense weights after the first layer: the second layer, its bias, the head, the
features' linear weights, and the logit's bias.
"""

import math
from typing import Any

import numpy as np

from psbench_kernels import Array
from psbench_kernels.buffers import Padded, unpacked
from psbench_kernels.cuda import merging
from psbench_kernels.cuda.bags import bag_start, weighted
from psbench_kernels.cuda.grids import THREADS, Grid, over_cells, over_items, over_tiles_of_cells
from psbench_kernels.cuda.jit import SIMULATED, cuda, device_function
from psbench_kernels.cuda.kernel import Kernel
from psbench_kernels.cuda.layers import relu
from psbench_kernels.cuda.merging import SHARED
from psbench_kernels.cuda.padding import real_length
from psbench_kernels.reference.deepfm import HIDDEN, TOP, Bags

_ZERO, _ONE = np.float32(0), np.float32(1)  # they take the precision of what they meet
_BIAS, _HEAD, _LINEAR = HIDDEN * TOP, (HIDDEN + 1) * TOP, (HIDDEN + 2) * TOP  # in the tail
_IN_FLIGHT = 4
_SAMPLES = 2 if SIMULATED else 32  # that a block of `upper` takes at a time
_UPPER_BLOCKS = 2 if SIMULATED else 256  # each ends with an atomic for every weight of the tail
# Odd lengths of lines, so that neighbours in a column lie in different banks of shared memory.
_TOP_LINE, _HIDDEN_LINE = TOP + 1, HIDDEN + 1
_LAYER_CELLS = (HIDDEN + 2) * _TOP_LINE
_OWN_GRADS = HIDDEN * TOP // THREADS  # of the second layer, which a thread sums in registers
_BELOW_CELLS, _TOP_CELLS = _SAMPLES * _HIDDEN_LINE, _SAMPLES * _TOP_LINE


def look_up(
    rows: Array | Padded,
    first: int,
    bags: Bags,
    features: Array,
    tail: Array,
    inputs: Array,
    sums: Array,
    logits: Array,
    owners: Array,
    tail_grads: Array,
) -> None:
    """`logits` gets all terms but the perceptron's. It also readies `owners` and `tail_grads`."""
    rows, count = unpacked(rows)
    _reset(over_items(max(len(owners), len(tail_grads))), owners, count, tail_grads)
    (_, down), threads = over_cells(len(logits), rows.shape[1])
    written = inputs, sums, logits, owners
    _look_up(Grid((1, down), threads), rows, first, *bags, features, tail, *written)


@Kernel
def _reset(owners: Array, count: Array | None, tail_grads: Array) -> None:
    for row in range(cuda.grid(1), real_length(owners, count), cuda.gridsize(1)):
        owners[row] = SHARED  # so that a row that nobody uses is zeroed too
    for i in range(cuda.grid(1), len(tail_grads), cuda.gridsize(1)):
        tail_grads[i] = _ZERO


@device_function
def _bag_sum(
    rows: Array, inverse: Array, offsets: Array | None, values: Array | None, bag: Any, column: Any
) -> Any:
    if offsets is None:
        return weighted(rows[np.uint32(inverse[bag]), column], values, bag)
    total = _ZERO
    for i in range(bag_start(offsets, bag, 1), bag_start(offsets, bag + 1, 1)):
        total += weighted(rows[inverse[i], column], values, i)
    return total


@Kernel
def _look_up(
    rows: Array,
    first: int,
    inverse: Array,
    offsets: Array | None,
    values: Array | None,
    features: Array,
    tail: Array,
    inputs: Array,
    sums: Array,
    logits: Array,
    owners: Array,
) -> None:
    terms = cuda.shared.array(THREADS, logits.dtype)
    pooled = cuda.local.array(_IN_FLIGHT, logits.dtype)
    (samples, width), count = sums.shape, features.shape[1]
    slots = (inputs.shape[1] - count - 1) // width
    lane, lanes, group = cuda.threadIdx.x, cuda.blockDim.x, cuda.threadIdx.y
    # Threads past the last sample stay in the loop, because all must reach its barriers.
    for start in range(cuda.blockIdx.y * cuda.blockDim.y, samples, cuda.gridsize(2)[1]):
        sample, term = np.uint32(start + group), logits.dtype.type(0)
        if sample < samples:
            bags = sample * slots
            for column in range(lane, width + 1, lanes):
                unit, before, pairs = column - first, _ZERO, _ZERO
                embeds = 0 <= unit < width
                for slot in range(0, slots, _IN_FLIGHT):
                    for k in range(_IN_FLIGHT):
                        bag = np.uint32(bags + min(slot + k, slots - 1))
                        pooled[k] = _bag_sum(rows, inverse, offsets, values, bag, np.uint32(column))
                    for k in range(_IN_FLIGHT):
                        if slot + k < slots:
                            # Each slot meets the sum of those before it: no large terms cancel.
                            pairs += pooled[k] * before
                            before += pooled[k]
                            if embeds:
                                inputs[sample, np.uint32((slot + k) * width + unit)] = pooled[k]
                if embeds:
                    sums[sample, unit] = before
                term += pairs if embeds else before
            for feature in range(lane, count + 1, lanes):
                value = features[sample, feature] if feature < count else _ONE
                inputs[sample, slots * width + feature] = value
                term += value * tail[_LINEAR + feature]
            end = bag_start(offsets, bags + slots, 1)
            for i in range(bag_start(offsets, bags, 1) + lane, end, lanes):
                owners[inverse[i]] = i
        terms[group * lanes + lane] = term
        cuda.syncthreads()
        if lane == 0 and sample < samples:
            for other in range(1, lanes):
                term += terms[group * lanes + other]
            logits[sample] = term
        cuda.syncthreads()


def upper(
    hidden: Array,
    features: Array,
    tail: Array,
    labels: Array,
    unit: tuple[float, float] | None,
    logits: Array,
    logit_grads: Array,
    tail_grads: Array,
) -> None:
    """`hidden` is replaced by the mean loss's gradient, and `logits` gets its last term.

    The loss is log loss, or with a `unit` (mean, deviation) of the labels half the squared error.
    """
    real, blocks = logits.dtype.type, min(-(-len(logits) // _SAMPLES), _UPPER_BLOCKS)
    scaling = unit and (real(unit[0]), real(1 / unit[1]))
    share, written = real(1 / max(len(logits), 1)), (logits, logit_grads, tail_grads)
    _upper(
        Grid((blocks, 1), (THREADS, 1)), hidden, features, tail, labels, scaling, share, *written
    )


@device_function
def _products(a: Array, a_at: Any, b: Array, b_at: Any, depth: int) -> Any:
    """Of two lines of `a` with two of `b`. Each `at` has a start, the way to the second line, and
    the step along a line."""
    p00 = p01 = p10 = p11 = a.dtype.type(0)
    for k in range(depth):
        i, j = a_at[0] + k * a_at[2], b_at[0] + k * b_at[2]
        a0, a1 = a[np.uint32(i)], a[np.uint32(i + a_at[1])]
        b0, b1 = b[np.uint32(j)], b[np.uint32(j + b_at[1])]
        p00, p01, p10, p11 = p00 + a0 * b0, p01 + a0 * b1, p10 + a1 * b0, p11 + a1 * b1
    return p00, p01, p10, p11


@device_function
def _error(logit: Any, label: Any, scaling: Any) -> Any:
    if scaling is None:
        small = type(logit)(math.exp(-abs(logit)))
        return (_ONE if logit > _ZERO else small) / (_ONE + small) - label
    return logit - (label - scaling[0]) * scaling[1]


@Kernel
def _upper(
    hidden: Array,
    features: Array,
    tail: Array,
    labels: Array,
    scaling: Any,
    share: float,
    logits: Array,
    logit_grads: Array,
    tail_grads: Array,
) -> None:
    layer = cuda.shared.array(_LAYER_CELLS, tail.dtype)  # with the bias and the head below it
    layer_grads = cuda.local.array(_OWN_GRADS, tail.dtype)
    unit_grads = cuda.shared.array((2, TOP), tail.dtype)  # of the bias, and of the head
    below = cuda.shared.array(_BELOW_CELLS, tail.dtype)
    tops = cuda.shared.array(_TOP_CELLS, tail.dtype)
    grads = cuda.shared.array(_SAMPLES, tail.dtype)
    thread, half, head = cuda.threadIdx.x, TOP // 2, (HIDDEN + 1) * _TOP_LINE
    for cell in range(thread, _LINEAR, THREADS):
        layer[cell // TOP * _TOP_LINE + cell % TOP] = tail[cell]
    for unit in range(thread, TOP, THREADS):
        unit_grads[0, unit] = unit_grads[1, unit] = _ZERO
    for own in range(_OWN_GRADS):
        layer_grads[own] = _ZERO

    for start in range(cuda.blockIdx.x * _SAMPLES, len(logits), cuda.gridDim.x * _SAMPLES):
        size = min(_SAMPLES, len(logits) - start)
        for cell in range(thread, _SAMPLES * HIDDEN, THREADS):
            i, unit = cell // HIDDEN, cell % HIDDEN
            below[i * _HIDDEN_LINE + unit] = relu(hidden[start + i, unit]) if i < size else _ZERO
        cuda.syncthreads()
        for cell in range(thread, _SAMPLES * TOP // 4, THREADS):
            i, unit = cell // half * 2, cell % half
            lines = (i * _HIDDEN_LINE, _HIDDEN_LINE, 1), (unit, half, _TOP_LINE)
            products = _products(below, lines[0], layer, lines[1], HIDDEN)
            for k in range(4):
                own = unit + k % 2 * half
                top = relu(products[k] + layer[HIDDEN * _TOP_LINE + own])
                tops[(i + k // 2) * _TOP_LINE + own] = top
        cuda.syncthreads()
        for i in range(thread, _SAMPLES, THREADS):
            grads[i] = _ZERO
            if i < size:
                logit = logits[start + i]
                for unit in range(TOP):
                    logit += tops[i * _TOP_LINE + unit] * layer[head + unit]
                grads[i] = _error(logit, labels[start + i], scaling) * share
                logits[start + i], logit_grads[start + i] = logit, grads[i]
        cuda.syncthreads()

        # The second layer's outputs become their gradients. Other threads take the features.
        for unit in range(thread, TOP + features.shape[1] + 1, THREADS):
            weight_sum = bias_sum = tail.dtype.type(0)
            if unit < TOP:
                for i in range(_SAMPLES):
                    top = tops[i * _TOP_LINE + unit]
                    grad = _ZERO if top == _ZERO else grads[i] * layer[head + unit]
                    tops[i * _TOP_LINE + unit] = grad
                    weight_sum, bias_sum = weight_sum + top * grads[i], bias_sum + grad
                unit_grads[1, unit] += weight_sum
                unit_grads[0, unit] += bias_sum
            else:
                feature = unit - TOP
                for i in range(size):
                    value = features[start + i, feature] if feature < features.shape[1] else _ONE
                    weight_sum += value * grads[i]
                cuda.atomic.add(tail_grads, _LINEAR + feature, weight_sum)
        cuda.syncthreads()
        for turn in range(_OWN_GRADS // 4):
            cell = turn * THREADS + thread
            j, unit = cell // half * 2, cell % half
            products = _products(
                below, (j, 1, _HIDDEN_LINE), tops, (unit, half, _TOP_LINE), _SAMPLES
            )
            for k in range(4):
                layer_grads[4 * turn + k] += products[k]
        for cell in range(thread, _SAMPLES * HIDDEN // 4, THREADS):
            i, unit = cell // (HIDDEN // 2) * 2, cell % (HIDDEN // 2)
            lines = (i * _TOP_LINE, _TOP_LINE, 1), (unit * _TOP_LINE, HIDDEN // 2 * _TOP_LINE, 1)
            products = _products(tops, lines[0], layer, lines[1], TOP)
            for k in range(4):
                sample, own = i + k // 2, unit + k % 2 * (HIDDEN // 2)
                if sample < size:
                    cut_off = below[sample * _HIDDEN_LINE + own] == _ZERO
                    hidden[start + sample, own] = _ZERO if cut_off else products[k]
        cuda.syncthreads()

    for own in range(_OWN_GRADS):
        cell, k = own // 4 * THREADS + thread, own % 4
        place = (cell // half * 2 + k // 2) * TOP + cell % half + k % 2 * half
        cuda.atomic.add(tail_grads, place, layer_grads[own])
    for unit in range(thread, TOP, THREADS):
        cuda.atomic.add(tail_grads, _BIAS + unit, unit_grads[0, unit])
        cuda.atomic.add(tail_grads, _HEAD + unit, unit_grads[1, unit])


def merge(
    input_grads: Array,
    inputs: Array,
    sums: Array,
    logit_grads: Array,
    rows: Array,
    first: int,
    bags: Bags,
    owners: Array,
    out: Array | Padded,
) -> None:
    """Write the rows' gradients to `out`. `input_grads` has the perceptron's share."""
    (inverse, offsets, values), (out, count) = bags, unpacked(out)
    merging.contest(inverse, offsets, owners)
    _clear_shared(over_cells(*out.shape), owners, count, out)
    # A bag of one plain key equals its row, and the distinct rows are far fewer to read.
    single = offsets is None and values is None
    kernel, own = (_merge_rows, rows) if single else (_merge_bags, inputs)
    source, slots = (
        (input_grads, own, sums, logit_grads, first),
        input_grads.shape[1] // sums.shape[1],
    )
    grid = over_tiles_of_cells(len(inverse), out.shape[1])
    kernel(grid, source, len(sums), slots, inverse, offsets, values, owners, out)


@Kernel
def _clear_shared(owners: Array, count: Array | None, out: Array) -> None:
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    for column in range(x, out.shape[1], x_step):
        for row in range(y, real_length(out, count), y_step):
            if owners[row] == SHARED:
                out[row, column] = _ZERO


def _gradient(of_rows: bool) -> Any:
    def gradient(source: Any, sample: int, slot: int, row: int, column: int) -> Any:
        input_grads, own, sums, logit_grads, first = source
        width, grad = sums.shape[1], logit_grads[sample]
        # The linear weight's thread loads what its neighbour does, and so takes no branch.
        unit = np.uint32(min(max(np.int64(column) - first, 0), width - 1))
        place = np.uint32(slot * width + unit)
        pooled = own[row, column] if of_rows else own[sample, place]
        embedding = input_grads[sample, place] + grad * (sums[sample, unit] - pooled)
        return embedding if unit + first == column else grad

    gradient.__name__ = "_deepfm_rows" if of_rows else "_deepfm_bags"
    return gradient


_merge_rows = merging.merging(_gradient(of_rows=True), adds=False)
_merge_bags = merging.merging(_gradient(of_rows=False), adds=False)
