"""Equals serial: a strategy against one process on the NumPy reference kernels.

Adaptive optimizers magnify rounding and hide a wrong scale, so a synchronous strategy has three
things compared:

1. Weights under SGD, after three steps on the same global batches.
2. The chosen optimizer's state, after the same.
3. Its weights after one step, against a replay of each worker's batch.

The first two run in float64. In float32, rounding now and then tips a ReLU over and a correct
strategy would fail. The third runs in float32, on the very code that is timed.

Under an asynchronous strategy only the first worker trains, with a flush after each step. Its
weights under the chosen optimizer are compared after three steps, and after one in float32.

Bounded tables have a trial of their own, with bounds so tight that three steps admit some keys, and
a shrink then evicts some of those.

A user's model may work in float32 only, draw random numbers, and relate the rows of a batch to each
other. So each worker's batch is replayed by itself with the same random numbers: for three steps
under SGD, and for one under the chosen optimizer. A GPU draws other numbers than the host, so the
model stays there for the replay, while its tables and optimizer are on the host.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from psbench.bench import RunPlan
from psbench.bench.checks.tables import (
    Mismatch,
    add_withheld,
    assemble,
    for_checking,
    require_same_keys,
)
from psbench.cluster.meter import Meter
from psbench.data.batch import Batch
from psbench.runtime.loop import train
from psbench.runtime.placement import Placement, Session, threads_of
from psbench.strategies.base import Job, Pull, Strategy
from psbench.tables.backend import Backend, reference_backend
from psbench.tables.bounds import Bounds
from psbench.tables.keys import slices
from psbench.tables.spec import Contents, Params, Push, Rows
from psbench.tables.store import Store
from psbench_kernels import Array, ctr_row

TOLERANCE = 1e-3  # of the norm of the serial run's change
_LARGEST_BATCH = 128
_BOUNDED, _CAPACITY = "weights of bounded tables", 24
_CANCELLED = 1e-4  # a sum below this share of its terms' sizes is mostly rounding
# A click or a second show passes it, so that three steps both create embeddings and update them.
_EMBEDX_THRESHOLD = 0.15
# A CTR row's counts would drown its weights, so each kind of column is compared by itself.
_CTR_COLUMNS = {
    "weights": (slice(ctr_row.COUNTS), slice(ctr_row.W, ctr_row.X), slice(ctr_row.X, None)),
    "state": tuple(slice(column, column + 1) for column in range(ctr_row.STATE_WIDTH)),
}

Tables = dict[str, Contents]


def check_equals_serial(plan: RunPlan, placement: Placement) -> str:
    # The user's rates may be 0 or may diverge; neither says anything about the strategy.
    chosen = plan.but(lr=None, sparse_lr=None, l1=0.0, embedx_threshold=_EMBEDX_THRESHOLD)
    asked = placement.bounds
    placement, in_step = for_checking(placement, interval=2), placement.kind.synchronous
    pipelined = bool(placement.options.get("pull_ahead"))  # which makes even a lone worker stale
    if pipelined:
        placement = replace(placement, options={**placement.options, "pull_ahead": 0})
    workers = len(placement.team.roles.workers) if in_step else 1
    steps = _unequal_batches(workers, min(placement.batch_size, _LARGEST_BATCH))
    trials = [("a lone worker's weights", "weights", chosen, "float64", steps)]
    sgd = chosen.but(optimizer="sgd", sparse_optimizer="sgd", l2=0.0)
    if not plan.task._pure:
        plain = plan.task._without_optimizer()
        trials = [("weights under SGD", "weights", replace(sgd, task=plain), "float32", steps)]
        if in_step and not plan.task.optimizer:
            trials.append(("optimizer state", "state", chosen, "float32", steps))
    elif in_step:
        trials = [
            ("weights under SGD", "weights", sgd, "float64", steps),
            ("optimizer state", "state", chosen, "float64", steps),
        ]
    trials.append(("weights after one step", "weights", chosen, "float32", steps[:1]))
    if asked.any:
        trials.append((_BOUNDED, "weights", *trials[0][2:]))
    tight = replace(asked, admit_after=min(asked.admit_after, 2), capacity=_CAPACITY)
    worst, mismatches = 0.0, []
    for what, part, own, dtype, batches in trials:
        placement = replace(placement, bounds=tight) if what == _BOUNDED else placement
        with plan.task._exactly():
            job, actual = _distributed(own, placement, dtype, batches)
            judge = _serial(own, placement, dtype, batches) if placement.is_first_worker else None
        if judge:
            start, serial = judge.before_and_after()
            try:
                require_same_keys(actual, serial)
                if len(batches) == 1:
                    judge.excuse_cancelled(actual, serial)
                worst = max(worst, _error(job, plan.task._pure, what, part, actual, start, serial))
            except Mismatch as mismatch:
                mismatches.append(mismatch)
        plan.cluster.everyone.barrier()
    if mismatches:
        raise mismatches[0]
    who = "equals" if in_step else "a lone worker equals"
    if pipelined:
        who = f"without pulling ahead, {who}"
    found = f"{who} one process on the NumPy reference, to {worst:.0e} of its change"
    if not plan.task._pure and workers > 1:
        return f"{found}, replaying each worker's batch (not proved: that they equal one batch)"
    return found


class _Judge(Strategy):
    """At each flush, it makes one update from the mean of the steps since the last."""

    synchronous = True

    def __init__(self, job: Job, backend: Backend) -> None:
        """`backend` is the model's. The tables are on the reference."""
        super().__init__(replace(job, backend=backend, meter=Meter(), overlap=False))
        unbounded = [replace(table, bounds=Bounds()) for table in job.tables]
        self._untrained = Store.private(unbounded, reference_backend())
        self._store = Store.private(job.tables, reference_backend())
        self._untrained.set_dense(job.initial)
        self._store.set_dense(job.initial)
        self._keys: dict[tuple[str, int], Array] = {}
        self._pushes: list[tuple[Push, dict[str, Array]]] = []
        self._cancelled: dict[str, tuple[Array, Array]] = {}  # keys and columns

    def finish_pull(self, pull: Pull) -> Params:
        wanted = {name: self.backend.to_host(keys) for name, keys in pull.keys.items()}
        self._untrained.pull(wanted, pull.train)
        params, moved = self._store.pull(wanted, pull.train, pull.id), self.backend.to_device
        self._keys |= {(name, pull.id): keys.copy() for name, keys in params.keys.items()}
        return Params(
            {name: moved(weights) for name, weights in params.dense.items()},
            {name: Rows(*map(moved, rows)) for name, rows in params.rows.items()},
            {name: moved(keys) for name, keys in params.keys.items()},
        )

    def commit(self, push: Push) -> None:
        sparse = self._store.sparse.keys() & push.grads.keys()
        keys = {name: self._keys[name, push.pulls[name]] for name in sparse}
        grads = {name: self.backend.to_host(grad).copy() for name, grad in push.grads.items()}
        self._pushes.append((push._replace(grads=grads), keys))

    def flush(self) -> None:
        pushes, self._pushes = self._pushes, []
        samples, first = sum(push.samples for push, _ in pushes), pushes[0][0]
        step = self._store.next_step(samples, first.lr_scale, first.hyperparameters)
        for name in {name for push, _ in pushes for name in push.grads}:
            own = [(push, keys) for push, keys in pushes if name in push.grads]
            grads = [push.grads[name] * (push.samples / samples) for push, _ in own]
            if name in self._store.dense:
                total, size = np.sum(grads, axis=0), np.abs(grads).sum(axis=0)
                keys = np.arange(len(total), dtype=np.uint64)
            else:
                pulled = self._store.pull({name: np.concatenate([k[name] for _, k in own])}, True)
                keys, rows, terms = pulled.keys[name], pulled.rows[name], np.concatenate(grads)
                total, size = np.zeros_like(rows.values), np.zeros_like(rows.values)
                np.add.at(total, rows.inverse, terms)
                np.add.at(size, rows.inverse, np.abs(terms))
            cancelled = np.abs(total) < _CANCELLED * size
            places, columns = np.nonzero(cancelled[:, None] if total.ndim == 1 else cancelled)
            self._cancelled[name] = keys[places], columns
            self._store.update({name: total}, step)

    def excuse_cancelled(self, actual: Tables, serial: Tables) -> None:
        """Where workers' gradients cancel, an adaptive optimizer makes a step of the rounding."""
        for name, (keys, columns) in self._cancelled.items():
            places = np.searchsorted(serial[name].keys, keys), columns
            actual[name].weights[places] = serial[name].weights[places]

    def before_and_after(self) -> tuple[Tables, Tables]:
        before = self._untrained.contents()
        for name, table in self._store.sparse.items():
            if table.spec.bounds.any:
                worth = table.age()
                table.evict(worth, np.sort(worth)[:-_CAPACITY].max(initial=0))
                kept = np.isin(before[name].keys, table.keys())
                before[name] = Contents(*(part[kept] for part in before[name]))
        return before, self._store.contents()


