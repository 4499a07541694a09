"""A built-in model on a GPU, whose gradient is captured once and then replayed without Python.

A capture freezes addresses and lengths. So the batch is copied to a fixed place, lengths that vary
are rounded up and read on the device, and all else that a capture froze is part of its name.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from psbench.data.batch import Batch
from psbench.models.base import Design, Model
from psbench.models.slots import TABLE
from psbench.tables.backend import Buffer
from psbench.tables.spec import PaddedRows, Params, Rows
from psbench_kernels import Array
from psbench_kernels.cuda import device, graphs, padding

_MOST_KEPT = 32


class Replayed(Model):
    only_launches = True

    def __init__(self, model: Model, design: Design) -> None:
        self._model, backend = model, design.backend
        self.tables = model.tables
        self._labels, self._dense, self._values, self._weights = (
            Buffer(backend, np.float32) for _ in range(4)
        )
        self._offsets, self._count = Buffer(backend, np.int64), backend.xp.empty(1, np.int64)
        self._known: dict[Any, tuple[graphs.Recording, Any, dict[str, Array]]] = {}

    def initial_weights(self, seed: int) -> dict[str, Array]:
        return self._model.initial_weights(seed)

    def keys(self, batch: Batch) -> dict[str, Array]:
        return self._model.keys(batch)

    def logits(self, params: Params, batch: Batch) -> Array:
        growths = Buffer.growths
        with graphs.suspended():
            logits = self._model.logits(params, batch)
        self._forget_if_grown(growths)
        return logits

    def gradients(self, params: Params, batch: Batch) -> tuple[Any, dict[str, Array]]:
        queue, rows, growths = graphs.this_thread.queue, params.rows.get(TABLE), Buffer.growths
        length, occurrences = len(rows.values) if rows else 0, len(batch.keys)
        steady = isinstance(rows, PaddedRows) and batch.offsets is None  # of the batch's length
        room = length if steady else _rounded(length)
        if batch.offsets is not None:
            occurrences = _rounded(occurrences)
        count = rows.count_on_device if isinstance(rows, PaddedRows) else self._count
        frozen: list[Any] = []
        for array in (params.dense["dense"], count, *(rows or ())):
            frozen += device.address(array), array.strides
        name = (
            *(len(batch), room, occurrences, batch.offsets is None, batch.values is None),
            *(batch.weights is None, *frozen),
        )

        def work() -> tuple[Any, dict[str, Array]]:
            own: dict[str, Rows] = {}
            if rows:
                values, inverse = map(device.widened, rows, (room, occurrences))
                own[TABLE] = PaddedRows.of(values, inverse, count)
            keys = batch.keys[:0]  # the rows stand for them
            return self._model.gradients(
                Params(params.dense, own, {}), replace(batch, keys=keys, **staged)
            )

        with queue:
            staged = self._stage(batch, length, occurrences)
            self._forget_if_grown(growths)
            if name in self._known:
                queue.replay(self._known[name][0], work)
            else:
                with graphs.suspended():  # buffers grow, and kernels compile
                    results = work()
                self._forget_if_grown(growths)
                if len(self._known) == _MOST_KEPT:
                    del self._known[next(iter(self._known))]
                self._known[name] = graphs.Recording(), *results
        _, loss, grads = self._known[name]
        return loss, grads | {TABLE: grads[TABLE][:length]} if length < room else dict(grads)

    def _stage(self, batch: Batch, rows: int, occurrences: int) -> dict[str, Any]:
        labels, dense = self._labels.empty(len(batch)), self._dense.empty(*batch.dense.shape)
        padding.stage(batch.labels, batch.dense, rows, (labels, dense, self._count))
        staged = {"labels": labels, "dense": dense}
        if batch.offsets is not None:
            staged["offsets"] = self._offsets.empty(len(batch.offsets))
            padding.copy(batch.offsets, staged["offsets"])
        if batch.values is not None:
            staged["values"] = self._values.empty(occurrences)
            padding.copy(batch.values, staged["values"])
        if batch.weights is not None:
            staged["weights"] = self._weights.empty(len(batch))
            padding.copy(batch.weights, staged["weights"])
        return staged

    def _forget_if_grown(self, growths: int) -> None:
        """A buffer that grows moves."""
        if Buffer.growths != growths:
            self._known.clear()


def _rounded(length: int) -> int:
    """Up, by a quarter at most."""
    unit = 1 << max(length.bit_length() - 3, 0)
    return -(-length // unit) * unit
