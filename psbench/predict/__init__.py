"""From a record to a cluster that the user does not have. It needs no MPI.

A run's CPU times price each kind of work. A strategy's amounts at those prices give a step's time.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from importlib.resources import files
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from psbench.cluster.hardware import Hardware, hardware_of
from psbench.config import flag
from psbench.errors import InputError
from psbench.record import Record, Result
from psbench.strategies import STRATEGIES, declared
from psbench.strategies.base import Interval, Strategy
from psbench.traffic import Layout, Site, Sizes, Stage, Work

# The first of equally fast strategies keeps the lead, so those that ask for less come first.
PREDICTABLE = dict(
    sorted(
        ((name, kind) for name, kind in STRATEGIES.items() if kind.amounts is not Strategy.amounts),
        key=lambda e: (e[1].uses_servers, not e[1].synchronous, not e[1].uses_collectives),
    )
)
_SERVER_COUNTS = 24  # tried in each of two searches, the second around the best of the first
_SPREAD = 0.15  # of the time of one rank's work in one step, as a share of its mean
_TELLING_RANKS = 8  # enough to show every kind of work, and too few for messages to drown it
_OF_THE_JOB = ("model", "width", "optimizer", "sparse_optimizer", "table", "skew")
_TIE = 0.99  # speeds this close are the same: the first strategy in the list keeps the lead


class Costs(NamedTuple):
    """CPU seconds for each unit of a `Work`."""

    sample_s: float
    touched_byte_s: float

    def of(self, work: Work) -> float:
        return float(np.dot((*self, 1), work))


class Calibration:
    """The prices of work, from the most telling of some records of one job."""

    def __init__(self, *records: Record, rows: float | None = None) -> None:
        for other in records:
            _require_usable(other)
            _require_same_job(records[0], other)
        self.records, self.record = records, max(records, key=_worth)
        record, results = self.record, _plain_results(self.record)
        if not results:
            raise InputError(
                "the record has no built-in strategy that crosses nodes, measured on 2 ranks or "
                "more. Make one with: mpirun -n 4 python -m psbench"
            )
        self.measured = {result.strategy: _measured(record, result) for result in results}
        self.batch = record.config.get("batch_size") or min(map(batch_of, results))
        self.sizes = Sizes(record, self.batch, rows)
        if rows and not self.sizes.sparse_tables:
            raise InputError(
                "--rows sizes the sparse tables, and this run had none: its weights all travelled "
                "whole, as small embeddings do. Drop --rows, or run again with sparse=True."
            )
        own = self.measured.values()
        # Threads spin, which looks like compute.
        plain = [self.measured[r.strategy] for r in results if r.threads == 1] or own
        self._usual = Costs(
            median(costs.sample_s for costs in plain), median(costs.touched_byte_s for costs in own)
        )

    def costs(self, strategy: str) -> Costs:
        """Work on tables has a price for each strategy that the record holds."""
        like = self.measured.get(PREDICTABLE[strategy].priced_like or "", self._usual)
        own = self.measured.get(strategy, like)
        return self._usual._replace(touched_byte_s=own.touched_byte_s)


def _worth(record: Record) -> tuple[int, bool, float]:
    cluster = record.cluster
    nearness = -abs(math.log(max(cluster.ranks, 1) / _TELLING_RANKS))
    return len(_plain_results(record)), not cluster.oversubscribed, nearness


def _require_same_job(first: Record, other: Record) -> None:
    ours, theirs = (
        {"data": record.data.name, "metric": record.metric.name}
        | {flag(name): record.config.get(name) for name in _OF_THE_JOB}
        for record in (first, other)
    )
    for name in ours:
        if ours[name] != theirs[name]:
            raise InputError(
                f"the records differ in {name}: {ours[name]} and {theirs[name]}. Give those of one "
                "job."
            )


def _require_usable(record: Record) -> None:
    config = record.config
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
    for name, option in (item for kind in PREDICTABLE.values() for item in declared(kind).items()):
        value: Any = config.get(name)
        if value is None and option.default is None and not isinstance(option, Interval):
            continue  # it then depends on the workers
        if option.least is not None and not (type(value) is option.kind and value >= option.least):
            raise InputError(f"the record is damaged: its {name} is no count. Run again.")


def _plain_results(record: Record) -> list[Result]:
    return [
        result
        for result in record.results
        if result.strategy in PREDICTABLE and result.workers + result.servers > 1
        if result.phases_cpu_s and result.samples and result.global_batch and result.workers
        if not result.diverged
    ]


def batch_of(result: Result) -> float:
    """One worker's samples in a step."""
    kind = STRATEGIES.get(result.strategy)
    return (result.global_batch or 0) / (result.workers if kind and kind.synchronous else 1)


