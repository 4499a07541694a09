"""From measurements to a strategy's entry in the record."""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean, median

from psbench.bench import defaults
from psbench.bench.measure import Measurement
from psbench.bench.plan import Entrant
from psbench.cluster.meter import PHASES
from psbench.config import Settings
from psbench.record import Check, Point, Repeat, Result
from psbench.strategies.base import Strategy

_TARGET_SHARE = 0.9  # of the baseline's gain in AUC
_LEAST_GAIN = 0.01  # below this, nothing was learned


@dataclass(kw_only=True)
class Standing:
    """All that is known of one strategy so far."""

    name: str
    kind: type[Strategy]
    compress: str | None = None
    entrant: Entrant | None = None
    skipped: str | None = None
    check: Check | None = None
    measurements: list[Measurement] = field(default_factory=list)


def target_auc(standings: list[Standing], settings: Settings) -> float | None:
    """Near what `single` reaches or, without it, the best synchronous strategy, or the best."""
    if settings.target_auc is not None:
        return settings.target_auc
    baselines = []
    for standing in standings:
        curves = [measurement.curve for measurement in standing.measurements]
        end = _median([_chosen(curve).auc for curve in curves])
        if standing.entrant and standing.check and standing.check.passed and end is not None:
            start = max(0.5, *(curve[0].auc or 0 for curve in curves))
            if end - start >= _LEAST_GAIN and not any(
                run.diverged for run in standing.measurements
            ):
                serial = standing.entrant.kind.synchronous
                baselines.append(
                    (serial and len(standing.entrant.team.roles.workers) == 1, serial, end, start)
                )
    if not baselines:
        return None
    *_, end, start = max(baselines)
    return round(start + _TARGET_SHARE * (end - start), 4)


def result(standing: Standing, settings: Settings, target: float | None) -> Result:
    entrant, runs = standing.entrant, standing.measurements
    entry = Result(
        strategy=standing.name,
        compress=standing.compress,
        skipped=standing.skipped,
        check=standing.check,
    )
    if entrant is None:
        return entry
    roles = entrant.team.roles
    lr, sparse_lr = defaults.learning_rates(settings, entrant.global_batch)
    entry = replace(
        entry,
        workers=len(roles.workers),
        servers=len(roles.servers),
        device=entrant.devices.kind,
        uses_collectives=entrant.kind.uses_collectives,
        crosses_nodes=entrant.kind.crosses_nodes,
        lr=lr,
        sparse_lr=sparse_lr,
        global_batch=entrant.global_batch,
    )
    if not runs:
        return entry
    repeats = [_repeat(run, target) for run in runs]
    tallies = [tally for run in runs for tally in run.workers + run.servers]
    pushes = sum(tally.staleness_count for tally in tallies)
    times = [math.inf if r.time_to_target_s is None else r.time_to_target_s for r in repeats]
    return replace(
        entry,
        diverged=any(run.diverged for run in runs),
        updates=max(tally.updates for tally in tallies),
        threads=runs[0].threads,
        samples=runs[0].samples,
        samples_per_s=median(repeat.samples_per_s for repeat in repeats),
        repeats=repeats,
        auc=_median([repeat.auc for repeat in repeats]),
        log_loss=_median([repeat.log_loss for repeat in repeats]),
        time_to_target_s=median(times) if median(times) < math.inf else None,
        bytes_per_sample=sum(t.sent_bytes for t in tallies) / sum(run.samples for run in runs),
        phases_s=_phases([[t.wall_s for t in run.workers] for run in runs]),
        phases_cpu_s=_phases([[t.cpu_s for t in run.workers] for run in runs]),
        server_phases_s=_phases([[t.wall_s for t in run.servers] for run in runs]),
        server_phases_cpu_s=_phases([[t.cpu_s for t in run.servers] for run in runs]),
        staleness={
            "mean": sum(tally.staleness_sum for tally in tallies) / max(pushes, 1),
            "max": max(tally.staleness_max for tally in tallies),
        },
        peak_rss_bytes={
            role: max((run.peak_rss_bytes[rank] for run in runs for rank in ranks), default=None)
            for role, ranks in (("worker", roles.workers), ("server", roles.servers))
        },
    )


def time_to_target(curve: list[Point], target: float | None) -> float | None:
    """When the curve first reaches the target, on a straight line between its points."""
    for before, after in pairwise(curve):
        if target is not None and before.auc is not None and (after.auc or 0) >= target:
            if before.auc >= target:  # untrained weights are good enough: nothing was reached
                return None
            share = (target - before.auc) / ((after.auc or 0) - before.auc)
            return before.seconds + share * (after.seconds - before.seconds)
    return None


def _repeat(run: Measurement, target: float | None) -> Repeat:
    return Repeat(
        seed=run.seed,
        seconds=run.seconds,
        samples_per_s=run.samples / run.seconds,
        auc=_chosen(run.curve).auc,
        log_loss=_chosen(run.curve).log_loss,
        time_to_target_s=time_to_target(run.curve, target),
        curve=run.curve,
    )


def _chosen(curve: list[Point]) -> Point:
    """The point that was best on validation rows; without those, the last."""
    scored = [point for point in curve[1:] if point.validation_log_loss is not None]
    return min(scored, key=lambda point: point.validation_log_loss or 0, default=curve[-1])


def _median(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known and len(known) == len(values) else None


def _phases(runs: list[list[dict[str, float]]]) -> dict[str, float] | None:
    """The mean rank's seconds in each phase."""
    if not runs[0]:
        return None
    return {p: median(fmean(rank[p] for rank in ranks) for ranks in runs) for p in PHASES}
