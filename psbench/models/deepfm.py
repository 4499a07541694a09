"""DeepFM on fused kernels. The weights and results are those of the general model, `Additive`."""

import numpy as np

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
_EXAMPLE_SAMPLES = 1024
_SAMPLES_A_ROW = 6  # so many samples of a slot cost as much as one distinct row


class CpuDeepFm(Additive):
    """Its base gets the batches that the kernels refuse."""

    def __init__(self, design: Design) -> None:
        super().__init__(design, linear=True, pairs=True, hidden=(HIDDEN, TOP))
        backend, example = design.backend, design.example
        costs = _slot_costs(example.slice(0, min(len(example), _EXAMPLE_SAMPLES)))
        self._network = backend.kernels.deepfm.Network(backend, design.dtype, costs, design.width)
        [self._features], self._has_counts = design.buffers(1), design.ctr is not None

    def keys(self, batch: Batch) -> dict[str, Array]:
        if self._goes_by_slot(batch):
            return {TABLE: batch.keys.reshape(len(batch), batch.slots).T.ravel()}
        return super().keys(batch)

    def logits(self, params: Params, batch: Batch) -> Array:
        if not self._network.suits(batch.offsets, batch.values):
            return super().logits(params, batch)
        self._forward(params, batch)
        self._network.predict(logits := self._logits.empty(len(batch)))
        return logits

    def gradients(self, params: Params, batch: Batch) -> tuple[Loss, dict[str, Array]]:
        if not self._network.suits(batch.offsets, batch.values):
            return super().gradients(params, batch)
        self._forward(params, batch)
        logits, logit_grads = self._logits.empty(len(batch)), self._logit_grads.empty(len(batch))
        loss, labels = Loss(self._objective, logits, batch, self._backend), None
        if self._objective == BINARY and batch.weights is None:
            labels = batch.labels
        else:
            self._network.predict(logits)
            logit_grads = self._loss_backward(loss)
        row_grads = self._slots.blank_grads(params, batch, overwritten=True)
        outputs = self._dense_grads, *self._slots.columns(row_grads)
        self._network.backward(labels, logits, logit_grads, *outputs)
        return loss, {"dense": self._dense_grads, TABLE: row_grads}

    def _goes_by_slot(self, batch: Batch) -> bool:
        """Keys that are pulled slot after slot have their rows side by side. So the thread that
        reads and updates a share of the rows is the one that computes with them."""
        return (
            batch.offsets is None
            and not self._has_counts
            and self._network.suits(None, batch.values)
        )

    def _forward(self, params: Params, batch: Batch) -> None:
        features = self._features.empty(len(batch), self._slots.features)
        self._slots.fill_features(params, batch, features)
        values, inverse = params.rows[TABLE]
        if self._goes_by_slot(batch):
            inverse = inverse.reshape(batch.slots, len(batch)).T
        bags = inverse, batch.offsets, batch.values
        self._network.forward(*self._slots.columns(values), bags, features, params.dense["dense"])


def _slot_costs(rows: Batch) -> Array:
    bags = np.arange(len(rows) * rows.slots)
    slots = (bags if rows.offsets is None else bags.repeat(np.diff(rows.offsets))) % rows.slots
    firsts = np.unique(rows.keys, return_index=True)[1]
    return np.bincount(slots[firsts], minlength=rows.slots) + 1 + len(rows) // _SAMPLES_A_ROW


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
