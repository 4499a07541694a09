"""Sparse rows live on synchronous servers, and dense weights on every worker, allreduced.

Each kind of parameter takes the path that suits it. Every step waits for the slowest worker.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from psbench.cluster.roles import Roles
from psbench.cluster.topology import Cluster
from psbench.config import Settings
from psbench.ps.server import Server
from psbench.strategies.base import Job
from psbench.strategies.lockstep import Lockstep
from psbench.strategies.parameter_server import SynchronousServer
from psbench.strategies.rounds import Round
from psbench.tables.optimizers import Step
from psbench.tables.spec import Params, Push, TableSpec
from psbench_kernels import Array


def _sparse_part(job: Job) -> Job:
    return replace(job, tables=[table for table in job.tables if table.sparse], clip_norm=None)


class Hybrid(Lockstep):
    @classmethod
    def roles(cls, cluster: Cluster, settings: Settings) -> Roles:
        return SynchronousServer.roles(cluster, settings)

    @classmethod
    def server(cls, job: Job) -> Server:
        return SynchronousServer.server(_sparse_part(job))

    @classmethod
    def clips_mean(cls, tables: Sequence[TableSpec]) -> bool:
        return not any(table.sparse for table in tables)  # nobody would see the whole gradient

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._servers = SynchronousServer(_sparse_part(job))

    def fetch(self, keys: Mapping[str, Array], train: bool) -> Params:
        return self._servers.fetch(keys, train)._replace(dense=self.store.dense_weights())

    def commit(self, push: Push) -> None:
        # A push waits for the next pull. Others may be blocked on it, so none may outlast a round.
        self._servers.send_unsent()
        super().commit(push)

    def step_sparse(self, round_: Round, step: Step) -> None:
        grads = {n: grad for n, grad in round_.own.grads.items() if n not in self.store.dense}
        self._servers.commit(
            round_.own._replace(grads=grads, lr_scale=step.lr_scale, terms=step.terms)
        )
        if not round_.own.steps:  # this worker only joins, and will not pull
            self._servers.send_unsent()

    def flush(self) -> None:
        self._servers.send_unsent()
        super().flush()
        self._servers.flush()

    def pause(self) -> None:
        self.flush()
        self._servers.pause()
