"""What `predict` says of speeds on other clusters."""

from collections.abc import Iterator, Sequence

from rich.table import Column, Table

from psbench import machine
from psbench.errors import counted
from psbench.files import printable
from psbench.predict.calibration import Calibration
from psbench.predict.speed import (
    Crossover,
    Doubt,
    Forecast,
    Site,
    crossovers,
    in_words,
    measured_error,
)
from psbench.report.terminal import console, roles, ruled, say

_TITLES = ("roles", "samples/s", "range", "network busy", "GB a node", "GB a GPU")
_STEPS = {
    "cpu": "The model's time on CPUs is the records'.",
    "gpu": "The model's time on the {} is that of a record on such a GPU.",
    "other-gpu": "The model's time on the {} is scaled from a record on another GPU.",
    "data-sheet": "The model's time on the {} is counted from its data sheet.",
}


def figure(value: float) -> str:
    """To two digits, since no prediction is better."""
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 or not rounded else f"{rounded:#.2g}"


def spanned(value: float, doubt: Doubt) -> str:
    return f"{figure(value * doubt.low)} to {figure(value * doubt.high)}" if value else "0"


def print_forecasts(job: Calibration, names: Sequence[str], forecasts: Sequence[Forecast]) -> None:
    turns, sites = list(crossovers(forecasts)), [forecast.site for forecast in forecasts]
    say(f"Predicted, not measured: {job.record.config.get('model')} on {job.record.data.name}.")
    for forecast in forecasts:
        batch = f"{forecast.step.samples:,} samples per worker and step"
        say("", ", ".join([*site_words(forecast.site).values(), batch]))
        console().print(_table(forecast))
        predicted = {prediction.strategy for prediction in forecast.predictions}
        if missing := [name for name in names if name not in predicted]:
            say(f"Too few ranks for the servers of {', '.join(missing)}.")
    if len(forecasts) > 1:
        say("", "Crossovers:" if turns else "No crossover: the lead never changes.")
    for crossover in turns:
        say(f"  {_crossover(crossover, sites)}")
    say("")
    if not all(own.own_costs for forecast in forecasts for own in forecast.predictions):
        say("*: fitted from simulations of two other numbers of nodes.")
    say(
        "Speed is not time to accuracy: stale gradients and large global batches need more "
        "samples. For that, give --samples.",
        *basis(job, forecasts),
    )


def _table(forecast: Forecast) -> Table:
    titles = _TITLES[: None if forecast.site.hardware.gpus_per_node else -1]
    table = ruled("strategy", *(Column(title, justify="right") for title in titles))
    for own in sorted(forecast.predictions, key=lambda own: -own.samples_per_s):
        low, high = Doubt.together(list(own.doubts.values()))
        cells = [
            roles(own.workers, own.servers),
            _speed(own.samples_per_s),
            f"{_speed(own.samples_per_s / high)} to {_speed(own.samples_per_s / low)}",
            f"{own.network_share:.0%}",
            figure(max(own.node_bytes, own.spare_node_bytes) / 1e9),
            figure(own.gpu_bytes / 1e9),
        ]
        table.add_row(printable(own.strategy) + "*" * (not own.own_costs), *cells[: len(titles)])
    return table


def _speed(samples_per_s: float) -> str:
    return f"{figure(samples_per_s / 1e6)}M" if samples_per_s >= 995e3 else figure(samples_per_s)


def site_words(site: Site) -> dict[str, str]:
    """By axis."""
    own = site.hardware
    words = {
        "nodes": counted(own.nodes, "node"),
        "gpus_per_node": own.gpus_per_node and f"{own.gpus_per_node} × {own.gpu} a node",
        "ranks_per_node": f"{counted(own.ranks_per_node, 'rank')} a node",
        "cores_per_node": own.cores_per_node and f"{counted(own.cores_per_node, 'core')} a node",
        "spare_nodes": own.spare_nodes and counted(own.spare_nodes, "spare node"),
        "bandwidth": f"as measured in {own.profile}"
        if own.profile
        else f"{own.bandwidth / 1e9:g} Gbit/s",
        "latency": not own.profile and f"{own.latency * 1e6:g} µs",
    }
    return {axis: str(text) for axis, text in words.items() if text}


def varied(sites: Sequence[Site]) -> list[str]:
    words = list(map(site_words, sites))
    axes = dict.fromkeys(axis for own in words for axis in own)
    return [axis for axis in axes if len({own.get(axis) for own in words}) > 1]


def _crossover(crossover: Crossover, sites: Sequence[Site]) -> str:
    before, after, axis = site_words(crossover.before), site_words(crossover.after), crossover.axis
    where = ", ".join(before[own] for own in varied(sites) if own != axis and own in before)
    return (
        f"{crossover.winner} overtakes {crossover.loser} as the fastest"
        f"{' synchronous one' * crossover.synchronous} between {before.get(axis, 'none')} and "
        f"{after.get(axis, 'none')}{f' ({where})' if where else ''}."
    )


def basis(job: Calibration, forecasts: Sequence[Forecast]) -> Iterator[str]:
    """What the speeds rest on, and what they were compared with."""
    steps = (_STEPS[own.step.source].format(own.site.hardware.gpu) for own in forecasts)
    yield (
        f"{' '.join(dict.fromkeys(steps))} Work on tables and messages was timed on this machine "
        f"({machine.processor_name()}). Reading data, evaluating and saving are not counted."
    )
    yield in_words(measured_error())
    if any(own.site.hardware.gpus_per_node for own in forecasts):
        yield "psbench's times on GPUs were never compared with a real one."
