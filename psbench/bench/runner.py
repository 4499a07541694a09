"""A whole run: check each strategy, set the target, tune, and race in interleaved rounds."""

import gc
import secrets
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from psbench.bench import (
    CAP_FACTOR,
    MOST_HELD_OUT_ROWS,
    MeasuringOptions,
    RunPlan,
    RunSettings,
    core_each,
    tuning,
)
from psbench.bench.budget import MOST_ROUNDS, Budget, announcement, fitting_samples
from psbench.bench.checks import audit, check
from psbench.bench.measure import (
    TRIAL_STEPS,
    Measurement,
    at_whole_steps,
    measure,
    trial,
    warmed_up,
)
from psbench.bench.recording import record_of, spans_per_rank, write_trace
from psbench.bench.results import Entry, result_of
from psbench.bench.stragglers import Straggler
from psbench.bench.target import Target, chance, set_target, target_of
from psbench.cluster.codecs import compression
from psbench.cluster.topology import Cluster
from psbench.config import budget_s, listed
from psbench.data.source import LONG_S, Progress
from psbench.errors import InputError, SaveError, duration
from psbench.evidence import Judge
from psbench.files import require_writable
from psbench.record import Estimate, Record, Sweep
from psbench.runtime import footprint
from psbench.runtime.placement import Placement
from psbench.runtime.plan import make_plan
from psbench.runtime.settings import with_known_names
from psbench.strategies import STRATEGIES

_STEPS_TO_ESTIMATE = 16


def run(
    cluster: Cluster, settings: RunSettings, progress: Progress, sweep: Sweep | None = None
) -> Record:
    """Collective. The first rank writes the record anew after each measurement."""
    started = datetime.now().astimezone()
    settings = checked(settings, cluster.size)
    budget = Budget(cluster.everyone, settings.budget)
    out = settings.out or cluster.everyone.broadcast(default_out(started))
    settings = replace(settings, out=str(Path(out)))
    cluster.everyone.on_first(lambda: _require_outputs(settings))
    plan = _fitted(cluster, settings, budget, progress)
    settings, entries = plan.settings, _entries(plan.settings)

    def told(doing: str, rounds_done: float = 1) -> None:
        share = budget.share_spent() if settings.budget else rounds_done / (settings.repeats + 1)
        progress(doing, share)

    keys = footprint.keys_held(plan)
    for done, entry in enumerate(entries):
        told(f"{entry.name}: compiling, checking, warming up", done / len(entries))
        _enter(plan, entry, keys)
    if not settings.budget and (seconds := _training_s(plan, entries)) >= LONG_S:
        longest = ""
        if settings.cap and (most_s := seconds * settings.cap / (settings.samples or 1)) > seconds:
            longest = f", or {duration(most_s)} if no run reaches the target"
        told(f"the training will take about {duration(seconds)}{longest}")
    target = set_target(plan, entries, told)
    if settings.searched:
        tuning.tune(plan, entries, target, budget, told)
        for entry in entries:
            if entry.runs:
                _enter(plan, entry, keys)

    race = _Race(plan, entries, target, started, sweep)
    for repeat in range(settings.repeats):
        for done, entry in enumerate(entries):
            if entry.runs:
                doing = f"{entry.name}: round {repeat + 1} of {settings.repeats}"
                told(doing, 1 + repeat + done / len(entries))
                race.measure(entry, repeat)
        if settings.trace and repeat == 0 and cluster.rank == 0:
            write_trace(Path(settings.trace), entries, race.spans)
    if core_each.is_wanted(plan):
        told("simulating a core for each rank", 1 + settings.repeats)
        core_each.add_core_each(plan, entries, race.run)
    for repeat in range(settings.repeats, MOST_ROUNDS if settings.budget else 0):
        leaders = race.undecided()
        if not leaders or budget.left_s() < sum(race.took_s[entry.name] for entry in leaders):
            break
        told(f"{', '.join(entry.name for entry in leaders)}: round {repeat + 1}")
        for entry in leaders[:: -1 if repeat % 2 else 1]:  # so that going first helps nobody
            race.measure(entry, repeat)
    gc.unfreeze()  # a sweep goes on to another run, which must not inherit this one's garbage
    return race.save(complete=True)


def default_out(started: datetime) -> str:
    """The end is random, since several jobs may start in one second, and on any machine."""
    return f"results/psbench-{started:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}.json"


