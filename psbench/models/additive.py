"""Models whose logit is a sum of up to three terms.

- linear: a weight for each key and each dense feature.
- pairs: the dot products of all pairs of slots, each slot being the sum of its keys' embeddings.
- deep: a perceptron over the slots' embeddings and the dense features.

A key's embedding and linear weight share one row, so that a step looks each key up once.
"""

import math
from collections.abc import Sequence

import numpy as np

from psbench.data.batch import Batch
from psbench.models.base import FlatLayout
from psbench.models.loss import LogLoss
from psbench.models.perceptron import Perceptron
from psbench.tables.backend import Backend, Buffer
from psbench.tables.spec import Params, TableSpec
from psbench_kernels import Array

_EMBEDDING_SCALE = 0.01


class Additive:
    def __init__(
        self,
        example: Batch,
        backend: Backend,
        dtype: str,
        *,
        width: int = 0,
        linear: bool = False,
        pairs: bool = False,
        hidden: Sequence[int] = (),
    ) -> None:
        self._xp, self._kernels = backend.xp, backend.kernels
        self._slots, features = example.slots, example.dense.shape[1]
        self._width = width if self._slots else 0
        self._embedded = self._slots * self._width
        self._linear, self._pairs = linear, pairs and self._slots > 1
        self._deep = None
        shapes: dict[str, tuple[int, ...]] = {}
        if hidden:
            self._deep = Perceptron("deep", [self._embedded + features, *hidden], backend, dtype)
            shapes = self._deep.shapes | {"head": (hidden[-1],)}
        self._layout = FlatLayout(shapes | {"linear": (features if linear else 0,), "bias": (1,)})
        self.tables = [TableSpec(name="dense", sparse=False, width=self._layout.size, dtype=dtype)]
        if self._slots:
            scale = _EMBEDDING_SCALE if width else 0
            self.tables.append(
                TableSpec(
                    name="rows", sparse=True, width=width + linear, init_scale=scale, dtype=dtype
                )
            )
        self._loss = LogLoss(backend, dtype)
        self._dense_grads = self._xp.empty(self._layout.size, dtype)
        self._named_grads = self._layout.views(self._dense_grads)
        self._inputs, self._sums, self._logits, self._term, self._upstream, self._row_grads = (
            Buffer(backend, dtype) for _ in range(6)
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
        return {"rows": batch.keys} if self._slots else {}

    def logits(self, params: Params, batch: Batch) -> Array:
        xp, weights, samples = self._xp, self._layout.views(params.dense["dense"]), len(batch)
        logits, term = self._logits.empty(samples), self._term.empty(samples)
        logits[:] = weights["bias"]
        inputs, pooled, features = self._input_views(batch)
        features[:] = batch.dense
        if self._width:
            values, inverse = params.rows["rows"]
            self._kernels.pool(
                values[:, : self._width], inverse, batch.offsets, batch.values, pooled
            )
        if self._linear and self._slots:
            values, inverse = params.rows["rows"]
            bags = inverse, self._sample_offsets(batch), batch.values
            self._kernels.pool(values[:, self._width :], *bags, term.reshape(samples, 1, 1))
            logits += term
        if self._linear:
            logits += xp.matmul(features, weights["linear"], out=term)
        if self._pairs:
            self._kernels.interact(pooled, self._sums.empty(samples, self._width), logits)
        if self._deep:
            self._top = self._deep.forward(weights, inputs)
            logits += xp.matmul(self._top, weights["head"], out=term)
        return logits

    def gradients(self, params: Params, batch: Batch) -> tuple[Array, dict[str, Array]]:
        xp, weights, samples = self._xp, self._layout.views(params.dense["dense"]), len(batch)
        loss, logit_grads = self._loss(self.logits(params, batch), batch.labels)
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
        if not self._slots:
            return loss, {"dense": self._dense_grads}

        values, inverse = params.rows["rows"]
        row_grads = self._row_grads.zeros(*values.shape)
        if self._width:
            bags = inverse, batch.offsets, batch.values
            self._kernels.merge(pooled_grads, *bags, 1.0, row_grads[:, : self._width])
        if self._linear:
            bags = inverse, self._sample_offsets(batch), batch.values
            by_sample = logit_grads.reshape(samples, 1, 1)
            self._kernels.merge(by_sample, *bags, 1.0, row_grads[:, self._width :])
        return loss, {"dense": self._dense_grads, "rows": row_grads}

    def _input_views(self, batch: Batch) -> tuple[Array, Array, Array]:
        """The perceptron's input, and its two parts: the slots' embeddings and the features."""
        inputs = self._inputs.empty(len(batch), self._embedded + batch.dense.shape[1])
        pooled = inputs[:, : self._embedded].reshape(len(batch), self._slots, self._width)
        return inputs, pooled, inputs[:, self._embedded :]

    def _sample_offsets(self, batch: Batch) -> Array | None:
        """Offsets that make one bag of all a sample's keys."""
        return None if batch.offsets is None else batch.offsets[:: self._slots]
