"""DLRM: a bottom perceptron turns the dense features into one more vector beside the slots', and a
top perceptron sees that vector and the dot product of each pair of vectors."""

import math

import numpy as np

from psbench.data.batch import Batch
from psbench.models.base import Design, Loss, Perceptron
from psbench.models.flat import FlatModel
from psbench.models.slots import Slots
from psbench.tables.spec import Params
from psbench_kernels import Array

_BOTTOM, _TOP = (64,), (64, 32)
_BOTTOM_BIAS = 0.1  # at 0, a bottom without features would stay cut off by its ReLUs


class Dlrm(FlatModel):
    def __init__(self, design: Design) -> None:
        backend, dtype, width = design.backend, design.dtype, design.width
        slots, self._width = Slots(design, linear=False), width
        self._vectors = count = slots.count + 1  # the bottom's comes last
        firsts, seconds = np.tril_indices(count, -1)
        self._pairs, self._fused = len(firsts), backend.fuses and backend.on_host
        # Each pair's cell in a flat count × count matrix, and each cell's column of the top's input
        columns = np.zeros((count, count), np.int64)
        columns[firsts, seconds] = columns[seconds, firsts] = width + np.arange(self._pairs)
        self._cell_of_pair = backend.to_device(firsts * count + seconds)
        self._column_of_cell = backend.to_device(columns.ravel())

        self._bottom = Perceptron("bottom", [slots.features, *_BOTTOM, width], backend, dtype)
        self._top = Perceptron("top", [width + self._pairs, *_TOP], backend, dtype)
        head = {"head": (_TOP[-1], *design.objective.shape)}
        super().__init__(design, slots, self._bottom.shapes | self._top.shapes | head)
        self._features, self._stacked, self._transposed, self._products = design.buffers(4)
        [self._stacked_grads] = design.buffers(1)

    def initial_weights(self, seed: int) -> dict[str, Array]:
        flat, rng = np.zeros(self._size, np.float32), np.random.default_rng(seed)
        weights = self._views(flat)
        self._bottom.initialise(weights, rng, bias=_BOTTOM_BIAS)
        self._top.initialise(weights, rng)
        weights["head"][:] = rng.uniform(-1, 1, weights["head"].shape) / math.sqrt(_TOP[-1])
        return {"dense": flat}

    def logits(self, params: Params, batch: Batch) -> Array:
        weights, samples = self._views(params.dense["dense"]), len(batch)
        logits = self._logits.empty(samples, *self._objective.shape)
        logits[:] = weights["bias"]
        features = self._features.empty(samples, self._slots.features)
        vectors = self._stacked.empty(samples, self._vectors, self._width)
        inputs = self._inputs.empty(samples, self._width + self._pairs)
        self._slots.forward(params, batch, vectors[:, :-1], features, logits)
        vectors[:, -1] = inputs[:, : self._width] = self._bottom.forward(weights, features)
        self._dot_products(vectors, inputs[:, self._width :])
        self._last = self._top.forward(weights, inputs)
        logits += self._backend.matmul(self._last, weights["head"], self._term.empty(*logits.shape))
        return logits

    def gradients(self, params: Params, batch: Batch) -> tuple[Loss, dict[str, Array]]:
        xp, weights, samples = self._xp, self._views(params.dense["dense"]), len(batch)
        loss = Loss(self._objective, self.logits(params, batch), batch, self._backend)
        logit_grads = self._loss_backward(loss)
        grads = self._named_grads
        upstream = self._head_backward(weights, "head", self._last, logit_grads, self._upstream)
        input_grads = self._top.backward(weights, upstream, grads, self._width + self._pairs)
        vector_grads = self._dot_products_backward(input_grads)
        upstream = self._upstream.empty(samples, self._width)
        xp.add(vector_grads[:, -1], input_grads[:, : self._width], out=upstream)
        self._bottom.backward(weights, upstream, grads, inputs=0)
        row_grads = self._slots.backward(params, batch, vector_grads[:, :-1], logit_grads)
        return loss, {"dense": self._dense_grads} | row_grads

    def _dot_products(self, vectors: Array, out: Array) -> None:
        if self._fused:
            self._kernels.dlrm.dot_products(vectors, out)
            return
        samples, count, width = vectors.shape
        # A copy: given a view of its first factor, NumPy takes a path that is slow at this size.
        transposed = self._transposed.empty(samples, width, count)
        transposed[:] = vectors.transpose(0, 2, 1)
        products = self._products.empty(samples, count, count)
        self._backend.matmul(vectors, transposed, out=products)
        out[:] = self._xp.take(products.reshape(samples, count * count), self._cell_of_pair, axis=1)

    def _dot_products_backward(self, input_grads: Array) -> Array:
        """A vector's gradient is the sum of the others, each times the gradient of their pair."""
        samples, count = len(input_grads), self._vectors
        vectors = self._stacked.empty(samples, count, self._width)
        out = self._stacked_grads.empty(*vectors.shape)
        if self._fused:
            self._kernels.dlrm.dot_products_backward(vectors, input_grads[:, self._width :], out)
            return out
        cells = self._xp.take(input_grads, self._column_of_cell, axis=1)
        cells[:, :: count + 1] = 0  # no vector meets itself
        return self._backend.matmul(cells.reshape(samples, count, count), vectors, out=out)
