"""Parameters and optimizer state lie in the shared memory of one node or one GPU, and each worker
updates them in place, without locks. Nothing travels, and nobody waits."""

from psbench.cluster.topology import Cluster, RoleOptions, Roles
from psbench.cluster.windows import GpuWindows, Windows
from psbench.errors import CannotRunError
from psbench.importing import Lazy
from psbench.strategies.base import Job, Pull, Strategy, Turn
from psbench.tables.bounds import Bounds
from psbench.tables.dense import DenseTable
from psbench.tables.optimizers import Step
from psbench.tables.shared import SharedSparseTable
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import Params, Push, TableSpec
from psbench.tables.store import Holding, Store

atomics = Lazy("psbench_kernels.cpu.atomics")

_TURNS, _APPLIED, _UPDATES = 0, 1, 2


class Hogwild(Strategy):
    synchronous = False
    racy = only_launches = True
    crosses_nodes = sends_gradients = False

    @classmethod
    def roles(cls, cluster: Cluster, settings: RoleOptions) -> Roles:
        if len(cluster.nodes) > 1:
            raise CannotRunError(
                f"it needs shared memory, and the ranks span {len(cluster.nodes)} nodes. Run on "
                "one node to include it"
            )
        return super().roles(cluster, settings)

    @classmethod
    def obstacle_to(cls, bounds: Bounds) -> str | None:
        return (
            "its workers cannot share the counts of --admit-after"
            if bounds.admit_after > 1
            else None
        )

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.backend.is_gpu and job.backend.on_host:
            raise CannotRunError("it needs all its ranks on one GPU, which is not simulated")
        self._memory = (Windows if job.backend.on_host else GpuWindows)(self.workers)
        try:
            self._counters = self._memory.counters(3)
            tables = [self._table(spec) for spec in job.tables]
        except CannotRunError:
            self._memory.free()
            raise
        self._store = Store(tables, job.backend, updates=self._counters[_UPDATES:])
        self.holding = Holding(self._store, shared=True)
        if self.workers.rank == 0:
            self._store.set_dense(job.initial)
        self.backend.synchronize()
        self.workers.barrier()
        self._first_turn = self._turns_seen = 0
        self._versions = {0: 0}  # by pull id, the updates that its weights include

    def next_turn(self) -> Turn:
        turn = atomics.add(self._counters, _TURNS, 1)
        self._turns_seen = turn + 1
        return Turn(turn - self._first_turn)

    def finish_pull(self, pull: Pull) -> Params:
        self._versions[pull.id] = atomics.add(self._counters, _UPDATES, 0)
        try:
            return self._store.pull(pull.keys, pull.train, pull.id)
        except CannotRunError as error:
            self._meet(str(error))  # the others come when they run out too, or flush
            raise

    def commit(self, push: Push) -> None:
        self.meter.switch("update")
        updates = atomics.add(self._counters, _UPDATES, 1)
        step = Step(updates + 1, push.samples, push.lr_scale, push.hyperparameters)
        self._store.update(push.grads, step, push.pulls)
        atomics.add(self._counters, _APPLIED, 1)
        self.meter.applied(
            1, staleness=updates - self._versions[next(iter(push.pulls.values()), 0)]
        )

    def flush(self) -> None:
        self.meter.switch("wait")
        self._meet(None)

    def pause(self) -> None:
        super().pause()
        # Every worker holds the one table, so each reports what all of them applied to it.
        self.meter.tally.updates = self.meter.tally.pushes_applied = int(self._counters[_APPLIED])

    def close(self) -> None:
        self._memory.free()

    def _table(self, spec: TableSpec) -> DenseTable | SparseTable:
        if spec.sparse:
            return SharedSparseTable(spec, self.backend, self._memory)
        row = self._memory.zeros((1, spec.optimizer.for_dense().row_width(spec.width)), spec.dtype)
        return DenseTable(spec, self.backend, memory=row)

    def _meet(self, shortage: str | None) -> None:
        self._memory.end_leases()
        self.backend.synchronize()
        turns, shortages = zip(*self.workers.allgather([self._turns_seen, shortage]), strict=True)
        self._first_turn = max(turns)
        if any(shortages):
            raise CannotRunError(next(filter(None, shortages)))