def _training_s(plan: RunPlan, entries: list[Entry]) -> float:
    """Collective. What all trainings of the usual length will take, from a few steps of each."""
    samples, each_s = plan.settings.samples or 0, []
    for entry in entries:
        if entry.runs and (placement := entry.placement):
            steps = samples // (len(placement.team.roles.workers) * placement.batch_size)
            if steps >= _STEPS_TO_ESTIMATE:  # or its check has taken longer than it will
                with entry.skipping():
                    run = trial(entry.plan(plan), placement, min(steps // 8, TRIAL_STEPS))
                    each_s.append(samples * run.real_s / run.samples)
    trainings = _trainings(plan.settings) + core_each.is_wanted(plan)
    return trainings * sum(each_s)


def _trainings(settings: RunSettings) -> int:
    return settings.repeats + (tuning.USUAL_TRIALS if settings.searched else 0)


class _Race:
    def __init__(
        self,
        plan: RunPlan,
        entries: list[Entry],
        target: Target,
        started: datetime,
        sweep: Sweep | None,
    ) -> None:
        self._plan, self._entries, self._target = plan, entries, target
        self._started, self._sweep = started, sweep
        self._stops = target.stops(plan, [entry.placement for entry in entries if entry.placement])
        self.spans = spans_per_rank(plan.cluster.size, len(entries)) if plan.settings.trace else 0
        self.took_s: dict[str, float] = {}  # each entry's last round, on and off the clock

    def run(
        self, shared: RunPlan, entry: Entry, repeat: int = 0, first: bool = False
    ) -> Measurement:
        """One of the `first` rounds also finds the steady speed, and the very first is traced."""
        plan, placement = entry.plan(shared), entry.placement
        assert placement is not None
        if until := self._target.finish(plan):  # the target, not the validation rows, ends a race
            none = plan.dataset.validation.slice(0, 0)
            plan = replace(plan, dataset=replace(plan.dataset, validation=none))
        return measure(
            plan,
            placement,
            plan.model(placement.backend),
            at_whole_steps(placement, self._stops),
            repeat,
            most_spans=self.spans if first and not repeat else 0,
            until=until,
            steady=first,
        )

    def measure(self, entry: Entry, repeat: int) -> None:
        plan, began = self._plan, time.monotonic()
        with entry.skipping():
            measurement = self.run(plan, entry, repeat, first=repeat < plan.settings.repeats)
            entry.measurements.append(measurement)
            entry.check = audit(measurement, measurement.curve[-1].samples) or entry.check
        if plan.cluster.rank == 0:
            self.save(complete=False)
        self.took_s[entry.name] = plan.cluster.everyone.broadcast(time.monotonic() - began)

    def undecided(self) -> list[Entry]:
        plan, score = self._plan, self._target.score
        results = [result_of(entry, plan.settings, score, plan.metric) for entry in self._entries]
        names = plan.cluster.everyone.broadcast(Judge(sequential=True).undecided(results))
        return [entry for entry in self._entries if entry.name in names]

    def save(self, complete: bool) -> Record:
        plan, entries = self._plan, self._entries
        score = target_of(plan, entries, self._target)
        record = replace(
            record_of(plan, entries, score, self._started, complete), sweep=self._sweep
        )
        if plan.cluster.rank == 0:
            with suppress(SaveError):  # the measurements are worth going on with, and showing
                record.write(Path(plan.settings.out or ""))
        return record


def require_saved(cluster: Cluster, record: Record) -> None:
    """Collective. A run goes on if its record cannot be written. This tries once more."""
    path = Path(record.config["out"])
    cluster.everyone.agree(lambda: None if cluster.rank else record.write(path), SaveError)


def dry_run(cluster: Cluster, settings: RunSettings, progress: Progress) -> list[Estimate]:
    """Collective. Trains each strategy for a few steps only, and writes nothing."""
    settings = checked(settings, cluster.size)
    plan = _fitted(cluster, settings, Budget(cluster.everyone, settings.budget), progress)
    return _estimates(plan, progress)


def _estimates(plan: RunPlan, progress: Progress) -> list[Estimate]:
    settings = plan.settings
    entries, keys, estimates = _entries(settings), footprint.keys_held(plan), []
    trainings = _trainings(settings)
    for entry in entries:
        progress(f"{entry.name}: compiling, timing a few steps", 0)
        with entry.skipping():
            own = entry.plan(plan)
            placement = own.place(entry.name, entry.kind)
            table_bytes = footprint.table_bytes(own, placement, keys)
            run = trial(own, warmed_up(own, placement))
            speed = run.samples / run.seconds
            seconds = trainings * (settings.samples or 0) * run.real_s / run.samples
            estimates.append(Estimate(entry.name, None, table_bytes, speed, trainings, seconds))
        if entry.skipped:
            estimates.append(Estimate(entry.name, entry.skipped))
    return estimates


def _fitted(cluster: Cluster, settings: RunSettings, budget: Budget, progress: Progress) -> RunPlan:
    """Collective. Under a budget, with a length that fits it at the strategies' speeds."""
    progress("preparing the data", 0)
    plan = make_plan(cluster, settings)
    if settings.target is not None:
        plan.metric.require_target(settings.target, chance(plan))
    if not settings.budget:
        return plan
    if not (settings.samples or settings.epochs):
        estimates = [own for own in _estimates(plan, progress) if not own.skipped]
        round_s = sum(own.seconds / own.trainings for own in estimates)
        samples = fitting_samples(plan, round_s, budget.left_s())
        if samples != plan.settings.samples:
            cap, rows = settings.cap or CAP_FACTOR * samples, plan.settings.validation_rows
            sized = replace(settings, samples=samples, cap=cap, validation_rows=rows or None)
            plan = make_plan(cluster, sized)
    progress(announcement(plan, budget.left_s()), budget.share_spent())
    return plan


def checked(settings: RunSettings, ranks: int) -> RunSettings:
    """With known names. Refuses all that can be refused without the data."""
    Straggler.parse(settings.straggler, ranks)
    if settings.budget is not None:
        budget_s(settings.budget)
    if settings.searched and settings.validation_rows == 0:
        raise InputError("tuning chooses on validation rows: drop --validation-rows 0.")
    if "lr" in settings.searched and settings.lr == 0:
        raise InputError("tuning tries multiples of --lr, so that cannot be 0.")
    names = [STRATEGIES.spelled(name, "all") for name in listed(settings.strategies) or [""]]
    names = [each for name in names for each in (STRATEGIES if name == "all" else [name])]
    settings = settings.for_strategies(STRATEGIES[name] for name in names)
    if settings.budget and not settings.eval_rows:
        settings = replace(settings, eval_rows=MOST_HELD_OUT_ROWS)
    return with_known_names(replace(settings, strategies=",".join(names)))


def _entries(settings: RunSettings) -> list[Entry]:
    """With compression, a strategy that sends gradients is entered both without it and with it."""
    entries, times = [], Counter[str]()
    for name in listed(settings.strategies):
        kind = STRATEGIES[name]
        times[name] += 1
        label = name if times[name] == 1 else f"{name}#{times[name]}"
        entries.append(Entry(name=label, kind=kind))
        if settings.compress and kind.sends_gradients:
            label += f"+{compression(settings.compress)[0]}"
            entries.append(Entry(name=label, kind=kind, compress=settings.compress))
    firsts: dict[object, Entry] = {}
    for entry in entries:
        first = firsts.setdefault((entry.kind, entry.compress), entry)
        entry.twin = None if first is entry else first
    return entries


def _enter(plan: RunPlan, entry: Entry, keys: dict[str, int]) -> None:
    if twin := entry.twin:  # or a noisy trial could give the two different settings
        entry.placement, entry.check, entry.skipped = twin.placement, twin.check, twin.skipped
        entry.tuned, entry.trials = twin.tuned, twin.trials
        return
    with entry.skipping():
        own = entry.plan(plan)
        placement = own.place(entry.name, entry.kind)
        footprint.table_bytes(own, placement, keys)
        if not (entry.placement and _checked_for(entry.placement) == _checked_for(placement)):
            entry.check = check(own, placement)
        _freeze_heap(plan)
        entry.placement = warmed_up(own, placement)


def _freeze_heap(plan: RunPlan) -> None:
    """Or each measurement's collection would walk all of Numba's objects."""
    if plan.cluster.leads_process:
        gc.collect()
        gc.freeze()


def _checked_for(placement: Placement) -> object:
    """All that tuning can change and a check depends on. Checks use their own rates."""
    return placement.team.roles, placement.options, placement.batch_size


def _require_outputs(settings: MeasuringOptions) -> None:
    require_writable("--out", Path(settings.out or ""), ".json")
    if settings.html not in (None, "none"):
        require_writable("--html", Path(settings.html or ""), ".html")
    if settings.trace is not None:
        require_writable("--trace", Path(settings.trace), ".json")
        if Path(settings.trace).resolve() == Path(settings.out or "").resolve():
            raise InputError("--trace and --out name the same file. Give each its own.")
