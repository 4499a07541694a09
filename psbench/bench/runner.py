"""A whole run: check and warm up each strategy, then measure them in interleaved rounds."""

import gc
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from statistics import median

from psbench.bench import defaults
from psbench.bench.checks import audit, check
from psbench.bench.measure import measure
from psbench.bench.plan import Entrant, Plan
from psbench.bench.planning import make_plan
from psbench.bench.recording import record_of
from psbench.bench.results import Standing
from psbench.cluster.topology import Cluster
from psbench.config import Settings, compression, listed
from psbench.errors import CannotRunError, InputError
from psbench.record import Record
from psbench.strategies import STRATEGIES

_WARM_UP_STEPS = 4
_THREAD_TRIALS, _TRIAL_STEPS = 3, 24

# Told what is about to happen, and what share of the run is done.
Progress = Callable[[str, float], None]


def run(cluster: Cluster, settings: Settings, progress: Progress) -> Record:
    """Collective. The first rank writes the record anew after each measurement."""
    started = datetime.now().astimezone()
    settings = defaults.with_known_names(settings)
    out = Path(
        settings.out or cluster.everyone.broadcast(f"results/psbench-{started:%Y%m%d-%H%M%S}.json")
    )
    cluster.everyone.together(lambda: _require_writable(out) if cluster.rank == 0 else None)
    progress("preparing the data", 0)
    plan = make_plan(cluster, replace(settings, out=str(out)))
    settings, standings = plan.settings, _standings(plan.settings)
    steps = len(standings) * (settings.repeats + 1)
    for done, standing in enumerate(standings):
        progress(f"{standing.name}: compiling, checking, warming up", done / steps)
        with _skipping(standing):
            entrant = plan.entrant(standing.name, standing.kind)
            standing.check = check(plan, entrant)
            standing.entrant = _warmed_up(plan.compressing(standing.compress), entrant)
        gc.collect()
        gc.freeze()  # or each collection would walk all of Numba's objects

    def save(complete: bool) -> Record:
        record = record_of(plan, standings, started, complete)
        if cluster.rank == 0:
            record.write(out)
        return record

    marks = plan.marks([standing.entrant for standing in standings if standing.entrant])
    for repeat in range(settings.repeats):
        for done, standing in enumerate(standings, start=len(standings) * (repeat + 1)):
            if standing.entrant and not standing.skipped:
                progress(f"{standing.name}: round {repeat + 1} of {settings.repeats}", done / steps)
                with _skipping(standing):
                    own, entrant = plan.compressing(standing.compress), standing.entrant
                    measurement = measure(own, entrant, own.model(entrant.backend), marks, repeat)
                    standing.measurements.append(measurement)
                    standing.check = audit(measurement, marks[-1]) or standing.check
                if cluster.rank == 0:
                    save(complete=False)
    return save(complete=True)


def _standings(settings: Settings) -> list[Standing]:
    """With compression, a strategy that sends gradients is entered both without it and with it."""
    standings = []
    for name in listed(settings.strategies):
        standings.append(Standing(name=name, kind=STRATEGIES[name]))
        if settings.compress and STRATEGIES[name].sends_gradients:
            label = f"{name}+{compression(settings.compress)[0]}"
            standings.append(
                Standing(name=label, kind=STRATEGIES[name], compress=settings.compress)
            )
    return standings


def _warmed_up(plan: Plan, entrant: Entrant) -> Entrant:
    """Compiles all that will be timed. Where workers have cores to spare, it also finds out
    whether BLAS threads help: on small batches or a busy machine, they do harm."""
    plan, model = plan.for_warm_up(), plan.model(entrant.backend)
    step_samples = len(entrant.team.roles.workers) * entrant.batch_size

    def seconds(trial: Entrant, steps: int) -> float:
        samples = min(steps * step_samples, plan.settings.samples or 0)
        return measure(plan, trial, model, [samples], repeat=0).seconds

    seconds(entrant, _WARM_UP_STEPS)
    threaded = entrant.team.workers and entrant.team.threads > 1 and entrant.backend.on_host
    if plan.settings.threads or not any(plan.cluster.everyone.allgather(bool(threaded))):
        return entrant
    plain = replace(entrant, team=replace(entrant.team, threads=1))
    gains = [
        seconds(plain, _TRIAL_STEPS) / seconds(entrant, _TRIAL_STEPS) for _ in range(_THREAD_TRIALS)
    ]
    return entrant if median(gains) > 1 else plain


@contextmanager
def _skipping(standing: Standing) -> Iterator[None]:
    try:
        yield
    except CannotRunError as error:
        standing.skipped = str(error)
        standing.measurements.clear()


def _require_writable(out: Path) -> None:
    if out.suffix.lower() != ".json" or out.is_dir():
        raise InputError(f"--out {out} must name a .json file.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}. Give another --out.") from error
