"""From measurements to a strategy's entry in the record."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean, median, median_low
from types import NoneType
from typing import Any

import numpy as np

from psbench.bench import RunPlan, RunSettings
from psbench.bench.measure import Measurement
from psbench.cluster.meter import PHASES, Tally
from psbench.errors import CannotRunError
from psbench.metric import Metric
from psbench.record import Check, Load, Point, Repeat, Result, Trial
from psbench.runtime.placement import Placement
from psbench.runtime.settings import learning_rates
from psbench.strategies.base import Strategy


@dataclass(kw_only=True)
class Entry:
    """All that is known of one strategy so far."""

    name: str
    kind: type[Strategy]
    compress: str | None = None
    placement: Placement | None = None
    skipped: str | None = None
    check: Check | None = None
    measurements: list[Measurement] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    tuned: dict[str, Any] = field(default_factory=dict)  # the settings of the best trial
    search_finished: bool = True
    core_each: Repeat | None = None
    unsimulated: str | None = None  # why it has no `core_each`, if that was tried
    twin: "Entry | None" = None  # an earlier entry of the same strategy, which this one copies

    @property
    def runs(self) -> bool:
        return self.placement is not None and not self.skipped

    def settings(self, shared: RunSettings) -> RunSettings:
        return replace(shared, compress=self.compress, **self.tuned)

    def plan(self, shared: RunPlan) -> RunPlan:
        return replace(shared, settings=self.settings(shared.settings))

    @contextmanager
    def skipping(self) -> Iterator[None]:
        """A strategy that turns out unable to run is skipped, and the run goes on."""
        try:
            yield
        except CannotRunError as error:
            self.skipped = str(error)
            self.measurements.clear()


def result_of(entry: Entry, settings: RunSettings, target: float | None, metric: Metric) -> Result:
    placement, runs = entry.placement, entry.measurements
    found = Result(
        strategy=entry.name,
        compress=entry.compress,
        skipped=entry.skipped,
        check=entry.check,
        tuning=entry.trials,
    )
    if placement is None:
        return found
    roles = placement.team.roles
    lr, sparse_lr = learning_rates(entry.settings(settings), placement.update_batch)
    found = replace(
        found,
        workers=len(roles.workers),
        servers=len(roles.servers),
        device=placement.devices.kind,
        uses_collectives=placement.kind.uses_collectives,
        crosses_nodes=placement.kind.crosses_nodes,
        lr=lr,
        sparse_lr=sparse_lr,
        global_batch=placement.update_batch,
        options={name: _plain(own) for name, own in placement.options.items()},
    )
    if not runs:
        return found
    repeats = [repeat_of(run) for run in runs]
    tallies = [tally for run in runs for tally in run.workers + run.servers]
    by_staleness = np.sum([tally.staleness_histogram for tally in tallies], axis=0)
    steady = [run.steady_samples_per_s for run in runs if run.steady_samples_per_s]
    return replace(
        found,
        diverged=any(run.diverged for run in runs),
        updates=median_low(max(t.updates for t in run.workers + run.servers) for run in runs),
        threads=runs[0].threads,
        samples=median_low(run.samples for run in runs),
        samples_per_s=median(repeat.samples_per_s for repeat in repeats),
        repeats=repeats,
        core_each=entry.core_each,
        steady_samples_per_s=median(steady) if steady else None,
        score=_median([repeat.score for repeat in repeats]),
        loss=_median([repeat.loss for repeat in repeats]),
        bytes_per_sample=sum(t.sent_bytes for t in tallies) / sum(run.samples for run in runs),
        phases_s=_phases([[t.wall_s for t in run.workers] for run in runs]),
        phases_cpu_s=_phases([[t.cpu_s for t in run.workers] for run in runs]),
        server_phases_s=_phases([[t.wall_s for t in run.servers] for run in runs]),
        server_phases_cpu_s=_phases([[t.cpu_s for t in run.servers] for run in runs]),
        staleness={
            "mean": sum(tally.staleness_sum for tally in tallies) / max(int(by_staleness.sum()), 1),
            "max": max(tally.staleness_max for tally in tallies),
        },
        peak_rss_bytes={
            role: max(
                filter(None, (run.peak_rss_bytes[r] for run in runs for r in ranks)), default=None
            )
            for role, ranks in (("worker", roles.workers), ("server", roles.servers))
        },
        worker_loads=_loads(roles.workers, [run.workers for run in runs]),
        server_loads=_loads(roles.servers, [run.servers for run in runs]),
        exchange_s=median(fmean(map(_exchange_s, run.workers)) for run in runs),
        straggling_s=max(0.0, median(run.straggling_s for run in runs)),
        staleness_histogram=np.trim_zeros(by_staleness, "b").tolist(),
    ).timed_to(target, metric)


def _plain(option: Any) -> Any:
    """A user's strategy may have options that JSON cannot hold."""
    is_finite = type(option) is float and math.isfinite(option)
    return option if is_finite or type(option) in (NoneType, bool, int, str) else str(option)


def _loads(ranks: tuple[int, ...], runs: list[list[Tally]]) -> list[Load]:
    return [
        Load(
            rank=rank,
            samples=round(median(t.samples for t in tallies)),
            sent_bytes=round(median(t.sent_bytes for t in tallies)),
            compute_s=median(t.wall_s["compute"] for t in tallies),
            wait_s=median(t.wall_s["wait"] for t in tallies),
            busy_s=median(sum(s for p, s in t.wall_s.items() if p != "wait") for t in tallies),
        )
        for rank, *tallies in zip(ranks, *runs, strict=True)
    ]


def _exchange_s(worker: Tally) -> float:
    return sum(s for phase, s in worker.wall_s.items() if phase == "wait" or worker.sends_in[phase])


def repeat_of(run: Measurement) -> Repeat:
    best = chosen_point(run.curve)
    return Repeat(
        seed=run.seed,
        seconds=run.seconds,
        samples_per_s=run.samples / run.seconds,
        steady_samples_per_s=run.steady_samples_per_s,
        score=best.score,
        loss=best.loss,
        time_to_target_s=None,
        curve=run.curve,
        bounded_tables=run.bounded_tables,
    )


def chosen_point(curve: list[Point]) -> Point:
    """The point that was best on validation rows; without those, the last."""
    scored = [point for point in curve[1:] if point.validation_loss is not None]
    return min(scored, key=lambda point: point.validation_loss or 0, default=curve[-1])


def _median(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known and len(known) == len(values) else None


def _phases(runs: list[list[dict[str, float]]]) -> dict[str, float] | None:
    """The mean rank's seconds in each phase."""
    if not runs[0]:
        return None
    return {p: median(fmean(rank[p] for rank in ranks) for ranks in runs) for p in PHASES}
