"""How long a round takes."""

import numpy as np

from psbench.predict.costs import Costs
from psbench.predict.layout import Layout
from psbench.predict.steps import Stage


def in_step_s(stages: list[Stage], at: Layout, costs: Costs) -> float:
    """All workers pass through each stage together. Copying overlaps the wire."""
    return sum(
        max(_cpu_s(at, costs.of(stage.worker), costs.of(stage.server)), _wire_s(at, stage))
        + _latency_s(at, stage)
        for stage in stages
    )


def free_running_s(stages: list[Stage], at: Layout, costs: Costs) -> float:
    """Workers drift apart, and queue for what they share: a closed queueing network."""
    site, workers = at.site, at.workers
    worker_s = sum(costs.of(stage.worker) for stage in stages)
    server_s = sum(costs.of(stage.server) for stage in stages)
    alone_s = sum(
        max(
            costs.of(stage.worker),
            costs.of(stage.server) / workers,
            _wire_s(at, stage) / workers,
            8 * stage.own_link_bytes / site.bits_per_s,
        )
        + _latency_s(at, stage)
        for stage in stages
    )
    # Cores are a queue only where ranks share them; a server always is.
    cores_s = _cores_s(at, worker_s, server_s)
    busy_s = [_wire_s(at, stage) for stage in stages]
    busy_s.append(cores_s if cores_s > max(worker_s, server_s) else server_s)
    demands = np.array(busy_s) / workers

    # Schweitzer's approximation: a worker finds the others at each queue in their mean numbers.
    low, high = max(alone_s, *busy_s), alone_s + sum(busy_s)
    for _ in range(30):
        round_s = (low + high) / 2
        load = (workers - 1) * demands / round_s
        too_short = alone_s + (demands * load / (1 - load)).sum() > round_s
        low, high = (round_s, high) if too_short else (low, round_s)
    # A node with both roles takes in pushes and replies through one link.
    links = np.sum([stage.links for stage in stages if stage.links is not None], axis=0)
    return max(high, _wire_s(at, Stage(links=links)))


def _cpu_s(at: Layout, worker_s: float, server_s: float) -> float:
    return max(worker_s, server_s, _cores_s(at, worker_s, server_s))


def _cores_s(at: Layout, worker_s: float, server_s: float) -> float:
    """The work of the fullest machine, over its cores."""
    by_node = at.workers_on * worker_s + at.servers_on * server_s
    if at.site.shared_cores:
        return float(by_node.sum()) / at.site.shared_cores
    return float(by_node.max()) / at.site.cores_per_node


def _wire_s(at: Layout, stage: Stage) -> float:
    return 0.0 if stage.links is None else 8 * float(stage.links.max()) / at.site.bits_per_s


def _latency_s(at: Layout, stage: Stage) -> float:
    return stage.hops * at.site.latency_s if len(at.workers_on) > 1 else 0.0
