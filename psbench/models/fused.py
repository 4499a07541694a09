"""DeepFM on the CPU's fused kernels, for batches whose bags hold at most one key."""

import numpy as np

from psbench.data.batch import Batch
from psbench.models.additive import Additive
from psbench.models.perceptron import Perceptron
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
        self, example: Batch, backend: Backend, dtype: str, ctr: Ctr | None, width: int, top: int
    ) -> None:
        hidden = deepfm.HIDDEN, top
        super().__init__(
            example, backend, dtype, ctr, width=width, linear=True, pairs=True, hidden=hidden
        )
        self._lanes = (0,) * width
        self._upper = Perceptron("deep", hidden, backend, dtype, first=1)
        self._hidden, self._transposed, self._wide, self._aligned = (
            Buffer(backend, dtype) for _ in range(4)
        )
        self._latest, self._links = (
            Buffer(backend, np.int32),
            np.empty((3, deepfm.TILE + 1), np.int32),
        )
        self._block = Buffer(backend, dtype).zeros(deepfm.BLOCK, deepfm.HIDDEN)
        self._narrow = Buffer(backend, dtype).zeros(2 * deepfm.BLOCK, width)

    def logits(self, params: Params, batch: Batch) -> Array:
        if not _suits(batch):
            return super().logits(params, batch)
        return self._forward(self._layout.views(params.dense["dense"]), params, batch)[0]

    def gradients(self, params: Params, batch: Batch) -> tuple[Array, dict[str, Array]]:
        if not _suits(batch):
            return super().gradients(params, batch)
        weights, grads = self._layout.views(params.dense["dense"]), self._named_grads
        logits, features, hidden = self._forward(weights, params, batch)
        loss, logit_grads = self._loss(logits, batch.labels)
        upstream = self._head_backward(weights, features, logit_grads)
        upstream = self._upper.backward(weights, upstream, grads, deepfm.HIDDEN)
        self._kernels.relu_backward(hidden, upstream)
        np.matmul(self._upper.ones(len(batch)), upstream, out=grads["deep0.bias"])
        np.matmul(features.T, upstream, out=grads["deep0.weight"][self._embedded :])

        layer, layer_grads = self._by_slot(weights), self._by_slot(grads)
        transposed = self._transposed.empty(*layer.mT.shape)
        transposed[:], layer_grads[:] = layer.mT, 0
        values, inverse = params.rows[TABLE]
        rows, _ = self._slots.columns(values)
        row_grads = self._slots.blank_grads(params, batch)
        deepfm.backward(
            *(self._lanes, rows, inverse, batch.offsets, transposed),
            *(upstream, self._sums.empty(len(batch), self._width), logit_grads),
            *(self._latest.empty(len(rows)), self._links, self._block, self._narrow),
            *(layer_grads, *self._slots.columns(row_grads)),
        )
        return loss, {"dense": self._dense_grads, TABLE: row_grads}

    def _forward(
        self, weights: dict[str, Array], params: Params, batch: Batch
    ) -> tuple[Array, Array, Array]:
        samples, features = len(batch), self._wide.empty(len(batch), self._slots.features)
        self._slots.fill_features(params, batch, features)
        logits = np.matmul(features, weights["linear"], out=self._logits.empty(samples))
        logits += weights["bias"]
        hidden = self._hidden.empty(samples, deepfm.HIDDEN)
        np.matmul(features, weights["deep0.weight"][self._embedded :], out=hidden)
        values, inverse = params.rows[TABLE]
        rows, linear = self._slots.columns(values)
        latest, sums = self._latest.empty(len(rows)), self._sums.zeros(samples, self._width)
        latest.fill(-1)
        layer = self._aligned.empty(self._slots.count, self._width, deepfm.HIDDEN)
        layer[:] = self._by_slot(weights)
        deepfm.forward(
            *(self._lanes, rows, linear, inverse, batch.offsets, layer),
            *(latest, self._links, hidden, sums, logits),
        )
        self._kernels.bias_relu(hidden, weights["deep0.bias"])
        self._top = self._upper.forward(weights, hidden)
        logits += np.matmul(self._top, weights["head"], out=self._term.empty(samples))
        return logits, features, hidden

    def _by_slot(self, named: dict[str, Array]) -> Array:
        return named["deep0.weight"][: self._embedded].reshape(-1, self._width, deepfm.HIDDEN)


def _suits(batch: Batch) -> bool:
    if batch.values is not None or len(batch.keys) > len(batch) * batch.slots:
        return False
    return batch.offsets is None or np.diff(batch.offsets).max(initial=0) <= 1
