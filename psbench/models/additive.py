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
from psbench.data.objectives import BINARY
from psbench.models.base import Design, FlatLayout, Loss, Perceptron, bias_backward, head_backward
from psbench.models.slots import TABLE, Slots
from psbench.tables.spec import Params, TableSpec
from psbench_kernels import Array
from psbench_kernels.reference.deepfm import HIDDEN, TOP


class Additive:
    def __init__(
        self, design: Design, linear: bool = False, pairs: bool = False, hidden: Sequence[int] = ()
    ) -> None:
        backend, dtype, out = design.backend, design.dtype, design.objective.shape
        self._xp, self._kernels, self._objective = backend.xp, backend.kernels, design.objective
        self._slots = Slots(design, linear)
        self._width, features = self._slots.width, self._slots.features
        self._embedded = self._slots.count * self._width
        self._linear, self._pairs = linear, pairs and self._slots.count > 1
        self._deep = None
        shapes: dict[str, tuple[int, ...]] = {}
        if hidden:
            self._deep = Perceptron("deep", [self._embedded + features, *hidden], backend, dtype)
            shapes = self._deep.shapes | {"head": (hidden[-1], *out)}
        if self._pairs and out:
            shapes["pairs"] = (self._width, *out)
        shapes |= {"linear": (features if linear else 0, *out), "bias": out or (1,)}
        self._layout = FlatLayout(shapes)
        self.tables = [TableSpec(name="dense", sparse=False, width=self._layout.size, dtype=dtype)]
        self.tables += self._slots.tables
        self._backend = backend
        self._dense_grads = self._xp.empty(self._layout.size, dtype)
        self._named_grads = self._layout.views(self._dense_grads)
        self._inputs, self._sums, self._term, self._upstream = design.buffers(4)
        self._logits, self._logit_grads = design.buffers(2)

    def initial_weights(self, seed: int) -> dict[str, Array]:
        flat, rng = np.zeros(self._layout.size, np.float32), np.random.default_rng(seed)
        weights = self._layout.views(flat)
        if self._deep:
            self._deep.initialise(weights, rng)
        for head in (weights[name] for name in ("head", "pairs") if name in weights):
            head[:] = rng.uniform(-1, 1, head.shape)
            head /= math.sqrt(len(head))
        return {"dense": flat}

    def keys(self, batch: Batch) -> dict[str, Array]:
        return self._slots.keys(batch)

    def logits(self, params: Params, batch: Batch) -> Array:
        xp, weights, samples = self._xp, self._layout.views(params.dense["dense"]), len(batch)
        shape = samples, *self._objective.shape
        logits, term = self._logits.empty(*shape), self._term.empty(*shape)
        logits[:] = weights["bias"]
        inputs, pooled, features = self._input_views(batch)
        self._slots.forward(params, batch, pooled, features, logits)
        if self._linear:
            logits += xp.matmul(features, weights["linear"], out=term)
        if "pairs" in weights:
            self._pair_sums = (pooled.sum(axis=1) ** 2 - (pooled**2).sum(axis=1)) / 2
            logits += xp.matmul(self._pair_sums, weights["pairs"], out=term)
        elif self._pairs:
            self._kernels.interact(pooled, self._sums.empty(samples, self._width), logits)
        if self._deep:
            self._top = self._deep.forward(weights, inputs)
            logits += xp.matmul(self._top, weights["head"], out=term)
        return logits

    def gradients(self, params: Params, batch: Batch) -> tuple[Loss, dict[str, Array]]:
        xp, weights, samples = self._xp, self._layout.views(params.dense["dense"]), len(batch)
        loss = Loss(self._objective, self.logits(params, batch), batch.labels, self._backend)
        logit_grads = loss.gradient(self._logit_grads)
        _, pooled, features = self._input_views(batch)
        grads = self._named_grads
        bias_backward(logit_grads, grads["bias"])
        if self._linear:
            xp.matmul(features.T, logit_grads, out=grads["linear"])
        if self._deep:
            upstream = self._upstream.empty(*self._top.shape)
            head_backward(xp, self._top, weights["head"], logit_grads, grads["head"], upstream)
            upstream = self._deep.backward(weights, upstream, grads, self._embedded)
            pooled_grads = upstream.reshape(pooled.shape)
        else:
            pooled_grads = self._upstream.zeros(*pooled.shape)
        if "pairs" in weights:
            out = self._sums.empty(samples, self._width)
            head_backward(xp, self._pair_sums, weights["pairs"], logit_grads, grads["pairs"], out)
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


class FusedDeepFm(Additive):
    """The same weights and results as its base, which gets the batches that the kernels refuse."""

    def __init__(self, design: Design) -> None:
        super().__init__(design, linear=True, pairs=True, hidden=(HIDDEN, TOP))
        backend, slots = design.backend, design.example.slots
        self._first = backend.kernels.deepfm.FirstLayer(backend, design.dtype, slots, design.width)
        self._hidden, self._tops, self._top_grads, self._features = design.buffers(4)

    def logits(self, params: Params, batch: Batch) -> Array:
        if not self._first.suits(batch.offsets, batch.values):
            return super().logits(params, batch)
        weights = self._layout.views(params.dense["dense"])
        logits, _, _, tops = self._forward(weights, params, batch)
        self._add_head(weights, tops, logits)
        return logits

    def gradients(self, params: Params, batch: Batch) -> tuple[Loss, dict[str, Array]]:
        if not self._first.suits(batch.offsets, batch.values):
            return super().gradients(params, batch)
        assert self._deep is not None
        xp, weights, grads = self._xp, self._layout.views(params.dense["dense"]), self._named_grads
        logits, features, hidden, top_grads = self._forward(weights, params, batch)
        loss = Loss(self._objective, logits, batch.labels, self._backend)
        if self._objective == BINARY:
            logit_grads = self._logit_grads.empty(len(batch))
            self._kernels.deepfm.head(
                *(top_grads, weights["deep1.bias"], weights["head"], logits, batch.labels),
                *(logit_grads, grads["deep1.bias"], grads["head"], grads["bias"]),
            )
        else:
            tops, top_grads = top_grads, self._top_grads.empty(*top_grads.shape)
            self._add_head(weights, tops, logits)
            bias_backward(logit_grads := loss.gradient(self._logit_grads), grads["bias"])
            head_backward(xp, tops, weights["head"], logit_grads, grads["head"], top_grads)
            self._kernels.relu_backward(tops, top_grads)
            xp.matmul(self._deep.ones(len(batch)), top_grads, out=grads["deep1.bias"])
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
        return loss, {"dense": self._dense_grads, TABLE: row_grads}

    def _add_head(self, weights: dict[str, Array], tops: Array, logits: Array) -> None:
        self._kernels.bias_relu(tops, weights["deep1.bias"])
        logits += self._xp.matmul(tops, weights["head"], out=self._term.empty(len(tops)))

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
