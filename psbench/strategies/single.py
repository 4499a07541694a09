"""One process holds everything. Nothing travels, and nobody waits."""

from collections.abc import Mapping

from psbench.cluster.roles import Roles
from psbench.cluster.topology import Cluster
from psbench.config import Settings
from psbench.strategies.base import Job, Strategy
from psbench.tables.spec import Params, Push
from psbench.tables.store import Holding, Store
from psbench_kernels import Array


class Single(Strategy):
    synchronous = True
    crosses_nodes = sends_gradients = False

    @classmethod
    def roles(cls, cluster: Cluster, settings: Settings) -> Roles:
        return Roles(workers=(0,))

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._store = Store.private(job.tables, job.backend)
        self._store.set_dense(job.initial)
        self.holding = Holding(self._store)

    def fetch(self, keys: Mapping[str, Array], train: bool) -> Params:
        return self._store.pull(keys, create=train)

    def commit(self, push: Push) -> None:
        self.meter.switch("update")
        step = self._store.next_step(push.samples, push.lr_scale, push.terms)
        self._store.update(push.grads, step)
        self.meter.applied(push.steps)
