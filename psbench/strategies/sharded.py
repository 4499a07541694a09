"""Sparse rows are sharded over the workers themselves, and dense weights are whole on each.

Keys, rows and their gradients go all-to-all, dense gradients are allreduced, and every step waits
for the slowest worker. There are no server ranks.
"""

from collections.abc import Mapping, Sequence

from psbench.strategies.base import Job
from psbench.strategies.lockstep import Lockstep
from psbench.strategies.owners import dealt, pulled
from psbench.strategies.rounds import Round, Wish
from psbench.tables.backend import Backend
from psbench.tables.optimizers import Step
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import Params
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

    def fetch(self, keys: Mapping[str, Array], train: bool) -> Params:
        if keys:
            self.rounds.hold(Wish.PULL if train else Wish.PEEK, dealt(self.routers, keys))
        return pulled(self.store.dense_weights(), self.routers, keys)

    def carry_out(self, round_: Round) -> None:
        if round_.wish == Wish.STEP:
            super().carry_out(round_)
            return
        self.meter.switch("pull")
        for name in round_.traffic:
            router = self.routers[name]
            router.answer(round_, self.read(name, router.ask(round_), round_.wish == Wish.PULL))

    def step_sparse(self, round_: Round, step: Step) -> None:
        for name in filter(self.routers.__contains__, round_.traffic):
            self.meter.switch("push")
            self.apply(name, *self.routers[name].reduce(round_), step)

    def read(self, name: str, keys: Array, train: bool) -> Array:
        """The weights of keys that this worker owns."""
        return self.store.readers[name].read(keys, create=train)

    def apply(self, name: str, keys: Array, grads: Array, step: Step) -> None:
        """Update distinct keys that this worker owns."""
        self.meter.switch("update")
        self.store.readers[name].update_keys(keys, grads, step)
