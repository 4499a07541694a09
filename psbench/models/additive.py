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
from psbench.models.slots import TABLE, Slots
from psbench.tables.backend import Backend, Buffer
from psbench.tables.ctr import Ctr
from psbench.tables.spec import Params, TableSpec
from psbench_kernels import Array
from psbench_kernels.reference.deepfm import HIDDEN, TOP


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


class FusedDeepFm(Additive):
    """The same weights and results as its base, which gets the batches that the kernels refuse."""

    def __init__(
        self, example: Batch, backend: Backend, dtype: str, ctr: Ctr | None, width: int
    ) -> None:
        super().__init__(
            example, backend, dtype, ctr, width=width, linear=True, pairs=True, hidden=(HIDDEN, TOP)
        )
        self._first = backend.kernels.deepfm.FirstLayer(backend, dtype, example.slots, width)
        self._hidden, self._tops, self._features = (Buffer(backend, dtype) for _ in range(3))

    def logits(self, params: Params, batch: Batch) -> Array:
        if not self._first.suits(batch.offsets, batch.values):
            return super().logits(params, batch)
        weights = self._layout.views(params.dense["dense"])
        logits, _, _, tops = self._forward(weights, params, batch)
        self._kernels.bias_relu(tops, weights["deep1.bias"])
        logits += self._xp.matmul(tops, weights["head"], out=self._term.empty(len(batch)))
        return logits

    def gradients(self, params: Params, batch: Batch) -> tuple[LogLoss, dict[str, Array]]:
        if not self._first.suits(batch.offsets, batch.values):
            return super().gradients(params, batch)
        assert self._deep is not None
        xp, weights, grads = self._xp, self._layout.views(params.dense["dense"]), self._named_grads
        logits, features, hidden, top_grads = self._forward(weights, params, batch)
        logit_grads = self._logit_grads.empty(len(batch))
        self._kernels.deepfm.head(
            *(top_grads, weights["deep1.bias"], weights["head"], logits, batch.labels),
            *(logit_grads, grads["deep1.bias"], grads["head"], grads["bias"]),
        )
        xp.matmul(logit_grads, features, out=grads["linear"])
        xp.matmul(hidden.T, top_grads, out=grads["deep1.weight"])
        upstream = self._upstream.empty(*hidden.shape)
        xp.matmul(top_grads, weights["deep1.weight"].T, out=upstream)
        self._kernels.relu_backward(hidden, upstream)
        xp.matmul(self._deep.ones(len(batch)), upstream, out=grads["deep0.bias"])
        xp.matmul(features.T, upstream, out=grads["deep0.weight"][self._embedded :])
        layer_grads = grads["deep0.weight"][: self._embedded]
        row_grads = self._slots.blank_grads(params, batch)
        self._first.backward(upstream, logit_grads, layer_grads, *self._slots.columns(row_grads))
        loss = LogLoss(logits, batch.labels, self._backend)
        return loss, {"dense": self._dense_grads, TABLE: row_grads}

    def _forward(
        self, weights: dict[str, Array], params: Params, batch: Batch
    ) -> tuple[Array, ...]:
        """The logits without the perceptron's term, the features, the first layer's outputs, and
        the second's products."""
        xp, samples, layer = self._xp, len(batch), weights["deep0.weight"]
        features = self._features.empty(samples, self._slots.features)
        self._slots.fill_features(params, batch, features)
        logits = xp.matmul(features, weights["linear"], out=self._logits.empty(samples))
        logits += weights["bias"]
        hidden = self._hidden.empty(samples, HIDDEN)
        xp.matmul(features, layer[self._embedded :], out=hidden)
        values, inverse = params.rows[TABLE]
        rows = *self._slots.columns(values), (inverse, batch.offsets, batch.values)
        self._first.forward(*rows, layer[: self._embedded], weights["deep0.bias"], hidden, logits)
        tops = xp.matmul(hidden, weights["deep1.weight"], out=self._tops.empty(samples, TOP))
        return logits, features, hidden, tops
