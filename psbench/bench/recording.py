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
from psbench.bench.recipes import recipe
from psbench.bench.results import Entry, result_of
from psbench.bench.stragglers import Straggler
from psbench.bench.target import chance
from psbench.bench.tuning import MOST_TRIALS
from psbench.cluster.devices import Devices
from psbench.cluster.launch import library_name
from psbench.cluster.meter import PHASES
from psbench.cluster.simulated import measured_error
from psbench.cluster.topology import Cluster
from psbench.config import budget_s
from psbench.data.objectives import BINARY
from psbench.errors import counted
from psbench.files import replacing
from psbench.metric import AUC
from psbench.record import ClusterFacts, DataFacts, Record, Result
from psbench.runtime.footprint import model_facts

_MOST_SPANS = 1_000_000  # in a file: about 80 MB
_SHORT_RUN_S = 0.5
_WIDE_SPREAD = 0.1
_WIDE_SCORE_RANGE = 0.015  # of the score
_OVERRUN = 1.1
_FEW_TEST_ROWS = 200  # of the rarer class


def network_label() -> str | None:
    """psbench cannot see how links are shaped, so whoever starts it may say."""
    return os.environ.get("PSBENCH_NETWORK", "").strip() or None


def cluster_facts(cluster: Cluster, devices: Devices) -> ClusterFacts:
    simulated = cluster.simulated
    versions = {p: import_module(p).__version__ for p in ("psbench", "numpy", "numba", "mpi4py")}
    return ClusterFacts(
        ranks=cluster.size,
        nodes=len(cluster.nodes + cluster.spare_nodes),
        machines=len(cluster.hosts),
        cores=cluster.cores,
        oversubscribed=cluster.oversubscribed,
        processor=machine.processor_name(),
        device=devices.kind,
        gpu=devices.model,
        gpus=devices.gpus,
        collectives="nccl" if devices.nccl else "mpi",
        mpi="simulated MPI" if simulated else library_name(),
        cuda_aware=devices.direct,
        versions={"python": platform.python_version()} | versions,
        network=simulated.network() if simulated else network_label(),
        simulated=bool(simulated),
    )


def record_of(
    plan: RunPlan, entries: list[Entry], target: float | None, started: datetime, complete: bool
) -> Record:
    cluster, settings, dataset = plan.cluster, plan.settings, plan.dataset
    elapsed_s = (datetime.now().astimezone() - started).total_seconds()
    binary = dataset.encoding and dataset.objective == BINARY
    results = [result_of(entry, settings, target, plan.metric) for entry in entries]
    for at, entry in enumerate(entries):
        if entry.placement:
            samples = results[at].samples or settings.samples  # in a race, as many as it needed
            lines = recipe(entry.plan(plan).but(samples=samples), entry.placement)
            results[at] = replace(results[at], recipe=lines)
    failures = (run.graph_failure for entry in entries for run in entry.measurements)
    graph_failure = next(filter(None, failures), None)
    ran = complete and any(entry.runs for entry in entries)
    tables, work = model_facts(plan) if ran else ([], None)
    return Record(
        started=started.isoformat(timespec="seconds"),
        complete=complete,
        config=settings.flat(),
        cluster=cluster_facts(cluster, plan.devices),
        data=DataFacts(
            name=settings.workload or Path(settings.data or "").name or "its own batches",
            train_rows=len(dataset.train),
            validation_rows=len(dataset.validation),
            test_rows=len(dataset.test),
            dense_features=dataset.train.dense.shape[1],
            slots=dataset.train.slots,
            positive_label=dataset.encoding.classes[1] if dataset.encoding and binary else None,
            best_auc=dataset.best_auc,
        ),
        metric=plan.metric,
        target=target,
        chance=chance(plan),
        elapsed_s=max(elapsed_s, 0),
        own_optimizer=bool(plan.task.optimizer),
        warnings=[
            *_of_the_cluster(plan, results),
            *_of_the_gpus(plan),
            *_of_the_data(plan),
            *_of_the_results(plan, results),
            *_of_the_stragglers(plan, results),
            *_of_graphs(graph_failure),
            *_of_the_budget(plan, entries, elapsed_s),
            *_of_simulations(plan, entries),
        ],
        simulation_error=measured_error()
        if cluster.simulated or any(entry.core_each for entry in entries)
        else None,
        graph_failure=graph_failure,
        results=results,
        tables=tables,
        work=work,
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
        title = entry.name + (" (simulated)" if entry.placement.cluster.simulated else "")
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}}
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


def _of_the_cluster(plan: RunPlan, results: list[Result]) -> Iterator[str]:
    cluster = plan.cluster
    if cluster.oversubscribed:
        yield (
            f"{cluster.size} ranks share {counted(cluster.cores, 'core')}, so each strategy pays "
            "for its total work and gains little from more ranks. Give each rank a core to see it "
            "scale."
        )
    own = cluster.cores_of([0])
    available = max(cluster.cores_of(cluster.hosts[0]), cluster.places[0].launcher_cores)
    available = min(available, cluster.places[0].quota or available)
    if (
        not cluster.simulated
        and own < available
        and any(r.workers == 1 and not r.servers for r in results)
    ):
        yield (
            f"The launcher's binding holds single to {own} of {available} cores. To give it all, "
            "use mpirun --bind-to none or srun --cpu-bind=none."
        )


