"""The kernels of `deepfm`.

A key's product with the first layer is the same in each sample that has it. So it is computed
once, and added to those samples from registers; backwards, their gradients are summed first. With
skewed keys that halves the model's arithmetic, and pooled rows are never written out.
"""

import math
from typing import Any

from psbench_kernels import Array
from psbench_kernels.cpu.jit import inlined, kernel
from psbench_kernels.cpu.memory import address, advance, prefetch, prefetch_row
from psbench_kernels.cpu.simd import multiply_add, span, span_like, total, zeros
from psbench_kernels.reference.deepfm import HIDDEN, TOP

TILE = 1024  # samples whose sums stay in the second-level cache
BLOCK = 32  # keys, or samples, whose gradients stay in the first
_AHEAD = 8
PREDICTING, LOG_LOSS, GIVEN = range(3)  # where the logits' gradients come from


@inlined
def _forget(latest: Array) -> None:
    for row in range(len(latest)):
        address(latest, row)[0] = -1


@inlined
def _chain(
    inverse: Array,
    offsets: Array | None,
    steps: tuple[int, int],
    slot: int,
    start: int,
    stop: int,
    latest: Any,
    links: Array,
) -> int:
    """List a slot's distinct rows, and chain the samples of each. Returns how many rows.

    `links` gets the rows, each row's last sample, and each sample's predecessor or -1, counted
    from `start`.
    """
    members, lasts, before, count = address(links, 0), address(links, 1), address(links, 2), 0
    for sample in range(start, stop):
        place = _occurrence(offsets, sample * steps[0] + slot * steps[1])
        if place >= 0:
            members[count] = row = address(inverse, place)[0]
            before[sample - start] = earlier = latest[row]
            latest[row] = sample - start
            count += earlier < 0
    for i in range(count):
        lasts[i], latest[members[i]] = latest[members[i]], -1
    return count


@inlined
def _occurrence(offsets: Array | None, bag: int) -> int:
    if offsets is None:
        return bag
    bounds = address(offsets, bag)
    return bounds[0] - offsets[0] if bounds[1] > bounds[0] else -1


@inlined
def _prefetch_sample(outputs: Any, totals: Any, sample: int, width: int) -> None:
    for line in range(0, HIDDEN, 16):
        prefetch(advance(outputs, sample * HIDDEN + line))
    prefetch(advance(totals, sample * width))


@inlined
def _combination(factors: Any, stride: int, vectors: Any, count: int, sum_: Any) -> Any:
    """`sum_` plus these multiples of consecutive vectors."""
    for i in range(count):
        sum_ = multiply_add(vectors[span(i * HIDDEN, HIDDEN)], factors[i * stride], sum_)
    return sum_


@kernel
def forward(
    own_slots: tuple[int, int],
    lanes: tuple[int, ...],
    rows: Array,
    inverse: Array,
    offsets: Array | None,
    steps: tuple[int, int],
    weights: Array,
    linear: Array,
    latest: Array,
    links: Array,
    aligned: Array,
    marks: Array,
    hidden: Array,
    sums: Array,
    own_terms: Array,
) -> None:
    """For each sample, these slots' part of the first layer, of the sum of rows and of the logit.

    `lanes` is as long as a row, which is thus compiled as one vector. A bag's number is its sample
    and slot times `steps`. `weights` is `[slots, width, HIDDEN]`. `marks` says which rows it met.
    Scratch: `latest` has a place for each row, `links` is `[3, TILE + 1]`, and `aligned` has room
    for a slot's weights.
    """
    width, wide, narrow = len(lanes), span(0, HIDDEN), span_like(lanes)
    members, lasts, before = address(links, 0), address(links, 1), address(links, 2)
    layer, met = address(aligned, 0), address(marks, 0)
    _forget(latest)
    for row in range(len(marks)):
        met[row] = 0
    for start in range(0, len(hidden), TILE):
        stop = min(start + TILE, len(hidden))
        outputs, totals = address(hidden, start), address(sums, start)
        terms = address(own_terms, start)
        for sample in range(stop - start):
            outputs[wide + sample * HIDDEN] = 0
            totals[narrow + sample * width] = 0
            terms[sample] = 0
        for slot in range(*own_slots):
            count = _chain(inverse, offsets, steps, slot, start, stop, address(latest, 0), links)
            for at in range(0, width * HIDDEN, HIDDEN):
                layer[wide + at] = address(weights, slot)[wide + at]
            for i in range(count):
                prefetch_row(rows, members[min(i + _AHEAD, count - 1)], width)
                _prefetch_sample(outputs, totals, lasts[min(i + 2, count - 1)], width)
                row, sample, met[members[i]] = address(rows, members[i]), int(lasts[i]), 1
                product, vector = _combination(row, 1, layer, width, zeros(row, wide)), row[narrow]
                # The pairs are half of: the square of the sum, less each row's own square.
                term = address(linear, members[i])[0] - total(vector * vector * 0.5)
                while sample >= 0:
                    outputs[wide + sample * HIDDEN] += product
                    totals[narrow + sample * width] += vector
                    terms[sample] += term
                    sample = before[sample]


