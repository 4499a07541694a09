"""Sparse rows live on synchronous servers, and dense weights on every worker, allreduced.

Each kind of parameter takes the path that suits it. Every step waits for the slowest worker.
This is Parallax (Kim et al., EuroSys 2019).
"""

from dataclasses import replace

from psbench.ps.server import Server
from psbench.strategies.base import Job, Pull
from psbench.strategies.collectives import Round
from psbench.strategies.lockstep import Lockstep
from psbench.strategies.ps_sync import SynchronousServer
from psbench.tables.backend import Task
from psbench.tables.optimizers import Step
from psbench.tables.spec import Params, Push


def _sparse_part(job: Job) -> Job:
    return replace(job, tables=[table for table in job.tables if table.sparse])


class Hybrid(Lockstep):
    uses_servers = True

    @classmethod
    def server(cls, job: Job) -> Server:
        return SynchronousServer.server(_sparse_part(job))

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._servers = SynchronousServer(_sparse_part(job))
        self.lookahead, self.ahead = self._servers.lookahead, self._servers.ahead

    def route(self, pull: Pull) -> None:
        self._servers.route(pull)

    def find(self, pull: Pull) -> None:
        self._servers.find(pull)

    def read(self, pull: Pull) -> None:
        self._servers.read(pull)

    def finish_pull(self, pull: Pull) -> Params:
        return self._servers.finish_pull(pull)._replace(dense=self.store.dense_weights())

    def commit(self, push: Push) -> None:
        # A push waits for the next pull. Others may be blocked on it, so none may outlast a round.
        self._servers.send_unsent()
        super().commit(push)

    def step_sparse(self, round_: Round, step: Step, meanwhile: Task) -> None:
        meanwhile()
        grads = {n: grad for n, grad in round_.own.grads.items() if n not in self.store.dense}
        self._servers.commit(
            round_.own._replace(
                grads=grads, lr_scale=step.lr_scale, hyperparameters=step.hyperparameters
            )
        )

    def carry_out(self, round_: Round) -> None:
        super().carry_out(round_)
        if not round_.own.steps:  # this worker only joins, and will not pull
            self._servers.send_unsent()

    def stand_by(self) -> None:
        self._servers.stand_by()

    def flush(self) -> None:
        self._servers.send_unsent()
        super().flush()
        self._servers.flush()

    def pause(self) -> None:
        self.flush()
        self._servers.pause()
