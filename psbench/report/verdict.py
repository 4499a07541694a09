"""Who won, by how much and how surely, and what held each of the others back."""

from statistics import fmean, median, median_low
from typing import NamedTuple

from psbench.cluster.hardware import hardware_of
from psbench.config import budget_s
from psbench.errors import counted
from psbench.evidence import EQUAL_WITHIN, LEAST_REPEATS, Judge, Margin, in_order
from psbench.record import Record, Result, crossing

_CORES_FULL = 0.6  # of all cores' time: from there, ranks that share them hold each other up
_STRAGGLING = "waiting for the slowest"
_BUDGET_FACTOR = 4
_FUNNEL = 1.5
_STALE = 0.5  # mean updates


def judge(record: Record) -> Judge:
    return Judge(sequential=bool(record.config.get("budget")))


def ranking(record: Record) -> list[Result]:
    return in_order(record.results)


def winners(record: Record) -> list[Result]:
    """The leaders, if there were enough repeats to tell."""
    ranked = ranking(record)
    enough = all(len(result.repeats) >= LEAST_REPEATS for result in ranked)
    return judge(record).leaders(ranked) if enough else []


def across_nodes(record: Record) -> list[Result]:
    """The leaders among the strategies that can span nodes."""
    return judge(record).leaders([result for result in ranking(record) if result.crosses_nodes])


def standing(record: Record, leaders: list[Result]) -> str:
    """One of the three outcomes: ahead, equal or undecided."""
    if len(leaders) == 1:
        return "ahead"
    return "undecided" if judge(record).open_pairs(leaders) else "equal"


def verdict(record: Record) -> str:
    if "delays" in record.config:
        return "No winner: psbench learn wrote this record, for psbench predict. It times nothing."
    if not record.complete:
        return f"{_race(record)} The run did not finish."
    cluster, sentences = record.cluster, [_race(record)]
    understated = [r for r in ranking(record) if r.uses_collectives and r.workers > 1]
    if cluster.gpus and cluster.collectives != "nccl" and understated:
        sentences.append(
            f"Collective strategies ({_listed(understated)}) are understated: they ran on MPI, and "
            "not on NCCL, which needs a GPU for each rank."
        )
    if _has_one_worker(record):
        sentences.append("Each strategy had one worker, so this shows nothing of a fleet.")
    return " ".join(sentences)


def _has_one_worker(record: Record) -> bool:
    return {result.workers for result in ranking(record)} == {1}


def winning_recipe(record: Record) -> list[str]:
    """The lines that train with the winner, or with the first of the leaders."""
    return best[0].recipe if (best := winners(record)) else []


def _race(record: Record) -> str:
    ranked = ranking(record)
    if not ranked:
        return "No winner: no strategy both ran and passed its check without diverging."
    fastest = max(ranked, key=lambda result: result.samples_per_s or 0)
    aside = f"{fastest.strategy} had the most samples/s {scope(record)}."
    if record.target is None:
        return f"No winner: no strategy measurably learned, so there was no target. {aside}"
    if min(len(result.repeats) for result in ranked) < LEAST_REPEATS:
        return f"No winner is named from fewer than {LEAST_REPEATS} repeats (--repeats). {aside}"
    best, goal = winners(record), record.metric.at(record.target)
    if not best:
        return f"No winner: no strategy reached {goal} in most rounds. {aside}"

    first, where, outcome = best[0], scope(record), standing(record, best)
    if outcome == "ahead":
        others = [result for result in ranked if result is not first]
        sentence = (
            f"{first.strategy} is ahead: it reaches {goal} first, in "
            f"{_seconds(first.time_to_target_s)}, {where}{_why(record, first, others)}."
        )
    elif outcome == "equal":
        sentence = (
            f"{_listed(best)} are equal within {EQUAL_WITHIN:.0%}: they reach {goal} in about "
            f"{_seconds(first.time_to_target_s)}, {where}; {_longer(record, first, best[1])}."
        )
    else:
        pair = judge(record).open_pairs(best)[0]
        sentence = (
            f"Undecided between {_listed(best)}: {first.strategy} reaches {goal} soonest, in "
            f"{_seconds(first.time_to_target_s)}, {where}, but within the noise: beside "
            f"{pair[0].strategy}, {_longer(record, *pair)}."
        )
    return " ".join(
        [sentence, *_of_many_nodes(record, best), *_of_a_core_each(record), _of_the_effort(record)]
    )


def _of_many_nodes(record: Record, best: list[Result]) -> list[str]:
    if any(r.crosses_nodes for r in best) or not any(r.crosses_nodes for r in ranking(record)):
        return []
    if not (able := across_nodes(record)):
        return ["No strategy that can span nodes reached the target."]
    said = {
        "ahead": "{} is ahead",
        "equal": f"{{}} are equal within {EQUAL_WITHIN:.0%}",
        "undecided": "it is undecided between {}",
    }[standing(record, able)]
    return [f"Of the strategies that can span nodes, {said.format(_listed(able))}."]


