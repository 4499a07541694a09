"""One process holds everything. Nothing travels, and nobody waits.

While a step computes, a spare thread finds the rows of the next.
"""

from psbench.cluster.topology import Cluster, RoleOptions, Roles
from psbench.strategies.base import Job, Pull, Stage, Strategy
from psbench.tables.backend import Task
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
        self._finding: Task | None = None
        if job.team.threads > 1 and job.backend.on_host:
            self.lookahead, self.ahead = 2, Stage.FOUND

    def find(self, pull: Pull) -> None:
        own_id = pull.id

        def locate() -> None:
            pull.state = self._store.locate(pull.keys, True, own_id)

        self._finding = self.backend.aside(locate)

    def finish_pull(self, pull: Pull) -> Params:
        self._await_finding()
        read = pull.state or self._store.locate(pull.keys, pull.train, pull.id)
        return read()

    def commit(self, push: Push) -> None:
        self.meter.switch("update")
        step = self._store.next_step(push.samples, push.lr_scale, push.hyperparameters)
        self._store.update(push.grads, step, push.pulls)
        self.meter.applied(push.steps)

    def flush(self) -> None:
        self._await_finding()
        super().flush()

    def _await_finding(self) -> None:
        finding, self._finding = self._finding, None
        if finding:
            finding()