def _of_the_gpus(plan: RunPlan) -> Iterator[str]:
    devices, ranks = plan.devices, len(plan.devices.gpu_of)
    yield from devices.warnings
    if devices.kind == "cuda-sim":
        yield "The GPU is simulated, so these speeds mean nothing."
    if plan.cluster.simulated and ranks:
        counted_too = "" if plan.cluster.simulated.step else "the model and "
        yield (
            f"The times of {counted_too}the tables are counted from the data sheet of the "
            f"{devices.model}, and were never compared with a real one. Take them as rough."
        )
    if ranks > devices.gpus:
        yield (
            f"{ranks} ranks take turns on {counted(devices.gpus, 'GPU')}, which says little about "
            "scaling. Give each worker a GPU."
        )
    if ranks > 1 and not devices.direct:
        remedy = "Try --cuda-aware on" if plan.cluster.simulated else "Use a CUDA-aware MPI"
        yield f"GPU buffers were staged through the host. {remedy}."
    if plan.copies_batches:
        yield (
            "The data did not fit on the GPU, so each batch was copied there on the clock. "
            "Use fewer rows."
        )


def _of_graphs(failure: str | None) -> Iterator[str]:
    if failure:
        yield (
            f"A CUDA graph could not be captured ({failure}), so from then on kernels were "
            "launched one by one, which gives the same results more slowly."
        )


def _of_the_data(plan: RunPlan) -> Iterator[str]:
    for note in plan.dataset.notes:
        yield f"Data: {note.rstrip('.')}."
    if plan.metric != AUC:
        return
    labels = plan.dataset.test.labels
    rarer = int(min(np.count_nonzero(labels), np.count_nonzero(labels == 0)))
    if rarer == 0:
        yield ("All test rows have the same label, so AUC is undefined. Give --test-data.")
    elif rarer < _FEW_TEST_ROWS:
        yield (
            f"Only {rarer} test rows have the rarer label, so AUC is uncertain by about "
            f"{0.3 / rarer**0.5:.2f}. Use more rows."
        )


def _of_the_results(plan: RunPlan, results: list[Result]) -> Iterator[str]:
    for result in results:
        if result.skipped:
            yield f"{result.strategy} was skipped: {result.skipped}."
        if result.check and not result.check.passed:
            yield f"{result.strategy} FAILED its check: {result.check.detail}."
    measured = [result for result in results if result.repeats]
    troubles: dict[str, Callable[[Result], bool]] = {
        "{} diverged. Lower --lr.": lambda r: r.diverged,
        f"A run of {{}} took under {_SHORT_RUN_S} s, too short to time well. Give a --budget.": (
            lambda r: min(repeat.seconds for repeat in r.repeats) * _stretch(plan, r) < _SHORT_RUN_S
        ),
        "The speed of {} varied widely. Stop other work on the machine, or give a --budget.": (
            lambda r: r.spread > _WIDE_SPREAD
        ),
    }
    # A budget's repeats take in the noise, so only divergence is news there.
    for message, applies in list(troubles.items())[: 1 if plan.settings.budget else None]:
        if names := [result.strategy for result in measured if applies(result)]:
            yield message.format(", ".join(names))
    ranges = []
    for result in measured:
        scores = [repeat.score for repeat in result.repeats if repeat.score is not None]
        if scores and max(scores) - min(scores) > _WIDE_SCORE_RANGE * abs(max(scores)):
            low, high = (plan.metric.text(end(scores)) for end in (min, max))
            ranges.append(f"{result.strategy} {low} to {high}")
    if ranges and not plan.settings.cap:  # a race ends wherever it has passed the target
        yield (
            f"{plan.metric.name} varied between repeats: {', '.join(ranges)}. Lower --lr, or use "
            "more rows."
        )


def _stretch(plan: RunPlan, result: Result) -> int:
    """A simulated run times the work of each of its workers in turn."""
    return result.workers if plan.cluster.simulated else 1


def _of_simulations(plan: RunPlan, entries: list[Entry]) -> Iterator[str]:
    for entry in entries:
        if why := entry.unsimulated:
            yield f"{entry.name} was not simulated with a core each: {why.rstrip('.')}."
    if plan.cluster.simulated and plan.cluster.simulated.schedule is not None:
        yield "A schedule draws every cost at random, so these times mean nothing."


def _of_the_stragglers(plan: RunPlan, results: list[Result]) -> Iterator[str]:
    slow = Straggler.parse(plan.settings.straggler, plan.cluster.size).ranks
    spared = [r.strategy for r in results if slow & {server.rank for server in r.server_loads}]
    if spared:
        yield (
            f"Under {', '.join(spared)} a slowed rank is a server, which computes no gradients and "
            "so is not slowed. For a like comparison, slow one of a node's first ranks."
        )


def _of_the_budget(plan: RunPlan, entries: list[Entry], elapsed_s: float) -> Iterator[str]:
    budget = plan.settings.budget
    if cut := [entry for entry in entries if entry.runs and not entry.search_finished]:
        trials = max(len(entry.trials) for entry in cut)
        remedy = "Raise --budget" if trials < MOST_TRIALS else "Start it from the chosen settings"
        yield (
            f"The search of {', '.join(entry.name for entry in cut)} had settings left to try "
            f"after {counted(trials, 'trial')}. {remedy}."
        )
    if budget and elapsed_s > _OVERRUN * budget_s(budget):
        yield (
            f"The run took {elapsed_s:.0f} s, because --budget {budget} is too short to prepare "
            "and repeat every strategy. Raise it, or enter fewer strategies."
        )
