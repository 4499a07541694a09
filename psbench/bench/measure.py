"""One timed training of one strategy, and getting it ready to be timed. Here is the clock."""

import gc
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from psbench import machine
from psbench.bench import RunPlan
from psbench.bench.pacing import OnSimulatedGpu, gpu_sample_s
from psbench.bench.stragglers import Straggler
from psbench.cluster.clock import clock
from psbench.cluster.meter import Meter, Tally
from psbench.data.dataset import release_pages
from psbench.errors import CannotRunError, PsbenchError
from psbench.models.base import Model
from psbench.record import Census, Point
from psbench.runtime import shrinking
from psbench.runtime.loop import fetch_dense, gathered_logits, train, turns
from psbench.runtime.placement import Placement, Session
from psbench.strategies.base import Strategy
from psbench_kernels import Array

REHEARSAL = 1_000_003  # the repeat of pilots and trials, which no measured round has
_GOLDEN = (5**0.5 - 1) / 2
_STEADY_SHARE = 0.25
_WARM_UP_STEPS = 4
_THREAD_TRIALS, TRIAL_STEPS = 4, 24


# Where accuracy is measured, in 16ths of the run: densest early, where it changes fastest.
_STOPS = (1, 2, 3, 4, 6, 8, 10, 13, 16)


@dataclass(frozen=True, kw_only=True)
class Measurement:
    seed: int
    curve: list[Point]
    workers: list[Tally]
    servers: list[Tally]
    peak_rss_bytes: list[int | None]  # by rank; simulated ones have no memory of their own
    real_s: float  # what `seconds` took on this machine, which differs in a simulation
    diverged: bool
    steady_samples_per_s: float | None
    threads: int  # the first worker's
    straggling_s: float  # by which the slowest worker's compute held up the mean worker
    timelines: list[Array]  # on the first rank, if traced: each rank's rows of phase, start, end
    graph_failure: str | None  # why some rank could not capture a CUDA graph
    bounded_tables: dict[str, Census]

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
    """The stops, moved to where an update ends: one within an update would cost a step more.

    Between two of them each worker has a batch, or asynchronous ones would mostly stand idle.
    """
    batch, kept = placement.global_batch, [0]
    least = batch
    if not placement.kind.synchronous:
        least = len(placement.team.roles.workers) * placement.batch_size
    for stop in (round(stop / batch) * batch for stop in stops[:-1]):
        if kept[-1] + least <= stop < stops[-1]:
            kept.append(stop)
    return [*kept[1:], stops[-1]]


