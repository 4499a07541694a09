"""A whole run: check and warm up each strategy, then measure them in interleaved rounds."""

import gc
from collections import Counter
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from psbench.bench import MeasuringOptions, RunPlan, RunSettings, footprint, tuning
from psbench.bench.checks import audit, check
from psbench.bench.measure import at_whole_steps, evaluation_stops, measure, trial_speed, warmed_up
from psbench.bench.recording import record_of, spans_per_rank, write_trace
from psbench.bench.results import Entry
from psbench.bench.stragglers import Straggler
from psbench.cluster.codecs import compression
from psbench.cluster.topology import Cluster
from psbench.config import listed
from psbench.data.generated import WORKLOADS
from psbench.data.source import Progress
from psbench.errors import InputError
from psbench.files import require_writable
from psbench.record import Estimate, Record, Sweep
from psbench.runtime.plan import make_plan
from psbench.runtime.settings import with_known_names
from psbench.strategies import STRATEGIES

_MOST_VALIDATION_ROWS = 65_536


def run(
    cluster: Cluster, settings: RunSettings, progress: Progress, sweep: Sweep | None = None
) -> Record:
    """Collective. The first rank writes the record anew after each measurement."""
    started = datetime.now().astimezone()
    settings = checked(settings, cluster.size)
    out = Path(
        settings.out or cluster.everyone.broadcast(f"results/psbench-{started:%Y%m%d-%H%M%S}.json")
    )
    settings = replace(settings, out=str(out))
    cluster.everyone.on_first(lambda: _require_outputs(settings))
    progress("preparing the data", 0)
    plan = planned(cluster, settings)
    settings, entries = plan.settings, _entries(plan.settings)
    steps = len(entries) * (settings.repeats + 1)
    keys = footprint.keys_met(plan)
    for done, entry in enumerate(entries):
        progress(f"{entry.name}: compiling, checking, warming up", done / steps)
        _enter(plan, entry, keys)
    if settings.tune:
        tuning.tune(plan, entries, lambda doing: progress(doing, len(entries) / steps))
        for entry in entries:
            if entry.tuned.get("servers") not in (None, settings.servers):
                _enter(plan, entry, keys)  # other roles need a check of their own

    def save(complete: bool) -> Record:
        record = replace(record_of(plan, entries, started, complete), sweep=sweep)
        if cluster.rank == 0:
            record.write(out)
        return record

    stops = evaluation_stops(plan, [entry.placement for entry in entries if entry.placement])
    spans = spans_per_rank(cluster.size, len(entries)) if settings.trace else 0
    for repeat in range(settings.repeats):
        for done, entry in enumerate(entries, start=len(entries) * (repeat + 1)):
            if entry.placement and not entry.skipped:
                progress(f"{entry.name}: round {repeat + 1} of {settings.repeats}", done / steps)
                with entry.skipping():
                    own, placement = entry.plan(plan), entry.placement
                    model = own.model(placement.backend)
                    measurement = measure(
                        own,
                        placement,
                        model,
                        at_whole_steps(placement, stops),
                        repeat,
                        0 if repeat else spans,
                    )
                    entry.measurements.append(measurement)
                    entry.check = audit(measurement, stops[-1]) or entry.check
                if cluster.rank == 0:
                    save(complete=False)
        if settings.trace and repeat == 0 and cluster.rank == 0:
            write_trace(Path(settings.trace), entries, spans)
    gc.unfreeze()  # a sweep goes on to another run, which must not inherit this one's garbage
    return save(complete=True)


def dry_run(cluster: Cluster, settings: RunSettings, progress: Progress) -> list[Estimate]:
    """Collective. Trains each strategy for a few steps only, and writes nothing."""
    progress("preparing the data", 0)
    plan = planned(cluster, checked(settings, cluster.size))
    entries, keys, estimates = _entries(plan.settings), footprint.keys_met(plan), []
    for done, entry in enumerate(entries):
        progress(f"{entry.name}: compiling, timing a few steps", done / len(entries))
        with entry.skipping():
            own = entry.plan(plan)
            placement = own.place(entry.name, entry.kind)
            table_bytes = footprint.table_bytes(own, placement, keys)
            speed = trial_speed(own, warmed_up(own, placement))
            trainings = settings.repeats
            if settings.tune:
                trainings += len(tuning.LR_FACTORS) + len(tuning.server_counts(own, placement))
            seconds = trainings * (own.settings.samples or 0) / speed
            estimates.append(Estimate(entry.name, None, table_bytes, speed, trainings, seconds))
        if entry.skipped:
            estimates.append(Estimate(entry.name, entry.skipped))
    return estimates


def checked(settings: RunSettings, ranks: int) -> RunSettings:
    """With known names. Refuses all that can be refused without the data."""
    Straggler.parse(settings.straggler, ranks)
    if settings.tune and settings.validation_rows == 0:
        raise InputError("--tune chooses on validation rows: drop --validation-rows 0.")
    if settings.tune and settings.lr == 0:
        raise InputError("--tune tries multiples of --lr, so that cannot be 0.")
    names = [STRATEGIES.spelled(name, "all") for name in listed(settings.strategies) or [""]]
    names = [each for name in names for each in (STRATEGIES if name == "all" else [name])]
    settings.require_known_options(STRATEGIES[name] for name in names)
    target = settings.target_auc
    if ":" not in (settings.model or "") and target is not None and not 0.5 <= target <= 1:
        raise InputError(f"--target-auc is {target}, but must be a number from 0.5 to 1.")
    return with_known_names(replace(settings, strategies=",".join(names)))


def planned(cluster: Cluster, settings: RunSettings) -> RunPlan:
    """Collective. With validation rows, if tuning needs them."""
    if settings.tune and settings.workload and not settings.validation_rows:
        settings = replace(settings, validation_rows=WORKLOADS[settings.workload].test_rows)
    plan = make_plan(cluster, settings)
    if settings.tune and plan.task and plan.task.optimizer and plan.task._lr is None:
        raise InputError(f"--tune cannot change the rate of {settings.model}'s optimizer: drop it.")
    if not settings.tune or len(plan.dataset.validation):
        return plan
    rows = plan.dataset.train
    cut = len(rows) - min(len(rows) // 10, _MOST_VALIDATION_ROWS)
    if cut == len(rows):
        raise InputError(f"--tune cannot spare validation rows from {len(rows)}. Use more rows.")
    train, validation = rows.slice(0, cut), rows.slice(cut, len(rows))
    dataset = replace(plan.dataset, train=train, validation=validation, resident=None)
    return make_plan(cluster, settings, dataset)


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
    return entries


def _enter(plan: RunPlan, entry: Entry, keys: dict[str, int]) -> None:
    with entry.skipping():
        own = entry.plan(plan)
        placement = own.place(entry.name, entry.kind)
        footprint.table_bytes(own, placement, keys)
        entry.check = check(own, placement)
        entry.placement = warmed_up(own, placement)
    gc.collect()
    gc.freeze()  # or each collection would walk all of Numba's objects


def _require_outputs(settings: MeasuringOptions) -> None:
    require_writable("--out", Path(settings.out or ""), ".json")
    if settings.html not in (None, "none"):
        require_writable("--html", Path(settings.html or ""), ".html")
    if settings.trace is not None:
        require_writable("--trace", Path(settings.trace), ".json")
        if Path(settings.trace).resolve() == Path(settings.out or "").resolve():
            raise InputError("--trace and --out name the same file. Give each its own.")
