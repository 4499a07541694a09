"""One process holds everything. Nothing travels, and nobody waits."""

from psbench.cluster.topology import Cluster, RoleOptions, Roles
from psbench.strategies.base import Job, Pull, Strategy
from psbench.tables.spec import Params, Push
from psbench.tables.store import Holding, Store


class Single(Strategy):
    synchronous = only_launches = True
    crosses_nodes = sends_gradients = False

    @classmethod
    def roles(cls, cluster: Cluster, settings: RoleOptions) -> Roles:
        return Roles(workers=(0,))

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._store = Store.private(job.tables, job.backend)
        self._store.set_dense(job.initial)
        self.holding = Holding(self._store)

    def finish_pull(self, pull: Pull) -> Params:
        return self._store.pull(pull.keys, pull.train, pull.id)

    def commit(self, push: Push) -> None:
        self.meter.switch("update")
        step = self._store.next_step(push.samples, push.lr_scale, push.hyperparameters)
        self._store.update(push.grads, step, push.pulls)
        self.meter.applied(push.steps)
