"""The same search for every strategy: first the learning rate, then the number of servers.

It never looks at the test rows, and it trains from weights that no measured round starts from.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from psbench.bench import RunPlan
from psbench.bench.measure import Measurement, at_whole_steps, evaluation_stops, measure, warmed_up
from psbench.bench.results import Entry, target_auc
from psbench.errors import CannotRunError
from psbench.record import Trial, crossing
from psbench.runtime.placement import Placement
from psbench.runtime.settings import learning_rates

# Times the untuned rate. Nearest first, since the earlier of two equal trials wins.
LR_FACTORS = (1, 1 / 3, 3, 1 / 9, 9)


def server_counts(plan: RunPlan, placement: Placement) -> list[int]:
    """The counts to try beside the placement's own: powers of two, and half the ranks."""
    servers, half = len(placement.team.roles.servers), plan.cluster.size // 2
    if not servers or plan.settings.servers:
        return []
    return sorted(({2**power for power in range(half.bit_length())} | {half}) - {servers})


def tune(plan: RunPlan, entries: list[Entry], progress: Callable[[str], None]) -> None:
    """Collective. Gives each entry its trials, and the settings of the best."""
    rows = plan.dataset.validation
    plan = replace(plan, dataset=replace(plan.dataset, test=rows, validation=rows.slice(0, 0)))
    # A strategy that is entered twice is searched once, so that both entries stay the same.
    firsts: dict[object, Entry] = {}
    for entry in entries:
        if entry.placement and not entry.skipped:
            firsts.setdefault((entry.kind, entry.compress), entry)
    stops = evaluation_stops(
        plan, [entry.placement for entry in firsts.values() if entry.placement]
    )

    searches = []
    for entry in firsts.values():
        progress(f"{entry.name}: trying {len(LR_FACTORS)} learning rates")
        with entry.skipping():
            search = _Search(plan, entry, stops)
            search.try_rates()
            searches.append(search)
    # One goal for all, set on validation rows as the target is on test rows.
    at_their_best = [
        replace(search.entry, measurements=[max(search.runs, key=lambda r: _best_auc(r) or 0)])
        for search in searches
    ]
    goal = target_auc(at_their_best, plan.settings)
    for search in searches:
        search.choose(goal, progress)

    for entry in entries:
        if first := firsts.get((entry.kind, entry.compress)):
            entry.tuned, entry.trials = first.tuned, first.trials
            entry.skipped = entry.skipped or first.skipped


class _Search:
    def __init__(self, plan: RunPlan, entry: Entry, stops: list[int]) -> None:
        assert entry.placement is not None
        self.entry, self.runs = entry, list[Measurement]()
        self._plan, self._entrant, self._stops = entry.plan(plan), entry.placement, stops
        self._tried: list[dict[str, Any]] = []

    def try_rates(self) -> None:
        for factor in LR_FACTORS:
            self._try(self._plan, self._entrant, factor)

    def choose(self, goal: float | None, progress: Callable[[str], None]) -> None:
        # A rate is judged by samples, which no other work on the machine can disturb.
        best = soonest(self._trials(goal), lambda trial: trial.samples_to_goal)
        for count in server_counts(self._plan, self._entrant):
            progress(f"{self.entry.name}: trying {count} server(s)")
            plan = self._plan.but(servers=count)
            with suppress(CannotRunError):  # this count does not suit the cluster; others may
                placement = warmed_up(plan, plan.place(self.entry.name, self.entry.kind))
                self._try(plan, placement, LR_FACTORS[best])
        trials = self._trials(goal)
        rivals = [best, *range(len(LR_FACTORS), len(trials))]
        best = rivals[soonest([trials[i] for i in rivals], lambda trial: trial.seconds_to_goal)]
        trials[best] = replace(trials[best], chosen=True)
        self.entry.tuned, self.entry.trials = self._tried[best], trials

    def _try(self, plan: RunPlan, placement: Placement, factor: float) -> None:
        lr, sparse_lr = learning_rates(plan.settings, placement.global_batch)
        tried: dict[str, Any] = {"lr": factor * lr, "sparse_lr": factor * sparse_lr}
        plan = plan.but(**tried)
        model = plan.model(placement.backend)
        stops = at_whole_steps(placement, self._stops)
        self.runs.append(measure(plan, placement, model, stops, plan.settings.repeats))
        self._tried.append(tried | {"servers": plan.settings.servers})

    def _trials(self, goal: float | None) -> list[Trial]:
        trials = []
        for tried, run in zip(self._tried, self.runs, strict=True):
            reached = None if run.diverged else crossing(run.curve, goal)
            trials.append(
                Trial(
                    lr=tried["lr"],
                    sparse_lr=tried["sparse_lr"],
                    servers=len(run.servers),
                    validation_auc=_best_auc(run),
                    seconds_to_goal=reached[0] if reached else None,
                    samples_to_goal=reached[1] if reached else None,
                )
            )
        return trials


def soonest(trials: list[Trial], cost: Callable[[Trial], float | None]) -> int:
    """The place of the first to the goal or, if none got there, of the most accurate."""
    orders = [(cost(trial) or math.inf, -(trial.validation_auc or 0)) for trial in trials]
    return orders.index(min(orders))


def _best_auc(run: Measurement) -> float | None:
    return None if run.diverged else max(point.auc or 0 for point in run.curve[1:]) or None
