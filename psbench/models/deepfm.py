"""DeepFM on fused kernels. The weights and results are those of the general model, `Additive`."""

from psbench.data.batch import Batch
from psbench.data.objectives import BINARY, Number
from psbench.models.additive import Additive
from psbench.models.base import Design, Loss
from psbench.models.slots import TABLE
from psbench.tables.backend import Buffer
from psbench.tables.spec import Params, counted
from psbench_kernels import Array
from psbench_kernels.reference.deepfm import HIDDEN, TOP

_LINE = 8  # values, to which cuBLAS likes a matrix's rows aligned


class CpuDeepFm(Additive):
    """Its base gets the batches that the kernels refuse."""

    def __init__(self, design: Design) -> None:
        super().__init__(design, linear=True, pairs=True, hidden=(HIDDEN, TOP))
        backend, slots = design.backend, design.example.slots
        self._first = backend.kernels.deepfm.FirstLayer(backend, design.dtype, slots, design.width)
        self._hidden, self._tops, self._top_grads, self._features = design.buffers(4)

    def logits(self, params: Params, batch: Batch) -> Array:
        if not self._first.suits(batch.offsets, batch.values):
            return super().logits(params, batch)
        weights = self._views(params.dense["dense"])
        logits, _, _, tops = self._forward(weights, params, batch)
        self._add_head(weights, tops, logits)
        return logits

    def gradients(self, params: Params, batch: Batch) -> tuple[Loss, dict[str, Array]]:
        if not self._first.suits(batch.offsets, batch.values):
            return super().gradients(params, batch)
        assert self._deep is not None
        xp, weights, grads = self._xp, self._views(params.dense["dense"]), self._named_grads
        logits, features, hidden, top_grads = self._forward(weights, params, batch)
        loss = Loss(self._objective, logits, batch, self._backend)
        if self._objective == BINARY and batch.weights is None:
            logit_grads = self._logit_grads.empty(len(batch))
            self._kernels.deepfm.head(
                *(top_grads, weights["deep1.bias"], weights["head"], logits, batch.labels),
                *(logit_grads, grads["deep1.bias"], grads["head"], grads["bias"]),
            )
        else:
            tops = top_grads
            self._add_head(weights, tops, logits)
            logit_grads = self._loss_backward(loss)
            top_grads = self._head_backward(weights, "head", tops, logit_grads, self._top_grads)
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


class GpuDeepFm(Additive):
    def __init__(self, design: Design) -> None:
        super().__init__(design, linear=True, pairs=True, hidden=(HIDDEN, TOP))
        self._hidden, self._features = design.buffers(2)
        self._owners = Buffer(design.backend, "int32")

    def gradients(self, params: Params, batch: Batch) -> tuple[Loss, dict[str, Array]]:
        if batch.weights is not None:
            return super().gradients(params, batch)
        kernels, matmul, slots = self._kernels.deepfm, self._backend.matmul, self._slots
        samples, columns, rows = len(batch), self._embedded + slots.features + 1, params.rows[TABLE]
        # The first layer's bias lies below its weights, so a column of ones brings it in.
        (layer, tail), (layer_grads, tail_grads) = (
            (flat[: columns * HIDDEN].reshape(columns, HIDDEN), flat[columns * HIDDEN :])
            for flat in (params.dense["dense"], self._dense_grads)
        )
        features = batch.dense
        if slots.features > features.shape[1]:
            features = self._features.empty(samples, slots.features)
            slots.fill_features(params, batch, features)
        inputs = self._inputs.empty(samples, columns + -columns % _LINE)[:, :columns]
        hidden, sums = self._hidden.empty(samples, HIDDEN), self._sums.empty(samples, self._width)
        logits, logit_grads = self._logits.empty(samples), self._logit_grads.empty(samples)
        owners, input_grads = (
            self._owners.empty(len(rows.values)),
            self._upstream.empty(samples, self._embedded),
        )
        bags, objective = (rows.inverse, batch.offsets, batch.values), self._objective
        unit = (objective.mean, objective.deviation) if isinstance(objective, Number) else None
        row_grads = slots.blank_grads(params, batch, overwritten=True)
        (weights, first), (out, _) = slots.weights(rows.values), slots.weights(row_grads)

        written = inputs, sums, logits, owners, tail_grads
        kernels.look_up(counted(weights, rows), first, bags, features, tail, *written)
        matmul(inputs, layer, out=hidden)
        kernels.upper(hidden, features, tail, batch.labels, unit, logits, logit_grads, tail_grads)
        matmul(inputs.T, hidden, out=layer_grads)
        matmul(hidden, layer[: self._embedded].T, out=input_grads)
        sources = input_grads, inputs, sums, logit_grads, weights
        kernels.merge(*sources, first, bags, owners, counted(out, rows))
        loss = Loss(objective, logits, batch, self._backend)
        return loss, {"dense": self._dense_grads, TABLE: row_grads}
