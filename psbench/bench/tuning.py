"""The same search for every strategy: one setting at a time, in each direction while that helps.

It never looks at the test rows, and it trains from weights that no measured round starts from.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from psbench.bench import RunPlan
from psbench.bench.budget import TUNING_SHARE, Budget
from psbench.bench.measure import REHEARSAL, at_whole_steps, measure, warmed_up
from psbench.bench.results import Entry
from psbench.bench.target import Target
from psbench.errors import CannotRunError
from psbench.record import Point, Trial, crossing
from psbench.runtime.placement import Placement
from psbench.runtime.settings import learning_rates
from psbench.strategies import FLAGS
from psbench.strategies.ps_async import MOST_AHEAD

USUAL_TRIALS, MOST_TRIALS = 16, 40  # of each strategy
_STEP, _INTERVAL_STEP = 2, 3
_SMALLEST_BATCH, _FEWEST_UPDATES = 16, 16  # in the pilot's length
# One timing is noisy, so settings within this factor of the best are timed again in a final.
_NEAR, _FINALISTS, _FINAL_ROUNDS = 1.25, 3, 4

Setting = Mapping[str, float]  # by the names in --search; `lr` is a factor on the usual rates


def tune(
    plan: RunPlan,
    entries: list[Entry],
    target: Target,
    budget: Budget,
    progress: Callable[[str], None],
) -> None:
    """Collective. The strategies take turns, so each may have as many trials as any other."""
    rows = plan.dataset.validation
    plan = replace(plan, dataset=replace(plan.dataset, test=rows, validation=rows.slice(0, 0)))
    stops = target.stops(plan, [entry.placement for entry in entries if entry.placement])
    searches = [_Search(plan, e, target, stops) for e in entries if e.runs and not e.twin]
    going = {search: search.climb() for search in searches}
    now_s, turn_s = budget.spent_s(), 0.0
    end_s = now_s + TUNING_SHARE * max(budget.seconds - now_s, 0)
    for turn in range(1, MOST_TRIALS + 1):
        if not going or now_s + turn_s > end_s:
            break
        progress(f"tuning {', '.join(search.entry.name for search in going)}: trial {turn}")
        for search, climb in list(going.items()):
            tried = False
            with search.entry.skipping():
                tried = next(climb, False)
            if not tried:
                del going[search]
        before_s, now_s = now_s, budget.spent_s()
        turn_s = now_s - before_s
    for search in searches:
        search.conclude()


@dataclass(eq=False)
class _Tried:
    setting: Setting
    changes: dict[str, Any]  # to the run's settings
    trial: Trial


def _seconds(tried: _Tried) -> float:
    return tried.trial.seconds_to_goal or math.inf


class _Search:
    def __init__(self, plan: RunPlan, entry: Entry, target: Target, stops: list[int]) -> None:
        assert entry.placement is not None
        self.entry, self._entrant = entry, entry.placement
        self._plan, self._target, self._stops = entry.plan(plan), target, stops
        self._tried: list[_Tried] = []
        self._best: _Tried | None = None
        entry.search_finished = False

    def climb(self) -> Iterator[bool]:
        """Yields after each trial. It ends where no neighbour is better."""
        known = {"lr": self._target.lr_factor, "batch_size": self._entrant.batch_size}
        if servers := len(self._entrant.team.roles.servers):
            known["servers"] = servers
        known |= self._entrant.options
        start = {name: known[name] for name in self._plan.settings.searched if name in known}
        before = None
        if start:
            self._best = self._try(start, "lr")
            yield True
        while self._best is not before:
            before = self._best
            for name in start:
                for up in (True, False):
                    yield from self._follow(name, up)
        self.entry.search_finished = True
        yield from self._final()

    def _final(self) -> Iterator[bool]:
        """The nearest rivals with other batches, servers or intervals take turns with the best."""
        if self._best is None:
            return
        limit_s = _NEAR * (self._best.trial.seconds_to_goal or 0)
        by_shape: dict[object, _Tried] = {}
        for own in [self._best, *sorted(self._tried, key=_seconds)]:
            if _seconds(own) <= limit_s:
                by_shape.setdefault(tuple({**own.setting, "lr": 1}.items()), own)
        times = {own: [_seconds(own)] for own in list(by_shape.values())[:_FINALISTS]}
        for _ in range(_FINAL_ROUNDS if len(times) > 1 else 0):
            for own, seconds in times.items():
                seconds.append(_seconds(self._run(own.setting, "final")))
                yield True
            for own, seconds in times.items():
                middle = median(seconds)
                own.trial = replace(
                    own.trial, seconds_to_goal=middle if middle < math.inf else None
                )
            self._best = min(times, key=_seconds)

    def conclude(self) -> None:
        entry, best = self.entry, self._best
        entry.trials = [replace(own.trial, chosen=own is best) for own in self._tried]
        entry.tuned = best.changes if best else {}

    def _follow(self, name: str, up: bool) -> Iterator[bool]:
        while best := self._best:
            value = self._neighbour(name, best, up)
            setting = {**best.setting, name: value or 0}
            if value is None or any(own.setting == setting for own in self._tried):
                return
            with suppress(CannotRunError):  # this setting does not suit the cluster; others may
                other = self._try(setting, name)
                if self._beats(other.trial, best.trial, name, up):
                    self._best = other
                yield True
            if self._best is best:
                return

    def _neighbour(self, name: str, best: _Tried, up: bool) -> float | None:
        value, samples = best.setting[name], self._plan.settings.samples or 0
        if name == "lr":
            return value * _STEP if up else value / _STEP
        workers, batch = len(self._entrant.team.roles.workers), best.trial.batch_size or 1
        step, least, most = {
            "batch_size": (_STEP, _SMALLEST_BATCH, samples // (workers * _FEWEST_UPDATES)),
            "pull_ahead": (_INTERVAL_STEP, 0, MOST_AHEAD),
            "servers": (_STEP, 1, self._plan.cluster.size - 1),
        }.get(name, (_INTERVAL_STEP, 1, samples // (workers * batch)))
        moved = min(max(1, value * step), most) if up else max(value // step, least)
        if name == "batch_size" and up and moved != value * step:
            return None
        return moved if (moved > value if up else moved < value) else None

    def _beats(self, other: Trial, best: Trial, name: str, up: bool) -> bool:
        if best.validation_score is None:  # it diverged, so smaller steps are the way
            return other.validation_score is not None or (name == "lr" and not up)
        if not (best.seconds_to_goal and best.samples_to_goal):
            merit = self._plan.metric.merit
            more_accurate = merit(other.validation_score) > merit(best.validation_score)
            return bool(other.seconds_to_goal) or more_accurate
        if name == "lr":  # judged by samples, which no other work on the machine can disturb
            return (other.samples_to_goal or math.inf) < best.samples_to_goal
        return (other.seconds_to_goal or math.inf) < best.seconds_to_goal

    def _try(self, setting: Setting, name: str) -> _Tried:
        self._tried.append(self._run(setting, name))
        return self._tried[-1]

    def _run(self, setting: Setting, name: str) -> _Tried:
        """A trial is dropped once it cannot beat the best, which differs from it in `name`."""
        plan, placement, changes = self._placed(setting)
        metric, goal, best = (
            plan.metric,
            self._target.validation_score,
            self._best and self._best.trial,
        )

        def until(point: Point) -> bool:
            if metric.reaches(point.score, goal):
                return True
            if not (best and best.samples_to_goal and best.seconds_to_goal):
                return False
            if name == "lr":
                return point.samples >= best.samples_to_goal
            return point.seconds >= _NEAR * best.seconds_to_goal

        stops, model = at_whole_steps(placement, self._stops), plan.model(placement.backend)
        run = measure(plan, placement, model, stops, REHEARSAL, until=until)
        reached = None if run.diverged else crossing(run.curve, goal, metric)
        scores = [None if run.diverged else point.score for point in run.curve[1:]]
        lr, sparse_lr = learning_rates(plan.settings, placement.update_batch)
        trial = Trial(
            lr=lr,
            sparse_lr=sparse_lr,
            servers=len(run.servers),
            batch_size=placement.batch_size,
            options={name: int(setting[name]) for name in setting if name in placement.options},
            samples=run.samples,
            validation_score=max(scores, key=metric.merit),
            seconds_to_goal=reached[0] if reached else None,
            samples_to_goal=reached[1] if reached else None,
        )
        return _Tried(setting, changes, trial)

    def _placed(self, setting: Setting) -> tuple[RunPlan, Placement, dict[str, Any]]:
        usual, entrant = self._plan.settings, self._entrant
        changes: dict[str, Any] = {n: setting[n] for n in ("batch_size", "servers") if n in setting}
        if changes.get("servers") == len(entrant.team.roles.servers):
            del changes["servers"]  # the default count may lie otherwise on the nodes
        changes |= {name: setting[name] for name in setting if name in FLAGS}
        plan = self._plan.but(**changes)
        placement = plan.place(self.entry.name, self.entry.kind)
        if "lr" in setting:  # the usual rates grow with the samples in an update
            lr, sparse_lr = learning_rates(usual, placement.update_batch)
            changes |= {"lr": setting["lr"] * lr, "sparse_lr": setting["lr"] * sparse_lr}
            plan = plan.but(**changes)
        if "servers" in changes:
            return plan, warmed_up(plan, placement), changes
        return plan, replace(placement, team=entrant.team), changes
