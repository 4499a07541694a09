"""All that DeepFM does with its rows, in one pass each way, for bags of at most one key.

A key's product with the first layer is the same in each sample that has it. So it is computed
once, and added to those samples from registers; backwards, their gradients are summed first. With
skewed keys that halves the model's arithmetic, and pooled rows are never written out.

Threads share the forward pass by samples, and the backward pass by slots.
"""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from psbench_kernels import Array
from psbench_kernels.buffers import Buffer, HasArrays
from psbench_kernels.cpu.bags import of_samples
from psbench_kernels.cpu.jit import inlined, kernel
from psbench_kernels.cpu.memory import address, advance, prefetch, prefetch_row
from psbench_kernels.cpu.simd import multiply_add, span, span_like, total, zeros
from psbench_kernels.cpu.threads import cuts, parts_for, together
from psbench_kernels.reference.deepfm import HIDDEN, TOP, Bags

TILE = 1024  # samples whose sums stay in the second-level cache
BLOCK = 32  # keys whose gradients stay in the first
MOST_WIDTH = 32  # past it, a row does not fit in registers either
_AHEAD = 8
_SAMPLES_A_ROW = 6  # backwards, so many samples cost as much as one distinct row


class _Scratch:
    """One thread's."""

    def __init__(self, backend: HasArrays, dtype: DTypeLike, width: int) -> None:
        self._latest, self._links = Buffer(backend, np.int32), np.empty((3, TILE + 1), np.int32)
        block = Buffer(backend, dtype).zeros(BLOCK, HIDDEN)
        self.blocks = block, Buffer(backend, dtype).zeros(2 * BLOCK, width)

    def chains(self, rows: int) -> tuple[Array, Array]:
        return self._latest.empty(rows), self._links


