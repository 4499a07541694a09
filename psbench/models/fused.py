"""DeepFM on the CPU's fused kernels, for batches whose bags hold at most one key."""

import numpy as np

from psbench.data.batch import Batch
from psbench.models.additive import Additive
from psbench.models.slots import TABLE
from psbench.tables.backend import Backend, Buffer
from psbench.tables.ctr import Ctr
from psbench.tables.spec import Params
from psbench_kernels import Array
from psbench_kernels.cpu import deepfm


class FusedDeepFm(Additive):
    """The same weights and results as its base, to which it leaves other batches."""

    most_width = deepfm.MOST_WIDTH

    def __init__(
        self, example: Batch, backend: Backend, dtype: str, ctr: Ctr | None, width: int
    ) -> None:
        hidden = deepfm.HIDDEN, deepfm.TOP
        super().__init__(
            example, backend, dtype, ctr, width=width, linear=True, pairs=True, hidden=hidden
        )
        self._lanes, self._latest = (0,) * width, Buffer(backend, np.int32)
        self._links = np.empty((3, deepfm.TILE + 1), np.int32)
        self._block = Buffer(backend, dtype).zeros(deepfm.BLOCK, deepfm.HIDDEN)
        self._block_rows = Buffer(backend, dtype).zeros(2 * deepfm.BLOCK, width)
        self._hidden, self._tops, self._features, self._layer = (
            Buffer(backend, dtype) for _ in range(4)
        )

    def logits(self, params: Params, batch: Batch) -> Array:
        if not _suits(batch):
            return super().logits(params, batch)
        weights = self._layout.views(params.dense["dense"])
        logits, _, _, tops = self._forward(weights, params, batch)
        self._kernels.bias_relu(tops, weights["deep1.bias"])
        logits += np.matmul(tops, weights["head"], out=self._term.empty(len(batch)))
        return logits

    def gradients(self, params: Params, batch: Batch) -> tuple[Array, dict[str, Array]]:
        if not _suits(batch):
            return super().gradients(params, batch)
        assert self._deep is not None
        weights, grads = self._layout.views(params.dense["dense"]), self._named_grads
        logit_grads, features, hidden, top_grads = self._forward(weights, params, batch)
        loss = deepfm.head(
            *(top_grads, weights["deep1.bias"], weights["head"], logit_grads, batch.labels),
            *(grads["deep1.bias"], grads["head"]),
        )
        logit_grads.sum(keepdims=True, out=grads["bias"])
        np.matmul(logit_grads, features, out=grads["linear"])
        np.matmul(hidden.T, top_grads, out=grads["deep1.weight"])
        upstream = self._upstream.empty(*hidden.shape)
        np.matmul(top_grads, weights["deep1.weight"].T, out=upstream)
        self._kernels.relu_backward(hidden, upstream)
        np.matmul(self._deep.ones(len(batch)), upstream, out=grads["deep0.bias"])
        np.matmul(features.T, upstream, out=grads["deep0.weight"][self._embedded :])
        row_grads = self._rows_backward(
            self._by_slot(weights), params, batch, upstream, logit_grads
        )
        return np.asarray(loss), {"dense": self._dense_grads, TABLE: row_grads}

    def _forward(
        self, weights: dict[str, Array], params: Params, batch: Batch
    ) -> tuple[Array, ...]:
        """The logits without the perceptron's term, the features, the first layer's outputs, and
        the second's products."""
        samples, features = len(batch), self._features.empty(len(batch), self._slots.features)
        self._slots.fill_features(params, batch, features)
        logits = np.matmul(features, weights["linear"], out=self._logits.empty(samples))
        logits += weights["bias"]
        hidden = self._hidden.empty(samples, deepfm.HIDDEN)
        np.matmul(features, weights["deep0.weight"][self._embedded :], out=hidden)
        values, inverse = params.rows[TABLE]
        layer = self._layer.empty(self._slots.count, self._width, deepfm.HIDDEN)
        layer[:] = self._by_slot(weights)  # now on whole cache lines
        inputs = *self._slots.columns(values), inverse, batch.offsets, layer
        outputs = hidden, self._sums.zeros(samples, self._width), logits
        (latest := self._latest.empty(len(values))).fill(-1)
        deepfm.forward(self._lanes, *inputs, latest, self._links, *outputs)
        self._kernels.bias_relu(hidden, weights["deep0.bias"])
        tops = np.matmul(hidden, weights["deep1.weight"], out=self._tops.empty(samples, deepfm.TOP))
        return logits, features, hidden, tops

    def _rows_backward(
        self, layer: Array, params: Params, batch: Batch, upstream: Array, logit_grads: Array
    ) -> Array:
        """Returns the rows' gradients, and fills that of their part of the first layer."""
        values, inverse = params.rows[TABLE]
        transposed, row_grads = (
            self._layer.empty(*layer.mT.shape),
            self._slots.blank_grads(params, batch),
        )
        transposed[:] = layer.mT
        inputs = self._slots.columns(values)[0], inverse, batch.offsets, transposed
        above = upstream, self._sums.empty(len(batch), self._width), logit_grads
        scratch = self._latest.empty(len(values)), self._links, self._block, self._block_rows
        (layer_grads := self._by_slot(self._named_grads)).fill(0)
        deepfm.backward(
            self._lanes, *inputs, *above, *scratch, layer_grads, *self._slots.columns(row_grads)
        )
        return row_grads

    def _by_slot(self, named: dict[str, Array]) -> Array:
        return named["deep0.weight"][: self._embedded].reshape(-1, self._width, deepfm.HIDDEN)


def _suits(batch: Batch) -> bool:
    if batch.values is not None or len(batch.keys) > len(batch) * batch.slots:
        return False
    return batch.offsets is None or np.diff(batch.offsets).max(initial=0) <= 1
