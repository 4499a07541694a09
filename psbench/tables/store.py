"""The tables that one process holds, read and updated in place."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from psbench.tables.admission import sparse_table
from psbench.tables.backend import Backend, Buffer
from psbench.tables.dense import DenseTable
from psbench.tables.keys import Deduplicator, Merger
from psbench.tables.optimizers import Step
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import NO_PULL, ByPull, Contents, PaddedRows, Params, Push, Rows, TableSpec
from psbench_kernels import Array
from psbench_kernels.buffers import Padded, unpacked


class Reader:
    """One pull's view of a sparse table. It keeps row numbers from a read for the update."""

    def __init__(self, table: SparseTable, backend: Backend) -> None:
        self.table, self._backend = table, backend
        self._numbers, self._values = Buffer(backend, np.int64), Buffer(backend, table.spec.dtype)
        self.numbers = self._numbers.empty(0)
        self._real: Array | Padded = self.numbers

    def locate(self, keys: Array | Padded, create: bool = True) -> None:
        """Padded keys are always created."""
        keys, count = unpacked(keys)
        self.numbers = self._numbers.empty(len(keys))
        self._real = self.numbers if count is None else Padded(self.numbers, count)
        if create:
            self.table.find_or_insert(keys, self.numbers, count)
        else:
            self.table.find(keys, self.numbers)

    def read(self, keys: Array, create: bool) -> Array:
        with self._backend.graph():
            self.locate(keys, create)
            return self.located()

    def located(self) -> Array:
        """The present weights of the rows that it last located."""
        values = self._values.empty(len(self.numbers), self.table.spec.width)
        self.table.read(self._real, values)
        return values

    def update(self, grads: Array, scale: float, step: Step) -> None:
        self.table.update(self._real, grads, scale, step)

    def update_keys(self, keys: Array, grads: Array, step: Step) -> None:
        with self._backend.graph():
            self.locate(keys)
            self.update(grads, 1.0, step)

    def add(self, changes: Array) -> None:
        self.table.add(self.numbers, changes)


class Dealt:
    """One pull of a table that lies elsewhere: its keys by shard, and room for their rows."""

    keys: Array  # distinct
    sizes: Array  # of each shard's part of the keys and rows
    rows: Rows

    def __init__(self, spec: TableSpec, backend: Backend) -> None:
        self._width, self._values = spec.width, Buffer(backend, spec.dtype)
        self._deduplicator = Deduplicator(backend)

    def deal(self, keys: Array, shards: int) -> Self:
        self.keys, inverse, self.sizes = self._deduplicator.by_shard(keys, shards)
        self.rows = Rows(self._values.empty(len(self.keys), self._width), inverse)
        return self


def readers_of(tables: Mapping[str, SparseTable], backend: Backend) -> ByPull[Reader]:
    return ByPull(lambda name: Reader(tables[name], backend))


class Store:
    def __init__(
        self,
        tables: Iterable[DenseTable | SparseTable],
        backend: Backend,
        updates: Array | None = None,
    ) -> None:
        """`updates[0]` (int64, on the host) counts the steps applied; processes may share it."""
        self.updates = np.zeros(1, np.int64) if updates is None else updates
        self.rewrites = 0  # how often rows were set from outside
        self.tables = {table.spec.name: table for table in tables}
        self.dense = {name: t for name, t in self.tables.items() if isinstance(t, DenseTable)}
        self.sparse = {name: t for name, t in self.tables.items() if isinstance(t, SparseTable)}
        self.backend = backend
        self.readers = readers_of(self.sparse, backend)
        self._deduplicators = ByPull(lambda name: Deduplicator(backend))

    @classmethod
    def private(cls, specs: Iterable[TableSpec], backend: Backend) -> "Store":
        """Whole tables in this process's own memory."""
        return cls([(sparse_table if s.sparse else DenseTable)(s, backend) for s in specs], backend)

    def set_dense(self, weights: Mapping[str, Array]) -> None:
        for name, table in self.dense.items():
            table.weights[:] = self.backend.to_device(weights[name].astype(table.spec.dtype))

    def dense_weights(self) -> dict[str, Array]:
        return {name: table.weights for name, table in self.dense.items()}

    def pull(self, keys: Mapping[str, Array], create: bool, pull: int = 0) -> Params:
        """The rows last until the next pull with this id.

        Within a graph, a wait for their count would cut it in two. There the distinct keys, their
        rows and so their gradients are padded, with anything.
        """
        params, pads = Params(self.dense_weights(), {}, {}), create and self.backend.in_graph()
        for name, wanted in keys.items():
            deduplicator, reader = self._deduplicators[name, pull], self.readers[name, pull]
            distinct, inverse = (deduplicator.padded if pads else deduplicator.distinct)(wanted)
            reader.locate(distinct, create)
            params.keys[name], count = unpacked(distinct)
            rows = reader.located(), inverse
            params.rows[name] = Rows(*rows) if count is None else PaddedRows.of(*rows, count)
        return params

    def next_step(
        self, samples: int, lr_scale: float, hyperparameters: tuple[float, ...] = ()
    ) -> Step:
        self.updates[0] += 1
        return Step(int(self.updates[0]), samples, lr_scale, hyperparameters)

    def update(self, grads: Mapping[str, Array], step: Step, pulls: Mapping[str, int] = {}) -> None:
        """Apply gradients to dense tables, and to the rows of the pulls that they belong to."""
        with self.backend.graph():
            for name, grad in grads.items():
                target = self.dense.get(name) or self.readers[name, pulls.get(name, 0)]
                target.update(grad, 1.0, step)

    def apply_mean(self, pushes: Sequence[tuple[Push, Mapping[str, Array]]]) -> None:
        """One update from pushes, weighted by samples. Each comes with its rows' keys."""
        first, _ = max(pushes, key=lambda pair: pair[0].samples > 0)
        samples = sum(push.samples for push, _ in pushes)
        step = self.next_step(samples, first.lr_scale, first.hyperparameters)
        for name, table in self.tables.items():
            parts = [(push, keys) for push, keys in pushes if name in push.grads]
            grads = [push.grads[name].astype(table.spec.dtype, copy=False) for push, _ in parts]
            weights = [push.samples / step.samples for push, _ in parts]
            if parts and isinstance(table, DenseTable):
                table.update(
                    np.sum([g * w for g, w in zip(grads, weights, strict=True)], 0), 1.0, step
                )
            elif parts:
                keys = np.concatenate([keys[name] for _, keys in parts])
                merged = Merger(table.spec, self.backend).merge(keys, grads, weights)
                self.readers[name, NO_PULL].update_keys(*merged, step)

    def is_finite(self) -> bool:
        return all(table.is_finite() for table in self.tables.values())

    def contents(self) -> dict[str, Contents]:
        return {name: table.contents() for name, table in self.tables.items()}


@dataclass(frozen=True)
class Holding:
    """A rank's part of the model. Between flushes it may be out of date."""

    store: Store
    # The tables that are split: which shard this is, and of how many. Sparse keys are dealt by
    # `split_by_shard`, dense weights by `even_slices`. Other tables are whole here.
    shards: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    # Whether the node's ranks all see this one store, so that only one of them may change it.
    shared: bool = False
