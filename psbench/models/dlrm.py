"""DLRM: a bottom perceptron turns the dense features into one more vector beside the slots', and a
top perceptron sees that vector and the dot product of each pair of vectors."""

import math

import numpy as np

from psbench.data.batch import Batch
from psbench.models.base import (
    Design,
    FlatLayout,
    Loss,
    Model,
    Perceptron,
    bias_backward,
    head_backward,
)
from psbench.models.slots import Slots
from psbench.tables.spec import Params, TableSpec
from psbench_kernels import Array

_BOTTOM, _TOP = (64,), (64, 32)
_BOTTOM_BIAS = 0.1  # at 0, a bottom without features would stay cut off by its ReLUs


class Dlrm(Model):
    def __init__(self, design: Design) -> None:
        backend, dtype, width = design.backend, design.dtype, design.width
        self._xp, self._width, self._objective = backend.xp, width, design.objective
        self._slots, out = Slots(design, linear=False), design.objective.shape
        self._vectors = count = self._slots.count + 1  # the bottom's comes last
        firsts, seconds = np.tril_indices(count, -1)
        self._pairs = len(firsts)
        # Each pair's cell in a flat count × count matrix, and each cell's column of the top's input
        columns = np.zeros((count, count), np.int64)
        columns[firsts, seconds] = columns[seconds, firsts] = width + np.arange(self._pairs)
        self._cell_of_pair = backend.to_device(firsts * count + seconds)
        self._column_of_cell = backend.to_device(columns.ravel())

        self._bottom = Perceptron("bottom", [self._slots.features, *_BOTTOM, width], backend, dtype)
        self._top = Perceptron("top", [width + self._pairs, *_TOP], backend, dtype)
        self._layout = FlatLayout(
            self._bottom.shapes | self._top.shapes | {"head": (_TOP[-1], *out), "bias": out or (1,)}
        )
        dense = TableSpec(name="dense", sparse=False, width=self._layout.size, dtype=dtype)
        self.tables = [dense, *self._slots.tables]
        self._backend = backend
        self._dense_grads = self._xp.empty(self._layout.size, dtype)
        self._named_grads = self._layout.views(self._dense_grads)
        self._features, self._stacked, self._transposed, self._products = design.buffers(4)
        self._inputs, self._upstream, self._stacked_grads = design.buffers(3)
        self._logits, self._logit_grads, self._term = design.buffers(3)

    def initial_weights(self, seed: int) -> dict[str, Array]:
        flat, rng = np.zeros(self._layout.size, np.float32), np.random.default_rng(seed)
        weights = self._layout.views(flat)
        self._bottom.initialise(weights, rng, bias=_BOTTOM_BIAS)
        self._top.initialise(weights, rng)
        weights["head"][:] = rng.uniform(-1, 1, weights["head"].shape) / math.sqrt(_TOP[-1])
        return {"dense": flat}

    def keys(self, batch: Batch) -> dict[str, Array]:
        return self._slots.keys(batch)

    def logits(self, params: Params, batch: Batch) -> Array:
        weights, samples = self._layout.views(params.dense["dense"]), len(batch)
        logits = self._logits.empty(samples, *self._objective.shape)
        logits[:] = weights["bias"]
        features = self._features.empty(samples, self._slots.features)
        vectors = self._stacked.empty(samples, self._vectors, self._width)
        inputs = self._inputs.empty(samples, self._width + self._pairs)
        self._slots.forward(params, batch, vectors[:, :-1], features, logits)
        vectors[:, -1] = inputs[:, : self._width] = self._bottom.forward(weights, features)
        inputs[:, self._width :] = self._dot_products(vectors)
        self._last = self._top.forward(weights, inputs)
        logits += self._backend.matmul(self._last, weights["head"], self._term.empty(*logits.shape))
        return logits

    def gradients(self, params: Params, batch: Batch) -> tuple[Loss, dict[str, Array]]:
        xp, weights, samples = self._xp, self._layout.views(params.dense["dense"]), len(batch)
        loss = Loss(self._objective, self.logits(params, batch), batch.labels, self._backend)
        logit_grads = loss.gradient(self._logit_grads)
        grads = self._named_grads
        bias_backward(logit_grads, grads["bias"])
        upstream = self._upstream.empty(*self._last.shape)
        head_backward(
            self._backend, self._last, weights["head"], logit_grads, grads["head"], upstream
        )
        input_grads = self._top.backward(weights, upstream, grads, self._width + self._pairs)
        vector_grads = self._dot_products_backward(input_grads)
        upstream = self._upstream.empty(samples, self._width)
        xp.add(vector_grads[:, -1], input_grads[:, : self._width], out=upstream)
        self._bottom.backward(weights, upstream, grads, inputs=0)
        row_grads = self._slots.backward(params, batch, vector_grads[:, :-1], logit_grads)
        return loss, {"dense": self._dense_grads} | row_grads

    def _dot_products(self, vectors: Array) -> Array:
        samples, count, width = vectors.shape
        # A copy: given a view of its first factor, NumPy takes a path that is slow at this size.
        transposed = self._transposed.empty(samples, width, count)
        transposed[:] = vectors.transpose(0, 2, 1)
        products = self._products.empty(samples, count, count)
        self._backend.matmul(vectors, transposed, out=products)
        return self._xp.take(products.reshape(samples, count * count), self._cell_of_pair, axis=1)

    def _dot_products_backward(self, input_grads: Array) -> Array:
        """A vector's gradient is the sum of the others, each times the gradient of their pair."""
        samples, count = len(input_grads), self._vectors
        cells = self._xp.take(input_grads, self._column_of_cell, axis=1)
        cells[:, :: count + 1] = 0  # no vector meets itself
        vectors = self._stacked.empty(samples, count, self._width)
        out = self._stacked_grads.empty(*vectors.shape)
        return self._backend.matmul(cells.reshape(samples, count, count), vectors, out=out)
