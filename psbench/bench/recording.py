"""What a run writes: its record as it stands, and a timeline in Chrome's format for Perfetto."""

import json
import os
import platform
from collections.abc import Iterator
from datetime import datetime
from importlib import import_module
from pathlib import Path
from typing import Any

from psbench import machine
from psbench.bench import RunPlan
from psbench.bench.caveats import caveats
from psbench.bench.footprint import table_facts
from psbench.bench.results import Entry, result, target_auc
from psbench.cluster.devices import Devices
from psbench.cluster.launch import library_name
from psbench.cluster.meter import PHASES
from psbench.cluster.topology import Cluster
from psbench.files import replacing
from psbench.record import ClusterFacts, DataFacts, Record

_MOST_SPANS = 1_000_000  # in a file: about 80 MB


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


def record_of(plan: RunPlan, entries: list[Entry], started: datetime, complete: bool) -> Record:
    cluster, settings, dataset = plan.cluster, plan.settings, plan.dataset
    target = target_auc(entries, settings)
    results = [result(entry, settings, target) for entry in entries]
    placements = [entry.placement for entry in entries if entry.placement]
    return Record(
        started=started.isoformat(timespec="seconds"),
        complete=complete,
        config=settings.flat(),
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
        tables=table_facts(plan, placements[0])
        if complete and placements and not cluster.rank
        else [],
    )


def spans_per_rank(ranks: int, strategies: int) -> int:
    return max(1, _MOST_SPANS // (ranks * strategies))


def write_trace(path: Path, entries: list[Entry], most_spans: int) -> None:
    """Each strategy is a process and each rank a thread. All start at 0, to lie side by side."""
    with replacing(path) as file:
        file.write('{"displayTimeUnit":"ms","traceEvents":[')
        for number, event in enumerate(_events(entries, most_spans)):
            file.write(("," if number else "") + json.dumps(event, separators=(",", ":")) + "\n")
        file.write("]}\n")


def _events(entries: list[Entry], most_spans: int) -> Iterator[dict[str, Any]]:
    for process, entry in enumerate(entries, start=1):
        if not (entry.placement and entry.measurements):
            continue
        timelines = entry.measurements[0].timelines
        origin_s = min(spans[0, 1] for spans in timelines if len(spans))
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": entry.name}}
        for rank, spans in enumerate(timelines):
            if not len(spans):
                continue
            role = "server" if rank in entry.placement.team.roles.servers else "worker"
            name = f"rank {rank}: {role}" + (" (cut short)" if len(spans) == most_spans else "")
            # Perfetto takes a thread's number to be unique among all processes.
            thread = {"pid": process, "tid": process * 100_000 + rank}
            yield {"ph": "M", "name": "thread_name", **thread, "args": {"name": name}}
            # Whole microseconds from the same ends, or rounding would make neighbours overlap.
            ends_us = ((spans[:, 1:] - origin_s) * 1e6).astype(int).tolist()
            for phase, (start, end) in zip(spans[:, 0], ends_us, strict=True):
                yield {
                    "ph": "X",
                    "name": PHASES[int(phase)],
                    **thread,
                    "ts": start,
                    "dur": end - start,
                }
