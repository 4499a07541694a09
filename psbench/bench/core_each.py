"""Where ranks share cores: one more round, on a simulated machine with a core for each."""

from collections.abc import Callable
from dataclasses import asdict, replace

import msgspec

from psbench.bench import RunPlan
from psbench.bench.measure import Measurement, warmed_up
from psbench.bench.results import Entry, repeat_of
from psbench.cluster.hardware import MOST_RANKS, Hardware
from psbench.cluster.simulated import simulate
from psbench.cluster.topology import Cluster
from psbench.errors import PsbenchError
from psbench.record import Repeat
from psbench.runtime.plan import make_plan
from psbench.strategies import STRATEGIES

_MOST_AT_ONCE = 2  # each holds the tables of all ranks


def is_wanted(plan: RunPlan) -> bool:
    """Only on one node, since psbench does not know the network between several."""
    cluster = plan.cluster
    on_one_node = len(cluster.nodes) == 1 and cluster.size <= MOST_RANKS and not plan.devices.gpu_of
    return cluster.oversubscribed and on_one_node and plan.settings.simulate is None


def add_core_each(
    plan: RunPlan, entries: list[Entry], race: Callable[[RunPlan, Entry], Measurement]
) -> None:
    """Collective. A few ranks simulate a share of the entries each, while the others sleep."""
    cluster = plan.cluster
    # A strategy from outside may reach past its communicator, to real ranks that would not answer.
    chosen = [entry for entry in entries if entry.runs and entry.kind in STRATEGIES.values()]
    at_once = min(cluster.cores, _MOST_AT_ONCE)
    own = chosen[cluster.rank :: at_once] if cluster.rank < at_once else []
    outcomes = cluster.everyone.together(lambda: [_simulated(plan, entry, race) for entry in own])
    for rank, theirs in enumerate(cluster.everyone.allgather(outcomes)[:at_once]):
        for entry, outcome in zip(chosen[rank::at_once], theirs, strict=True):
            if isinstance(outcome, str):
                entry.unsimulated = outcome
            else:
                entry.core_each = msgspec.convert(outcome, Repeat)


def _simulated(
    real: RunPlan, entry: Entry, race: Callable[[RunPlan, Entry], Measurement]
) -> dict[str, object] | str:
    """Its repeat, or why there is none. The measured results must not be lost to it."""

    def work(cluster: Cluster) -> Measurement:
        plan = make_plan(cluster, replace(real.settings, threads=None), real.dataset)
        own = entry.plan(plan)
        return race(
            plan, replace(entry, placement=warmed_up(own, own.place(entry.name, entry.kind)))
        )

    try:
        return asdict(repeat_of(simulate(Hardware(ranks_per_node=real.cluster.size), work)[0]))
    except PsbenchError as error:
        return str(error)
