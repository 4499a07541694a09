"""A whole run: check and warm up each strategy, then measure them in interleaved rounds."""

import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from psbench import files
from psbench.bench import defaults, footprint, tracing, tuning
from psbench.bench.checks import audit, check
from psbench.bench.measure import measure
from psbench.bench.plan import Plan
from psbench.bench.planning import make_plan
from psbench.bench.recording import record_of
from psbench.bench.results import Standing
from psbench.bench.stragglers import Straggler
from psbench.bench.warming import trial_speed, warmed_up
from psbench.cluster.topology import Cluster
from psbench.config import Settings, compression, listed
from psbench.data.generated import WORKLOADS
from psbench.errors import InputError
from psbench.record import Estimate, Record, Sweep
from psbench.strategies import STRATEGIES

_MOST_VALIDATION_ROWS = 65_536

# Told what is about to happen, and what share of the run is done.
Progress = Callable[[str, float], None]


def run(
    cluster: Cluster, settings: Settings, progress: Progress, sweep: Sweep | None = None
) -> Record:
    """Collective. The first rank writes the record anew after each measurement."""
    started = datetime.now().astimezone()
    settings = checked(settings, cluster.size)
    out = Path(
        settings.out or cluster.everyone.broadcast(f"results/psbench-{started:%Y%m%d-%H%M%S}.json")
    )
    settings = replace(settings, out=str(out))
    cluster.everyone.together(lambda: _require_outputs(settings) if cluster.rank == 0 else None)
    progress("preparing the data", 0)
    plan = planned(cluster, settings)
    settings, standings = plan.settings, _standings(plan.settings)
    steps = len(standings) * (settings.repeats + 1)
    keys = footprint.distinct_keys(plan)
    for done, standing in enumerate(standings):
        progress(f"{standing.name}: compiling, checking, warming up", done / steps)
        _enter(plan, standing, keys)
    if settings.tune:
        tuning.tune(plan, standings, lambda doing: progress(doing, len(standings) / steps))
        for standing in standings:
            if standing.tuned.get("servers") not in (None, settings.servers):
                _enter(plan, standing, keys)  # other roles need a check of their own

    def save(complete: bool) -> Record:
        record = replace(record_of(plan, standings, started, complete), sweep=sweep)
        if cluster.rank == 0:
            record.write(out)
        return record

    marks = plan.marks([standing.entrant for standing in standings if standing.entrant])
    spans = tracing.spans_per_rank(cluster.size, len(standings)) if settings.trace else 0
    for repeat in range(settings.repeats):
        for done, standing in enumerate(standings, start=len(standings) * (repeat + 1)):
            if standing.entrant and not standing.skipped:
                progress(f"{standing.name}: round {repeat + 1} of {settings.repeats}", done / steps)
                with standing.skipping():
                    own, entrant = standing.plan(plan), standing.entrant
                    model = own.model(entrant.backend)
                    measurement = measure(
                        own,
                        entrant,
                        model,
                        entrant.whole_steps(marks),
                        repeat,
                        0 if repeat else spans,
                    )
                    standing.measurements.append(measurement)
                    standing.check = audit(measurement, marks[-1]) or standing.check
                if cluster.rank == 0:
                    save(complete=False)
        if settings.trace and repeat == 0 and cluster.rank == 0:
            tracing.write_trace(Path(settings.trace), standings, spans)
    gc.unfreeze()  # a sweep goes on to another run, which must not inherit this one's garbage
    return save(complete=True)


def dry_run(cluster: Cluster, settings: Settings, progress: Progress) -> list[Estimate]:
    """Collective. Trains each strategy for a few steps only, and writes nothing."""
    progress("preparing the data", 0)
    plan = planned(cluster, checked(settings, cluster.size))
    standings, keys, estimates = _standings(plan.settings), footprint.distinct_keys(plan), []
    for done, standing in enumerate(standings):
        progress(f"{standing.name}: compiling, timing a few steps", done / len(standings))
        with standing.skipping():
            own = standing.plan(plan)
            entrant = own.entrant(standing.name, standing.kind)
            table_bytes = footprint.table_bytes(own, entrant, keys)
            speed = trial_speed(own, warmed_up(own, entrant))
            trainings = settings.repeats
            if settings.tune:
                trainings += len(tuning.LR_FACTORS) + len(tuning.server_counts(own, entrant))
            seconds = trainings * (own.settings.samples or 0) / speed
            estimates.append(Estimate(standing.name, None, table_bytes, speed, trainings, seconds))
        if standing.skipped:
            estimates.append(Estimate(standing.name, standing.skipped))
    return estimates


def checked(settings: Settings, ranks: int) -> Settings:
    """With known names. Refuses all that can be refused without the data."""
    Straggler.parse(settings.straggler, ranks)
    if settings.tune and settings.validation_rows == 0:
        raise InputError("--tune chooses on validation rows: drop --validation-rows 0.")
    if settings.tune and settings.lr == 0:
        raise InputError("--tune tries multiples of --lr, so that cannot be 0.")
    return defaults.with_known_names(settings)


def planned(cluster: Cluster, settings: Settings) -> Plan:
    """Collective. With validation rows, if tuning needs them."""
    if settings.tune and settings.workload and not settings.validation_rows:
        settings = replace(settings, validation_rows=WORKLOADS[settings.workload].test_rows)
    plan = make_plan(cluster, settings)
    if not settings.tune or len(plan.dataset.validation):
        return plan
    rows = plan.dataset.train
    cut = len(rows) - min(len(rows) // 10, _MOST_VALIDATION_ROWS)
    if cut == len(rows):
        raise InputError(f"--tune cannot spare validation rows from {len(rows)}. Use more rows.")
    train, validation = rows.slice(0, cut), rows.slice(cut, len(rows))
    dataset = replace(plan.dataset, train=train, validation=validation, resident=None)
    return make_plan(cluster, settings, dataset)


def _standings(settings: Settings) -> list[Standing]:
    """With compression, a strategy that sends gradients is entered both without it and with it."""
    standings, entries = [], Counter[str]()
    for name in listed(settings.strategies):
        kind = STRATEGIES[name]
        entries[name] += 1
        label = name if entries[name] == 1 else f"{name}#{entries[name]}"
        standings.append(Standing(name=label, kind=kind))
        if settings.compress and kind.sends_gradients:
            label += f"+{compression(settings.compress)[0]}"
            standings.append(Standing(name=label, kind=kind, compress=settings.compress))
    return standings


def _enter(plan: Plan, standing: Standing, keys: dict[str, int]) -> None:
    with standing.skipping():
        own = standing.plan(plan)
        entrant = own.entrant(standing.name, standing.kind)
        footprint.table_bytes(own, entrant, keys)
        standing.check = check(own, entrant)
        standing.entrant = warmed_up(own, entrant)
    gc.collect()
    gc.freeze()  # or each collection would walk all of Numba's objects


def _require_outputs(settings: Settings) -> None:
    require_writable("--out", Path(settings.out or ""), ".json")
    if settings.html not in (None, "none"):
        require_writable("--html", Path(settings.html or ""), ".html")
    if settings.trace is not None:
        require_writable("--trace", Path(settings.trace), ".json")
        if Path(settings.trace).resolve() == Path(settings.out or "").resolve():
            raise InputError("--trace and --out name the same file. Give each its own.")


def require_writable(flag: str, path: Path, suffix: str) -> None:
    if path.suffix.lower() != suffix or path.is_dir():
        raise InputError(f"{flag} {path} must name a {suffix} file.")
    files.require_writable(path, flag)
