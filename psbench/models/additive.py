"""Models whose logit is a sum of up to three terms.

- linear: a weight for each key and each dense feature.
- pairs: the dot products of all pairs of slots, each slot being the sum of its keys' embeddings.
- deep: a perceptron over the slots' embeddings and the dense features.
"""

import math
from collections.abc import Sequence

import numpy as np

from psbench.data.batch import Batch
from psbench.models.base import FlatLayout, LogLoss, Perceptron
from psbench.models.slots import Slots
from psbench.tables.backend import Backend, Buffer
from psbench.tables.ctr import Ctr
from psbench.tables.spec import Params, TableSpec
from psbench_kernels import Array


class Additive:
    def __init__(
        self,
        example: Batch,
        backend: Backend,
        dtype: str,
        ctr: Ctr | None,
        *,
        width: int = 0,
        linear: bool = False,
        pairs: bool = False,
        hidden: Sequence[int] = (),
    ) -> None:
        self._xp, self._kernels = backend.xp, backend.kernels
        self._slots = Slots(example, backend, dtype, width=width, linear=linear, ctr=ctr)
        self._width, features = self._slots.width, self._slots.features
        self._embedded = self._slots.count * self._width
        self._linear, self._pairs = linear, pairs and self._slots.count > 1
        self._deep = None
        shapes: dict[str, tuple[int, ...]] = {}
        if hidden:
            self._deep = Perceptron("deep", [self._embedded + features, *hidden], backend, dtype)
            shapes = self._deep.shapes | {"head": (hidden[-1],)}
        self._layout = FlatLayout(shapes | {"linear": (features if linear else 0,), "bias": (1,)})
        self.tables = [TableSpec(name="dense", sparse=False, width=self._layout.size, dtype=dtype)]
        self.tables += self._slots.tables
        self._backend, self._logit_grads = backend, Buffer(backend, dtype)
        self._dense_grads = self._xp.empty(self._layout.size, dtype)
        self._named_grads = self._layout.views(self._dense_grads)
        self._inputs, self._sums, self._logits, self._term, self._upstream = (
            Buffer(backend, dtype) for _ in range(5)
        )

    def initial_weights(self, seed: int) -> dict[str, Array]:
        flat, rng = np.zeros(self._layout.size, np.float32), np.random.default_rng(seed)
        if self._deep:
            weights = self._layout.views(flat)
            self._deep.initialise(weights, rng)
            weights["head"][:] = rng.uniform(-1, 1, weights["head"].shape)
            weights["head"] /= math.sqrt(len(weights["head"]))
        return {"dense": flat}

    def keys(self, batch: Batch) -> dict[str, Array]:
        return self._slots.keys(batch)

    def logits(self, params: Params, batch: Batch) -> Array:
        xp, weights, samples = self._xp, self._layout.views(params.dense["dense"]), len(batch)
        logits, term = self._logits.empty(samples), self._term.empty(samples)
        logits[:] = weights["bias"]
        inputs, pooled, features = self._input_views(batch)
        self._slots.forward(params, batch, pooled, features, logits)
        if self._linear:
            logits += xp.matmul(features, weights["linear"], out=term)
        if self._pairs:
            self._kernels.interact(pooled, self._sums.empty(samples, self._width), logits)
        if self._deep:
            self._top = self._deep.forward(weights, inputs)
            logits += xp.matmul(self._top, weights["head"], out=term)
        return logits

    def gradients(self, params: Params, batch: Batch) -> tuple[LogLoss, dict[str, Array]]:
        xp, weights, samples = self._xp, self._layout.views(params.dense["dense"]), len(batch)
        loss = LogLoss(self.logits(params, batch), batch.labels, self._backend)
        logit_grads = loss.gradient(self._logit_grads.empty(samples))
        _, pooled, features = self._input_views(batch)
        grads = self._named_grads
        logit_grads.sum(keepdims=True, out=grads["bias"])
        if self._linear:
            xp.matmul(logit_grads, features, out=grads["linear"])
        if self._deep:
            xp.matmul(logit_grads, self._top, out=grads["head"])
            upstream = self._upstream.empty(*self._top.shape)
            xp.multiply(logit_grads.reshape(samples, 1), weights["head"], out=upstream)
            upstream = self._deep.backward(weights, upstream, grads, self._embedded)
            pooled_grads = upstream.reshape(pooled.shape)
        else:
            pooled_grads = self._upstream.zeros(*pooled.shape)
        if self._pairs:
            sums = self._sums.empty(samples, self._width)
            self._kernels.interact_backward(pooled, sums, logit_grads, pooled_grads)
        row_grads = self._slots.backward(params, batch, pooled_grads, logit_grads)
        return loss, {"dense": self._dense_grads} | row_grads

    def _input_views(self, batch: Batch) -> tuple[Array, Array, Array]:
        """The perceptron's input, and its two parts: the slots' embeddings and the features."""
        inputs = self._inputs.empty(len(batch), self._embedded + self._slots.features)
        pooled = inputs[:, : self._embedded].reshape(len(batch), self._slots.count, self._width)
        return inputs, pooled, inputs[:, self._embedded :]
