"""Models whose logit is a sum of up to three terms.

- linear: a weight for each key and each dense feature.
- pairs: the dot products of all pairs of slots, each slot being the sum of its keys' embeddings.
- deep: a perceptron over the slots' embeddings and the dense features.

With many classes, each has its own linear weights and its own weighting of the pairs' dimensions.
"""

import math
from collections.abc import Sequence

import numpy as np

from psbench.data.batch import Batch
from psbench.models.base import Design, Loss, Perceptron
from psbench.models.flat import FlatModel
from psbench.models.slots import Slots
from psbench.tables.spec import Params
from psbench_kernels import Array


class Additive(FlatModel):
    def __init__(
        self, design: Design, linear: bool = False, pairs: bool = False, hidden: Sequence[int] = ()
    ) -> None:
        backend, dtype, out = design.backend, design.dtype, design.objective.shape
        slots = Slots(design, linear)
        self._width, features = slots.width, slots.features
        self._embedded = slots.count * self._width
        self._linear, self._pairs = linear, pairs and slots.count > 1
        self._deep = None
        shapes: dict[str, tuple[int, ...]] = {}
        if hidden:
            self._deep = Perceptron("deep", [self._embedded + features, *hidden], backend, dtype)
            shapes = self._deep.shapes | {"head": (hidden[-1], *out)}
        if self._pairs and out:
            shapes["pairs"] = (self._width, *out)
        shapes["linear"] = (features if linear else 0, *out)
        super().__init__(design, slots, shapes)
        [self._sums] = design.buffers(1)

    def initial_weights(self, seed: int) -> dict[str, Array]:
        flat, rng = np.zeros(self._size, np.float32), np.random.default_rng(seed)
        weights = self._views(flat)
        if self._deep:
            self._deep.initialise(weights, rng)
        for head in (weights[name] for name in ("head", "pairs") if name in weights):
            head[:] = rng.uniform(-1, 1, head.shape)
            head /= math.sqrt(len(head))
        return {"dense": flat}

    def logits(self, params: Params, batch: Batch) -> Array:
        weights, samples = self._views(params.dense["dense"]), len(batch)
        matmul = self._backend.matmul
        shape = samples, *self._objective.shape
        logits, term = self._logits.empty(*shape), self._term.empty(*shape)
        logits[:] = weights["bias"]
        inputs, pooled, features = self._input_views(batch)
        self._slots.forward(params, batch, pooled, features, logits)
        if self._linear:
            logits += matmul(features, weights["linear"], out=term)
        if "pairs" in weights:
            self._pair_sums = (pooled.sum(axis=1) ** 2 - (pooled**2).sum(axis=1)) / 2
            logits += matmul(self._pair_sums, weights["pairs"], out=term)
        elif self._pairs:
            self._kernels.interact(pooled, self._sums.empty(samples, self._width), logits)
        if self._deep:
            self._top = self._deep.forward(weights, inputs)
            logits += matmul(self._top, weights["head"], out=term)
        return logits

    def gradients(self, params: Params, batch: Batch) -> tuple[Loss, dict[str, Array]]:
        weights, samples = self._views(params.dense["dense"]), len(batch)
        matmul = self._backend.matmul
        loss = Loss(self._objective, self.logits(params, batch), batch, self._backend)
        logit_grads = self._loss_backward(loss)
        _, pooled, features = self._input_views(batch)
        grads = self._named_grads
        if self._linear:
            matmul(features.T, logit_grads, out=grads["linear"])
        if self._deep:
            upstream = self._head_backward(weights, "head", self._top, logit_grads, self._upstream)
            upstream = self._deep.backward(weights, upstream, grads, self._embedded)
            pooled_grads = upstream.reshape(pooled.shape)
        else:
            pooled_grads = self._upstream.zeros(*pooled.shape)
        if "pairs" in weights:
            out = self._head_backward(weights, "pairs", self._pair_sums, logit_grads, self._sums)
            others = pooled.sum(axis=1, keepdims=True) - pooled
            pooled_grads += out.reshape(samples, 1, self._width) * others
        elif self._pairs:
            sums = self._sums.empty(samples, self._width)
            self._kernels.interact_backward(pooled, sums, logit_grads, pooled_grads)
        row_grads = self._slots.backward(params, batch, pooled_grads, logit_grads)
        return loss, {"dense": self._dense_grads} | row_grads

    def _input_views(self, batch: Batch) -> tuple[Array, Array, Array]:
        """The perceptron's input, and its two parts: the slots' embeddings and the features."""
        inputs = self._inputs.empty(len(batch), self._embedded + self._slots.features)
        pooled = inputs[:, : self._embedded].reshape(len(batch), self._slots.count, self._width)
        return inputs, pooled, inputs[:, self._embedded :]
