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
from psbench.bench.measure import Measurement, measure
from psbench.bench.plan import Plan
from psbench.bench.results import Standing, result, target_auc
from psbench.cluster.devices import choose_devices
from psbench.cluster.launch import library_name
from psbench.cluster.topology import Cluster
from psbench.config import Settings, compression, listed
from psbench.errors import CannotRunError, InputError
from psbench.models.base import Model
from psbench.record import ClusterFacts, DataFacts, Record
from psbench.strategies import STRATEGIES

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
    settings, standings = plan.settings, _standings(plan.settings)
    plans = {
        standing.compress: replace(plan, settings=replace(settings, compress=standing.compress))
        for standing in standings
    }
    models: dict[str, Model] = {}  # by device, since a model keeps buffers there

    def measured(
        standing: Standing, marks: list[int], repeat: int, warm_up: bool = False
    ) -> Measurement:
        own, entrant = plans[standing.compress], standing.entrant
        assert entrant is not None
        model = models.setdefault(entrant.backend.name, own.model(entrant.backend))
        return measure(own.for_warm_up() if warm_up else own, entrant, model, marks, repeat)

    steps = len(standings) * (settings.repeats + 1)
    for done, standing in enumerate(standings):
        progress(f"{standing.name}: compiling, checking, warming up", done / steps)
        with _skipping(standing):
            standing.entrant = entrant = plan.entrant(standing.name, standing.kind)
            standing.check = check(plan, entrant)
            batches = _WARM_UP_STEPS * len(entrant.team.roles.workers)
            measured(standing, [batches * entrant.batch_size], repeat=0, warm_up=True)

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
                    measurement = measured(standing, marks, repeat)
                    standing.measurements.append(measurement)
                    standing.check = audit(measurement, marks[-1]) or standing.check
                if cluster.rank == 0:
                    save(complete=False)
    return save(complete=True)


def make_plan(cluster: Cluster, settings: Settings) -> Plan:
    """Collective. `settings` must have known names."""
    devices = choose_devices(cluster, settings)
    settings = replace(settings, device="cuda" if devices.gpu_of else "cpu")
    dataset, backend = load_dataset(cluster, settings), devices.backend(cluster.rank)
    settings = defaults.sized_for(settings, len(dataset.train), cluster.size)
    settings = replace(settings, validation_rows=len(dataset.validation))
    if dataset.train.size_bytes <= devices.room_for_data_bytes(cluster.rank):
        dataset = replace(dataset, resident=dataset.train.on(backend))
    plan = Plan(
        cluster=cluster, settings=settings, dataset=dataset, backend=backend, devices=devices
    )
    tables = [table.name for table in plan.model().tables]
    for name in listed(f"{settings.pull_tables or ''},{settings.push_tables or ''}"):
        if name not in tables:
            raise InputError(f"the model has no table {name!r}. Its tables: {', '.join(tables)}.")
    return plan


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
    devices = plan.devices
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
            device=devices.kind,
            gpu=devices.model,
            gpus=devices.gpus,
            collectives="nccl" if devices.nccl else "mpi",
            mpi=library_name(),
            cuda_aware=devices.direct,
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