class FirstLayer:
    def __init__(self, backend: HasArrays, dtype: DTypeLike, slots: int, width: int) -> None:
        self._slots, self._width, self._lanes = slots, width, (0,) * width
        self._layer, self._sums = Buffer(backend, dtype), Buffer(backend, dtype)
        self._scratch: dict[int, _Scratch] = defaultdict(partial(_Scratch, backend, dtype, width))
        self._owners = Buffer(backend, np.int32)

    def suits(self, offsets: Array | None, values: Array | None) -> bool:
        if values is not None or self._width > MOST_WIDTH:
            return False
        if offsets is None:
            return True
        return offsets[-1] - offsets[0] < len(offsets) and np.diff(offsets).max(initial=0) <= 1

    def forward(
        self,
        rows: Array,
        linear: Array,
        bags: Bags,
        weights: Array,
        bias: Array,
        hidden: Array,
        logits: Array,
    ) -> None:
        inverse, offsets, _ = bags
        self._inputs = rows, inverse, offsets
        self._weights = weights.reshape(self._slots, self._width, HIDDEN)
        layer = self._layer.empty(*self._weights.shape)
        layer[:] = self._weights  # now on whole cache lines
        sums, tasks = self._sums.empty(len(logits), self._width), []
        for thread, cut in enumerate(cuts(len(logits), self._threads(inverse))):
            own = of_samples(inverse, offsets, None, len(logits), cut)[:2]
            inputs = self._lanes, rows, linear, *own, layer, bias
            scratch = self._scratch[thread].chains(len(rows))
            tasks.append(partial(_forward, *inputs, *scratch, hidden[cut], sums[cut], logits[cut]))
        together(tasks)

    def backward(
        self,
        hidden_grads: Array,
        logit_grads: Array,
        weight_grads: Array,
        row_grads: Array,
        linear_grads: Array,
    ) -> None:
        inputs = (
            self._lanes,
            *self._inputs,
            self._weights,
            self._layer.empty(*self._weights.mT.shape),
        )
        above = hidden_grads, self._sums.empty(len(logit_grads), self._width), logit_grads
        outputs = weight_grads.reshape(self._weights.shape), row_grads, linear_grads
        tasks = []
        for thread, slots in enumerate(self._shares(len(logit_grads))):
            scratch = *self._scratch[thread].chains(len(row_grads)), *self._scratch[thread].blocks
            tasks.append(partial(_backward, slots, *inputs, *above, *scratch, *outputs))
        together(tasks)

    def _threads(self, inverse: Array) -> int:
        return parts_for(len(inverse) * self._width)

    def _shares(self, samples: int) -> list[Array]:
        """Each thread's slots. Slots that have a row in common must not run side by side."""
        rows, inverse, offsets = self._inputs
        if (threads := min(self._threads(inverse), self._slots)) == 1:
            return [np.arange(self._slots)]
        counts = np.zeros(self._slots, np.int64)
        if not _count_rows(inverse, offsets, samples, self._owners.empty(len(rows)), counts):
            return [np.arange(self._slots)]
        costs = (counts + samples // _SAMPLES_A_ROW).tolist()
        shares: list[list[int]] = [[] for _ in range(threads)]
        loads = [0] * threads
        for slot in sorted(range(self._slots), key=costs.__getitem__, reverse=True):
            idlest = loads.index(min(loads))
            shares[idlest].append(slot)
            loads[idlest] += costs[slot]
        return [np.array(share, np.int64) for share in shares]


def head(
    tops: Array,
    bias: Array,
    weights: Array,
    logits: Array,
    labels: Array,
    logit_grads: Array,
    bias_grads: Array,
    weight_grads: Array,
    logit_bias_grad: Array,
) -> None:
    _head(tops, bias, weights, logits, labels, logit_grads, bias_grads, weight_grads)
    logit_grads.sum(keepdims=True, out=logit_bias_grad)


@inlined
def _forget(latest: Array) -> None:
    for row in range(len(latest)):
        address(latest, row)[0] = -1


@inlined
def _chain(
    inverse: Array,
    offsets: Array | None,
    slots: int,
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
        place = _occurrence(offsets, sample * slots + slot)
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


@kernel
def _count_rows(
    inverse: Array, offsets: Array | None, samples: int, owners: Array, counts: Array
) -> bool:
    """Count each slot's distinct rows. Returns whether no row is in two slots."""
    owner, slots, shared = address(owners, 0), len(counts), False
    _forget(owners)
    for sample in range(samples):
        for slot in range(slots):
            place = _occurrence(offsets, sample * slots + slot)
            if place >= 0:
                row = address(inverse, place)[0]
                shared |= (owner[row] >= 0) & (owner[row] != slot)
                address(counts, slot)[0] += owner[row] < 0
                owner[row] = slot
    return not shared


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
def _forward(
    lanes: tuple[int, ...],
    rows: Array,
    linear: Array,
    inverse: Array,
    offsets: Array | None,
    weights: Array,
    bias: Array,
    latest: Array,
    links: Array,
    hidden: Array,
    sums: Array,
    logits: Array,
) -> None:
    """Add the rows' part to `logits` and to `hidden`, and apply the bias and ReLU to that.

    `lanes` is as long as a row, which is thus compiled as one vector. `weights` is `[slots, width,
    HIDDEN]`. `sums` is `[samples, width]`, and gets each sample's sum of rows. Scratch: `latest`
    has a place for each row, and `links` is `[3, TILE + 1]`.
    """
    slots, width, wide, narrow = len(weights), len(lanes), span(0, HIDDEN), span_like(lanes)
    members, lasts, before = address(links, 0), address(links, 1), address(links, 2)
    _forget(latest)
    for sample in range(len(logits)):
        address(sums, sample)[narrow] = 0
    for start in range(0, len(logits), TILE):
        stop = min(start + TILE, len(logits))
        outputs, totals, terms = (
            address(hidden, start),
            address(sums, start),
            address(logits, start),
        )
        for slot in range(slots):
            count = _chain(inverse, offsets, slots, slot, start, stop, address(latest, 0), links)
            layer = address(weights, slot)
            for i in range(count):
                prefetch_row(rows, members[min(i + _AHEAD, count - 1)], width)
                _prefetch_sample(outputs, totals, lasts[min(i + 2, count - 1)], width)
                row, sample = address(rows, members[i]), int(lasts[i])
                product, vector = _combination(row, 1, layer, width, zeros(row, wide)), row[narrow]
                # The pairs are half of: the square of the sum, less each row's own square.
                term = address(linear, members[i])[0] - total(vector * vector * 0.5)
                while sample >= 0:
                    outputs[wide + sample * HIDDEN] += product
                    totals[narrow + sample * width] += vector
                    terms[sample] += term
                    sample = before[sample]
    for sample in range(len(logits)):
        vector = address(sums, sample)[narrow]
        logits[sample] += total(vector * vector * 0.5)
        outputs = address(hidden, sample)
        outputs[wide] = max(outputs[wide] + address(bias, 0)[wide], 0)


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
def _backward(
    own_slots: Array,
    lanes: tuple[int, ...],
    rows: Array,
    inverse: Array,
    offsets: Array | None,
    weights: Array,
    transposed: Array,
    hidden_grads: Array,
    sums: Array,
    logit_grads: Array,
    latest: Array,
    links: Array,
    block: Array,
    block_rows: Array,
    weight_grads: Array,
    row_grads: Array,
    linear_grads: Array,
) -> None:
    """For these slots, fill `weight_grads` and add to the rows' gradients.

    Scratch: `transposed` is `[slots, HIDDEN, width]`, `block` is `[BLOCK, HIDDEN]`, and
    `block_rows` `[2 * BLOCK, width]`, for a block's rows and then their gradients.
    """
    slots, width, wide, narrow = len(transposed), len(lanes), span(0, HIDDEN), span_like(lanes)
    members, lasts, before = address(links, 0), address(links, 1), address(links, 2)
    upstreams, vectors, grads = (
        address(block, 0),
        address(block_rows, 0),
        address(block_rows, BLOCK),
    )
    _forget(latest)
    for slot in own_slots:
        for column in range(width):
            address(weight_grads, slot)[wide + column * HIDDEN] = 0
            for unit in range(HIDDEN):
                address(transposed, slot)[unit * width + column] = weights[slot, column, unit]
    for start in range(0, len(logit_grads), TILE):
        stop = min(start + TILE, len(logit_grads))
        outputs, totals = address(hidden_grads, start), address(sums, start)
        terms = address(logit_grads, start)
        for slot in own_slots:
            count = _chain(inverse, offsets, slots, slot, start, stop, address(latest, 0), links)
            layer, layer_grads = address(transposed, slot), address(weight_grads, slot)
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


@kernel
def _head(
    tops: Array,
    bias: Array,
    weights: Array,
    logits: Array,
    labels: Array,
    logit_grads: Array,
    bias_grads: Array,
    weight_grads: Array,
) -> None:
    """A sample goes forward and back while it is in registers."""
    top, real = span(0, TOP), logits.dtype.type
    factors = address(weights, 0)[top]
    bias_sum = weight_sum = zeros(address(bias, 0), top)
    for sample in range(len(logits)):
        outputs = max(address(tops, sample)[top] + address(bias, 0)[top], 0)
        logits[sample] = logit = logits[sample] + total(outputs * factors)
        small = math.exp(-abs(logit))
        chance = (1 if logit > 0 else small) / (1 + small)
        logit_grads[sample] = grad = real((chance - labels[sample]) / len(logits))
        address(tops, sample)[top] = upstream = (factors - factors * (outputs == 0)) * grad
        bias_sum += upstream
        weight_sum = multiply_add(outputs, grad, weight_sum)
    address(bias_grads, 0)[top], address(weight_grads, 0)[top] = bias_sum, weight_sum
