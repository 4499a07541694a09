"""Each node keeps the whole sparse table in host memory, dealt among its workers, and only the
rows of the current pass on their devices. So the model may be larger than the GPUs.

Pulls stay inside the node. Gradients merge on the device, then in the node, then across nodes,
and every node applies all of them once a step. Dense gradients are allreduced.
"""

from operator import itemgetter
from typing import ClassVar

import numpy as np

from psbench.cluster.hardware import SHARED_MEMORY
from psbench.cluster.transport import Parts
from psbench.strategies.base import Interval, Job, Pull
from psbench.strategies.base import Stage as PullStage
from psbench.strategies.collectives import NOTHING, Inbox, Operation, Round, counts_from
from psbench.strategies.sharded import Sharded
from psbench.tables.admission import AdmittingTable, sparse_table
from psbench.tables.backend import Backend, Buffer, cpu_backend
from psbench.tables.keys import Deduplicator, Merger, slices
from psbench.tables.optimizers import Step
from psbench.tables.sparse import SparseTable
from psbench.tables.store import Reader
from psbench.traffic import (
    HASH_BYTES,
    KEY_BYTES,
    Amounts,
    Layout,
    Sizes,
    Stage,
    Work,
    all_to_all,
    computing,
    dense_sum,
)
from psbench_kernels import Array


class Heter(Sharded):
    """A pass holds the rows of all open pulls. The first pull outside it begins the next."""

    defaults: ClassVar = {"pass_steps": Interval(help="heter: steps in a pass.", usual=32)}

    def __init__(self, job: Job) -> None:
        assert job.team.workers is not None
        self._nodes = job.team.worker_nodes
        self._node = next(node for node in self._nodes if job.team.workers.rank in node)
        super().__init__(job, owners=self._node, home=cpu_backend())
        self.lookahead = self.options["pass_steps"]
        tables, backend = self.store.sparse.items(), job.backend
        self._passes = {name: PassTable(table, backend) for name, table in tables}
        self._mergers = {name: Merger(table.spec, backend) for name, table in tables}
        sizes = {len(node) for node in self._nodes}
        self._dealers = {size: Deduplicator(backend) for size in sizes}
        self._dealt = {
            (name, size): Buffer(backend, t.spec.dtype) for name, t in tables for size in sizes
        }
        self._pass_inbox, self._pass_keys = Inbox(backend, "uint64"), Deduplicator(backend)
        self._no_keys = backend.xp.empty(0, np.uint64)

    def route(self, pull: Pull) -> None:
        """Put off until it is read, so that a pass's pulls need not all have buffers."""

    def read(self, pull: Pull) -> None:
        super().route(pull)
        if pull.train and pull.keys and pull.stage < PullStage.FOUND:
            pulls = [other for other in self.open_pulls if other.train]
            tables = {name for other in pulls for name in other.keys}
            self.rounds.hold(Operation.PASS, dict.fromkeys(tables, [NOTHING] * self.workers.size))
            for other in pulls:
                other.stage = max(other.stage, PullStage.FOUND)

    def flush(self) -> None:
        super().flush()
        self.meter.switch("update")
        for table in self._passes.values():
            table.write_back()

    def carry_out(self, round_: Round) -> None:
        if round_.operation != Operation.PASS:
            super().carry_out(round_)
            return
        self.meter.switch("pull")
        for name in round_.traffic:
            # Nodes are replicas, so each needs the keys of all. A worker that did not ask for
            # this pass names its keys again, since it may still be using them.
            wanted = [p.keys[name] for p in self.open_pulls if p.train and name in p.keys]
            own = self.backend.xp.concatenate([self._no_keys, *wanted])
            outgoing, _ = self._for_every_node(name, own, None)
            keys, lane = self._pass_inbox.lane(outgoing, counts_from(self.transport, outgoing))
            self.transport.exchange(lane)
            self._passes[name].build(self._pass_keys.distinct(keys)[0])

    def read_owned(self, name: str, keys: Array, train: bool) -> Array:
        return self._passes[name].read(keys) if train else self._passes[name].peek(keys)

    def apply(self, name: str, keys: Array, grads: Array, step: Step) -> None:
        if len(self._nodes) > 1:
            keys, grads, counts = self.routers[name].spread(
                *self._for_every_node(name, keys, grads)
            )
            keys, grads = self._mergers[name].merge_joined(keys, grads, counts, [1.0] * len(counts))
        self.meter.switch("update")
        self._passes[name].update(keys, grads, step)

    def _for_every_node(self, name: str, keys: Array, grads: Array | None) -> tuple[Parts, Parts]:
        """By worker, the distinct keys that it owns in its node, and their gradients if given."""
        dealt = {size: self._dealt_among(size, name, keys, grads) for size in self._dealers}
        all_keys, all_grads, _ = zip(*dealt.values(), strict=True)
        blocks = dict(zip(dealt, slices([len(own) for own in all_keys]), strict=True))
        rows = [NOTHING] * self.workers.size
        for node in self._nodes:
            start = blocks[len(node)].start
            for rank, part in zip(node, dealt[len(node)][2], strict=True):
                rows[rank] = slice(start + part.start, start + part.stop)
        join = self.backend.xp.concatenate if len(dealt) > 1 else itemgetter(0)
        return Parts(join(all_keys), rows), Parts(join(all_grads), rows)

    def _dealt_among(
        self, size: int, name: str, keys: Array, grads: Array | None
    ) -> tuple[Array, Array, list[slice]]:
        if grads is not None and size == len(self._node):
            # The keys that this worker owns have the same place in any node of the same size.
            own = slice(0, len(keys))
            return keys, grads, [own if r == self.workers.rank else NOTHING for r in self._node]
        keys, inverse, parts = self._dealers[size].by_shard(keys, size)
        if grads is None:
            return keys, keys, parts
        dealt = self._dealt[name, size].zeros(*grads.shape)
        self.backend.kernels.merge(
            grads.reshape(len(grads), 1, grads.shape[1]), inverse, None, None, 1.0, dealt
        )
        return keys, dealt, parts

    @staticmethod
    def amounts(sizes: Sizes, at: Layout) -> Amounts:
        local, nodes = at.workers // at.worker_nodes, at.worker_nodes
        own, node, union = sizes.rows(1), sizes.rows(local), sizes.rows(at.workers)
        # A pass's keys go to every node, duplicates and all; here, one step's share of them.
        pass_keys = sizes.occurrences * nodes * HASH_BYTES
        in_node = 2 * (own.key_bytes + 2 * own.weight_bytes) * (local - 1) / local
        merge = node.merge_bytes * nodes / local if nodes > 1 else 0
        update = merge + (union.lookup_bytes + union.held_bytes) / local + sizes.dense_held_bytes
        stages = [
            all_to_all(
                sizes, at, sizes.occurrences * KEY_BYTES / local, arrays=0, touched=pass_keys
            ),
            Stage(
                Work(
                    touched_bytes=own.lookup_bytes + own.merge_bytes,
                    mpi_s=SHARED_MEMORY.of(in_node),
                )
            ),
            computing(sizes),
            dense_sum(sizes, at),
            all_to_all(sizes, at, node.keyed_bytes / local**2, arrays=2 / local),
            Stage(Work(touched_bytes=update)),
        ]
        tables = sizes.all_rows().held_bytes + node.keyed_bytes * nodes
        return Amounts(stages, tables / local + sizes.dense_copy_bytes)


