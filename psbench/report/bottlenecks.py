"""What held each loser back, read from its measurements."""

from statistics import fmean, median, median_low
from typing import NamedTuple

from psbench.record import Record, Result, crossing
from psbench.report.verdict import ranking, winners

_CORES_FULL = 0.6  # of all cores' time: from there, ranks that share them hold each other up
_STRAGGLING = "waiting for the slowest"
_FUNNEL = 1.5
_STALE = 0.5  # mean updates


class Bottleneck(NamedTuple):
    strategy: str
    cause: str
    evidence: str


def bottlenecks(record: Record) -> list[Bottleneck]:
    """One for each strategy that the winner beat."""
    best = winners(record)
    losers = [result for result in ranking(record) if best and result not in best]
    return [Bottleneck(r.strategy, *_cause(record, r, best[0])) for r in losers if r.phases_s]


def _cause(record: Record, loser: Result, winner: Result) -> tuple[str, str]:
    """Time to target is samples needed over speed. The factor that costs more is explained."""
    hunger = _samples_needed(record, loser) / _samples_needed(record, winner)
    slowness = (winner.samples_per_s or 1) / (loser.samples_per_s or 1)
    if hunger <= slowness:
        cause, evidence = _of_speed(record, loser)
        return cause, f"{1 / slowness:.2f}× the speed of {winner.strategy}; {evidence}"
    need = f"needs {hunger:.1f}× the samples of {winner.strategy}"
    if loser.time_to_target_s is None:
        need = f"missed the target with {hunger:.1f}× the samples that {winner.strategy} needs"
    if (stale := (loser.staleness or {}).get("mean", 0)) >= _STALE:
        return "staleness", f"{need}; its gradients are {stale:.1f} updates old on average"
    if (loser.global_batch or 0) > (winner.global_batch or 0):
        return "few updates", f"{need}; each of its updates takes {loser.global_batch:,} samples"
    return "slow learning", need


def _samples_needed(record: Record, result: Result) -> float:
    """A miss counts as its whole run."""
    reached = (crossing(repeat.curve, record.target_auc) for repeat in result.repeats)
    return median(at[1] if at else result.samples or 1 for at in reached) or 1


def _of_speed(record: Record, result: Result) -> tuple[str, str]:
    cluster, (cause, evidence) = record.cluster, _largest_cost(record, result)
    cpu_s = result.workers * _working_s(result.phases_cpu_s)
    cpu_s += result.servers * _working_s(result.server_phases_cpu_s)
    load = cpu_s / (max(cluster.cores, 1) * median(repeat.seconds for repeat in result.repeats))
    ranks = result.workers + result.servers
    # On full cores, any wait is a wait for a core, unless a rank was slowed on purpose.
    slowed = cause == _STRAGGLING and record.config.get("straggler")
    if ranks > cluster.cores and load >= _CORES_FULL and not slowed:
        return "too few cores", (
            f"the work of its {ranks} ranks fills {min(load, 1):.0%} of {cluster.cores} core(s)"
        )
    return cause, evidence


def _largest_cost(record: Record, result: Result) -> tuple[str, str]:
    """A worker's time with others goes first to the slowest worker, then to the busiest server.
    What neither explains is spent moving bytes."""
    cluster, phases = record.cluster, result.phases_s or {}
    run_s = median(repeat.seconds for repeat in result.repeats)
    total_s = sum(phases.values()) or run_s
    exchange_s = result.exchange_s
    if exchange_s is None:
        exchange_s = phases.get("push", 0) + phases.get("wait", 0)
    straggling_s = min(result.straggling_s or 0, exchange_s)
    busy_s = [server.busy_s for server in result.server_loads]
    busy_s = busy_s or [_working_s(result.server_phases_s)]
    serving_s = min(max(busy_s), exchange_s - straggling_s)
    moving_s = exchange_s - straggling_s - serving_s if result.bytes_per_sample else 0
    own_s = total_s - exchange_s
    if straggling_s and result.worker_loads:  # a slow worker's own excess holds up the run too
        compute_s = [worker.compute_s for worker in result.worker_loads]
        excess_s = max(0, fmean(compute_s) - median_low(compute_s))
        own_s, straggling_s = own_s - excess_s, straggling_s + excess_s
    uneven = f", {max(busy_s) / (fmean(busy_s) or 1):.1f}× the mean" if len(busy_s) > 1 else ""
    causes = [
        (
            own_s,
            "compute",
            f"{own_s / total_s:.0%} of a worker's time is its own work, and it has "
            f"{result.workers} worker(s)",
        ),
        (
            straggling_s,
            _STRAGGLING,
            f"{straggling_s / total_s:.0%} of a worker's time goes to a slower worker's compute",
        ),
        (
            serving_s,
            "hot server",
            f"its busiest server works {max(busy_s) / run_s:.0%} of the time{uneven}",
        ),
        (
            moving_s,
            "network" if cluster.nodes > 1 else "communication",
            f"{moving_s / total_s:.0%} of a worker's time goes to exchanging "
            f"{result.bytes_per_sample or 0:,.0f} bytes a sample{_funnel(result)}",
        ),
    ]
    return max(causes)[1:]


def _funnel(result: Result) -> str:
    """Few servers' links carry what many workers' do."""
    server = max((load.sent_bytes for load in result.server_loads), default=0)
    worker = max((load.sent_bytes for load in result.worker_loads), default=0)
    if worker and server >= _FUNNEL * worker:
        return f", and its busiest server sends {server / worker:.1f}× as much as any worker"
    return ""


def _working_s(phases: dict[str, float] | None) -> float:
    return sum(seconds for phase, seconds in (phases or {}).items() if phase != "wait")
