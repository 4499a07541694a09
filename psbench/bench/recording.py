"""The record of a run, as it stands."""

import os
import platform
from dataclasses import asdict
from datetime import datetime
from importlib import import_module
from pathlib import Path

from psbench import machine
from psbench.bench.caveats import caveats
from psbench.bench.overlap import table_facts
from psbench.bench.plan import Plan
from psbench.bench.results import Standing, result, target_auc
from psbench.cluster.devices import Devices
from psbench.cluster.launch import library_name
from psbench.cluster.topology import Cluster
from psbench.record import ClusterFacts, DataFacts, Record


def network_label() -> str | None:
    """psbench cannot see how links are shaped, so whoever starts it may say."""
    return os.environ.get("PSBENCH_NETWORK", "").strip() or None


def cluster_facts(cluster: Cluster, devices: Devices) -> ClusterFacts:
    versions = {p: import_module(p).__version__ for p in ("psbench", "numpy", "numba", "mpi4py")}
    return ClusterFacts(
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
        versions={"python": platform.python_version()} | versions,
        network=network_label(),
    )


def record_of(plan: Plan, standings: list[Standing], started: datetime, complete: bool) -> Record:
    cluster, settings, dataset = plan.cluster, plan.settings, plan.dataset
    target = target_auc(standings, settings)
    results = [result(standing, settings, target) for standing in standings]
    entrants = [standing.entrant for standing in standings if standing.entrant]
    return Record(
        started=started.isoformat(timespec="seconds"),
        complete=complete,
        config=asdict(settings),
        cluster=cluster_facts(cluster, plan.devices),
        data=DataFacts(
            name=settings.workload or Path(settings.data or "").name,
            train_rows=len(dataset.train),
            validation_rows=len(dataset.validation),
            test_rows=len(dataset.test),
            dense_features=dataset.train.dense.shape[1],
            slots=dataset.train.slots,
            positive_label=dataset.encoding.classes[1] if dataset.encoding else None,
            best_auc=dataset.best_auc,
        ),
        target_auc=target,
        warnings=caveats(plan, results),
        results=results,
        # Counting takes a pass over the keys: once, and only on the rank that writes.
        tables=table_facts(plan, entrants[0]) if complete and entrants and not cluster.rank else [],
    )
