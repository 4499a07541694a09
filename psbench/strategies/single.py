"""One process holds everything. Nothing travels, and nobody waits."""

from psbench.cluster.topology import Cluster, RoleOptions, Roles
from psbench.strategies.base import Job, Pull, Strategy
from psbench.strategies.local import LocalPulls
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
        self.holding, self._pulls = Holding(self._store), LocalPulls(job, self._store)
        self.lookahead = self._pulls.lookahead

    def start_pull(self, pull: Pull) -> None:
        self._pulls.start(pull)

    def finish_pull(self, pull: Pull) -> Params:
        return self._pulls.finish(pull)

    def commit(self, push: Push) -> None:
        self.meter.switch("update")
        step = self._store.next_step(push.samples, push.lr_scale, push.hyperparameters)
        self._store.update(push.grads, step, push.pulls)
        self.meter.applied(push.steps)

    def flush(self) -> None:
        super().flush()
        self._pulls.forget()
