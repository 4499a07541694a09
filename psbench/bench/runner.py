"""A whole run: check and warm up each strategy, then measure them in interleaved rounds."""

import gc
import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

from psbench import machine
from psbench.bench import defaults
from psbench.bench.caveats import caveats
from psbench.bench.checks import audit, check
from psbench.bench.loading import load_dataset
from psbench.bench.measure import measure
from psbench.bench.plan import Plan
from psbench.bench.results import Standing, result, target_auc
from psbench.cluster.launch import library_name
from psbench.cluster.topology import Cluster
from psbench.config import Settings
from psbench.data.dataset import Dataset
from psbench.errors import CannotRunError, InputError
from psbench.record import ClusterFacts, DataFacts, Record
from psbench.strategies import STRATEGIES
from psbench.tables.backend import cpu_backend

_WARM_UP_STEPS = 4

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
    settings, model = plan.settings, plan.model()

    standings = [Standing(name=name) for name in settings.strategies.split(",")]
    steps = len(standings) * (settings.repeats + 1)
    for done, standing in enumerate(standings):
        progress(f"{standing.name}: compiling, checking, warming up", done / steps)
        with _skipping(standing):
            standing.entrant = entrant = plan.entrant(standing.name, STRATEGIES[standing.name])
            standing.check = check(plan, entrant)
            batches = _WARM_UP_STEPS * len(entrant.team.roles.workers)
            measure(plan.for_warm_up(), entrant, model, [batches * entrant.batch_size], repeat=0)

    def save(complete: bool) -> Record:
        record = _record(plan, standings, started, complete)
        if cluster.rank == 0:
            record.write(out)
        return record

    gc.freeze()  # or a collection would walk all of Numba's objects on the clock
    marks = plan.marks([standing.entrant for standing in standings if standing.entrant])
    for repeat in range(settings.repeats):
        for done, standing in enumerate(standings, start=len(standings) * (repeat + 1)):
            if standing.entrant and not standing.skipped:
                progress(f"{standing.name}: round {repeat + 1} of {settings.repeats}", done / steps)
                with _skipping(standing):
                    measurement = measure(plan, standing.entrant, model, marks, repeat)
                    standing.measurements.append(measurement)
                    standing.check = audit(measurement, marks[-1]) or standing.check
                if cluster.rank == 0:
                    save(complete=False)
    return save(complete=True)


def make_plan(cluster: Cluster, settings: Settings, dataset: Dataset | None = None) -> Plan:
    """Collective. `settings` must have known names."""
    if settings.device == "cuda":
        raise InputError("this release has no GPU path. Use --device cpu.")
    dataset = dataset or load_dataset(cluster, settings)
    settings = defaults.sized_for(settings, len(dataset.train), cluster.size)
    settings = replace(settings, device="cpu", validation_rows=len(dataset.validation))
    return Plan(cluster=cluster, settings=settings, dataset=dataset, backend=cpu_backend())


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


def _record(plan: Plan, standings: list[Standing], started: datetime, complete: bool) -> Record:
    cluster, settings, dataset = plan.cluster, plan.settings, plan.dataset
    target = target_auc(standings, settings)
    results = [result(standing, settings, target) for standing in standings]
    packages = ("psbench", "numpy", "numba", "mpi4py")
    return Record(
        started=started.isoformat(timespec="seconds"),
        complete=complete,
        config=asdict(settings),
        cluster=ClusterFacts(
            ranks=cluster.size,
            nodes=len(cluster.nodes),
            machines=len(cluster.hosts),
            cores=cluster.cores,
            oversubscribed=cluster.oversubscribed,
            processor=machine.processor_name(),
            device=plan.backend.name,
            mpi=library_name(),
            cuda_aware=False,
            versions={"python": platform.python_version()} | {p: version(p) for p in packages},
        ),
        data=DataFacts(
            name=settings.workload or Path(settings.data or "").name,
            train_rows=len(dataset.train),
            validation_rows=len(dataset.validation),
            test_rows=len(dataset.test),
            dense_features=dataset.train.dense.shape[1],
            slots=dataset.train.slots,
            best_auc=dataset.best_auc,
        ),
        target_auc=target,
        warnings=caveats(plan, results),
        results=results,
    )
