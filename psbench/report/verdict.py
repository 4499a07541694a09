"""Who won, by how much and how surely, and what held each of the others back."""

import math
from statistics import fmean, median, median_low, stdev
from typing import NamedTuple

import numpy as np

from psbench.record import Record, Result, crossing

LEAST_REPEATS = 3
# Student's t for a two-sided 95% interval, by degrees of freedom. It is near linear in 1 / df.
_T_95 = {math.inf: 1.960, 30: 2.042, 10: 2.228, 6: 2.447, 4: 2.776, 3: 3.182, 2: 4.303}
_CORES_FULL = 0.6  # of all cores' time: from there, ranks that share them hold each other up
_STRAGGLING = "waiting for the slowest"
_FUNNEL = 1.5
_STALE = 0.5  # mean updates


def t_95(freedom: float) -> float:
    return float(np.interp(1 / freedom, [1 / df for df in _T_95], list(_T_95.values())))


def ratio_interval(
    numerators: list[float], denominators: list[float]
) -> tuple[float, float, float]:
    """The geometric mean of paired ratios, and the ends of its 95% interval."""
    logs = [math.log(a / b) for a, b in zip(numerators, denominators, strict=False)]
    centre, half = fmean(logs), t_95(len(logs) - 1) * stdev(logs) / math.sqrt(len(logs))
    return math.exp(centre), math.exp(centre - half), math.exp(centre + half)


def ranking(record: Record) -> list[Result]:
    """The strategies that can be trusted: first to the target first, then the fastest."""
    sound = [
        r for r in record.results if r.repeats and not r.diverged and r.check and r.check.passed
    ]
    return sorted(sound, key=lambda r: (r.time_to_target_s or math.inf, -(r.samples_per_s or 0)))


def leaders(ranked: list[Result]) -> list[Result]:
    """The first to the target, with those that tie with it. Nobody, if nobody got there."""
    if not ranked or ranked[0].time_to_target_s is None:
        return []
    return [ranked[0], *(rival for rival in ranked[1:] if not _beats(ranked[0], rival))]


def winners(record: Record) -> list[Result]:
    """The leaders, if there were enough repeats to tell."""
    ranked = ranking(record)
    enough = all(len(result.repeats) >= LEAST_REPEATS for result in ranked)
    return leaders(ranked) if enough else []


def margin(first: Result, rival: Result) -> tuple[float, float, float]:
    """How many times as long the rival takes, with its interval. A miss counts as its whole run."""
    theirs, ours = (
        [r.time_to_target_s or r.seconds for r in side.repeats] for side in (rival, first)
    )
    return ratio_interval(theirs, ours)


def verdict(record: Record) -> str:
    if not record.complete:
        return f"{_race(record)} The run did not finish."
    cluster = record.cluster
    understated = [r for r in ranking(record) if r.uses_collectives and r.workers > 1]
    if cluster.gpus and cluster.collectives != "nccl" and understated:
        return (
            f"{_race(record)} Collective strategies ({_listed(understated)}) are understated: they "
            "ran on MPI, and NCCL needs a GPU for each rank."
        )
    return _race(record)


def winning_recipe(record: Record) -> list[str]:
    """The lines that train with the winner, or with the first of those that tie."""
    return best[0].recipe if (best := winners(record)) else []


