"""From settings to a plan: devices chosen, data loaded, defaults settled."""

import zlib
from dataclasses import replace

from psbench.bench import defaults
from psbench.bench.loading import load_dataset
from psbench.bench.plan import Plan
from psbench.cluster.devices import choose_devices
from psbench.cluster.topology import Cluster
from psbench.config import Settings, listed
from psbench.data.dataset import Dataset
from psbench.errors import InputError
from psbench.models.task import OwnRows, Task, load_task


def make_plan(cluster: Cluster, settings: Settings, dataset: Dataset | None = None) -> Plan:
    """Collective. `settings` must have known names."""
    task = None
    if settings.model and ":" in settings.model:
        settings, dataset, task = _own_model(cluster, settings, dataset)
    devices = choose_devices(cluster, settings)
    settings = replace(settings, device="cuda" if devices.gpu_of else "cpu")
    if devices.kind == "cuda-sim" and not settings.samples:  # it is slow, and there to check
        settings = replace(settings, epochs=settings.epochs or 1)
    dataset, backend = dataset or load_dataset(cluster, settings), devices.backend(cluster.rank)
    settings = defaults.sized_for(settings, len(dataset.train), cluster.size)
    settings = replace(settings, validation_rows=len(dataset.validation))
    if dataset.train.size_bytes <= devices.room_for_data_bytes(cluster.rank):
        dataset = replace(dataset, resident=dataset.train.on(backend))
    plan = Plan(
        cluster=cluster,
        settings=settings,
        dataset=dataset,
        backend=backend,
        devices=devices,
        task=task,
    )
    tables = [table.name for table in cluster.everyone.together(plan.model).tables]
    for name in listed(f"{settings.pull_tables or ''},{settings.push_tables or ''}"):
        if name not in tables:
            raise InputError(f"the model has no table {name!r}. Its tables: {', '.join(tables)}.")
    return plan


def _own_model(
    cluster: Cluster, settings: Settings, given: Dataset | None
) -> tuple[Settings, Dataset, Task]:
    if settings.device == "cuda" or settings.table == "ctr":
        raise InputError(
            f"{settings.model} runs on the CPU with plain tables: drop --device and --table."
        )
    settings, reference = replace(settings, device="cpu"), settings.model or ""
    if settings.data or settings.workload:
        dataset = given or load_dataset(cluster, settings)
        return (
            settings,
            dataset,
            cluster.everyone.together(lambda: load_task(reference, dataset.train)),
        )
    task = cluster.everyone.together(lambda: load_task(reference, None))
    if given:
        return settings, given, task
    rows = cluster.everyone.together(lambda: OwnRows.of(task.train or (), "train"))
    test = cluster.everyone.together(lambda: OwnRows.of(task.test or (), "test"))
    sums = [zlib.crc32(part.tobytes()) for part in (rows.labels, test.labels)]
    if any(theirs != sums for theirs in cluster.everyone.allgather(sums)):
        raise InputError(f"{reference} gives each rank other batches. Seed it, or do not shuffle.")
    cut = len(rows) - defaults.validation_rows(settings, len(rows), cluster.size)
    if cut < 1:
        raise InputError(f"--validation-rows leaves none of the {len(rows)} rows to train on.")
    test = test.slice(0, min(settings.eval_rows or len(test), len(test)))
    return (
        settings,
        Dataset(train=rows.slice(0, cut), validation=rows.slice(cut, len(rows)), test=test),
        task,
    )
