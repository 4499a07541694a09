"""Sparse rows are sharded over the workers themselves, and dense weights are whole on each.

Keys, rows and their gradients go all-to-all, dense gradients are allreduced, and every step waits
for the slowest worker. There are no server ranks.
"""

from collections.abc import Sequence

from psbench.strategies.base import Job, Pull
from psbench.strategies.collectives import Operation, Round, pull_from_owners
from psbench.strategies.lockstep import Lockstep
from psbench.tables.backend import Backend
from psbench.tables.optimizers import Step
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import NO_PULL, Params
from psbench.traffic import Amounts, Layout, Sizes, Stage, Work, all_to_all, computing, dense_sum
from psbench_kernels import Array


class Sharded(Lockstep):
    def __init__(
        self, job: Job, owners: Sequence[int] | None = None, home: Backend | None = None
    ) -> None:
        """Rows are dealt among `owners` (all workers), and lie in `home` (this worker's device)."""
        assert job.team.workers is not None
        owners = owners or range(job.team.workers.size)
        tables = [SparseTable(spec, home or job.backend) for spec in job.tables if spec.sparse]
        super().__init__(job, tables, owners)

    def finish_pull(self, pull: Pull) -> Params:
        rows, keys = pull_from_owners(self.rounds, self.routers, pull) if pull.keys else ({}, {})
        return Params(self.store.dense_weights(), rows, keys)

    def carry_out(self, round_: Round) -> None:
        if round_.operation == Operation.STEP:
            super().carry_out(round_)
            return
        self.meter.switch("pull")
        for name in round_.traffic:
            router = self.routers[name]
            router.answer(
                round_, self.read(name, router.ask(round_), round_.operation == Operation.PULL)
            )

    def step_sparse(self, round_: Round, step: Step) -> None:
        for name in filter(self.routers.__contains__, round_.traffic):
            self.meter.switch("push")
            self.apply(name, *self.routers[name].reduce(round_), step)

    def read(self, name: str, keys: Array, train: bool) -> Array:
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
        stages = [
            all_to_all(sizes, at, own.key_bytes / workers, arrays=1),
            Stage(Work(touched_bytes=own.lookup_bytes)),
            all_to_all(sizes, at, own.weight_bytes / workers, arrays=1),
            computing(sizes),
            dense_sum(sizes, at),
            all_to_all(sizes, at, own.weight_bytes / workers, arrays=1, touched=own.merge_bytes),
            Stage(Work(touched_bytes=update)),
        ]
        return Amounts(
            stages, sizes.all_rows().held_bytes / workers + sizes.dense_copy_bytes + own.keyed_bytes
        )
