"""What the strategies that allreduce dense gradients have in common."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future

import numpy as np

from psbench.cluster.codecs import Codec
from psbench.cluster.transport import Transport
from psbench.strategies.base import Job, Pull, Strategy
from psbench.strategies.collectives import NOTHING, Early, Operation, Round, Rounds, Router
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
        self,
        job: Job,
        sparse: Sequence[SparseTable] = (),
        owners: Sequence[int] | None = None,
        relays: Sequence[int] | None = None,
    ) -> None:
        """This worker holds `sparse`: whole, or its share among `owners` (worker ranks).

        Its keys go straight to those, or else are dealt among `relays`, which send them on.
        """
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
                relays or owners or range(self.workers.size),
                None if relays else self.codecs.get(name),
            )
            for name, table in self.store.sparse.items()
        }
        if self.workers.rank == 0:
            self.store.set_dense(job.initial)
        for table in dense:
            self.transport.broadcast(table.weights)
        self._zeros = {table.spec.name: Buffer(job.backend, table.spec.dtype) for table in dense}
        self.rounds = Rounds(job, self.transport, self._take_part, self._early_state)
        self._clip_norm, self._early = job.clip_norm, None
        # The workers whose sparse tables together hold each row once.
        self._one_copy = owners
        if job.overlap:
            aside = self.workers.subgroup(range(self.workers.size), self.workers.waiter)
            transport = job.transport(aside, collective=True)
            self._early = EarlySums(transport, self.workers.helper(), self.codecs, dense)

    @abstractmethod
    def step_sparse(self, round_: Round, step: Step) -> None:
        """Update the sparse tables with all workers' gradients."""

    def route(self, pull: Pull) -> None:
        for name in pull.keys:
            self.routers[name].deal(pull)

    def start_push(self, name: str, grads: Array, samples: int) -> None:
        assert self._early is not None
        self._early.begin(name, grads, samples)

    def cancel_pushes(self) -> None:
        if self._early:
            self._early.cancelled = True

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
        with clipping(self.store.backend, step, self._clip_norm, self._total_squares) as step:
            self.meter.switch("push")
            dense_steps = [
                self._start_dense(name, round_, step)
                for name in self.store.dense
                if name in round_.traffic or round_.early == Early.VALID
            ]
            self.step_sparse(round_, step)
            for finish in dense_steps:
                finish()
        self.meter.applied(round_.steps)

    def _early_state(self, wanted: Operation) -> Early:
        if not (self._early and self._early.begun):
            return Early.NONE
        return Early.VALID if wanted == Operation.STEP and not self._early.cancelled else Early.VOID

    def _take_part(self, round_: Round) -> None:
        if self._early and round_.early == Early.VOID and round_.operation <= Operation.STEP:
            for name in self.store.dense:  # those that began must end, on every worker
                self._early.finish(name, None, 0)
        if round_.operation != Operation.FLUSH:
            self.carry_out(round_)
        if self._early and round_.operation == Operation.STEP:
            self._early.cancelled = False

    def _total_squares(self, dense: float, sparse: float) -> float:
        if not self._one_copy:
            return dense + sparse
        shares = self.workers.allgather(sparse)
        # Every copy's sum is the same but for rounding, which must not set replicas apart.
        return self.workers.broadcast(dense + sum(shares[rank] for rank in self._one_copy))

    def _start_dense(self, name: str, round_: Round, step: Step) -> Callable[[], object]:
        table, grads = self.store.dense[name], round_.own.grads.get(name)
        own, unit = round_.samples[self.workers.rank], max(round_.samples)
        if round_.early != Early.VALID:
            if grads is None:
                grads = self._zeros[name].zeros(len(table.weights))
            elif own != unit:  # equal batches need no pass of their own
                grads *= own / unit
            summing = self.transport.start_allreduce(grads, self.codecs.get(name))

        def finish() -> None:
            self.meter.switch("push")
            if self._early and round_.early == Early.VALID:
                total, scale = self._early.finish(name, grads, own), 1 / step.samples
            else:
                assert grads is not None
                summing()
                total, scale = grads, unit / step.samples
            self.meter.switch("update")
            if name in round_.traffic:
                table.update(total, scale, step)

        return finish


class EarlySums:
    """Dense allreduces that begin during the backward pass, on a communicator of their own.

    Nobody knows yet what the others will do, so once any worker has begun, all sum every dense
    table, in the job's order. MPI moves nothing between calls: hence the thread.
    """

    def __init__(
        self,
        transport: Transport,
        thread: Executor,
        codecs: Mapping[str, Codec],
        tables: Sequence[DenseTable],
    ) -> None:
        self._transport, self._thread, self._codecs = transport, thread, codecs
        self._sums = {table.spec.name: np.zeros_like(table.weights) for table in tables}
        self.begun: dict[str, Future[None]] = {}
        self.cancelled = False

    def begin(self, name: str, grads: Array, samples: int) -> None:
        if list(self._sums).index(name) == len(self.begun):
            self.begun[name] = self._thread.submit(self._sum, name, grads, samples)

    def finish(self, name: str, grads: Array | None, samples: int) -> Array:
        """The sum of all workers' gradients, each times its samples."""
        if name in self.begun:
            self.begun.pop(name).result()
        else:
            self._sum(name, grads, samples)
        return self._sums[name]

    def close(self) -> None:
        self._thread.shutdown()
        self._transport.free()

    def _sum(self, name: str, grads: Array | None, samples: int) -> None:
        if grads is None:
            self._sums[name].fill(0)
        else:
            np.multiply(grads, samples, out=self._sums[name])
        self._transport.start_allreduce(self._sums[name], self._codecs.get(name))()
