"""One timed training of one strategy. Here is the clock."""

import gc
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from psbench import machine
from psbench.bench.plan import Entrant, Plan
from psbench.bench.stragglers import Straggler
from psbench.cluster.meter import Meter, Tally
from psbench.data.batch import Batch
from psbench.data.store import release_pages
from psbench.errors import CannotRunError, PsbenchError
from psbench.models.base import Model
from psbench.models.task import scores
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
    straggling_s: float  # by which the slowest worker's compute held up the mean worker
    timelines: list[Array]  # on the first rank, if traced: each rank's rows of phase, start, end

    @property
    def seconds(self) -> float:
        return self.curve[-1].seconds

    @property
    def samples(self) -> int:
        return sum(worker.samples for worker in self.workers)


def measure(
    plan: Plan,
    entrant: Entrant,
    model: Model,
    marks: Sequence[int],
    repeat: int,
    most_spans: int = 0,
) -> Measurement:
    """Collective. Trains from fresh weights, and stops the clock at each mark to evaluate.

    Each rank traces its first `most_spans` phases.
    """
    seed = plan.settings.seed + repeat
    # Each round starts elsewhere.
    offset = repeat * len(plan.dataset.train) // plan.settings.repeats
    job = replace(plan.job(entrant, model, seed), meter=Meter(most_spans, entrant.backend.clock()))
    cluster, roles = plan.cluster, entrant.team.roles
    straggler = Straggler.parse(plan.settings.straggler, cluster.size)
    model = straggler.slowing(model, entrant.backend, cluster.rank, seed)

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
    except (PsbenchError, MemoryError) as error:
        # A lone rank waits for nobody, so it has run out of memory, and leaves nobody waiting.
        if len(roles.workers + roles.servers) > 1:
            raise
        shortage = str(error).rstrip(".") or "it ran out of memory"
    job.meter.settle()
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
    return Measurement(
        seed=seed,
        curve=[Point(**point) for point in curves[roles.workers[0]]],
        workers=[Tally(**tallies[rank]) for rank in roles.workers],
        servers=[Tally(**tallies[rank]) for rank in roles.servers],
        peak_rss_bytes=list(peaks),
        threads=threads[roles.workers[0]],
        straggling_s=_straggling_s(plan, entrant, job.meter),
        timelines=cluster.everyone.gather(_timeline(job.meter)) if most_spans else [],
        diverged=not all(finites)
        or any(point["log_loss"] is None for point in curves[roles.workers[0]]),
    )


def _straggling_s(plan: Plan, entrant: Entrant, meter: Meter) -> float:
    """Collective. Workers in step wait for the slowest of each step, workers under a bound for
    the slowest over the run, and others for nobody."""
    workers, everyone = entrant.team.roles.workers, plan.cluster.everyone
    if entrant.kind.lead_bound(plan.settings) is None or len(workers) == 1:
        return 0.0
    totals = np.array(everyone.allgather(meter.tally.wall_s["compute"]))[list(workers)]
    if not entrant.kind.synchronous:
        return float(totals.max() - totals.mean())
    lag = 0.0
    if by_rank := everyone.gather(np.array(meter.compute_s)):
        kept = min(len(by_rank[rank]) for rank in workers)
        steps = np.array([by_rank[rank][:kept] for rank in workers])
        lag = steps.max(axis=0).sum() / steps.mean(axis=0).sum() - 1 if steps.any() else 0.0
    return float(everyone.broadcast(lag) * totals.mean())


def _timeline(meter: Meter) -> Array:
    """By the time of day, which machines share as closely as their clocks are set."""
    epoch_s = time.time() - time.perf_counter()
    return np.array(meter.timeline).reshape(-1, 3) + np.array([0, epoch_s, epoch_s])


def _evaluate(strategy: Strategy, model: Model, plan: Plan, samples: int, seconds: float) -> Point:
    """Only the first worker's point has the scores."""
    test, validation = plan.dataset.test, plan.dataset.validation
    auc, loss = scores(plan.task, test.labels, gathered_logits(strategy, model, test))
    _, validation_loss = scores(
        plan.task, validation.labels, gathered_logits(strategy, model, validation)
    )
    return Point(
        samples=samples,
        seconds=seconds,
        auc=auc,
        log_loss=loss,
        validation_log_loss=validation_loss,
    )


def gathered_logits(strategy: Strategy, model: Model, rows: Batch) -> Array:
    """The workers share the rows; the first gets all logits, and the others none."""
    parts = []
    if len(rows):
        own = even_slices(len(rows), strategy.workers.size)[strategy.workers.rank]
        logits = predict(strategy, model, rows.slice(own.start, own.stop), _EVALUATION_BATCH)
        parts = [part for part in strategy.workers.gather(logits) if len(part)]
    return np.concatenate(parts) if parts else np.empty(0)