def measure(
    plan: RunPlan,
    placement: Placement,
    model: Model,
    stops: Sequence[int],
    repeat: int,
    most_spans: int = 0,
    until: Callable[[Point], bool] | None = None,
    steady: bool = False,
) -> Measurement:
    """Collective. Trains from fresh weights, and stops the clock at each stop to evaluate.

    It ends early at a point that satisfies `until`. If `steady`, it then times some of the same
    samples again, whose rows now exist. Each rank traces its first `most_spans` phases.
    """
    seed = plan.settings.seed + repeat
    rows, repeats = len(plan.dataset.train), plan.settings.repeats
    # Each round starts elsewhere.
    offset = repeat * rows // repeats if repeat < repeats else int(repeat * _GOLDEN % 1 * rows)
    sample_s = gpu_sample_s(plan, placement)
    job = plan.job(placement, model, seed, meter=Meter(most_spans, placement.backend.clock()))
    model = OnSimulatedGpu(model, sample_s) if sample_s else model
    cluster, roles = plan.cluster, placement.team.roles
    straggler = Straggler.parse(plan.settings.straggler, cluster.size)
    model = straggler.slowing(model, placement.backend, cluster.rank, seed)

    legs_s: list[float] = []

    def timed(strategy: Strategy, start: int, stop: int) -> float:
        size, every = placement.global_batch, plan.settings.shrink_interval or 2**62
        if cluster.leads_process:
            release_pages()
        # Under every strategy, a leg starts and ends with the dense weights on the workers. So a
        # stop costs no transfer that an unbroken training would have overlapped with a push.
        fetch_dense(strategy)
        strategy.workers.barrier()
        began_s, started = time.perf_counter(), clock.now_s()
        while start < stop:
            due = (start // every + 1) * every
            end = min(due + (start - due) % size, stop)  # a shrink splits no update
            bounds, start = turns(strategy, offset + start, offset + end, size), end
            batches = (plan.dataset.samples(*at, placement.backend) for at in bounds)
            train(strategy, model, batches, goes_on=end == stop)
            if end >= due:
                session.shrink_now()
        strategy.workers.barrier()
        own = clock.now_s() - started, time.perf_counter() - began_s
        # The longest view: from the first worker that started to the last that finished.
        seconds, real_s = np.max(strategy.workers.allgather(own), axis=0).tolist()
        legs_s.append(real_s)
        return float(seconds)

    def work(strategy: Strategy) -> list[Point]:
        curve = [_evaluate(strategy, model, plan, samples=0, seconds=0.0)]
        for stop in stops:
            seconds = curve[-1].seconds + timed(strategy, curve[-1].samples, stop)
            curve.append(point := _evaluate(strategy, model, plan, stop, seconds))
            if until and strategy.workers.broadcast(point.loss is None or until(point)):
                break
        return curve

    def again(strategy: Strategy) -> float:
        seen, batch = (curve or [])[-1].samples, placement.global_batch
        samples = min(seen, math.ceil(_STEADY_SHARE * seen / batch) * batch)
        return samples / timed(strategy, 0, samples)

    if cluster.leads_process:
        gc.collect()  # an earlier strategy's tables may hang on reference cycles
        machine.reset_peak_memory()
    curve, steady_per_s, finite, shortage, meter = None, None, True, None, job.meter
    censuses: dict[str, Census] = {}
    try:
        with Session(placement.kind, job) as session, np.errstate(all="ignore"):
            curve = session.run(work)
            finite = session.holding is None or session.holding.store.is_finite()
            meter, censuses = job.meter.so_far(), shrinking.census(job, session.holding)
            if steady:
                steady_per_s = session.run(again)
    except CannotRunError as error:
        shortage = str(error)
    except (PsbenchError, MemoryError) as error:
        # A lone rank waits for nobody, so it has run out of memory, and leaves nobody waiting.
        if len(roles.workers + roles.servers) > 1:
            raise
        shortage = str(error).rstrip(".")
        if isinstance(error, MemoryError):
            shortage = f"it ran out of memory. Use a smaller model{machine.or_address_limit()}"
    own = [
        [vars(point) for point in curve or []],
        asdict(meter.tally),
        None if cluster.simulated else machine.peak_memory_bytes(),
        sum(legs_s[: len(curve or []) - 1]),
        placement.team.threads,
        steady_per_s,
        finite,
        shortage,
        placement.backend.graph_failure(),
    ]
    curves, tallies, peaks, reals_s, threads, steadies, finites, shortages, failures = zip(
        *plan.cluster.everyone.allgather(own), strict=True
    )
    if any(shortages):
        raise CannotRunError(next(filter(None, shortages)))
    plain_censuses = {name: asdict(census) for name, census in censuses.items()}
    return Measurement(
        seed=seed,
        curve=[Point(**point) for point in curves[roles.workers[0]]],
        workers=[Tally(**tallies[rank]) for rank in roles.workers],
        servers=[Tally(**tallies[rank]) for rank in roles.servers],
        peak_rss_bytes=list(peaks),
        real_s=reals_s[roles.workers[0]],
        threads=threads[roles.workers[0]],
        steady_samples_per_s=steadies[roles.workers[0]],
        straggling_s=_straggling_s(plan, placement, meter),
        timelines=cluster.everyone.gather(_timeline(meter, bool(cluster.simulated)))
        if most_spans
        else [],
        bounded_tables={
            name: Census(**counts)
            for name, counts in (cluster.everyone.first_true(plain_censuses) or {}).items()
        },
        graph_failure=next(filter(None, failures), None),
        diverged=not all(finites)
        or any(point["loss"] is None for point in curves[roles.workers[0]]),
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


def _timeline(meter: Meter, simulated: bool) -> Array:
    """By the time of day, which machines share as closely as their clocks are set."""
    epoch_s = 0 if simulated else time.time() - time.perf_counter()
    return np.array(meter.timeline).reshape(-1, 3) + np.array([0, epoch_s, epoch_s])


def _evaluate(
    strategy: Strategy, model: Model, plan: RunPlan, samples: int, seconds: float
) -> Point:
    """Only the first worker's point has the scores."""
    test, validation = plan.dataset.test, plan.dataset.validation
    score, loss = plan.scores(test, gathered_logits(strategy, model, test))
    validation_score, validation_loss = plan.scores(
        validation, gathered_logits(strategy, model, validation)
    )
    return Point(
        samples=samples,
        seconds=seconds,
        score=score,
        loss=loss,
        validation_score=validation_score,
        validation_loss=validation_loss,
    )


def warmed_up(plan: RunPlan, placement: Placement) -> Placement:
    """Compiles all that will be timed. Where workers have cores to spare, it also finds out
    whether threads help: on small batches or a busy machine, they do harm."""
    trial_speed(plan, placement, _WARM_UP_STEPS)
    threaded = placement.team.workers and placement.team.threads > 1 and placement.backend.on_host
    if plan.settings.threads or not any(plan.cluster.everyone.allgather(bool(threaded))):
        return placement
    plain = replace(placement, team=replace(placement.team, threads=1))
    rounds = [[trial_speed(plan, own) for own in (placement, plain)] for _ in range(_THREAD_TRIALS)]
    with_threads, without = np.max(rounds, axis=0)  # so short a run is only ever disturbed
    return placement if with_threads > without else plain


def trial_speed(plan: RunPlan, placement: Placement, steps: int = TRIAL_STEPS) -> float:
    run = trial(plan, placement, steps)
    return run.samples / run.seconds


def trial(plan: RunPlan, placement: Placement, steps: int = TRIAL_STEPS) -> Measurement:
    """Collective. The first few steps of each worker."""
    step_samples = len(placement.team.roles.workers) * placement.batch_size
    samples = min(steps * step_samples, plan.settings.samples or 0)
    plan = replace(plan, checking=True)
    test, model = plan.dataset.test, plan.model(placement.backend)
    few = test.slice(0, min(len(test), plan.cluster.size * 8))  # little to evaluate on
    plan = replace(plan, dataset=replace(plan.dataset, test=few, validation=few.slice(0, 0)))
    return measure(plan, placement, model, [samples], repeat=0)
