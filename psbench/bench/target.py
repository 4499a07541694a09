"""What every strategy races to, and where it stops to be scored on the way."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median

from psbench.bench import RunPlan
from psbench.bench.measure import REHEARSAL, Measurement, evaluation_stops, measure
from psbench.bench.results import Entry, chosen_point
from psbench.metric import AUC, GROUP_AUC
from psbench.record import Point, crossing
from psbench.runtime.placement import Placement
from psbench.runtime.settings import learning_rates

# Of the baseline's gain. A run of fixed length cannot wait for a late strategy, so it asks less.
_RACE_SHARE, _FIXED_SHARE = 0.98, 0.9
_LUCK = 4  # over the root of the rows: the share of a pilot's gain that others may not repeat
_LEAST_AUC_GAIN, _LEAST_RELATIVE_GAIN = 0.01, 0.005  # below these, nothing was learned
_RATE_STEP, _MOST_RATE_STEPS = 3, 6
_STOP_GROWTH = 2 ** (1 / 4)  # so that at most a sixth of a run lies past the target


@dataclass(frozen=True, kw_only=True)
class Target:
    score: float | None = None  # on the test rows
    validation_score: float | None = None  # its like on the validation rows, for tuning
    samples: float | None = None  # that the baseline needed
    lr_factor: float = 1.0  # under which the baseline was most accurate

    def stops(self, plan: RunPlan, placements: list[Placement]) -> list[int]:
        cap, samples = plan.settings.cap, plan.settings.samples or 0
        if not cap or self.score is None:
            return evaluation_stops(plan, placements)
        first = max(1, min((self.samples or samples / 4) / 4, cap))
        count = math.ceil(math.log(cap / first, _STOP_GROWTH))
        return sorted({round(first * _STOP_GROWTH**stop) for stop in range(count)} | {cap})

    def finish(self, plan: RunPlan) -> Callable[[Point], bool] | None:
        """What ends a run before its last stop."""
        if not plan.settings.cap or self.score is None:
            return None
        return lambda point: plan.metric.reaches(point.score, self.score)


def chance(plan: RunPlan, validation: bool = False) -> float | None:
    """The score of a model that learns nothing. That of a user's own metric is unknown."""
    rows = plan.dataset.validation if validation else plan.dataset.test
    if plan.metric.own or not len(rows):
        return None
    return plan.objective.chance(rows.labels.ravel(), rows.weights)


def set_target(plan: RunPlan, entries: list[Entry], progress: Callable[[str], None]) -> Target:
    """Collective. From a pilot: a training of the baseline that is not timed."""
    settings = plan.settings
    if (asked := settings.target) is not None:
        goal = _goal_like(asked, plan, entries, progress) if settings.searched else asked
        return Target(score=asked, validation_score=goal)
    if not (settings.cap or settings.budget or settings.search):
        return Target()
    for entry in _baselines(entries):
        with entry.skipping():
            progress(f"{entry.name}: finding the target")
            factor, pilot = _best_pilot(entry.plan(plan), entry)
            if (target := _near_the_best(plan, [pilot])) is not None:
                reached = crossing(pilot.curve, target, plan.metric)
                return Target(
                    score=target if settings.cap or settings.budget else None,
                    validation_score=_near_the_best(
                        plan, [_on_validation_rows(pilot)], validation=True
                    ),
                    samples=reached and reached[1],
                    lr_factor=factor,
                )
    return Target()


def _goal_like(
    target: float, plan: RunPlan, entries: list[Entry], progress: Callable[[str], None]
) -> float:
    """Validation rows may be so much harder than the test rows that no trial reaches the target."""

    def reached(point: Point) -> bool:
        return plan.metric.reaches(point.score, target)

    for entry in _baselines(entries):
        with entry.skipping():
            progress(f"{entry.name}: finding the target for tuning")
            last = _pilot(entry.plan(plan), entry, until=reached).curve[-1]
            if last.score is not None and last.validation_score is not None:
                return target + last.validation_score - last.score
    return target


def target_of(plan: RunPlan, entries: list[Entry], target: Target) -> float | None:
    """Runs of a fixed length and number need no pilot: the baseline's own set the target."""
    if target.score is not None or plan.settings.cap or plan.settings.budget:
        return target.score
    targets = (_near_the_best(plan, entry.measurements) for entry in _baselines(entries))
    return next((target for target in targets if target is not None), None)


def _baselines(entries: list[Entry]) -> list[Entry]:
    """A lone worker first, and then the synchronous strategies."""

    def order(entry: Entry) -> tuple[bool, bool]:
        assert entry.placement is not None
        return not entry.kind.synchronous, len(entry.placement.team.roles.workers) > 1

    return sorted((e for e in entries if e.runs and e.check and e.check.passed), key=order)


def _pilot(
    plan: RunPlan, entry: Entry, until: Callable[[Point], bool] | None = None
) -> Measurement:
    placement = entry.placement
    assert placement is not None
    stops, model = evaluation_stops(plan, [placement]), plan.model(placement.backend)
    return measure(plan, placement, model, stops, REHEARSAL, until=until)


def _best_pilot(plan: RunPlan, entry: Entry) -> tuple[float, Measurement]:
    """If rates are searched, the pilot's moves for as long as validation rows score it better."""
    assert entry.placement is not None
    lr, sparse_lr = learning_rates(plan.settings, entry.placement.update_batch)

    def merit(run: Measurement) -> float:
        return plan.metric.merit(None if run.diverged else chosen_point(run.curve).validation_score)

    factor, best = 1.0, _pilot(plan, entry)
    for step in (_RATE_STEP, 1 / _RATE_STEP) if "lr" in plan.settings.searched else ():
        for _ in range(_MOST_RATE_STEPS):
            moved = factor * step
            other = _pilot(plan.but(lr=moved * lr, sparse_lr=moved * sparse_lr), entry)
            if not (merit(other) > merit(best) or (best.diverged and step < 1)):
                break
            factor, best = moved, other
        if factor != 1:
            break
    return factor, best


def _on_validation_rows(run: Measurement) -> Measurement:
    return replace(run, curve=[replace(point, score=point.validation_score) for point in run.curve])


def _near_the_best(
    plan: RunPlan, runs: Sequence[Measurement], validation: bool = False
) -> float | None:
    """Most of the way from chance, or the untrained model if that is better, to the runs' score."""
    metric, ends = plan.metric, [chosen_point(run.curve).score for run in runs]
    starts = [chance(plan, validation), *(run.curve[0].score for run in runs)]
    start = max(starts, key=metric.merit)
    if not runs or None in ends or start is None or any(run.diverged for run in runs):
        return None
    end = median(score for score in ends if score is not None)
    least = _LEAST_AUC_GAIN if metric in (AUC, GROUP_AUC) else _LEAST_RELATIVE_GAIN * abs(start)
    if metric.merit(end) - metric.merit(start) <= least:
        return None
    rows, share = len(plan.dataset.validation if validation else plan.dataset.test), _FIXED_SHARE
    if plan.settings.cap:
        share = max(share, min(1 - _LUCK / math.sqrt(rows), _RACE_SHARE))
    return float(metric.text(start + share * (end - start)))