@inlined
def _add_four_products(out: Any, block: Any, transposed: Any, narrow: Any, width: int) -> None:
    """Four vectors of `block` times a matrix. They share each load, and hide each other's wait."""
    a, b, c, d = out[narrow], out[narrow + width], out[narrow + 2 * width], out[narrow + 3 * width]
    for i in range(HIDDEN):
        line = transposed[narrow + i * width]
        a = multiply_add(line, block[i], a)
        b = multiply_add(line, block[i + HIDDEN], b)
        c = multiply_add(line, block[i + 2 * HIDDEN], c)
        d = multiply_add(line, block[i + 3 * HIDDEN], d)
    out[narrow], out[narrow + width], out[narrow + 2 * width], out[narrow + 3 * width] = a, b, c, d


@kernel
def upper(
    start: int,
    stop: int,
    lanes: tuple[int, ...],
    hidden_parts: Array,
    sum_parts: Array,
    term_parts: Array,
    features: Array,
    tail: Array,
    source: int,
    labels: Array,
    aligned: Array,
    second: Array,
    block: Array,
    block_tops: Array,
    logits: Array,
    logit_grads: Array,
    sums: Array,
    upstream: Array,
    tail_grads: Array,
) -> None:
    """These samples go from the threads' parts up to their logits, and back to `upstream`.

    `tail` has the weights after the rows' part of the first layer. Scratch: `aligned` is as long,
    `second` has the second layer and then its gradient, both transposed, and the blocks have
    `BLOCK` samples' outputs of each layer.
    """
    width, count, real = len(lanes), features.shape[1], logits.dtype.type
    wide, top, narrow = span(0, HIDDEN), span(0, TOP), span_like(lanes)
    at_bias, at_second = count * HIDDEN, (count + 1) * HIDDEN
    at_top_bias = at_second + HIDDEN * TOP
    at_head, at_linear = at_top_bias + TOP, at_top_bias + 2 * TOP
    weights, grads = address(aligned, 0), address(tail_grads, 0)
    hiddens, tops = address(block, 0), address(block_tops, 0)
    transposed, second_grads = address(second, 0), address(second, TOP)
    for at in range(len(tail)):
        weights[at], grads[at] = address(tail, at)[0], 0
    for unit in range(TOP):
        second_grads[wide + unit * HIDDEN] = 0
        for below in range(HIDDEN):
            transposed[unit * HIDDEN + below] = weights[at_second + below * TOP + unit]
    for first in range(start, stop, BLOCK):
        size = min(BLOCK, stop - first)
        for i in range(size):
            sample, own = first + i, address(features, first + i)
            outputs = _combination(own, 1, weights, count, weights[wide + at_bias])
            vector, logit = zeros(weights, narrow), weights[at_linear + count]
            for part in range(len(term_parts)):
                outputs += address(hidden_parts, part)[wide + sample * HIDDEN]
                vector += address(sum_parts, part)[narrow + sample * width]
                logit += address(term_parts, part)[sample]
            for feature in range(count):
                logit += own[feature] * weights[at_linear + feature]
            address(logits, sample)[0] = logit + total(vector * vector * 0.5)
            address(sums, sample)[narrow] = vector
            hiddens[wide + i * HIDDEN] = max(outputs, 0)
            tops[top + i * TOP] = weights[top + at_top_bias]
        for i in range(0, size, 4):
            four = advance(tops, i * TOP), advance(hiddens, i * HIDDEN)
            _add_four_products(*four, advance(weights, at_second), top, TOP)
        for i in range(size):
            sample, head = first + i, weights[top + at_head]
            above = max(tops[top + i * TOP], 0)
            logits[sample] = logit = logits[sample] + total(above * head)
            if source == PREDICTING:
                continue
            if source == LOG_LOSS:
                small = math.exp(-abs(logit))
                chance = (1 if logit > 0 else small) / (1 + small)
                logit_grads[sample] = real((chance - labels[sample]) / len(logits))
            grad = logit_grads[sample]
            tops[top + i * TOP] = top_grads = (head - head * (above == 0)) * grad
            grads[top + at_top_bias] += top_grads
            grads[top + at_head] = multiply_add(above, grad, grads[top + at_head])
            for feature in range(count):
                grads[at_linear + feature] += address(features, sample)[feature] * grad
            grads[at_linear + count] += grad
        if source == PREDICTING:
            continue
        for i in range(size):
            back = _combination(advance(tops, i * TOP), 1, transposed, TOP, zeros(weights, wide))
            back -= back * (hiddens[wide + i * HIDDEN] == 0)
            address(upstream, first + i)[wide] = back
            grads[wide + at_bias] += back
        for unit in range(TOP):
            line = wide + unit * HIDDEN
            second_grads[line] = _combination(
                advance(tops, unit), TOP, hiddens, size, second_grads[line]
            )
        for feature in range(count):
            line, factors = wide + feature * HIDDEN, advance(address(features, first), feature)
            grads[line] = _combination(factors, count, address(upstream, first), size, grads[line])
    for unit in range(TOP):
        for below in range(HIDDEN):
            grads[at_second + below * TOP + unit] = second_grads[unit * HIDDEN + below]


