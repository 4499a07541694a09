"""One timed training of one strategy, and getting it ready to be timed. Here is the clock."""

import gc
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import median

import numpy as np

from psbench import machine
from psbench.bench import RunPlan
from psbench.bench.stragglers import Straggler
from psbench.cluster.meter import Meter, Tally
from psbench.data.dataset import release_pages
from psbench.errors import CannotRunError, PsbenchError
from psbench.models.base import Model
from psbench.models.task import scores
from psbench.record import Point
from psbench.runtime.loop import gathered_logits, train, turns
from psbench.runtime.placement import Placement, Session
from psbench.strategies.base import Strategy
from psbench_kernels import Array

_WARM_UP_STEPS = 4
_THREAD_TRIALS, _TRIAL_STEPS = 3, 24


# Where accuracy is measured, in 16ths of the run: densest early, where it changes fastest.
_STOPS = (1, 2, 3, 4, 6, 8, 10, 13, 16)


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


def evaluation_stops(plan: RunPlan, placements: list[Placement]) -> list[int]:
    """The sample counts at which every strategy stops to be evaluated."""
    samples, batches = plan.settings.samples or 0, [p.global_batch for p in placements] or [1]
    # Where they can, stops fall between the updates of every strategy.
    unit = math.lcm(*batches)
    if unit > samples // _STOPS[-1]:
        unit = max(batches)
    inner = {samples * stop // _STOPS[-1] // unit * unit for stop in _STOPS[:-1]}
    return sorted(inner - {0} | {samples})


def at_whole_steps(placement: Placement, stops: Sequence[int]) -> list[int]:
    """The stops, moved to where an update ends: one within an update would cost a step more."""
    inner = {round(stop / placement.global_batch) * placement.global_batch for stop in stops[:-1]}
    return [*sorted(stop for stop in inner if 0 < stop < stops[-1]), stops[-1]]


def measure(
    plan: RunPlan,
    placement: Placement,
    model: Model,
    stops: Sequence[int],
    repeat: int,
    most_spans: int = 0,
) -> Measurement:
    """Collective. Trains from fresh weights, and stops the clock at each stop to evaluate.

    Each rank traces its first `most_spans` phases.
    """
    seed = plan.settings.seed + repeat
    # Each round starts elsewhere.
    offset = repeat * len(plan.dataset.train) // plan.settings.repeats
    job = plan.job(placement, model, seed, meter=Meter(most_spans, placement.backend.clock()))
    cluster, roles = plan.cluster, placement.team.roles
    straggler = Straggler.parse(plan.settings.straggler, cluster.size)
    model = straggler.slowing(model, placement.backend, cluster.rank, seed)

    def work(strategy: Strategy) -> list[Point]:
        curve = [_evaluate(strategy, model, plan, samples=0, seconds=0.0)]
        for stop in stops:
            bounds = turns(
                strategy, offset + curve[-1].samples, offset + stop, placement.global_batch
            )
            release_pages()
            strategy.workers.barrier()
            started = time.perf_counter()
            train(
                strategy,
                model,
                (plan.dataset.samples(*batch, placement.backend) for batch in bounds),
            )
            strategy.workers.barrier()
            # The longest view: from the first worker that started to the last that finished.
            elapsed_s = max(strategy.workers.allgather(time.perf_counter() - started))
            curve.append(_evaluate(strategy, model, plan, stop, curve[-1].seconds + elapsed_s))
        return curve

    gc.collect()  # an earlier strategy's tables may hang on reference cycles
    machine.reset_peak_memory()
    curve, finite, shortage = None, True, None
    try:
        with Session(placement.kind, job) as session, np.errstate(all="ignore"):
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
        placement.team.threads,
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
        straggling_s=_straggling_s(plan, placement, job.meter),
        timelines=cluster.everyone.gather(_timeline(job.meter)) if most_spans else [],
        diverged=not all(finites)
        or any(point["log_loss"] is None for point in curves[roles.workers[0]]),
    )


def _straggling_s(plan: RunPlan, placement: Placement, meter: Meter) -> float:
    """Collective. Workers in step wait for the slowest of each step, workers under a bound for
    the slowest over the run, and others for nobody."""
    workers, everyone = placement.team.roles.workers, plan.cluster.everyone
    if placement.kind.lead_bound(placement.options) is None or len(workers) == 1:
        return 0.0
    totals = np.array(everyone.allgather(meter.tally.wall_s["compute"]))[list(workers)]
    if not placement.kind.synchronous:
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


def _evaluate(
    strategy: Strategy, model: Model, plan: RunPlan, samples: int, seconds: float
) -> Point:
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


def warmed_up(plan: RunPlan, placement: Placement) -> Placement:
    """Compiles all that will be timed. Where workers have cores to spare, it also finds out
    whether BLAS threads help: on small batches or a busy machine, they do harm."""
    trial_speed(plan, placement, _WARM_UP_STEPS)
    threaded = placement.team.workers and placement.team.threads > 1 and placement.backend.on_host
    if plan.settings.threads or not any(plan.cluster.everyone.allgather(bool(threaded))):
        return placement
    plain = replace(placement, team=replace(placement.team, threads=1))
    gains = [trial_speed(plan, placement) / trial_speed(plan, plain) for _ in range(_THREAD_TRIALS)]
    return placement if median(gains) > 1 else plain


def trial_speed(plan: RunPlan, placement: Placement, steps: int = _TRIAL_STEPS) -> float:
    """Collective. Samples per second over the first few steps of each worker."""
    step_samples = len(placement.team.roles.workers) * placement.batch_size
    samples = min(steps * step_samples, plan.settings.samples or 0)
    plan = replace(plan, checking=True)
    test, model = plan.dataset.test, plan.model(placement.backend)
    few = test.slice(0, min(len(test), plan.cluster.size * 8))  # little to evaluate on
    plan = replace(plan, dataset=replace(plan.dataset, test=few, validation=few.slice(0, 0)))
    return samples / measure(plan, placement, model, [samples], repeat=0).seconds