def _of_a_core_each(record: Record) -> list[str]:
    times = {r.strategy: r.core_each.time_to_target_s for r in ranking(record) if r.core_each}
    if not (arrivals := [(seconds, name) for name, seconds in times.items() if seconds]):
        return []
    seconds, name = min(arrivals)
    return [
        f"With a core each, {name} arrives first in one simulated round, in {_seconds(seconds)}."
    ]


def _of_the_effort(record: Record) -> str:
    tuning = "all have the same learning rate, not tuned"
    if any(result.tuning for result in record.results):
        tuning = "each strategy was tuned on validation rows"
        if "lr" not in (searched := str(record.config.get("search") or "lr")).split(","):
            tuning = f"only {searched.replace('_', ' ').replace(',', ', ')} was tuned"
    elif record.config.get("lr") is None:
        tuning = "learning rates are defaults, not tuned"
    if budget := record.config.get("budget"):
        return f"This took {record.elapsed_s or 0:.0f} s of a budget of {budget}; {tuning}."
    return f"This is a quick look; {tuning}."


def scope(record: Record) -> str:
    cluster = record.cluster
    machines = "one machine" if cluster.machines == 1 else f"{cluster.machines} machines"
    if cluster.nodes > cluster.machines:
        machines += f" posing as {cluster.nodes} nodes"
    if cluster.simulated:
        machines = counted(cluster.nodes, "simulated node")
    verb = "sharing" if cluster.oversubscribed else "on"
    ranks, cores = counted(cluster.ranks, "rank"), counted(cluster.cores, "core")
    gpus = f" and {counted(cluster.gpus, 'GPU')}" if cluster.gpus else ""
    notes = [f"network: {cluster.network}"] if cluster.network else []
    if (hardware := hardware_of(record.config.get("simulate"))) and hardware.speed != 1:
        notes.append(f"cores {hardware.speed:g} times as fast as this machine's")
    if straggler := record.config.get("straggler"):
        notes.append(f"straggler {straggler}")
    aside = f" ({'; '.join(notes)})" if notes else ""
    return f"on {machines}, with {ranks} {verb} {cores}{gpus}{aside}"


def next_command(record: Record) -> str:
    """The change to this run's command that would teach the most."""
    cluster, budget, best = record.cluster, record.config.get("budget"), winners(record)
    if cluster.ranks == 1 and not cluster.simulated:
        return "start it under mpirun -n 8, or add --simulate nodes=8, to compare several workers."
    if not budget:
        minutes = max(10, round(_BUDGET_FACTOR * (record.elapsed_s or 0) / 60))
        return f"add --budget {minutes}m to the same command, for a verdict that you can defend."
    if not best or standing(record, best) == "undecided":
        minutes = max(1, round(_BUDGET_FACTOR * budget_s(str(budget)) / 60))
        return f"give --budget {minutes}m, to decide it."
    if cluster.simulated:
        return "give sweep --over nodes=2,4,8,16 and then psbench predict, to see what to buy."
    if cluster.oversubscribed and cluster.cores > 1:
        return f"run it again under mpirun -n {cluster.cores}, so that each rank has a core."
    if record.config.get("data") is None:
        return "add --data YOUR_FILE, to race on your own rows."
    return "start it on two machines (mpirun --hosts A,B), to see what the network changes."


def _longer(record: Record, first: Result, rival: Result) -> str:
    found = judge(record).margin(first, rival)
    note = ", a miss counting as its whole run" if found.missed else ""
    return (
        f"{rival.strategy} takes {found.ratio:.2f} times as long ({_interval(found)} after "
        f"{counted(found.rounds, 'round')}{note})"
    )


def _seconds(seconds: float | None) -> str:
    return f"{seconds:.{2 if (seconds or 0) >= 0.1 else 3}f} s"


def _interval(found: Margin) -> str:
    return f"95% interval {found.low:.2f} to {found.high:.2f}" if found.low else "no 95% interval"


def _why(record: Record, first: Result, others: list[Result]) -> str:
    if not others:
        return ", with no rival"
    if others[0].time_to_target_s is None:
        return "; the others did not get there"
    return f"; {_longer(record, first, others[0])}"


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
    reached = (crossing(repeat.curve, record.target, record.metric) for repeat in result.repeats)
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
            f"the work of its {ranks} ranks fills {min(load, 1):.0%} of "
            f"{counted(cluster.cores, 'core')}"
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
            f"{counted(result.workers, 'worker')}",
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