class PassTable:
    """A host table, with the rows of the current pass copied to a device."""

    def __init__(self, home: SparseTable, backend: Backend) -> None:
        self._backend, host = backend, cpu_backend()
        self._home, self._peeker = Reader(home, host), Reader(home, host)
        self._device = sparse_table(home.spec, backend)
        if isinstance(self._device, AdmittingTable) and isinstance(home, AdmittingTable):
            self._device.waiting = home.waiting
        self._built, self._stepper = Reader(self._device, backend), Reader(self._device, backend)
        self._row_width = home.spec.stored_width
        self._host_rows, self._device_rows = (
            Buffer(host, home.spec.dtype),
            Buffer(backend, home.spec.dtype),
        )
        self._changed = False

    def build(self, keys: Array) -> None:
        """End the pass before, and bring these distinct keys' rows to the device, with state."""
        self.write_back()
        if isinstance(home := self._home.table, AdmittingTable):
            keys = self._backend.to_device(home.with_rows(self._backend.to_host(keys)))
        self._home.locate(self._backend.to_host(keys))
        rows = self._host_rows.empty(len(keys), self._row_width)
        self._home.table.read(self._home.numbers, rows)
        self._device.clear()
        self._built.locate(keys)
        self._device.write(self._built.numbers, self._backend.to_device(rows))

    def write_back(self) -> None:
        if self._changed:
            if isinstance(self._device, AdmittingTable):  # the pass has made rows
                self._home.locate(keys := self._device.keys())
                self._built.locate(self._backend.to_device(keys))
            rows = self._device_rows.empty(len(self._built.numbers), self._row_width)
            self._device.read(self._built.numbers, rows)
            self._home.table.write(self._home.numbers, self._backend.to_host(rows))
            self._home.table.updates, self._changed = self._device.updates, False

    def read(self, keys: Array) -> Array:
        """The weights of keys in this pass."""
        return self._stepper.read(keys, create=False)

    def peek(self, keys: Array) -> Array:
        """The weights of any keys, from the host."""
        self.write_back()
        return self._backend.to_device(self._peeker.read(self._backend.to_host(keys), create=False))

    def update(self, keys: Array, grads: Array, step: Step) -> None:
        self._stepper.locate(keys, create=False)
        if not self._changed:  # a checkpoint may have set the count
            self._device.updates = self._home.table.updates
        self._stepper.update(grads, 1.0, step)
        self._changed = True
