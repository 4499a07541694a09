"""What the strategies that allreduce dense gradients have in common."""

from abc import abstractmethod
from collections.abc import Sequence

from psbench.strategies.base import Job, Strategy
from psbench.strategies.owners import NOTHING, Router
from psbench.strategies.rounds import Round, Rounds, Wish
from psbench.tables.backend import Buffer
from psbench.tables.dense import DenseTable
from psbench.tables.optimizers import Step
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import Push
from psbench.tables.store import Holding, Store
from psbench_kernels import Array


class Lockstep(Strategy):
    """Dense tables are whole on every worker, and their gradients allreduced.

    Subclasses say where sparse rows live.
    """

    synchronous = uses_collectives = True

    def __init__(
        self, job: Job, sparse: Sequence[SparseTable] = (), owners: Sequence[int] | None = None
    ) -> None:
        """This worker holds `sparse`: whole, or its share among `owners` (worker ranks)."""
        super().__init__(job)
        self.transport, self.codecs = job.transport(self.workers, collective=True), job.codecs()
        dense = [DenseTable(spec, job.backend) for spec in job.tables if not spec.sparse]
        self.store = Store([*dense, *sparse], job.backend)
        shards = {
            name: (owners.index(self.workers.rank), len(owners))
            for name in self.store.sparse
            if owners
        }
        self.holding = Holding(self.store, shards)
        self.routers = {
            name: Router(
                table.spec,
                job.backend,
                self.transport,
                owners or range(self.workers.size),
                self.codecs.get(name),
            )
            for name, table in self.store.sparse.items()
        }
        if self.workers.rank == 0:
            self.store.set_dense(job.initial)
        for table in dense:
            self.transport.broadcast(table.weights)
        self._zeros = {table.spec.name: Buffer(job.backend, table.spec.dtype) for table in dense}
        self.rounds = Rounds(self.transport, list(self.store.tables), self.carry_out)

    @abstractmethod
    def step_sparse(self, round_: Round, step: Step) -> None:
        """Update the sparse tables with all workers' gradients."""

    def commit(self, push: Push) -> None:
        whole = [NOTHING] * self.workers.size
        parts = {name: router.parts for name, router in self.routers.items() if name in push.grads}
        self.rounds.hold(Wish.STEP, dict.fromkeys(push.grads, whole) | parts, push)

    def flush(self) -> None:
        super().flush()
        self.rounds.hold(Wish.FLUSH, {})

    def carry_out(self, round_: Round) -> None:
        step = self.store.next_step(sum(round_.samples), round_.lr_scale)
        for name in filter(self.store.dense.__contains__, round_.traffic):
            self._step_dense(name, round_.own.grads.get(name), round_.samples, step)
        self.step_sparse(round_, step)
        self.meter.applied(round_.steps)

    def _step_dense(self, name: str, grads: Array | None, sizes: list[int], step: Step) -> None:
        self.meter.switch("push")
        table = self.store.dense[name]
        if grads is None:
            grads = self._zeros[name].zeros(len(table.weights))
        elif sizes[self.workers.rank] != max(sizes):  # equal batches need no pass of their own
            grads *= sizes[self.workers.rank] / max(sizes)
        self.transport.allreduce(grads, self.codecs.get(name))
        self.meter.switch("update")
        table.update(grads, max(sizes) / step.samples, step)
