"""What a run writes: its record with the caveats that weaken it, and a timeline for Perfetto."""

import json
import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from psbench import machine
from psbench.bench import RunPlan
from psbench.bench.footprint import table_facts
from psbench.bench.recipes import recipe
from psbench.bench.results import Entry, result_of, target_auc
from psbench.bench.stragglers import Straggler
from psbench.bench.tuning import soonest
from psbench.cluster.devices import Devices
from psbench.cluster.launch import library_name
from psbench.cluster.meter import PHASES
from psbench.cluster.topology import Cluster
from psbench.files import replacing
from psbench.record import ClusterFacts, DataFacts, Record, Result

_MOST_SPANS = 1_000_000  # in a file: about 80 MB
_SHORT_RUN_S = 0.5
_WIDE_SPREAD = 0.1
_WIDE_AUC_RANGE = 0.01
_FEW_TEST_ROWS = 200  # of the rarer class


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
    results = [result_of(entry, settings, target) for entry in entries]
    for at, entry in enumerate(entries):
        if entry.placement:
            results[at] = replace(results[at], recipe=recipe(entry.plan(plan), entry.placement))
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
        own_optimizer=bool(plan.task and plan.task.optimizer),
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


def caveats(plan: RunPlan, results: list[Result]) -> list[str]:
    return (
        _of_the_cluster(plan, results)
        + _of_the_gpus(plan)
        + _of_the_data(plan)
        + _of_the_results(results)
        + _of_the_stragglers(plan, results)
        + _of_the_tuning(plan, results)
    )


def _of_the_cluster(plan: RunPlan, results: list[Result]) -> list[str]:
    cluster, found = plan.cluster, []
    if cluster.oversubscribed:
        found.append(
            f"{cluster.size} ranks share {cluster.cores} core(s), so each strategy pays for its "
            "total work and gains little from more ranks. Give each rank a core to see it scale."
        )
    own = cluster.cores_of([0])
    available = max(cluster.cores_of(cluster.hosts[0]), cluster.places[0].launcher_cores)
    available = min(available, cluster.places[0].quota or available)
    if own < available and any(r.workers == 1 and not r.servers for r in results):
        found.append(
            f"The launcher's binding holds single to {own} of {available} cores. To give it all, "
            "use mpirun --bind-to none or srun --cpu-bind=none."
        )
    return found


def _of_the_gpus(plan: RunPlan) -> list[str]:
    devices, ranks = plan.devices, len(plan.devices.gpu_of)
    weaknesses = {
        "The GPU is simulated, so these speeds mean nothing.": devices.kind == "cuda-sim",
        f"{ranks} ranks take turns on {devices.gpus} GPU(s), which says little about scaling. Give "
        "each worker a GPU.": ranks > devices.gpus,
        "GPU buffers were staged through the host. Use a CUDA-aware MPI.": ranks > 1
        and not devices.direct,
        "Gradients were compressed on the host, which understates compression on GPUs.": ranks > 0
        and plan.settings.compress is not None,
        "The data did not fit on the GPU, so each batch was copied there on the clock. "
        "Use fewer rows.": ranks > 0 and plan.dataset.resident is None,
    }
    return [weakness for weakness, applies in weaknesses.items() if applies]


def _of_the_data(plan: RunPlan) -> list[str]:
    found = [f"Data: {note.rstrip('.')}." for note in plan.dataset.notes]
    if plan.task and plan.task.metric:
        return [*found, f"What is shown as AUC is the metric of {plan.settings.model}."]
    labels = plan.dataset.test.labels
    rarer = int(min(np.count_nonzero(labels), np.count_nonzero(labels == 0)))
    if rarer == 0:
        found.append(
            "All test rows have the same label, so AUC is undefined. If the file is sorted by "
            "label, shuffle it or give --test-data."
        )
    elif rarer < _FEW_TEST_ROWS:
        found.append(
            f"Only {rarer} test rows have the rarer label, so AUC is uncertain by about "
            f"{0.3 / rarer**0.5:.2f}. Use more rows."
        )
    return found


def _of_the_results(results: list[Result]) -> list[str]:
    found = []
    for result in results:
        if result.skipped:
            found.append(f"{result.strategy} was skipped: {result.skipped}.")
        if result.check and not result.check.passed:
            found.append(f"{result.strategy} FAILED its check: {result.check.detail}.")
    measured = [result for result in results if result.repeats]
    troubles: dict[str, Callable[[Result], bool]] = {
        "{} diverged. Lower --lr.": lambda r: r.diverged,
        f"A run of {{}} took under {_SHORT_RUN_S} s, too short to time well. Raise --samples.": (
            lambda r: min(repeat.seconds for repeat in r.repeats) < _SHORT_RUN_S
        ),
        "The speed of {} varied widely. Stop other work on the machine, or raise --repeats.": (
            lambda r: r.spread > _WIDE_SPREAD
        ),
    }
    for message, applies in troubles.items():
        if names := [result.strategy for result in measured if applies(result)]:
            found.append(message.format(", ".join(names)))
    ranges = []
    for result in measured:
        aucs = [repeat.auc for repeat in result.repeats if repeat.auc is not None]
        if aucs and max(aucs) - min(aucs) > _WIDE_AUC_RANGE:
            ranges.append(f"{result.strategy} {min(aucs):.3f} to {max(aucs):.3f}")
    if ranges:
        found.append(
            f"AUC varied between repeats: {', '.join(ranges)}. Lower --lr, or use more rows."
        )
    return found


def _of_the_stragglers(plan: RunPlan, results: list[Result]) -> list[str]:
    slow = Straggler.parse(plan.settings.straggler, plan.cluster.size).ranks
    spared = [r.strategy for r in results if slow & {server.rank for server in r.server_loads}]
    if not spared:
        return []
    return [
        f"Under {', '.join(spared)} a slowed rank is a server, which computes no gradients and so "
        "is not slowed. For a like comparison, slow one of a node's first ranks."
    ]


def _of_the_tuning(plan: RunPlan, results: list[Result]) -> list[str]:
    edges: dict[str, list[str]] = {}
    for result in results:
        if not (best := next((trial for trial in result.tuning if trial.chosen), None)):
            continue
        # The first trials differ in their rate alone; the later ones in their servers.
        rates = [trial for trial in result.tuning if trial.servers == result.tuning[0].servers]
        rate = rates[soonest(rates, lambda trial: trial.samples_to_goal)].lr
        counts = {trial.servers for trial in result.tuning}
        troubles = {
            "The best learning rate of {} is the highest that was tried. Raise --lr, which centres "
            "the search.": rate == max(trial.lr for trial in rates),
            "The best learning rate of {} is the lowest that was tried. Lower --lr, which centres "
            "the search.": rate == min(trial.lr for trial in rates),
            "The best server count of {} is the highest that was tried. Try more with "
            "--servers.": len(counts) > 1 and best.servers == max(counts) < plan.cluster.size - 1,
        }
        for message in filter(troubles.__getitem__, troubles):
            edges.setdefault(message, []).append(result.strategy)
    return [message.format(", ".join(names)) for message, names in edges.items()]
