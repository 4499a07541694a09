"""Equals serial: a synchronous strategy against one process on the NumPy reference kernels.

Adaptive optimizers magnify rounding and hide a wrong scale, so three things are compared:

1. Weights under SGD, after three steps on the same global batches.
2. The chosen optimizer's state, after the same.
3. Its weights after one step, against a replay of each worker's batch.

The first two run in float64. In float32, rounding now and then tips a ReLU over and a correct
strategy would fail. The third runs in float32, on the very code that is timed.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from psbench.bench.checks.holdings import Mismatch, assemble, require_same_keys
from psbench.bench.plan import Entrant, Plan
from psbench.config import Settings
from psbench.data.batch import Batch
from psbench.models.base import Model
from psbench.strategies.base import Job, Strategy
from psbench.strategies.loop import train
from psbench.strategies.session import run_job
from psbench.tables.backend import reference_backend
from psbench.tables.keys import slices
from psbench.tables.spec import Contents, Params, Push
from psbench.tables.store import Store
from psbench_kernels import Array, ctr_row

TOLERANCE = 1e-3  # of the norm of the serial run's change
_LARGEST_BATCH = 128
# A click or a second show passes it, so that three steps both create embeddings and update them.
_EMBEDX_THRESHOLD = 0.15
# A CTR row's counts would drown its weights, so each kind of column is compared by itself.
_CTR_COLUMNS = {
    "weights": (slice(ctr_row.COUNTS), slice(ctr_row.W, ctr_row.X), slice(ctr_row.X, None)),
    "state": tuple(slice(column, column + 1) for column in range(ctr_row.STATE_WIDTH)),
}

Tables = dict[str, Contents]


def check_equals_serial(plan: Plan, entrant: Entrant) -> str:
    # The user's rates may be 0 or may diverge; neither says anything about the strategy.
    chosen = replace(plan.settings, lr=None, sparse_lr=None, l1=0.0, pass_steps=2)
    chosen = replace(chosen, embedx_threshold=_EMBEDX_THRESHOLD)
    sgd = replace(chosen, optimizer="sgd", sparse_optimizer="sgd")
    steps = _unequal_batches(
        len(entrant.team.roles.workers), min(entrant.batch_size, _LARGEST_BATCH)
    )
    trials = [
        ("weights under SGD", "weights", sgd, "float64", steps),
        ("optimizer state", "state", chosen, "float64", steps),
        ("weights after one step", "weights", chosen, "float32", steps[:1]),
    ]
    worst, mismatches = 0.0, []
    for what, part, settings, dtype, batches in trials:
        job, actual = _distributed(plan, entrant, settings, dtype, batches)
        if plan.cluster.rank == entrant.team.roles.workers[0]:
            if len(batches) > 1:
                batches = [[slice(step[0].start, step[-1].stop)] for step in batches]
            model = plan.model(reference_backend(), dtype)
            rows = [
                [plan.dataset.samples(b.start, b.stop, reference_backend()) for b in step]
                for step in batches
            ]
            try:
                worst = max(worst, _error(job, what, part, actual, *_serial(job, model, rows)))
            except Mismatch as mismatch:
                mismatches.append(mismatch)
        plan.cluster.everyone.barrier()
    if mismatches:
        raise mismatches[0]
    return f"equals one process on the NumPy reference, to {worst:.0e} of its change"


def _unequal_batches(workers: int, largest: int) -> list[list[slice]]:
    """Three steps of consecutive samples. In the second, the last of several workers has none."""
    sizes = np.random.default_rng(0).integers(largest // 2 + 1, largest + 3, (3, workers))
    if workers > 1:
        sizes[0, 0] = sizes[0, 1] + 1
        sizes[1, -1] = 0
    bounds = slices(sizes.ravel().tolist())
    return [bounds[step * workers : (step + 1) * workers] for step in range(3)]


def _distributed(
    plan: Plan, entrant: Entrant, settings: Settings, dtype: str, steps: Sequence[Sequence[slice]]
) -> tuple[Job, Tables]:
    model = plan.model(entrant.backend, dtype)
    job = plan.job(entrant, model, settings.seed, settings)

    def work(strategy: Strategy) -> None:
        own = (step[strategy.workers.rank] for step in steps)
        train(
            strategy, model, (plan.dataset.samples(b.start, b.stop, entrant.backend) for b in own)
        )

    return job, assemble(job, run_job(entrant.kind, job, work, keep=True)[1])


def _serial(job: Job, model: Model, steps: Sequence[Sequence[Batch]]) -> tuple[Tables, Tables]:
    """The tables without and with these steps, each the weighted mean of its batches."""
    backend = reference_backend()
    untrained, store = Store.private(job.tables, backend), Store.private(job.tables, backend)
    untrained.set_dense(job.initial)
    store.set_dense(job.initial)
    for batches in steps:
        store.apply_mean([_replayed(model, batch, store, untrained) for batch in batches])
    return untrained.contents(), store.contents()


def _replayed(
    model: Model, batch: Batch, store: Store, untrained: Store
) -> tuple[Push, dict[str, Array]]:
    """A batch's gradients, and the keys of their rows."""
    pulled: dict[str, Array] = {}

    def pull(keys: Mapping[str, Array], train: bool) -> Params:
        untrained.pull(keys, create=train)
        params = store.pull(keys, create=train)
        pulled.update({name: distinct.copy() for name, distinct in params.keys.items()})
        return params._replace(more=pull)

    _, grads = model.gradients(pull(model.keys(batch), True), batch)
    return Push({name: grad.copy() for name, grad in grads.items()}, len(batch), 1.0), pulled


def _error(job: Job, what: str, part: str, actual: Tables, start: Tables, serial: Tables) -> float:
    require_same_keys(actual, serial)
    worst, counted = 0.0, {spec.name for spec in job.tables if spec.ctr}
    for name in serial:
        got, first, expected = (getattr(tables[name], part) for tables in (actual, start, serial))
        if expected.size == 0:
            continue
        if not np.linalg.norm(expected - first) > 0:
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
