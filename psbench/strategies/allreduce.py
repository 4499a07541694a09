"""Every worker holds the whole model, and all apply the same mean gradient at each step.

Dense gradients are allreduced. Sparse ones take the two halves of an allreduce by key: each key's
gradients go to one worker, which sums them and sends the sum to all. So a key is merged once, and
the bytes follow the distinct keys, however many workers share them.
"""

from collections.abc import Mapping

import numpy as np

from psbench.cluster.transport import Transport
from psbench.strategies.base import Job, Strategy
from psbench.strategies.owners import Inbox, deliver
from psbench.tables.backend import Backend, Buffer
from psbench.tables.keys import Deduplicator, Merger, slices
from psbench.tables.optimizers import Step
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import Params, Rows
from psbench.tables.store import Holding, Reader, Store
from psbench_kernels import Array

_ABSENT = -1


class ReplicatedRows:
    """One sparse table, whole on every worker."""

    def __init__(self, table: SparseTable, backend: Backend, transport: Transport) -> None:
        self._transport, self._reader = transport, Reader(table, backend)
        self._deduplicator, self._merger = Deduplicator(backend), Merger(table.spec, backend)
        self._keys_inbox = Inbox(backend, transport, np.uint64)
        self._grads_inbox = Inbox(backend, transport, table.spec.dtype)
        self._no_grads = backend.xp.empty((0, table.spec.width), table.spec.dtype)
        self._keys = backend.xp.empty(0, np.uint64)
        self.parts = slices([0] * transport.size)  # each owner's share of the last pull

    def pull(self, keys: Array, train: bool) -> Rows:
        self._keys, inverse, self.parts = self._deduplicator.by_shard(keys, self._transport.size)
        return Rows(self._reader.read(self._keys, create=train), inverse)

    def reduce(
        self, grads: Array | None, counts: list[int], weights: list[float]
    ) -> tuple[Array, Array]:
        """All workers' keys, and the weighted sums of their gradients."""
        workers = self._transport.size
        grads, parts = (
            (self._no_grads, slices([0] * workers)) if grads is None else (grads, self.parts)
        )
        keys, grads = self._swap([self._keys[p] for p in parts], [grads[p] for p in parts], counts)
        keys, grads = self._merger.merge(keys, [grads[p] for p in slices(counts)], weights)
        counts = self._transport.swap_counts(np.full((workers, 1), len(keys))).ravel().tolist()
        return self._swap([keys] * workers, [grads] * workers, counts)

    def apply(self, keys: Array, grads: Array, step: Step) -> None:
        self._reader.locate(keys)
        self._reader.update(grads, 1.0, step)

    def _swap(
        self, keys: list[Array], grads: list[Array], counts: list[int]
    ) -> tuple[Array, Array]:
        incoming = self._keys_inbox.prepare(keys, counts), self._grads_inbox.prepare(grads, counts)
        deliver(self._transport, self._keys_inbox, self._grads_inbox)
        return incoming


class Allreduce(Strategy):
    synchronous = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._transport = Transport(self.workers, job.meter)
        self._store = Store.private(job.tables, job.backend)
        if self.workers.rank == 0:
            self._store.set_dense(job.initial)
        for table in self._store.dense.values():
            self._transport.broadcast(table.weights)
        self.holding = Holding(self._store)
        self._rows = {
            name: ReplicatedRows(table, job.backend, self._transport)
            for name, table in self._store.sparse.items()
        }
        self._zeros = {
            name: Buffer(job.backend, t.spec.dtype) for name, t in self._store.dense.items()
        }

    def pull(self, keys: Mapping[str, Array], train: bool = True) -> Params:
        rows = {name: self._rows[name].pull(wanted, train) for name, wanted in keys.items()}
        return Params(self._store.dense_weights(), rows)

    def commit(self, grads: Mapping[str, Array], samples: int) -> None:
        self._step(grads if samples else {}, samples)

    def flush(self) -> None:
        super().flush()
        while self._step({}, _ABSENT):  # join the steps of workers that still have data
            pass

    def _step(self, grads: Mapping[str, Array], samples: int) -> bool:
        """Returns whether any worker had a step to make."""
        self.meter.switch("wait")
        announced = np.full((self.workers.size, 1 + len(self._store.tables)), _ABSENT)
        announced[:, 0] = samples
        for column, name in enumerate(self._store.tables, start=1):
            if name in grads:
                parts = self._rows[name].parts if name in self._rows else [slice(0, 0)]
                announced[:, column] = [part.stop - part.start for part in parts]
        everyones_samples, *everyones_counts = self._transport.swap_counts(announced).T.tolist()
        pushes = sum(count != _ABSENT for count in everyones_samples)
        if not pushes:
            return False
        sizes = [max(count, 0) for count in everyones_samples]
        step = self._store.next_step(sum(sizes), self.lr_scale)
        for name, counts in zip(self._store.tables, everyones_counts, strict=True):
            if max(counts) == _ABSENT:
                continue
            self.meter.switch("push")
            if name in self._rows:
                weights = [size / sum(sizes) for size in sizes]
                counts = [max(count, 0) for count in counts]
                merged = self._rows[name].reduce(grads.get(name), counts, weights)
                self.meter.switch("update")
                self._rows[name].apply(*merged, step)
            else:
                self._step_dense(name, grads.get(name), sizes, step)
        self.meter.applied(pushes)
        return True

    def _step_dense(self, name: str, grads: Array | None, sizes: list[int], step: Step) -> None:
        table = self._store.dense[name]
        if grads is None:
            grads = self._zeros[name].zeros(len(table.weights))
        elif sizes[self.workers.rank] != max(sizes):  # equal batches need no pass of their own
            grads *= sizes[self.workers.rank] / max(sizes)
        self._transport.allreduce(grads)
        self.meter.switch("update")
        table.update(grads, max(sizes) / sum(sizes), step)
