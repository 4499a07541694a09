"""Each node keeps the whole sparse table in host memory, dealt among its workers, and only the
rows of the current pass on their devices. So the model may be larger than the GPUs.

Pulls stay inside the node. Gradients merge on the device, then in the node, then across nodes,
and every node applies all of them once a step. Dense gradients are allreduced.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter
from typing import ClassVar

import numpy as np

from psbench.cluster.transport import Parts
from psbench.strategies.base import Interval, Job, Pull, Stage
from psbench.strategies.collectives import Inbox, Operation, Round, counts_from
from psbench.strategies.sharded import Sharded
from psbench.tables.admission import AdmittingTable, sparse_table
from psbench.tables.backend import Backend, Buffer, cpu_backend
from psbench.tables.keys import Deduplicator, Merger
from psbench.tables.optimizers import Step
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import Push
from psbench.tables.store import Reader
from psbench_kernels import Array


class Heter(Sharded):
    """A pass holds the rows of all open pulls. The first pull outside it begins the next."""

    defaults: ClassVar = {"pass_steps": Interval(help="heter: steps in a pass.", usual=32)}

    def __init__(self, job: Job) -> None:
        assert job.team.workers is not None
        self._nodes = job.team.worker_nodes
        self._node = next(node for node in self._nodes if job.team.workers.rank in node)
        super().__init__(job, owners=self._node, home=job.devices.host)
        self.lookahead, self.ahead = self.options["pass_steps"], Stage.OPENED
        tables, backend = self.store.sparse.items(), job.backend
        self._passes = {name: PassTable(table, backend) for name, table in tables}
        self._across = {name: Merger(table.spec, backend) for name, table in tables}
        self._asked: dict[str, Array] = {}  # keys, since a new pass would renumber the rows
        sizes = sorted({len(node) for node in self._nodes})
        # Keys are dealt once for each size of node, end to end. Each worker gets one such block.
        firsts = dict(zip(sizes, accumulate(sizes, initial=0), strict=False))
        blocks = {r: firsts[len(node)] + at for node in self._nodes for at, r in enumerate(node)}
        self._blocks = np.array([blocks[rank] for rank in range(self.workers.size)])
        self._dealers = {size: Deduplicator(backend) for size in sizes}
        self._dealt = {
            (name, size): Buffer(backend, t.spec.dtype) for name, t in tables for size in sizes
        }
        self._pass_inbox, self._pass_keys = Inbox(backend, "uint64"), Deduplicator(backend)
        self._no_keys = backend.xp.empty(0, np.uint64)

    def route(self, pull: Pull) -> None:
        """Put off until it is due, so that a pass's pulls need not all have buffers."""

    def read(self, pull: Pull) -> None:
        if pull.state is None:
            super().route(pull)
        if pull.train and pull.keys and pull.stage < Stage.FOUND:
            pulls = [other for other in self.open_pulls if other.train]
            tables = {name for other in pulls for name in other.keys}
            self.rounds.hold(Operation.PASS, dict.fromkeys(tables, (0, 0)))
            for other in pulls:
                other.stage = max(other.stage, Stage.FOUND)

    def commit(self, push: Push) -> None:
        if pull := self.pull_after(push, Stage.FOUND):
            with self.meter.during("pull"):
                super().route(pull)
        super().commit(push)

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
        for name in round_.pulled:
            # Nodes are replicas, so each needs the keys of all. A worker that did not ask for
            # this pass names its keys again, since it may still be using them.
            wanted = [p.keys[name] for p in self.open_pulls if p.train and name in p.keys]
            own = self.backend.xp.concatenate([self._no_keys, *wanted])
            outgoing, _ = self._for_every_node(name, own, None)
            lane = self._pass_inbox.lane(outgoing, *counts_from(self.transport, [outgoing]))
            self.transport.exchange(lane)
            self._passes[name].build(self._pass_keys.distinct(lane.incoming.array)[0])

    def read_owned(self, name: str, keys: Array, train: bool) -> Array:
        self._asked[name] = keys.copy()
        return self._passes[name].read(keys) if train else self._passes[name].peek(keys)

    def apply(self, name: str, grads: Parts, weights: Sequence[float], step: Step) -> None:
        parts = self.mergers[name].split(grads.array, grads.sizes, weights)
        keys, sums = self.mergers[name].merge(self._asked[name], *parts)
        if len(self._nodes) > 1:
            outgoing = self._for_every_node(name, keys, sums)
            [counts] = counts_from(self.transport, outgoing[:1])
            lanes = self.routers[name].keyed(*outgoing, counts)
            self.transport.exchange(*lanes)
            parts = self._across[name].split(lanes[1].incoming.array, counts, [1.0] * len(counts))
            keys, sums = self._across[name].merge(lanes[0].incoming.array, *parts)
        self.meter.switch("update")
        self._passes[name].update(keys, sums, step)

    def _for_every_node(self, name: str, keys: Array, grads: Array | None) -> tuple[Parts, Parts]:
        """By worker, the distinct keys that it owns in its node, and their gradients if given."""
        dealt = [self._dealt_among(size, name, keys, grads) for size in self._dealers]
        all_keys, all_grads, sizes = zip(*dealt, strict=True)
        join = self.backend.xp.concatenate if len(dealt) > 1 else itemgetter(0)
        blocks = Parts.end_to_end(join(all_keys), np.concatenate(sizes))
        own = blocks.sizes[self._blocks], blocks.starts[self._blocks]
        return Parts(blocks.array, *own), Parts(join(all_grads), *own)

    def _dealt_among(
        self, size: int, name: str, keys: Array, grads: Array | None
    ) -> tuple[Array, Array, Array]:
        if grads is not None and size == len(self._node):
            # The keys that this worker owns have the same place in any node of the same size.
            return keys, grads, len(keys) * np.equal(self._node, self.workers.rank)
        keys, inverse, parts = self._dealers[size].by_shard(keys, size)
        if grads is None:
            return keys, keys, parts
        dealt = self._dealt[name, size].zeros(*grads.shape)
        self.backend.kernels.merge(
            grads.reshape(len(grads), 1, grads.shape[1]), inverse, None, None, 1.0, dealt
        )
        return keys, dealt, parts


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
