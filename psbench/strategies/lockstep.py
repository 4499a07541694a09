"""What the strategies that allreduce dense gradients have in common."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from psbench.cluster.codecs import Codec
from psbench.cluster.transport import Transport
from psbench.strategies.base import Job, Strategy
from psbench.strategies.collectives import NOTHING, Operation, Round, Rounds, Router
from psbench.tables.backend import Buffer
from psbench.tables.dense import DenseTable
from psbench.tables.optimizers import Step, clipping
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
        self.rounds = Rounds(job, self.transport, self.carry_out)
        self._clip_norm, self._early = job.clip_norm, None
        # The workers whose sparse tables together hold each row once.
        self._one_copy = owners
        if job.overlap:
            aside = self.workers.subgroup(range(self.workers.size), self.workers.waiter)
            self._early = EarlySums(job.transport(aside, collective=True), self.codecs)

    @abstractmethod
    def step_sparse(self, round_: Round, step: Step) -> None:
        """Update the sparse tables with all workers' gradients."""

    def start_push(self, name: str, grads: Array, samples: int) -> None:
        assert self._early is not None
        self._early.begin(name, grads, samples)

    def commit(self, push: Push) -> None:
        whole = [NOTHING] * self.workers.size
        parts = {
            name: router.parts(push.pulls.get(name, 0))
            for name, router in self.routers.items()
            if name in push.grads
        }
        self.rounds.hold(Operation.STEP, dict.fromkeys(push.grads, whole) | parts, push.pulls, push)

    def flush(self) -> None:
        super().flush()
        self.rounds.hold(Operation.FLUSH)

    def close(self) -> None:
        if self._early:
            self._early.close()

    def carry_out(self, round_: Round) -> None:
        step = self.store.next_step(sum(round_.samples), round_.lr_scale, round_.hyperparameters)
        with clipping(step, self._clip_norm, self._total_squares) as step:
            self.meter.switch("push")
            dense_steps = [
                self._start_dense(name, round_.own.grads.get(name), round_.samples, step)
                for name in self.store.dense
                if name in round_.traffic or (self._early and step.samples)
            ]
            self.step_sparse(round_, step)
            for finish in dense_steps:
                finish()
        self.meter.applied(round_.steps)

    def _total_squares(self, dense: float, sparse: float) -> float:
        if not self._one_copy:
            return dense + sparse
        shares = self.workers.allgather(sparse)
        # Every copy's sum is the same but for rounding, which must not set replicas apart.
        return self.workers.broadcast(dense + sum(shares[rank] for rank in self._one_copy))

    def _start_dense(
        self, name: str, grads: Array | None, sizes: list[int], step: Step
    ) -> Callable[[], object]:
        table = self.store.dense[name]
        own, unit = sizes[self.workers.rank], 1 if self._early else max(sizes)
        if grads is None:
            grads, own = self._zeros[name].zeros(len(table.weights)), unit
        if self._early:
            summing: Callable[[], object] = partial(self._early.finish, name, grads, own)
        else:
            if own != unit:  # equal batches need no pass of their own
                grads *= own / unit
            summing = self.transport.start_allreduce(grads, self.codecs.get(name))

        def finish() -> None:
            self.meter.switch("push")
            summing()
            self.meter.switch("update")
            table.update(grads, unit / step.samples, step)

        return finish


class EarlySums:
    """Dense allreduces that begin during the backward pass, on a communicator of their own.

    Nobody knows yet what the others will do, so every worker sums every dense table in every
    step, in the job's order. MPI moves nothing between calls: hence the thread.
    """

    def __init__(self, transport: Transport, codecs: Mapping[str, Codec]) -> None:
        self._transport, self._codecs = transport, codecs
        self._thread = ThreadPoolExecutor(1)
        self._begun: dict[str, Future[None]] = {}

    def begin(self, name: str, grads: Array, samples: int) -> None:
        self._begun[name] = self._thread.submit(self._sum, name, grads, samples)

    def finish(self, name: str, grads: Array, samples: int) -> None:
        if name in self._begun:
            self._begun.pop(name).result()
        else:
            self._sum(name, grads, samples)

    def close(self) -> None:
        self._thread.shutdown()
        self._transport.free()

    def _sum(self, name: str, grads: Array, samples: int) -> None:
        if samples > 1:
            grads *= samples
        self._transport.start_allreduce(grads, self._codecs.get(name))()
