"""One worker sets a target. Then each batch and each delay races to it, at its best rate."""

import math
from dataclasses import replace
from datetime import datetime
from typing import Any

from psbench.bench import RunPlan
from psbench.bench.learning import LearnSettings
from psbench.bench.learning.delayed import Delayed
from psbench.bench.measure import Measurement, at_whole_steps, measure, trial, warmed_up
from psbench.bench.recording import record_of
from psbench.bench.results import Entry
from psbench.data.source import Progress
from psbench.errors import InputError, duration
from psbench.record import Point, Record, crossing
from psbench.runtime.plan import Plan
from psbench.runtime.settings import learning_rates
from psbench.strategies.single import Single

_RATE_STEP, _MOST_RATE_STEPS, _USUAL_TRIALS = 2, 8, 3
_FIRST_STOP, _STOP_GROWTH = 1 / 32, 2 ** (1 / 3)  # the first is a share of --samples


def learn(plan: Plan[Any], progress: Progress) -> Record:
    """`plan` has one rank, and `LearnSettings`."""
    settings: LearnSettings = plan.settings
    started, (batches, delays) = datetime.now().astimezone(), settings.ladder()
    if small := [batch for batch in batches if batch <= (settings.batch_size or 0)]:
        raise InputError(
            f"--batches has {small[0]}, but one worker's is {settings.batch_size}. Give larger "
            "ones, or lower --batch-size."
        )
    alone = Entry(name="single", kind=Single)
    series = (
        [Entry(name=f"batch-{n}", kind=Single, tuned={"batch_size": n}) for n in batches],
        [Entry(name=f"delay-{n}", kind=Delayed, tuned={"options": {"delay": n}}) for n in delays],
    )
    entries = [alone, *series[0], *series[1]]
    progress("compiling", 0)
    plan = plan.but(threads=warmed_up(plan, plan.place(alone.name, Single)).team.threads)
    progress(_duration(plan, len(entries)), 0)

    def climbed(entry: Entry, factor: float, goal: Point | None) -> float:
        progress(f"{entry.name}: finding its rate", entries.index(entry) / len(entries))
        with entry.skipping():
            return _climb(plan, entry, factor, goal)
        return factor

    first, merit = climbed(alone, 1, None), plan.metric.merit
    curve = [point for run in alone.measurements for point in run.curve]
    goal = max(curve, key=lambda point: merit(point.validation_score), default=None)
    if goal is None or not goal.samples or goal.score is None:
        raise InputError(
            f"one worker learned nothing: {alone.skipped or 'its score did not rise'}. Check the "
            "label with psbench data, or give more --samples."
        )
    for own in series:
        factor = first
        for entry in own:  # each search starts where its neighbour's ended
            factor = climbed(entry, factor, goal)
    record = record_of(plan, entries, goal.score, started, complete=True)
    # Its times mean nothing, so neither do warnings of them, and `train` has no such strategies.
    warnings = [f"{entry.name} was skipped: {entry.skipped}." for entry in entries if entry.skipped]
    results = [replace(result, recipe=[]) for result in record.results]
    return replace(record, warnings=warnings, results=results)


def _duration(plan: RunPlan, entries: int) -> str:
    run, settings = trial(plan, plan.place("single", Single)), plan.settings
    each_s = entries * (_USUAL_TRIALS if settings.searched else 1) * run.real_s / run.samples
    least, most = (
        duration(each_s * (samples or 0)) for samples in (settings.samples, settings.cap)
    )
    return f"the training will take from {least} to {most}"


def _climb(plan: RunPlan, entry: Entry, factor: float, goal: Point | None) -> float:
    """Halves or doubles the rates while validation rows say that it helps. Returns the factor."""
    metric, aim = plan.metric, goal.validation_score if goal else None
    rates = learning_rates(plan.settings, entry.settings(plan.settings).batch_size or 1)

    def merit(run: Measurement) -> tuple[float, float]:
        curve = [replace(point, score=point.validation_score) for point in run.curve]
        reached = crossing(curve, aim, metric)
        best = -math.inf if run.diverged else max(metric.merit(point.score) for point in curve[1:])
        return -reached[1] if reached else -math.inf, best

    def tried(factor: float, limit: float) -> Entry:
        changes = {"lr": factor * rates[0], "sparse_lr": factor * rates[1]}
        own = replace(entry, tuned=entry.tuned | changes if plan.settings.searched else entry.tuned)
        return _trained(own.plan(plan), own, goal, limit)

    best, start = tried(factor, math.inf), factor
    for step in (1 / _RATE_STEP, _RATE_STEP) if plan.settings.searched else ():
        for _ in range(_MOST_RATE_STEPS):
            [run] = best.measurements
            other = tried(factor * step, limit=-merit(run)[0])
            if not (merit(other.measurements[0]) > merit(run) or (run.diverged and step < 1)):
                break
            best, factor = other, factor * step
        if factor != start:
            break
    entry.tuned, entry.placement, entry.measurements = best.tuned, best.placement, best.measurements
    return factor


def _trained(plan: RunPlan, entry: Entry, goal: Point | None, limit: float) -> Entry:
    """Up to the goal, if there is one. It is dropped if it is not there after `limit` samples."""
    samples, reaches = plan.settings.samples or 0, plan.metric.reaches
    first, last = max(1, samples * _FIRST_STOP), (goal and plan.settings.cap) or samples
    stops = [
        round(first * _STOP_GROWTH**n) for n in range(int(math.log(last / first, _STOP_GROWTH)))
    ]

    def until(point: Point) -> bool:
        if goal and reaches(point.validation_score, goal.validation_score):
            return reaches(point.score, goal.score)
        return point.samples >= limit

    placement = plan.place(entry.name, entry.kind)
    stops = at_whole_steps(placement, [*stops, last])
    run = measure(plan, placement, plan.model(placement.backend), stops, 0, until=until)
    return replace(entry, placement=placement, measurements=[run])