def _race(record: Record) -> str:
    ranked = ranking(record)
    if not ranked:
        return "No winner: no strategy both ran and passed its check without diverging."
    fastest = max(ranked, key=lambda result: result.samples_per_s or 0)
    aside = f"{fastest.strategy} had the most samples/s {scope(record)}."
    if record.target_auc is None:
        return f"No winner: no strategy measurably learned, so there was no target. {aside}"
    if min(len(result.repeats) for result in ranked) < LEAST_REPEATS:
        return f"No winner is named from fewer than {LEAST_REPEATS} repeats (--repeats). {aside}"
    best = leaders(ranked)
    if not best:
        return f"No winner: no strategy reached AUC {record.target_auc:.4f} in most rounds. {aside}"

    first, where = best[0], scope(record)
    if len(best) > 1:
        sentence = (
            f"{_listed(best)} tie to AUC {record.target_auc:.4f} {where}: {first.strategy} got "
            f"there soonest ({first.time_to_target_s:.2f} s), but within the noise of "
            f"{len(first.repeats)} repeats: {_longer(first, best[1])}."
        )
    else:
        sentence = (
            f"{first.strategy} reaches AUC {record.target_auc:.4f} first, in "
            f"{first.time_to_target_s:.2f} s, {where}{_why(first, ranked[1:])}."
        )
    sentences = [sentence]
    scalable = [result for result in ranked if result.crosses_nodes]
    if not any(result.crosses_nodes for result in best) and scalable:
        if able := leaders(scalable):
            leads = "tie" if len(able) > 1 else "leads"
            sentences.append(f"Of the strategies that can span nodes, {_listed(able)} {leads}.")
        else:
            sentences.append("No strategy that can span nodes reached the target.")
    if record.config.get("tune"):
        sentences.append("Each strategy was tuned on validation rows.")
    elif record.config.get("lr") is None:
        sentences.append("Learning rates are defaults, not tuned.")
    else:
        sentences.append("All have the same learning rate, not tuned.")
    return " ".join(sentences)


def scope(record: Record) -> str:
    cluster = record.cluster
    machines = "one machine" if cluster.machines == 1 else f"{cluster.machines} machines"
    if cluster.nodes > cluster.machines:
        machines += f" posing as {cluster.nodes} nodes"
    verb = "sharing" if cluster.oversubscribed else "on"
    ranks, cores = counted(cluster.ranks, "rank"), counted(cluster.cores, "core")
    gpus = f" and {counted(cluster.gpus, 'GPU')}" if cluster.gpus else ""
    notes = [f"network: {cluster.network}"] if cluster.network else []
    if straggler := record.config.get("straggler"):
        notes.append(f"straggler {straggler}")
    aside = f" ({'; '.join(notes)})" if notes else ""
    return f"on {machines}, with {ranks} {verb} {cores}{gpus}{aside}"


def next_command(record: Record) -> str:
    """The change to this run's command that would teach the most."""
    cluster, repeats = record.cluster, record.config["repeats"]
    if repeats < LEAST_REPEATS:
        return f"add --repeats {LEAST_REPEATS}, to name a winner."
    if cluster.oversubscribed and cluster.cores > 1:
        return f"start it with mpirun -n {cluster.cores}, so that each rank has a core."
    if len(leaders(ranking(record))) > 1:
        return f"add --repeats {2 * repeats + 1}, to break the tie."
    if not record.config.get("tune"):
        return "add --tune, to give each strategy its best learning rate and server count."
    if record.config.get("data") is None:
        return "add --data YOUR_FILE, to race on your own rows."
    return "start it on two machines (mpirun --hosts A,B), to see what the network changes."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _beats(first: Result, rival: Result) -> bool:
    # A rival that missed the target needs at least its whole run, and counts as no faster.
    ours = [repeat.time_to_target_s for repeat in first.repeats]
    theirs = [repeat.time_to_target_s for repeat in rival.repeats]
    if all(ours) and not any(theirs):
        return True
    if not all(ours):
        return False
    return margin(first, rival)[1] > 1


def _longer(first: Result, rival: Result) -> str:
    ratio, low, high = margin(first, rival)
    missed = not all(repeat.time_to_target_s for repeat in first.repeats + rival.repeats)
    note = ", a miss counting as its whole run" if missed else ""
    return (
        f"{rival.strategy} takes {ratio:.2f} times as long "
        f"(95% interval {low:.2f} to {high:.2f}{note})"
    )


def _why(first: Result, others: list[Result]) -> str:
    if not others:
        return ", with no rival"
    if others[0].time_to_target_s is None:
        return "; the others did not get there"
    return f"; {_longer(first, others[0])}"


def _listed(results: list[Result]) -> str:
    *rest, last = (result.strategy for result in results)
    return f"{', '.join(rest)} and {last}" if rest else last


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