@kernel
def backward(
    own_slots: tuple[int, int],
    lanes: tuple[int, ...],
    rows: Array,
    inverse: Array,
    offsets: Array | None,
    steps: tuple[int, int],
    weights: Array,
    marks: Array,
    hidden_grads: Array,
    sums: Array,
    logit_grads: Array,
    latest: Array,
    links: Array,
    transposed: Array,
    block: Array,
    block_rows: Array,
    weight_grads: Array,
    row_grads: Array,
    linear_grads: Array,
) -> None:
    """Fill the gradients of these slots' weights, and of the rows that are marked as theirs.

    Scratch: `transposed` has room for a slot's weights, `block` is `[BLOCK, HIDDEN]`, and
    `block_rows` `[2 * BLOCK, width]`, for a block's rows and then their gradients.
    """
    width, wide, narrow = len(lanes), span(0, HIDDEN), span_like(lanes)
    members, lasts, before = address(links, 0), address(links, 1), address(links, 2)
    upstreams, vectors, grads = (
        address(block, 0),
        address(block_rows, 0),
        address(block_rows, BLOCK),
    )
    _forget(latest)
    for row in range(len(marks)):
        if address(marks, row)[0]:
            address(row_grads, row)[narrow] = 0
            address(linear_grads, row)[0] = 0
    for slot in range(*own_slots):
        for column in range(width):
            address(weight_grads, slot)[wide + column * HIDDEN] = 0
    for start in range(0, len(logit_grads), TILE):
        stop = min(start + TILE, len(logit_grads))
        outputs, totals = address(hidden_grads, start), address(sums, start)
        terms = address(logit_grads, start)
        for slot in range(*own_slots):
            count = _chain(inverse, offsets, steps, slot, start, stop, address(latest, 0), links)
            layer, layer_grads = address(transposed, 0), address(weight_grads, slot)
            for column in range(width):
                for unit in range(HIDDEN):
                    layer[unit * width + column] = address(weights, slot)[column * HIDDEN + unit]
            for first in range(0, count, BLOCK):
                size = min(BLOCK, count - first)
                for i in range(size):
                    coming = members[min(first + i + _AHEAD, count - 1)]
                    prefetch_row(rows, coming, width)
                    prefetch_row(row_grads, coming, width)
                    _prefetch_sample(
                        outputs, totals, lasts[min(first + i + _AHEAD, count - 1)], width
                    )
                    number, sample = members[first + i], int(lasts[first + i])
                    upstream, grad = zeros(grads, wide), zeros(grads, narrow)
                    share = logit_grads.dtype.type(0)
                    while sample >= 0:
                        upstream += outputs[wide + sample * HIDDEN]
                        grad = multiply_add(totals[narrow + sample * width], terms[sample], grad)
                        share += terms[sample]
                        sample = before[sample]
                    vectors[narrow + i * width] = vector = address(rows, number)[narrow]
                    upstreams[wide + i * HIDDEN] = upstream
                    grads[narrow + i * width] = multiply_add(vector, -share, grad)
                    address(linear_grads, number)[0] += share
                for i in range(0, size, 4):
                    four = advance(grads, i * width), advance(upstreams, i * HIDDEN)
                    _add_four_products(*four, layer, narrow, width)
                for i in range(size):
                    address(row_grads, members[first + i])[narrow] += grads[narrow + i * width]
                for column in range(width):
                    at, factors = wide + column * HIDDEN, advance(vectors, column)
                    layer_grads[at] = _combination(factors, width, upstreams, size, layer_grads[at])
