"""From a record to a cluster that the user does not have. It needs no MPI.

A run's CPU times price each kind of work. A strategy's amounts at those prices give a step's time.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from importlib.resources import files
from itertools import pairwise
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
_SERVER_COUNTS = 24  # tried in each of two searches, the second around the best of the first
_TIE = 0.99  # speeds this close are the same: the first strategy in the list keeps the lead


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
        self.record = record
        self.measured = {result.strategy: _measured(record, result) for result in results}
        self.batch = record.config.get("batch_size") or min(map(_batch, results))
        self.sizes = Sizes(record, self.batch)
        own = self.measured.values()
        # BLAS threads spin, which looks like compute.
        plain = [self.measured[r.strategy] for r in results if r.threads == 1] or own
        self._usual = Costs(
            median(costs.sample_s for costs in plain),
            median(costs.touched_byte_s for costs in own),
            # A waiting rank polls, which looks like moving bytes; the cheapest waited least.
            min(costs.moved_byte_s for costs in own),
        )

    def costs(self, strategy: str) -> Costs:
        """Work on tables has a price for each strategy that the record holds."""
        like = self.measured.get(PREDICTABLE[strategy].priced_like or "", self._usual)
        own = self.measured.get(strategy, like)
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
    amounts = PREDICTABLE[result.strategy].amounts
    stages = amounts(Sizes(record, batch), Layout(site, result.servers)).stages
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
    stages_s = []
    for stage in stages:
        worker_s, server_s = costs.of(stage.worker), costs.of(stage.server)
        busy_s = max(worker_s, server_s, _cores_s(at, worker_s, server_s), _wire_s(at, stage))
        stages_s.append(busy_s + _latency_s(at, stage))
    return sum(stages_s)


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


@dataclass(frozen=True, kw_only=True)
class Prediction:
    strategy: str
    workers: int
    servers: int
    samples_per_s: float
    network_share: float  # of a round's time, that a perfect network would save
    node_bytes: int  # tables and message buffers, in the fullest node
    own_costs: bool  # whether the record measured this strategy


@dataclass(frozen=True, kw_only=True)
class Forecast:
    site: Site
    predictions: list[Prediction]

    def leader(self, synchronous: bool = False) -> str | None:
        able = self.predictions
        if synchronous:
            able = [p for p in able if PREDICTABLE[p.strategy].synchronous]
        best = max((p.samples_per_s for p in able), default=0)
        return next((p.strategy for p in able if p.samples_per_s >= _TIE * best), None)


@dataclass(frozen=True)
class Crossover:
    """Between two sites that differ on one axis, the fastest strategy changes."""

    axis: str
    before: Site
    after: Site
    loser: str
    winner: str
    synchronous: bool  # whether only among the synchronous strategies


def forecast(
    calibration: Calibration, site: Site, strategies: Sequence[str], servers: int | None = None
) -> Forecast:
    """With so many servers, or else the best number. Leaves out what the site cannot run."""
    predictions = []
    for name in strategies:
        if not PREDICTABLE[name].uses_servers:
            predictions.append(predict(calibration, site, name, 0))
        elif (servers or 1) <= site.most_servers:
            count = servers or best_servers(calibration, site, name)
            predictions.append(predict(calibration, site, name, count))
    return Forecast(site=site, predictions=predictions)


def predict(calibration: Calibration, site: Site, name: str, servers: int) -> Prediction:
    at, perfect = Layout(site, servers), replace(site, bits_per_s=np.inf, latency_s=0)
    amounts, speed = PREDICTABLE[name].amounts(calibration.sizes, at), _speed(calibration, at, name)
    held = at.workers_on * amounts.worker_bytes + at.servers_on * amounts.server_bytes
    return Prediction(
        strategy=name,
        workers=at.workers,
        servers=servers,
        samples_per_s=speed,
        network_share=max(0.0, 1 - speed / _speed(calibration, Layout(perfect, servers), name)),
        node_bytes=round(held.max()),
        own_costs=name in calibration.measured,
    )


def best_servers(calibration: Calibration, site: Site, name: str) -> int:
    """Speed has teeth at whole servers a node, so those counts are tried too."""

    def best(counts: Sequence[float]) -> int:
        possible = sorted({min(max(round(count), 1), site.most_servers) for count in counts})
        return max(possible, key=lambda count: _speed(calibration, Layout(site, count), name))

    per_node = np.geomspace(1, site.ranks_per_node, _SERVER_COUNTS).round()
    even = per_node * (site.server_nodes or site.nodes)
    rough = best([*np.geomspace(1, site.most_servers, _SERVER_COUNTS), *even])
    return best([rough, *np.linspace(rough / 1.5, rough * 1.5, _SERVER_COUNTS)])


def crossovers(forecasts: Sequence[Forecast]) -> Iterator[Crossover]:
    core_each = all(entry.site.cores_per_node == entry.site.ranks_per_node for entry in forecasts)
    for axis in (field.name for field in fields(Site)):
        lines: dict[Site, list[Forecast]] = {}
        for entry in sorted(forecasts, key=lambda entry: getattr(entry.site, axis) or 0):
            rest = replace(entry.site, **{axis: 0})
            if axis == "ranks_per_node" and core_each:  # then cores rise with the ranks
                rest = replace(rest, cores_per_node=0)
            lines.setdefault(rest, []).append(entry)
        for before, after in (pair for line in lines.values() for pair in pairwise(line)):
            told, speeds = set(), {p.strategy: p.samples_per_s for p in after.predictions}
            for synchronous in (False, True):
                loser, winner = before.leader(synchronous), after.leader(synchronous)
                if not loser or not winner or (loser, winner) in told:
                    continue
                if speeds.get(loser, 0) < _TIE * speeds[winner]:
                    told.add((loser, winner))
                    yield Crossover(axis, before.site, after.site, loser, winner, synchronous)


def _speed(calibration: Calibration, at: Layout, name: str) -> float:
    kind = PREDICTABLE[name]
    timing = in_step_s if kind.synchronous else free_running_s
    round_s = timing(kind.amounts(calibration.sizes, at).stages, at, calibration.costs(name))
    return float(at.workers * calibration.batch / round_s)


def measured_error() -> dict[str, Any]:
    """The check's summary, without its single runs."""
    return json.loads(files(__package__).joinpath("measured_error.json").read_text())["summary"]


def in_words(error: dict[str, Any]) -> str:
    return (
        f"On {error['runs']} runs of {', '.join(error['strategies'])} on up to "
        f"{error['most_hosts']} simulated hosts, predicted speeds were off by "
        f"{error['median_error']:.0%} (median) and {error['worst_error']:.0%} (worst), and named "
        f"the fastest in {error['winners_named']} of {error['cases']} cases."
    )
