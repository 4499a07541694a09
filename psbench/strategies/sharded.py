"""Sparse rows are sharded over the workers themselves, and dense weights are whole on each.

Keys, rows and their gradients go all-to-all, dense gradients are allreduced, and every step waits
for the slowest worker. There are no server ranks. Across nodes, each node's keys are merged first.
"""

from collections.abc import Sequence
from functools import partial

from psbench.strategies.base import Job, Pull
from psbench.strategies.collectives import Operation, Round, pull_from_owners
from psbench.strategies.lockstep import Lockstep
from psbench.strategies.relay import Relay, rails_of
from psbench.tables.admission import sparse_table
from psbench.tables.backend import Backend
from psbench.tables.optimizers import Step
from psbench.tables.spec import NO_PULL, Params
from psbench.traffic import (
    Amounts,
    Layout,
    RowCounts,
    Sizes,
    Stage,
    Work,
    all_to_all,
    among,
    computing,
    dense_sum,
)
from psbench_kernels import Array


class Sharded(Lockstep):
    def __init__(
        self, job: Job, owners: Sequence[int] | None = None, home: Backend | None = None
    ) -> None:
        """Rows are dealt among `owners` (all workers), and lie in `home` (this worker's device)."""
        workers, nodes = job.team.workers, job.team.worker_nodes
        assert workers is not None
        rails = [] if owners or job.devices.gpu_of else rails_of(nodes)
        owners = owners or [rank for rail in rails for rank in rail] or range(workers.size)
        node = next(node for node in nodes if workers.rank in node)
        tables = [sparse_table(spec, home or job.backend) for spec in job.tables if spec.sparse]
        super().__init__(job, tables, owners, relays=node if rails else None)
        self._rail, self._relays = None, {}
        if rails and tables:
            place = node.index(workers.rank)
            self._rail = job.transport(workers.subgroup(rails[place], workers.waiter))
            self._relays = {
                name: Relay(
                    t.spec, job.backend, self._rail, (place, len(rails)), self.codecs.get(name)
                )
                for name, t in self.store.sparse.items()
            }
        self._relayed: dict[str, dict[int, int]] = {}  # by table, the pulls of the last relay

    def finish_pull(self, pull: Pull) -> Params:
        rows, keys = pull_from_owners(self.rounds, self.routers, pull) if pull.keys else ({}, {})
        return Params(self.store.dense_weights(), rows, keys)

    def stand_by(self) -> None:
        if self.routers:
            self.rounds.hold(Operation.FLUSH)

    def carry_out(self, round_: Round) -> None:
        if round_.operation == Operation.STEP:
            super().carry_out(round_)
            return
        self.meter.switch("pull")
        for name in round_.traffic:
            keys = self.routers[name].ask(round_)
            read = partial(self.read_owned, name, train=round_.operation == Operation.PULL)
            if relay := self._relays.get(name):
                relay.ask(keys)
                self._relayed[name] = round_.traffic[name].pulls
            self.routers[name].answer(round_, relay.rows(read) if relay else read(keys))

    def step_sparse(self, round_: Round, step: Step) -> None:
        for name in filter(self.routers.__contains__, round_.traffic):
            self.meter.switch("push")
            self.apply(name, *self._reduce(name, round_), step)

    def close(self) -> None:
        super().close()
        if self._rail:
            self._rail.free()

    def _reduce(self, name: str, round_: Round) -> tuple[Array, Array]:
        if not (relay := self._relays.get(name)):
            return self.routers[name].reduce(round_)
        (counts, pulls), (keys, grads) = round_.traffic[name], self.routers[name].collect(round_)
        if pulls != self._relayed[name]:  # usually they are the pulls of the last round
            relay.ask(keys)
            self._relayed[name] = pulls
        return relay.reduce(grads, counts, round_.weights)

    def read_owned(self, name: str, keys: Array, train: bool) -> Array:
        """The weights of keys that this worker owns."""
        return self.store.readers[name, NO_PULL].read(keys, create=train)

    def apply(self, name: str, keys: Array, grads: Array, step: Step) -> None:
        """Update distinct keys that this worker owns."""
        self.meter.switch("update")
        self.store.readers[name, NO_PULL].update_keys(keys, grads, step)

    @staticmethod
    def amounts(sizes: Sizes, at: Layout) -> Amounts:
        own, union, workers = sizes.rows(1), sizes.rows(at.workers), at.workers
        update = (union.lookup_bytes + union.held_bytes) / workers + sizes.dense_held_bytes
        local, nodes = workers // at.worker_nodes, at.worker_nodes
        # Each leg: what a worker sends on it in all, and to how many ranks near and far.
        legs: list[tuple[RowCounts, tuple[int, int] | None]] = [(own, None)]
        if nodes > 1 and local > 1:
            merged = RowCounts(*(count / local for count in sizes.rows(local)))
            legs = [(own, (local - 1, 0)), (merged, (0, nodes - 1))]

        def leg(size_bytes: float, peers: tuple[int, int] | None, touched: float) -> Stage:
            if peers is None:
                return all_to_all(sizes, at, size_bytes / workers, arrays=1, touched=touched)
            return among(sizes, at, size_bytes, *peers, touched)

        relaying = own.merge_bytes * (len(legs) - 1)
        stages = [
            *(leg(rows.key_bytes, peers, 0) for rows, peers in legs),
            Stage(Work(touched_bytes=legs[-1][0].lookup_bytes + relaying)),
            *(leg(rows.weight_bytes, peers, 0) for rows, peers in legs),
            computing(sizes),
            dense_sum(sizes, at),
            *(leg(rows.weight_bytes, peers, rows.merge_bytes) for rows, peers in legs),
            Stage(Work(touched_bytes=update)),
        ]
        return Amounts(
            stages, sizes.all_rows().held_bytes / workers + sizes.dense_copy_bytes + own.keyed_bytes
        )
