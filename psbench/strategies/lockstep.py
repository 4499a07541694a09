"""What the strategies that allreduce dense gradients have in common."""

from abc import abstractmethod
from collections.abc import Sequence

from psbench.strategies.base import Job, Strategy
from psbench.strategies.owners import NOTHING, Router
from psbench.strategies.rounds import Round, Rounds, Wish
from psbench.strategies.summing import EarlySums
from psbench.tables.backend import Buffer
from psbench.tables.clipping import clipping
from psbench.tables.dense import DenseTable
from psbench.tables.optimizers import Step
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import Push, TableSpec
from psbench.tables.store import Holding, Store
from psbench_kernels import Array


class Lockstep(Strategy):
    """Dense tables are whole on every worker, and their gradients allreduced.

    Subclasses say where sparse rows live.
    """

    synchronous = uses_collectives = True

    @classmethod
    def clips_mean(cls, tables: Sequence[TableSpec]) -> bool:
        return True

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
        self.rounds = Rounds(
            self.transport, list(self.store.tables), len(job.terms), self.carry_out
        )
        self._clip_norm, self._early = job.clip_norm, None
        # The workers whose sparse tables together hold each row once.
        self._one_copy = owners
        if job.overlap:
            aside = self.workers.subgroup(range(self.workers.size), self.workers.waiter)
            self._early = EarlySums(job.transport(aside, collective=True), self.codecs)

    @abstractmethod
    def step_sparse(self, round_: Round, step: Step) -> None:
        """Update the sparse tables with all workers' gradients."""

    def send_ahead(self, name: str, grads: Array, samples: int) -> None:
        assert self._early is not None
        self._early.begin(name, grads, samples)

    def commit(self, push: Push) -> None:
        whole = [NOTHING] * self.workers.size
        parts = {name: router.parts for name, router in self.routers.items() if name in push.grads}
        self.rounds.hold(Wish.STEP, dict.fromkeys(push.grads, whole) | parts, push)

    def flush(self) -> None:
        super().flush()
        self.rounds.hold(Wish.FLUSH, {})

    def close(self) -> None:
        if self._early:
            self._early.close()

    def carry_out(self, round_: Round) -> None:
        step = self.store.next_step(sum(round_.samples), round_.lr_scale, round_.terms)
        with clipping(step, self._clip_norm, self._total_squares) as step:
            for name in self.store.dense:
                if name in round_.traffic or (self._early and step.samples):
                    self._step_dense(name, round_.own.grads.get(name), round_.samples, step)
            self.step_sparse(round_, step)
        self.meter.applied(round_.steps)

    def _total_squares(self, dense: float, sparse: float) -> float:
        if not self._one_copy:
            return dense + sparse
        shares = self.workers.allgather(sparse)
        # Every copy's sum is the same but for rounding, which must not set replicas apart.
        return self.workers.broadcast(dense + sum(shares[rank] for rank in self._one_copy))

    def _step_dense(self, name: str, grads: Array | None, sizes: list[int], step: Step) -> None:
        self.meter.switch("push")
        table = self.store.dense[name]
        own, unit = sizes[self.workers.rank], 1 if self._early else max(sizes)
        if grads is None:
            grads, own = self._zeros[name].zeros(len(table.weights)), unit
        if self._early:
            self._early.finish(name, grads, own)
        else:
            if own != unit:  # equal batches need no pass of their own
                grads *= own / unit
            self.transport.allreduce(grads, self.codecs.get(name))
        self.meter.switch("update")
        table.update(grads, unit / step.samples, step)