def _rows(plan: RunPlan, batches: Sequence[slice], backend: Backend) -> list[Batch]:
    return [plan.dataset.samples(batch.start, batch.stop, backend) for batch in batches]


def _serial(
    plan: RunPlan, placement: Placement, dtype: str, steps: Sequence[Sequence[slice]]
) -> _Judge:
    if dtype == "float64":
        steps = [[slice(step[0].start, step[-1].stop)] for step in steps]
    moves = plan.task._pure or placement.backend.on_host
    backend = reference_backend() if moves else placement.backend
    model = plan.model(backend, dtype)
    job = plan.job(placement, model, plan.settings.seed)
    judge = _Judge(job, backend)
    with threads_of(job):
        for step in steps:
            train(judge, model, _rows(plan, step, backend))
    return judge


def _distributed(
    plan: RunPlan, placement: Placement, dtype: str, steps: Sequence[Sequence[slice]]
) -> tuple[Job, Tables]:
    model = plan.model(placement.backend, dtype)
    job = plan.job(placement, model, plan.settings.seed)

    def work(strategy: Strategy) -> Tables:
        rank = strategy.workers.rank
        if placement.kind.synchronous:
            train(strategy, model, _rows(plan, [step[rank] for step in steps], job.backend))
        else:
            for step in steps:
                train(strategy, model, _rows(plan, [] if rank else step, job.backend))
        return strategy.withheld()

    with Session(placement.kind, job) as session:
        withheld = session.run(work)
        if placement.bounds.any:
            session.shrink()
        held = session.holding.store.contents() if session.holding else {}
    tables = assemble(job, held)
    if placement.is_first_worker and withheld:
        add_withheld(tables, withheld)
    return job, tables


