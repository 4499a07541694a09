"""What weakens a result, each with its remedy."""

from collections.abc import Callable

import numpy as np

from psbench.bench import RunPlan
from psbench.bench.stragglers import Straggler
from psbench.bench.tuning import soonest
from psbench.record import Result

_SHORT_RUN_S = 0.5
_WIDE_SPREAD = 0.1
_WIDE_AUC_RANGE = 0.01
_FEW_TEST_ROWS = 200  # of the rarer class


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
