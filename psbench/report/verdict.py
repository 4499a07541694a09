"""Who won, whether that is beyond noise, and why."""

import math
from statistics import fmean, stdev

import numpy as np

from psbench.record import Record, Result

LEAST_REPEATS = 3
# Student's t for a two-sided 95% interval, by degrees of freedom. It is near linear in 1 / df.
_T_95 = {math.inf: 1.960, 30: 2.042, 10: 2.228, 6: 2.447, 4: 2.776, 3: 3.182, 2: 4.303}


def ratio_interval(
    numerators: list[float], denominators: list[float]
) -> tuple[float, float, float]:
    """The geometric mean of paired ratios, and the ends of its 95% interval."""
    logs = [math.log(a / b) for a, b in zip(numerators, denominators, strict=False)]
    t = np.interp(1 / (len(logs) - 1), [1 / df for df in _T_95], list(_T_95.values()))
    centre, margin = fmean(logs), t * stdev(logs) / math.sqrt(len(logs))
    return math.exp(centre), math.exp(centre - margin), math.exp(centre + margin)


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


def verdict(record: Record) -> str:
    cluster = record.cluster
    understated = [r for r in ranking(record) if r.uses_collectives and r.workers > 1]
    if cluster.gpus and cluster.collectives != "nccl" and understated:
        return (
            f"{_race(record)} Collective strategies ({_listed(understated)}) are understated: they "
            "ran on MPI, and NCCL needs a GPU for each rank."
        )
    return _race(record)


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
            f"{len(first.repeats)} repeats."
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
    if record.config["lr"] is None:
        sentences.append("Learning rates are defaults, not tuned.")
    return " ".join(sentences)


def scope(record: Record) -> str:
    cluster = record.cluster
    machines = "one machine" if cluster.machines == 1 else f"{cluster.machines} machines"
    if cluster.nodes > cluster.machines:
        machines += f" posing as {cluster.nodes} nodes"
    verb = "sharing" if cluster.oversubscribed else "on"
    ranks, cores = counted(cluster.ranks, "rank"), counted(cluster.cores, "core")
    gpus = f" and {counted(cluster.gpus, 'GPU')}" if cluster.gpus else ""
    return f"on {machines}, with {ranks} {verb} {cores}{gpus}"


def next_command(record: Record) -> str:
    """The change to this run's command that would teach the most."""
    cluster, repeats = record.cluster, record.config["repeats"]
    if repeats < LEAST_REPEATS:
        return f"add --repeats {LEAST_REPEATS}, to name a winner."
    if cluster.oversubscribed and cluster.cores > 1:
        return f"start it with mpirun -n {cluster.cores}, so that each rank has a core."
    if len(leaders(ranking(record))) > 1:
        return f"add --repeats {2 * repeats + 1}, to break the tie."
    if record.config["data"] is None:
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
    at_least = [r.time_to_target_s or r.seconds for r in rival.repeats]
    return ratio_interval(at_least, [time or 0 for time in ours])[1] > 1


def _why(first: Result, others: list[Result]) -> str:
    if not others:
        return ", with no rival"
    second = others[0]
    if second.time_to_target_s is None or first.time_to_target_s is None:
        return "; the others did not get there"
    sooner = second.time_to_target_s / first.time_to_target_s
    speed = (first.samples_per_s or 0) / (second.samples_per_s or 1)
    return (
        f": {sooner:.1f} times as soon as {second.strategy}, because it trains at {speed:.1f} "
        f"times the speed and needs {speed / sooner:.1f} times the samples"
    )


def _listed(results: list[Result]) -> str:
    *rest, last = (result.strategy for result in results)
    return f"{', '.join(rest)} and {last}" if rest else last
