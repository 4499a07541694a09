"""From settings to a plan: devices chosen, data loaded, defaults settled."""

from dataclasses import replace

from psbench.bench import defaults
from psbench.bench.loading import load_dataset
from psbench.bench.plan import Plan
from psbench.cluster.devices import choose_devices
from psbench.cluster.topology import Cluster
from psbench.config import Settings, listed
from psbench.data.dataset import Dataset
from psbench.errors import InputError


def make_plan(cluster: Cluster, settings: Settings, dataset: Dataset | None = None) -> Plan:
    """Collective. `settings` must have known names."""
    devices = choose_devices(cluster, settings)
    settings = replace(settings, device="cuda" if devices.gpu_of else "cpu")
    dataset, backend = dataset or load_dataset(cluster, settings), devices.backend(cluster.rank)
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
