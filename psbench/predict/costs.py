"""The price of each kind of work, from the CPU time that a run measured, and a step's time."""

from statistics import median
from typing import Any, NamedTuple

import numpy as np

from psbench.errors import InputError
from psbench.record import Record, Result
from psbench.strategies import FLAGS, STRATEGIES
from psbench.strategies.base import Strategy
from psbench.traffic import Layout, Site, Sizes, Stage, Work

# The first of equally fast strategies keeps the lead, so those that ask for less come first.
PREDICTABLE = dict(
    sorted(
        ((name, kind) for name, kind in STRATEGIES.items() if kind.amounts is not Strategy.amounts),
        key=lambda e: (e[1].uses_servers, not e[1].synchronous, not e[1].uses_collectives),
    )
)


class Costs(NamedTuple):
    """CPU seconds for each unit of a `Work`."""

    sample_s: float
    touched_byte_s: float
    moved_byte_s: float

    def of(self, work: Work) -> float:
        return float(np.dot(self, work))


class Calibration:
    def __init__(self, record: Record) -> None:
        _require_usable(record)
        results = [r for r in record.results if r.strategy in PREDICTABLE and _is_plain(r)]
        if not results:
            raise InputError(
                "the record has no built-in strategy that crosses nodes, measured on 2 ranks or "
                "more. Make one with: mpirun -n 4 python -m psbench"
            )
        self.measured = {result.strategy: _measured(record, result) for result in results}
        self.batch = record.config.get("batch_size") or min(map(_batch, results))
        self.sizes = Sizes(record, self.batch)
        own = self.measured.values()
        # A waiting rank polls, which looks like moving bytes; the cheapest waited least.
        moved_byte_s = min(costs.moved_byte_s for costs in own)
        # BLAS threads spin too.
        plain = [self.measured[r.strategy] for r in results if r.threads == 1] or own
        self._usual = Costs(
            median(costs.sample_s for costs in plain),
            median(costs.touched_byte_s for costs in own),
            moved_byte_s,
        )

    def costs(self, strategy: str) -> Costs:
        """Work on tables has a price for each strategy that the record holds."""
        own = self.measured.get(strategy) or self.measured.get(
            PREDICTABLE[strategy].priced_like or "", self._usual
        )
        return self._usual._replace(touched_byte_s=own.touched_byte_s)


def _require_usable(record: Record) -> None:
    config = record.config
    if ":" in str(config.get("model")):
        raise InputError(
            f"the keys of your own model {config['model']} are not counted, so its traffic is "
            "unknown. Predict from a run of a built-in --model of like size."
        )
    if not record.tables:
        cause = "was made by an earlier psbench" if record.complete else "is of an unfinished run"
        raise InputError(f"the record has no table sizes or key overlap: it {cause}. Run again.")
    if record.cluster.device != "cpu":
        raise InputError("predict models CPU costs, and this run used a GPU. Use --device cpu.")
    if config.get("straggler") or config.get("ranks_per_trainer", 1) != 1:
        raise InputError(
            "predict models equal, ungrouped workers. Run again without --straggler and "
            "--ranks-per-trainer."
        )
    for name, option in FLAGS.items():
        value: Any = config.get(name)
        if option.least is not None and not (type(value) is option.kind and value >= option.least):
            raise InputError(f"the record is damaged: its {name} is no count. Run again.")


def _is_plain(result: Result) -> bool:
    measured = result.phases_cpu_s and result.samples and result.global_batch and result.workers
    return bool(measured) and result.workers + result.servers > 1 and not result.diverged


def _batch(result: Result) -> float:
    sharers = result.workers if PREDICTABLE[result.strategy].synchronous else 1
    return (result.global_batch or 0) / sharers


def _measured(record: Record, result: Result) -> Costs:
    """The run's CPU time in each kind of work, over how much of it the model counts there."""
    ranks, batch = result.workers + result.servers, _batch(result)
    nodes = record.cluster.nodes if ranks % max(record.cluster.nodes, 1) == 0 else 1
    site = Site(nodes=nodes, ranks_per_node=ranks // nodes, bits_per_s=1, latency_s=0)
    stages = (
        PREDICTABLE[result.strategy]
        .amounts(Sizes(record, batch), Layout(site, result.servers))
        .stages
    )
    rounds = (result.samples or 0) / batch / result.workers
    worker = Work(*rounds * np.sum([stage.worker for stage in stages], axis=0))
    server = Work(*rounds * np.sum([stage.server for stage in stages], axis=0))

    def spent_s(phases: dict[str, float] | None, *names: str) -> float:
        return sum((phases or {}).get(name, 0) for name in names)

    tables_s = result.workers * spent_s(result.phases_cpu_s, "pull", "update")
    tables_s += result.servers * spent_s(result.server_phases_cpu_s, "pull", "update")
    touched = result.workers * worker.touched_bytes + result.servers * server.touched_bytes
    # Workers in lockstep wait for each other first, and only then move their bytes.
    moving = ("push", "wait") if result.servers else ("push",)
    return Costs(
        spent_s(result.phases_cpu_s, "compute") / worker.samples,
        tables_s / max(touched, 1),
        spent_s(result.phases_cpu_s, *moving) / max(worker.moved_bytes, 1),
    )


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
