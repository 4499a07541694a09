"""Latency and bandwidth by size. One harness owns the warm-up, the clock and the check."""

import gc
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

from psbench.bench.operations import Allgather, DenseSum, RoundTrip, Timed
from psbench.bench.recording import cluster_facts
from psbench.cluster.devices import choose_devices
from psbench.cluster.topology import Cluster
from psbench.errors import InputError
from psbench.record import CommRecord, CommResult
from psbench.runtime.placement import Placement, place, required
from psbench.runtime.settings import Settings
from psbench.strategies import STRATEGIES
from psbench.tables.optimizers import OptimizerOptions

# Each operation's maker, and the strategy whose roles it takes.
OPERATIONS: dict[str, tuple[Callable[[Placement, OptimizerOptions, int], Timed], str]] = {
    "push": (partial(RoundTrip, push=True, pull=False), "ps-sync"),
    "pull": (partial(RoundTrip, push=False, pull=True), "ps-sync"),
    "push+pull": (partial(RoundTrip, push=True, pull=True), "ps-sync"),
    "allreduce": (DenseSum, "allreduce"),
    "allgather": (Allgather, "allreduce"),
}
_VALUE_BYTES = 4
_TRIAL_S, _MOST_TIMES = 0.05, 2000  # a trial repeats its operation for about this long
_COPIES = 12  # of the largest size, for each rank: an upper bound on buffers and patterns


def benchmark(
    cluster: Cluster,
    settings: Settings,
    names: Sequence[str],
    sizes: Sequence[int],
    repeats: int,
    progress: Callable[[str, float], None],
) -> CommRecord:
    """Collective."""
    if cluster.size < 2:
        raise InputError("comm needs ranks to talk: start 2 or more (mpirun -n).")
    devices = choose_devices(cluster, settings)
    backend, results = devices.backend(cluster.rank), list[CommResult]()
    needed = _COPIES * max(sizes) * len(cluster.host)
    if any(cluster.everyone.allgather(needed > backend.free_bytes())):
        raise InputError(f"buffers of {max(sizes):,} bytes may not fit in memory. Lower --sizes.")
    for name in names:
        make, strategy = OPERATIONS[name]
        with required(name):
            placement = place(cluster, settings, name, STRATEGIES[strategy], devices, backend)
        for size in sizes:
            progress(f"{name}, {size:,} bytes", len(results) / (len(names) * len(sizes)))
            values, own = math.ceil(size / _VALUE_BYTES), None
            if placement.team.members:
                own = _measured(make(placement, settings, values), placement, repeats)
            seconds, wrong = next(filter(None, cluster.everyone.allgather(own)))
            ratios = [
                mpi / ours for mpi, ours in zip(seconds["mpi"], seconds["psbench"], strict=True)
            ]
            results.append(
                CommResult(
                    operation=name,
                    size_bytes=values * _VALUE_BYTES,
                    workers=len(placement.team.roles.workers),
                    servers=len(placement.team.roles.servers),
                    seconds=median(seconds["psbench"]),
                    mpi_seconds=median(seconds["mpi"]),
                    updating_seconds=median(seconds["updating"]) if "updating" in seconds else None,
                    share_of_mpi=median(ratios),
                    wrong_values=wrong,
                    trials_s=seconds,
                )
            )
            gc.collect()  # an operation's ways refer back to it, and so keep its buffers
    facts = cluster_facts(cluster, devices)
    return CommRecord(cluster=facts, optimizer=settings.optimizer, results=results)


def _measured(
    operation: Timed, placement: Placement, repeats: int
) -> tuple[dict[str, list[float]], int]:
    """By way, each trial's seconds for one operation; and the wrong values on all ranks."""
    members = placement.team.members
    assert members is not None

    def trial(way: Callable[[int], None], times: int) -> float:
        members.barrier()
        started = time.perf_counter()
        way(times)
        placement.backend.synchronize()
        return max(members.allgather(time.perf_counter() - started)) / times

    for way in operation.ways.values():  # connects, compiles, and touches every buffer
        trial(way, 2)
    times = min(math.ceil(_TRIAL_S / trial(operation.ways["psbench"], 2)), _MOST_TIMES)
    seconds: dict[str, list[float]] = {name: [] for name in operation.ways}
    for repeat in range(repeats):
        for name in list(seconds)[:: -1 if repeat % 2 else 1]:  # no way always goes first
            seconds[name].append(trial(operation.ways[name], times))
    return seconds, sum(members.allgather(operation.wrong_values()))