def _measured(record: Record, result: Result) -> Costs:
    """The run's CPU time in each kind of work, over how much of it the model counts there."""
    ranks, batch = result.workers + result.servers, batch_of(result)
    nodes = record.cluster.nodes if ranks % max(record.cluster.nodes, 1) == 0 else 1
    protocol = (hardware_of(record.config.get("simulate")) or Hardware()).protocol
    site = Site(
        nodes=nodes, ranks_per_node=ranks // nodes, bits_per_s=1, latency_s=0, protocol=protocol
    )
    amounts = PREDICTABLE[result.strategy].amounts
    stages = amounts(Sizes(record, batch), Layout(site, result.servers)).stages
    rounds = (result.samples or 0) / batch / result.workers
    workers = Work(*rounds * result.workers * np.sum([stage.worker for stage in stages], axis=0))
    servers = Work(*rounds * result.servers * np.sum([stage.server for stage in stages], axis=0))

    def spent_s(phases: dict[str, float] | None, *names: str) -> float:
        return sum((phases or {}).get(name, 0) for name in names)

    # Waits are left out, since a rank may spin in them. With servers, so is the receiving.
    working_s = result.workers * spent_s(result.phases_cpu_s, "pull", "push", "update")
    working_s += result.servers * spent_s(result.server_phases_cpu_s, "pull", "update")
    mpi_s = (workers.mpi_s + servers.mpi_s) / (2 if result.servers else 1)
    return Costs(
        result.workers * spent_s(result.phases_cpu_s, "compute") / workers.samples,
        max(working_s - mpi_s, working_s / 4)
        / max(workers.touched_bytes + servers.touched_bytes, 1),
    )


def in_step_s(stages: list[Stage], at: Layout, costs: Costs) -> float:
    """All workers pass through each stage together. Copying overlaps the wire."""
    # The slowest of many lies this far above their mean.
    slowest = 1 + _SPREAD * math.sqrt(2 * math.log(at.workers))
    stages_s = []
    for stage in stages:
        own_s = [costs.of(work) for work in (stage.worker, stage.server)]
        slowest_s = max(
            slowest * (seconds - work.mpi_s) + work.mpi_s
            for seconds, work in zip(own_s, (stage.worker, stage.server), strict=True)
        )
        busy_s = max(slowest_s, _cores_s(at, *own_s), _wire_s(at, stage))
        stages_s.append(busy_s + _latency_s(at, stage))
    return sum(stages_s)


def free_running_s(stages: list[Stage], at: Layout, costs: Costs, in_flight: int = 1) -> float:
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
    if in_flight > 1:  # each queue then has its next step waiting
        high = max(alone_s / in_flight, worker_s, *busy_s)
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
    for axis in (field.name for field in fields(Site) if field.name != "protocol"):
        lines: dict[Site, list[Forecast]] = {}
        for entry in sorted(forecasts, key=lambda entry: getattr(entry.site, axis) or 0):
            zero: dict[str, Any] = {axis: 0}
            rest = replace(entry.site, **zero)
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
    amounts, costs = kind.amounts(calibration.sizes, at), calibration.costs(name)
    if kind.synchronous:
        round_s = in_step_s(amounts.stages, at, costs)
    else:
        round_s = free_running_s(amounts.stages, at, costs, amounts.steps_in_flight)
    return float(at.workers * calibration.batch / round_s)


def measured_error() -> dict[str, Any]:
    """The check's summary, without its single runs."""
    return json.loads(files(__package__).joinpath("measured_error.json").read_text())["summary"]


def in_words(error: dict[str, Any]) -> str:
    return (
        f"Against {error['runs']} simulated runs of {', '.join(error['strategies'])} on "
        f"{error['fewest_ranks']} to {error['most_ranks']} ranks, predicted speeds were off by "
        f"{error['median_error']:.0%} (median) and {error['worst_error']:.0%} (worst). Other "
        "strategies and larger clusters were not compared."
    )
