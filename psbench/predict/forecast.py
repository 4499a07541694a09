"""Each strategy at its best on each site, where the lead changes, and how far to trust that."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from importlib.resources import files
from itertools import pairwise
from typing import Any

import numpy as np

from psbench.predict.costs import PREDICTABLE, Calibration, free_running_s, in_step_s
from psbench.traffic import Layout, Site

_SERVER_COUNTS = 24  # tried in each of two searches, the second around the best of the first
_TIE = 0.99  # speeds this close are the same: the first strategy in the list keeps the lead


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
        able = [
            p for p in self.predictions if PREDICTABLE[p.strategy].synchronous or not synchronous
        ]
        best = max((p.samples_per_s for p in able), default=0)
        return next((p.strategy for p in able if p.samples_per_s >= _TIE * best), None)


@dataclass(frozen=True, kw_only=True)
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
                    yield Crossover(
                        axis=axis,
                        before=before.site,
                        after=after.site,
                        loser=loser,
                        winner=winner,
                        synchronous=synchronous,
                    )


def _speed(calibration: Calibration, at: Layout, name: str) -> float:
    timing = in_step_s if PREDICTABLE[name].synchronous else free_running_s
    round_s = timing(
        PREDICTABLE[name].amounts(calibration.sizes, at).stages, at, calibration.costs(name)
    )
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
