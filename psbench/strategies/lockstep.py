"""What the strategies that allreduce dense gradients have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, Future
from functools import partial

from psbench.cluster.codecs import Codec
from psbench.cluster.transport import Transport
from psbench.strategies.base import Job, Pull, Stage, Strategy
from psbench.strategies.collectives import Operation, Round, Rounds, Router, Share
from psbench.tables.backend import Buffer, Task
from psbench.tables.dense import DenseTable
from psbench.tables.keys import Merger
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
                None if relays else self.codecs.grads.get(name),
            )
            for name, table in self.store.sparse.items()
        }
        self.mergers = {t.spec.name: Merger(t.spec, job.backend) for t in sparse}
        if self.workers.rank == 0:
            self.store.set_dense(job.initial)
        for table in dense:
            self.transport.broadcast(table.weights)
        self._zeros = {table.spec.name: Buffer(job.backend, table.spec.dtype) for table in dense}
        self.rounds, self._early = Rounds(job, self.transport, self.carry_out), None
        if job.overlap:
            aside = self.workers.subgroup(range(self.workers.size), self.workers.waiter)
            transport = job.transport(aside, collective=True)
            self._early = EarlySums(
                transport, self.workers.helper(), self.codecs.grads, self._zeros
            )

    @abstractmethod
    def step_sparse(self, round_: Round, step: Step, meanwhile: Task) -> None:
        """Update the sparse tables with all workers' gradients. Call `meanwhile` as they travel."""

    def route(self, pull: Pull) -> None:
        for name in pull.keys:
            self.routers[name].deal(pull)

    def start_push(self, name: str, grads: Array, samples: int) -> None:
        assert self._early is not None
        self._early.begin(name, grads, samples)

    def commit(self, push: Push) -> None:
        self.step(push)

    def step(self, push: Push, pulled: Mapping[str, Share] = {}) -> Round:
        pushed = {
            name: router.share(push.pulls.get(name, 0))
            if (router := self.routers.get(name))
            else (0, 0)
            for name in push.grads
        }
        early = bool(self._early and self._early.begun)
        return self.rounds.hold(Operation.STEP, pulled, pushed, push, early)

    def pull_after(self, push: Push, stage: Stage) -> Pull | None:
        """The training pull that is due next, if it waits at this stage and the step ends one."""
        due = (pull for pull in self.open_pulls if pull.train and pull.keys and pull.stage is stage)
        return next(due, None) if push.pulls else None

    def flush(self) -> None:
        super().flush()
        self.rounds.hold(Operation.FLUSH)

    def close(self) -> None:
        if self._early:
            self._early.close()

    def carry_out(self, round_: Round) -> None:
        step = self.store.next_step(sum(round_.samples), round_.lr_scale, round_.hyperparameters)
        self.meter.switch("push")
        dense_steps = [
            self._start_dense(name, round_, step)
            for name in self.store.dense
            if name in round_.pushed or round_.early
        ]

        def step_dense() -> None:
            for finish in dense_steps:
                finish()
            self.meter.switch("push")

        self.step_sparse(round_, step, step_dense)
        self.meter.applied(round_.steps)

    def _start_dense(self, name: str, round_: Round, step: Step) -> Callable[[], object]:
        table, own = self.store.dense[name], round_.samples[self.workers.rank]
        if (grads := round_.own.grads.get(name)) is None:
            grads = self._zeros[name].zeros(len(table.weights))
        summing: Callable[[], object]
        if self._early and round_.early:
            unit, summing = 1, partial(self._early.finish, name, grads, own)
        else:
            if own != (unit := max(round_.samples)):  # equal batches need no pass of their own
                grads *= own / unit
            summing = self.transport.start_allreduce(grads, self.codecs.grads.get(name))

        def finish() -> None:
            self.meter.switch("push")
            summing()
            self.meter.switch("update")
            if name in round_.pushed:
                table.update(grads, unit / step.samples, step)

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
        tables: Iterable[str],
    ) -> None:
        self._transport, self._thread, self._codecs = transport, thread, codecs
        self._order = list(tables)
        self.begun: dict[str, Future[None]] = {}

    def begin(self, name: str, grads: Array, samples: int) -> None:
        if self._order.index(name) == len(self.begun):
            self.begun[name] = self._thread.submit(self._sum, name, grads, samples)

    def finish(self, name: str, grads: Array, samples: int) -> None:
        """`grads` then holds the sum of all workers' gradients, each times its samples."""
        if name in self.begun:
            self.begun.pop(name).result()
        else:
            self._sum(name, grads, samples)

    def close(self) -> None:
        self._thread.shutdown()
        self._transport.free()

    def _sum(self, name: str, grads: Array, samples: int) -> None:
        if samples != 1:
            grads *= samples
        self._transport.start_allreduce(grads, self._codecs.get(name))()