def _unequal_batches(workers: int, largest: int) -> list[list[slice]]:
    """Three steps of consecutive samples. In the second, the last of several workers has none."""
    sizes = np.random.default_rng(0).integers(largest // 2 + 1, largest + 3, (3, workers))
    if workers > 1:
        sizes[0, 0] = sizes[0, 1] + 1
        sizes[1, -1] = 0
    bounds = slices(sizes.ravel().tolist())
    return [bounds[step * workers : (step + 1) * workers] for step in range(3)]


def _error(
    job: Job, pure: bool, what: str, part: str, actual: Tables, start: Tables, serial: Tables
) -> float:
    worst, counted = 0.0, {spec.name for spec in job.tables if spec.ctr}
    moved = any((table.weights != start[name].weights).any() for name, table in serial.items())
    for name in serial:
        got, first, expected = (getattr(tables[name], part) for tables in (actual, start, serial))
        if expected.size == 0:
            continue
        # A user's model may have a table that these few steps do not reach.
        if not (np.linalg.norm(expected - first) > 0 if pure else moved):
            raise Mismatch(f"{what}, table {name!r}: serial training changed nothing to compare")
        for columns in _CTR_COLUMNS[part] if name in counted else [slice(None)]:
            off, change = (float(np.linalg.norm((a - expected)[:, columns])) for a in (got, first))
            error = off and (off / change if change else math.inf)
            if not error < TOLERANCE:
                raise Mismatch(
                    f"{what}, table {name!r}: off by {error:.1e} of the serial run's change"
                )
            worst = max(worst, error)
    return worst
