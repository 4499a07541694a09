"""One timed training of one strategy. Here is the clock."""

import gc
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from psbench import machine
from psbench.bench.plan import Entrant, Plan
from psbench.cluster.meter import Tally
from psbench.data.batch import Batch
from psbench.data.metrics import auc, log_loss
from psbench.data.store import release_pages
from psbench.errors import CannotRunError
from psbench.models.base import Model
from psbench.record import Point
from psbench.strategies.base import Strategy
from psbench.strategies.loop import predict, train, turns
from psbench.strategies.session import Session
from psbench.tables.keys import even_slices
from psbench_kernels import Array

_EVALUATION_BATCH = 1024


@dataclass(frozen=True, kw_only=True)
class Measurement:
    seed: int
    curve: list[Point]
    workers: list[Tally]
    servers: list[Tally]
    peak_rss_bytes: list[int]  # by rank
    diverged: bool
    threads: int  # the first worker's, for BLAS

    @property
    def seconds(self) -> float:
        return self.curve[-1].seconds

    @property
    def samples(self) -> int:
        return sum(worker.samples for worker in self.workers)


def measure(
    plan: Plan, entrant: Entrant, model: Model, marks: Sequence[int], repeat: int
) -> Measurement:
    """Collective. Trains from fresh weights, and stops the clock at each mark to evaluate."""
    seed = plan.settings.seed + repeat
    offset = (
        repeat * len(plan.dataset.train) // plan.settings.repeats
    )  # each round starts elsewhere
    job = plan.job(entrant, model, seed)

    def work(strategy: Strategy) -> list[Point]:
        curve = [_evaluate(strategy, model, plan, samples=0, seconds=0.0)]
        for mark in marks:
            bounds = turns(
                strategy, offset + curve[-1].samples, offset + mark, entrant.global_batch
            )
            release_pages()
            strategy.workers.barrier()
            started = time.perf_counter()
            train(
                strategy, model, (plan.dataset.samples(*batch, entrant.backend) for batch in bounds)
            )
            strategy.workers.barrier()
            # The longest view: from the first worker that started to the last that finished.
            elapsed_s = max(strategy.workers.allgather(time.perf_counter() - started))
            curve.append(_evaluate(strategy, model, plan, mark, curve[-1].seconds + elapsed_s))
        return curve

    gc.collect()  # an earlier strategy's tables may hang on reference cycles
    machine.reset_peak_memory()
    curve, finite, shortage = None, True, None
    try:
        # Overflow is reported once, as divergence, and not by NumPy on every rank.
        with (
            threadpool_limits(entrant.team.threads),
            np.errstate(all="ignore"),
            Session(entrant.kind, job) as session,
        ):
            curve = session.run(work)
            finite = session.holding is None or session.holding.store.is_finite()
    except CannotRunError as error:
        shortage = str(error)
    own = [
        [vars(point) for point in curve or []],
        asdict(job.meter.tally),
        machine.peak_memory_bytes(),
        entrant.team.threads,
        finite,
        shortage,
    ]
    curves, tallies, peaks, threads, finites, shortages = zip(
        *plan.cluster.everyone.allgather(own), strict=True
    )
    if any(shortages):
        raise CannotRunError(next(filter(None, shortages)))
    roles = entrant.team.roles
    return Measurement(
        seed=seed,
        curve=[Point(**point) for point in curves[roles.workers[0]]],
        workers=[Tally(**tallies[rank]) for rank in roles.workers],
        servers=[Tally(**tallies[rank]) for rank in roles.servers],
        peak_rss_bytes=list(peaks),
        threads=threads[roles.workers[0]],
        diverged=not all(finites)
        or any(point["log_loss"] is None for point in curves[roles.workers[0]]),
    )


def _evaluate(strategy: Strategy, model: Model, plan: Plan, samples: int, seconds: float) -> Point:
    """Only the first worker's point has the scores."""
    test, validation = plan.dataset.test, plan.dataset.validation
    test_logits = gathered_logits(strategy, model, test)
    validation_logits = gathered_logits(strategy, model, validation)
    first = strategy.workers.rank == 0
    return Point(
        samples=samples,
        seconds=seconds,
        auc=auc(test.labels, test_logits) if first else None,
        log_loss=log_loss(test.labels, test_logits),
        validation_log_loss=log_loss(validation.labels, validation_logits),
    )


def gathered_logits(strategy: Strategy, model: Model, rows: Batch) -> Array:
    """The workers share the rows; the first gets all logits, and the others none."""
    parts = []
    if len(rows):
        own = even_slices(len(rows), strategy.workers.size)[strategy.workers.rank]
        logits = predict(strategy, model, rows.slice(own.start, own.stop), _EVALUATION_BATCH)
        parts = strategy.workers.gather(logits)
    return np.concatenate(parts) if parts else np.empty(0)
