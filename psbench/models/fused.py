"""DeepFM on a backend's fused kernels."""

from psbench.data.batch import Batch
from psbench.models.additive import Additive
from psbench.models.base import LogLoss
from psbench.models.slots import TABLE
from psbench.tables.backend import Backend, Buffer
from psbench.tables.ctr import Ctr
from psbench.tables.spec import Params
from psbench_kernels import Array
from psbench_kernels.reference.deepfm import HIDDEN, TOP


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
