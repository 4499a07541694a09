"""Each strategy's speed and memory on any cluster: rehearsed there, or fitted from two others."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from psbench.cluster.hardware import MOST_RANKS, Hardware
from psbench.data.source import Progress, quiet
from psbench.errors import InputError
from psbench.predict.calibration import Calibration, Step
from psbench.predict.memory import Memory
from psbench.predict.rehearsal import Entry, Rehearsed, Rehearser

MOST_PER_NODE = MOST_RANKS // 4  # since four nodes must fit into one simulation
_MOST_RANKS, _MOST_RANKS_TO_SEARCH = 128, 48
_USUAL_PERIOD, _LONGEST_PERIOD = 4, 1024  # steps; a longer one makes a rehearsal take longer
_FEW_SITES = 8  # with more, only powers of two of nodes are rehearsed
_SERVER_SHARES, _SPARE_SHARES = (1 / 8, 1 / 4, 3 / 8, 1 / 2), (1 / 4, 1 / 2, 1)
_TIE = 0.95  # speeds this close are the same: the first strategy in the list keeps the lead
# The least and the most that a time may really be, as multiples of what is simulated.
# The first two cover the clusters of scripts/published-check. The others are judgements.
OF_AN_ALGORITHM, OF_A_LINK = (0.4, 5.2), (0.8, 1.7)
_OF_A_PROFILE, _OF_A_DOUBLING = (0.75, 1.35), (0.87, 1.15)
_OF_A_STEP = {"other-gpu": (0.6, 1.7), "data-sheet": (0.4, 3.0)}
_OF_GPU_TABLES = (0.5, 2.0)
AXES = (
    "nodes",
    "bandwidth",
    "latency",
    "ranks_per_node",
    "cores_per_node",
    "spare_nodes",
    "gpus_per_node",
)


class Doubt(NamedTuple):
    """Factors on a time."""

    low: float
    high: float

    def of_a_share(self, share: float) -> "Doubt":
        return Doubt(*(1 + share * (factor - 1) for factor in self))

    @classmethod
    def together(cls, doubts: Sequence["Doubt"]) -> "Doubt":
        """They are independent, so their logarithms add in squares."""
        low, high = np.linalg.norm(np.log([(1, 1), *doubts]), axis=0)
        return cls(math.exp(-low), math.exp(high))


@dataclass(frozen=True, kw_only=True)
class Site:
    """A cluster to ask about."""

    hardware: Hardware
    batch_size: int | None = None  # of a worker
    servers: int | None = None  # by default, the best number
    cuda_aware: bool = False


@dataclass(frozen=True, kw_only=True)
class Prediction:
    strategy: str
    workers: int
    servers: int
    samples_per_s: float  # once the rows exist
    doubts: dict[str, Doubt]  # on its time, by their cause
    network_share: float  # of the time, for which the busiest link or a collective is at work
    node_bytes: int  # of the fullest node that has workers
    spare_node_bytes: int
    gpu_bytes: int
    update_samples: int
    staleness: float
    own_costs: bool  # whether it was rehearsed on this very cluster, and not fitted
    synchronous: bool


@dataclass(frozen=True, kw_only=True)
class Forecast:
    site: Site
    step: Step
    predictions: list[Prediction]

    def leader(self, synchronous: bool = False) -> str | None:
        able = [own for own in self.predictions if own.synchronous or not synchronous]
        best = max((own.samples_per_s for own in able), default=0)
        return next((own.strategy for own in able if own.samples_per_s >= _TIE * best), None)


class Predictor:
    def __init__(self, job: Calibration) -> None:
        self._job, self._rehearser = job, Rehearser(job)
        self._rehearsed: dict[tuple[str, Site], Rehearsed | None] = {}
        self._copies: dict[str, float] = {}  # of its tables on four workers
        self._best_share: dict[tuple[object, ...], int] = {}  # of servers, on the last cluster

    def forecasts(
        self, sites: Sequence[Site], entries: Sequence[Entry], progress: Progress = quiet
    ) -> list[Forecast]:
        """It leaves out what a site cannot run."""
        steps = {site: self._job.step(site.hardware, site.batch_size) for site in sites}
        # The first of equally fast strategies keeps the lead, so those that ask less come first.
        entries = sorted(entries, key=lambda e: (e.kind.uses_servers, not e.kind.synchronous))
        plans = {
            (site, entry.name): _anchors(site, entry, exact=len(sites) <= _FEW_SITES)
            for site in sites
            for entry in entries
        }
        wanted = {(name, own) for (_, name), anchors in plans.items() for own in anchors}
        order = sorted(wanted, key=lambda own: (own[1].hardware.ranks, own[0], repr(own[1])))
        done, named = (
            np.cumsum([0, *(own.hardware.ranks for _, own in order)]),
            {e.name: e for e in entries},
        )
        for at, (name, site) in enumerate(order):
            progress(f"simulating {len(order)} cases", done[at] / done[-1])
            self._rehearsed[name, site] = self._at_its_best(named[name], site)
        forecasts = []
        for site, step in steps.items():
            found = (self._fitted(site, step, entry, plans[site, entry.name]) for entry in entries)
            forecasts.append(Forecast(site=site, step=step, predictions=list(filter(None, found))))
        return forecasts

    def _at_its_best(self, entry: Entry, site: Site) -> Rehearsed | None:
        """From the share of servers that was best on a smaller cluster, for as long as it gains."""
        hardware = site.hardware
        if site.servers or not entry.kind.uses_servers:
            return self._rehearse(entry, site)
        counts = _server_counts(hardware)
        line = entry.name, hardware.ranks_per_node, hardware.gpus_per_node, len(counts)
        known = line in self._best_share and hardware.ranks > _MOST_RANKS_TO_SEARCH
        tried: dict[int, Rehearsed | None] = {}

        def speed(at: int) -> float:
            if (count := counts[at]) not in tried:
                tried[count] = self._rehearse(entry, replace(site, servers=count))
            return own.workers / own.round_s if (own := tried[count]) else 0

        best = self._best_share.get(line, 1)
        for step in () if known else (1, -1):
            start = best
            while 0 <= best + step < len(counts) and speed(best + step) >= speed(best):
                best += step
            if counts[best] != counts[start]:
                break
        self._best_share[line] = best
        return tried[counts[best]] if speed(best) else None

    def _rehearse(self, entry: Entry, site: Site) -> Rehearsed | None:
        hardware, step = site.hardware, self._job.step(site.hardware, site.batch_size)
        if entry.name not in self._copies:  # this also loads its kernels
            small = replace(entry, settings=replace(entry.settings, ranks_per_trainer=1))
            probe = self._rehearser.rehearse(
                small, Hardware(nodes=2, ranks_per_node=2), step._replace(samples=8), copies=None
            )
            self._copies[entry.name] = probe.table_copies if probe else 1
        if gpus := hardware.gpus_per_node:  # ranks that would only sleep are left out
            serving = math.ceil((site.servers or 0) / (hardware.spare_nodes or hardware.nodes))
            busy = max(gpus, serving) if hardware.spare_nodes else gpus + serving
            hardware = replace(hardware, ranks_per_node=min(busy, hardware.ranks_per_node))
        copies = self._copies[entry.name]
        copies = 1 if round(copies) <= 1 else copies * hardware.ranks / 4
        settings = replace(
            entry.settings, servers=site.servers, cuda_aware="on" if site.cuda_aware else "off"
        )
        return self._rehearser.rehearse(replace(entry, settings=settings), hardware, step, copies)

    def _fitted(self, site: Site, step: Step, entry: Entry, at: list[Site]) -> Prediction | None:
        """Every figure follows a power law in the number of nodes."""
        found = [self._rehearsed[entry.name, anchor] for anchor in at]
        if not (all(found) and (own := found[-1])):
            return None
        hardware, doublings = site.hardware, 0.0
        if len(at) == 2 and (smaller := found[0]):
            low, high = (anchor.hardware.nodes for anchor in at)
            reach = math.log(hardware.nodes / high) / math.log(high / low)
            own, doublings = _carried(smaller, own, reach), max(math.log2(hardware.nodes / high), 0)
        workers, memory = round(own.workers), own.memory
        error = 1 + measured_error()["worst_error"]
        doubts = {"simulation": Doubt(1 / error, error)}
        network_share = min(own.network_share, 1)
        doubts["network"] = Doubt(*_OF_A_PROFILE).of_a_share(network_share)
        if not hardware.profile:
            share = min(own.algorithm_share, network_share)
            parts = (OF_AN_ALGORITHM, share), (OF_A_LINK, network_share - share)
            doubts["network"] = Doubt.together([Doubt(*own).of_a_share(of) for own, of in parts])
        model_share = min(step.seconds / own.round_s, 1)
        if step.source in _OF_A_STEP:
            doubts["step"] = Doubt(*_OF_A_STEP[step.source]).of_a_share(model_share)
        if hardware.gpus_per_node:
            doubts["gpu"] = Doubt(*_OF_GPU_TABLES).of_a_share(
                max(1 - model_share - own.network_share, 0)
            )
        if doublings:
            doubts["size"] = Doubt(*(factor**doublings for factor in _OF_A_DOUBLING))
        return Prediction(
            strategy=entry.name,
            workers=workers,
            servers=round(own.servers),
            samples_per_s=workers * step.samples / own.round_s,
            doubts=doubts,
            network_share=network_share,
            node_bytes=round(memory.node_tables + memory.node_rest),
            spare_node_bytes=round(memory.spare_tables + memory.spare_rest),
            gpu_bytes=round(memory.gpu_tables + memory.gpu_rest),
            update_samples=round(own.update_samples),
            staleness=own.staleness,
            own_costs=len(at) == 1,
            synchronous=entry.kind.synchronous,
        )


def _carried(smaller: Rehearsed, larger: Rehearsed, reach: float) -> Rehearsed:
    """`reach` is 0 at the larger, and -1 at the smaller. No round gets shorter beyond both."""

    def carried(low: Any, high: Any) -> Any:
        if isinstance(high, Memory):
            return Memory(*map(carried, low, high))
        return high * (high / low) ** reach if low and high else high

    if reach > 0:
        smaller = smaller._replace(round_s=min(smaller.round_s, larger.round_s))
    return Rehearsed(*map(carried, smaller, larger))


def _anchors(site: Site, entry: Entry, exact: bool) -> list[Site]:
    """The site itself if that is to be rehearsed, or else two of its shape with other sizes."""
    if entry.period > _LONGEST_PERIOD:
        raise InputError(
            f"{entry.name} repeats only every {entry.period:,} steps in the record, and predict "
            f"takes at most {_LONGEST_PERIOD:,}. Leave it out of --strategies."
        )
    if not entry.kind.uses_servers:
        site = replace(site, hardware=replace(site.hardware, spare_nodes=0), servers=None)
    hardware = site.hardware

    def with_nodes(nodes: int) -> Site:
        share = nodes / hardware.nodes
        sized = replace(hardware, nodes=nodes, spare_nodes=math.ceil(hardware.spare_nodes * share))
        return replace(
            site, hardware=sized, servers=site.servers and math.ceil(site.servers * share)
        )

    def is_affordable(nodes: int) -> bool:
        """Four nodes always are: one node is unlike two, so a fit needs two and four."""
        ranks = with_nodes(nodes).hardware.ranks
        return nodes <= 4 or ranks * math.sqrt(max(entry.period / _USUAL_PERIOD, 1)) <= _MOST_RANKS

    top = 1 << (hardware.nodes - 1).bit_length()
    if is_affordable(hardware.nodes) and (exact or top == hardware.nodes):
        anchors = [site]
    else:
        while not is_affordable(top):
            top //= 2
        anchors = [with_nodes(top // 2), with_nodes(top)]
    if anchors[-1].hardware.ranks > MOST_RANKS:
        raise InputError(
            f"{anchors[-1].hardware.ranks:,} ranks are too many to simulate. Ask for fewer ranks "
            "on a node, or fewer nodes for servers."
        )
    return anchors


def _server_counts(hardware: Hardware) -> list[int]:
    """To choose from, in rising order."""
    per_node, gpus = hardware.ranks_per_node, hardware.gpus_per_node
    if hardware.spare_nodes or 0 < gpus < per_node:
        nodes, free = (
            (hardware.spare_nodes, per_node)
            if hardware.spare_nodes
            else (hardware.nodes, per_node - gpus)
        )
        return [nodes * math.ceil(share * free) for share in _SPARE_SHARES]
    return [math.ceil(share * hardware.ranks) for share in _SERVER_SHARES]


@dataclass(frozen=True)
class Crossover:
    """Between two sites that differ on one axis, the fastest strategy changes."""

    axis: str
    before: Site
    after: Site
    loser: str
    winner: str
    synchronous: bool  # whether only among the synchronous strategies


def crossovers(forecasts: Sequence[Forecast]) -> Iterator[Crossover]:
    for axis in AXES:
        lines: dict[tuple[Any, ...], list[Forecast]] = {}
        for own in sorted(forecasts, key=lambda own: getattr(own.site.hardware, axis) or 0):
            rest = (value for name, value in vars(own.site.hardware).items() if name != axis)
            lines.setdefault(tuple(rest), []).append(own)
        for before, after in (pair for line in lines.values() for pair in pairwise(line)):
            told, speeds = set(), {own.strategy: own.samples_per_s for own in after.predictions}
            for synchronous in (False, True):
                loser, winner = before.leader(synchronous), after.leader(synchronous)
                if not loser or not winner or (loser, winner) in told:
                    continue
                if speeds.get(loser, 0) < _TIE * speeds[winner]:
                    told.add((loser, winner))
                    yield Crossover(axis, before.site, after.site, loser, winner, synchronous)


@cache
def measured_error() -> dict[str, Any]:
    """As scripts/predict-check last found it, without its single runs."""
    return json.loads(files(__package__).joinpath("measured_error.json").read_text())["summary"]


def in_words(error: dict[str, Any]) -> str:
    return (
        f"Against {error['runs']} full simulations of {', '.join(error['strategies'])} on "
        f"{error['fewest_ranks']} to {error['most_ranks']} ranks, predicted speeds were off by "
        f"{error['median_error']:.0%} (median) and {error['worst_error']:.0%} (worst). Other "
        "strategies and larger clusters were not compared."
    )
