"""DeepFM in three passes, for bags of at most one key.

Each thread keeps its slots, with their rows and their part of the first layer, in both directions.
Between the two, the threads share the upper layers by samples.
"""

from collections import defaultdict
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from psbench_kernels import Array
from psbench_kernels.buffers import Buffer, HasArrays
from psbench_kernels.cpu.deepfm_passes import (
    BLOCK,
    GIVEN,
    LOG_LOSS,
    PREDICTING,
    TILE,
    backward,
    forward,
    upper,
)
from psbench_kernels.cpu.threads import cuts, parts_for, together
from psbench_kernels.reference.deepfm import HIDDEN, TOP, Bags

MOST_WIDTH = 32  # past it, a row does not fit in registers either


class _Scratch:
    """One thread's."""

    def __init__(self, backend: HasArrays, dtype: DTypeLike, width: int) -> None:
        def blank(*shape: int) -> Array:
            return Buffer(backend, dtype).zeros(*shape)

        self._latest, self._links = Buffer(backend, np.int32), np.empty((3, TILE + 1), np.int32)
        self.layer, self.block = blank(width, HIDDEN), blank(BLOCK, HIDDEN)
        self.block_rows, self.tops = blank(2 * BLOCK, width), blank(BLOCK, TOP)
        self.second, self.tail = blank(2 * TOP, HIDDEN), Buffer(backend, dtype)

    def chains(self, rows: int) -> tuple[Array, Array]:
        return self._latest.empty(rows), self._links


class Network:
    def __init__(self, backend: HasArrays, dtype: DTypeLike, costs: Array, width: int) -> None:
        self._slots, self._width, self._lanes = len(costs), width, (0,) * width
        self._scratch: dict[int, _Scratch] = defaultdict(partial(_Scratch, backend, dtype, width))
        self._parts = [Buffer(backend, dtype) for _ in range(3)]
        self._sums, self._upstream, self._tail_grads = (Buffer(backend, dtype) for _ in range(3))
        self._marks, self._no_labels = Buffer(backend, np.uint8), np.empty(0, np.float32)
        self._middles = (np.cumsum(costs) - costs / 2) / costs.sum()
        self._shares: dict[int, list[tuple[int, int]]] = {}  # by the number of threads

    def suits(self, offsets: Array | None, values: Array | None) -> bool:
        if values is not None or self._width > MOST_WIDTH:
            return False
        if offsets is None:
            return True
        return offsets[-1] - offsets[0] < len(offsets) and np.diff(offsets).max(initial=0) <= 1

    def forward(
        self, rows: Array, linear: Array, bags: Bags, features: Array, weights: Array
    ) -> None:
        (inverse, offsets, _), samples, slots = bags, len(features), self._slots
        steps = (1, samples) if inverse.ndim == 2 else (slots, 1)
        shares = self._shared_among(min(parts_for(inverse.size * self._width), slots))
        first, threads = slots * self._width * HIDDEN, len(shares)
        layer = weights[:first].reshape(slots, self._width, HIDDEN)
        self._inputs = self._lanes, rows, inverse.ravel("F"), offsets, steps, layer
        self._features, self._tail = features, weights[first:]
        self._partial = hidden, sums, terms = tuple(
            own.empty(threads, samples, columns)
            for own, columns in zip(self._parts, (HIDDEN, self._width, 1), strict=True)
        )
        marks, tasks = self._marks.empty(threads, len(rows)), []
        for thread, own in enumerate(shares):
            scratch = *self._scratch[thread].chains(len(rows)), self._scratch[thread].layer
            outputs = marks[thread], hidden[thread], sums[thread], terms[thread]
            tasks.append(partial(forward, own, *self._inputs, linear, *scratch, *outputs))
        together(tasks)

    def predict(self, logits: Array) -> None:
        self._upper(PREDICTING, self._no_labels, logits, logits)

    def backward(
        self,
        labels: Array | None,
        logits: Array,
        logit_grads: Array,
        weight_grads: Array,
        row_grads: Array,
        linear_grads: Array,
    ) -> None:
        source, labels = (GIVEN, self._no_labels) if labels is None else (LOG_LOSS, labels)
        upstream, sums, tail_grads = self._upper(source, labels, logits, logit_grads)
        first, threads = len(weight_grads) - len(self._tail), len(tail_grads)
        np.add.reduce(tail_grads, out=weight_grads[first:])
        shares, marks = self._shares[threads], self._marks.empty(threads, len(row_grads))
        if (marks.sum(axis=0, dtype=np.uint16) != 1).any():  # each row needs exactly one thread
            shares, marks[0] = self._shared_among(1), 1
        layer_grads = weight_grads[:first].reshape(self._slots, self._width, HIDDEN)
        above, outputs = (upstream, sums, logit_grads), (layer_grads, row_grads, linear_grads)
        tasks = []
        for thread, own in enumerate(shares):
            mine = self._scratch[thread]
            scratch = *mine.chains(len(row_grads)), mine.layer, mine.block, mine.block_rows
            tasks.append(
                partial(backward, own, *self._inputs, marks[thread], *above, *scratch, *outputs)
            )
        together(tasks)

    def _upper(
        self, source: int, labels: Array, logits: Array, logit_grads: Array
    ) -> tuple[Array, Array, Array]:
        samples, threads, size = len(logits), len(self._partial[0]), len(self._tail)
        upstream, sums = (
            self._upstream.empty(samples, HIDDEN),
            self._sums.empty(samples, self._width),
        )
        tail_grads, tasks = self._tail_grads.empty(threads, size), []
        inputs = self._lanes, *self._partial, self._features, self._tail, source, labels
        for thread, cut in enumerate(cuts(samples, threads)):
            mine = self._scratch[thread]
            scratch = mine.tail.empty(size), mine.second, mine.block, mine.tops
            outputs = logits, logit_grads, sums, upstream, tail_grads[thread]
            arguments: Any = cut.start, cut.stop, *inputs, *scratch, *outputs
            tasks.append(partial(upper, *arguments))
        together(tasks)
        return upstream, sums, tail_grads

    def _shared_among(self, threads: int) -> list[tuple[int, int]]:
        """The range of each thread's slots, so that their costs are about equal."""
        if threads not in self._shares:
            bounds = np.searchsorted(self._middles, np.arange(threads + 1) / threads)
            self._shares[threads] = list(pairwise(bounds.tolist()))
        return self._shares[threads]
