"""From a sparse table's rows to what a model sees of them, and gradients back again.

A key's embedding and linear weight share one row, so that a step looks each key up once. A plain
row is (embedding, linear weight), with such a weight for each of many classes. A CTR row is
(show, click, linear weight, embedding).
"""

import math

from psbench.data.batch import Batch
from psbench.models.base import Design
from psbench.tables.spec import Params, TableSpec, counted
from psbench_kernels import Array
from psbench_kernels.ctr_row import CLICK, COUNTS, SHOW, W, X

TABLE = "rows"
_EMBEDDING_SCALE = 0.01


class Slots:
    def __init__(self, design: Design, linear: bool) -> None:
        """CTR rows have a linear weight whatever `linear` says: it is all that a rare key has."""
        example, backend, width, ctr = design.example, design.backend, design.width, design.ctr
        self._backend, self._xp, self._kernels = backend, backend.xp, backend.kernels
        self._outputs = math.prod(design.objective.shape)
        self.count = example.slots
        self.width = width if self.count else 0
        self._ctr = ctr if self.count else None
        self._linear = bool(self.count and (linear or ctr))
        self._cvm = bool(self._ctr and self._ctr.cvm)
        self.features = example.dense.shape[1] + self._cvm * COUNTS * self.count
        self._embedding = slice(X, X + width) if ctr else slice(0, width)
        self._weight = slice(W, X) if ctr else slice(width, width + self._outputs)
        table = TableSpec(
            name=TABLE,
            sparse=True,
            width=X + width if ctr else width + linear * self._outputs,
            init_scale=_EMBEDDING_SCALE if width and not ctr else 0,
            dtype=design.dtype,
            ctr=ctr,
        )
        self.tables = [table] if self.count else []
        self._term, self._counts, self._grads = design.buffers(3)

    def keys(self, batch: Batch) -> dict[str, Array]:
        return {TABLE: batch.keys} if self.count else {}

    def forward(
        self, params: Params, batch: Batch, pooled: Array, features: Array, logits: Array
    ) -> None:
        """Fill `pooled[sample, slot]` and `features`, and add the keys' linear term to `logits`."""
        self.fill_features(params, batch, features)
        if not self.count:
            return
        values, inverse = params.rows[TABLE]
        if self.width:
            bags = inverse, batch.offsets, batch.values
            self._kernels.pool(values[:, self._embedding], *bags, pooled)
        if self._linear:
            term = self._term.empty(len(batch), 1, self._outputs)
            bags = inverse, self._sample_offsets(batch), batch.values
            self._kernels.pool(values[:, self._weight], *bags, term)
            logits += term.reshape(logits.shape)

    def fill_features(self, params: Params, batch: Batch, features: Array) -> None:
        """The batch's own and then, with CVM, two for each slot."""
        features[:, : batch.dense.shape[1]] = batch.dense
        if self._cvm:
            self._count_features(*params.rows[TABLE], batch, features[:, batch.dense.shape[1] :])

    def columns(self, rows: Array) -> tuple[Array, Array]:
        """The embeddings and the linear weights of these rows."""
        return rows[:, self._embedding], rows[:, self._weight]

    def weights(self, rows: Array) -> tuple[Array, int]:
        """Both of `columns` side by side, and where the embedding starts there."""
        return (rows[:, W:], X - W) if self._ctr else (rows, 0)

    def blank_grads(self, params: Params, batch: Batch, overwritten: bool = False) -> Array:
        """Zeros, but for the counts of a CTR row, and for weights that will be `overwritten`."""
        values, inverse = rows = params.rows[TABLE]
        grads = self._grads.empty(*values.shape)
        if self._ctr or not overwritten:
            self._backend.clear(counted(grads, rows))
        if self._ctr:
            self._count_occurrences(inverse, batch, grads)
        return grads

    def backward(
        self, params: Params, batch: Batch, pooled_grads: Array, logit_grads: Array
    ) -> dict[str, Array]:
        if not self.count:
            return {}
        inverse, grads = params.rows[TABLE].inverse, self.blank_grads(params, batch)
        if self.width:
            bags = inverse, batch.offsets, batch.values
            self._kernels.merge(pooled_grads, *bags, 1.0, grads[:, self._embedding])
        if self._linear:
            bags = inverse, self._sample_offsets(batch), batch.values
            by_sample = logit_grads.reshape(len(batch), 1, self._outputs)
            self._kernels.merge(by_sample, *bags, 1.0, grads[:, self._weight])
        return {TABLE: grads}

    def _count_features(self, values: Array, inverse: Array, batch: Batch, out: Array) -> None:
        """ln(show + 1) of each slot, and then ln(click + 1) - ln(show + 1) of each."""
        logs = self._counts.empty(len(batch), self.count, COUNTS)
        # A key's value does not weigh its counts: it may be negative.
        self._kernels.pool(values[:, :COUNTS], inverse, batch.offsets, None, logs)
        logs += 1
        self._xp.log(logs, out=logs)
        out[:, : self.count] = logs[:, :, SHOW]
        self._xp.subtract(logs[:, :, CLICK], logs[:, :, SHOW], out=out[:, self.count :])

    def _count_occurrences(self, inverse: Array, batch: Batch, grads: Array) -> None:
        """In place of a gradient, the counts get each occurrence's (1, label), as a mean."""
        seen = self._counts.empty(len(batch), 1, COUNTS)
        seen[:, 0, SHOW], seen[:, 0, CLICK] = 1, batch.labels
        self._kernels.merge(
            seen, inverse, self._sample_offsets(batch), None, 1.0, grads[:, :COUNTS]
        )
        # Whole numbers add up exactly. A long sum of 1/B would drift by more than a show.
        for counts in (grads[:, SHOW], grads[:, CLICK]):
            counts *= 1 / max(len(batch), 1)

    def _sample_offsets(self, batch: Batch) -> Array | None:
        """Offsets that make one bag of all a sample's keys."""
        return None if batch.offsets is None else batch.offsets[:: self.count]
