"""Predictions as tables for the terminal."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table

from psbench.predict.costs import Calibration
from psbench.predict.forecast import Crossover, Forecast, in_words, measured_error
from psbench.record import Record
from psbench.report.terminal import console, printable
from psbench.report.verdict import counted
from psbench.traffic import Site

_TITLES = ("workers", "servers", "predicted samples/s", "lost to network", "MB a node")


def print_forecasts(
    record: Record,
    calibration: Calibration,
    strategies: Sequence[str],
    forecasts: Sequence[Forecast],
    crossovers: Sequence[Crossover],
) -> None:
    out = console()
    out.print(
        printable(
            f"Predicted, not measured: {record.config.get('model')} on {record.data.name}, "
            f"{calibration.batch:,.0f} samples per worker and step, with cores like the record's "
            f"({record.cluster.processor})."
        )
    )
    for forecast in forecasts:
        out.print(f"\n{', '.join(_words(forecast.site).values())}")
        out.print(_table(forecast))
        predicted = {prediction.strategy for prediction in forecast.predictions}
        if missing := [name for name in strategies if name not in predicted]:
            out.print(f"Too few ranks for the servers of {', '.join(missing)}.")
    if len(forecasts) > 1:
        out.print("\nCrossovers:" if crossovers else "\nNo crossover: the lead never changes.")
    for crossover in crossovers:
        out.print(f"  {_crossover(crossover, [forecast.site for forecast in forecasts])}")
    out.print()
    for note in _notes(record, calibration, strategies):
        out.print(note)


def _table(forecast: Forecast) -> Table:
    table = Table("strategy", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in _TITLES:
        table.add_column(title, justify="right")
    for entry in sorted(forecast.predictions, key=lambda entry: -entry.samples_per_s):
        table.add_row(
            entry.strategy + ("" if entry.own_costs else "*"),
            f"{entry.workers:,}",
            f"{entry.servers:,}" if entry.servers else "-",
            f"{float(f'{entry.samples_per_s:.3g}'):,.0f}",
            f"{entry.network_share:.0%}",
            f"{entry.node_bytes / 1e6:,.1f}",
        )
    return table


def _words(site: Site) -> dict[str, str]:
    return {
        "nodes": counted(site.nodes, "node"),
        "ranks_per_node": f"{counted(site.ranks_per_node, 'rank')} a node",
        "cores_per_node": f"{counted(site.cores_per_node, 'core')} a node",
        "server_nodes": counted(site.server_nodes, "spare node"),
        "bits_per_s": f"{site.bits_per_s / 1e9:g} Gbit/s",
        "latency_s": f"{site.latency_s * 1e6:g} µs",
    }


def _crossover(crossover: Crossover, sites: Sequence[Site]) -> str:
    before, after = _words(crossover.before), _words(crossover.after)
    varied = [axis for axis in before if len({getattr(site, axis) for site in sites}) > 1]
    where = ", ".join(before[axis] for axis in varied if before[axis] == after[axis])
    return (
        f"{crossover.winner} overtakes {crossover.loser} as the fastest"
        f"{' synchronous one' if crossover.synchronous else ''} between {before[crossover.axis]} "
        f"and {after[crossover.axis]}{f' ({where})' if where else ''}."
    )


def _notes(record: Record, calibration: Calibration, strategies: Sequence[str]) -> Iterator[str]:
    sizes = calibration.sizes
    if set(strategies) - calibration.measured.keys():
        yield "*: not in the record, so priced with the other strategies' costs."
    if {"downpour", "geo"} & set(strategies):
        yield (
            f"As in the record, downpour pushes dense gradients every "
            f"{sizes.options['merge_steps']} steps, and geo exchanges every "
            f"{sizes.options['geo_steps']}."
        )
    yield (
        "MB a node: tables and message buffers. Speed is not time to accuracy: stale gradients "
        "and large global batches need more samples."
    )
    yield f"{in_words(measured_error())} Other strategies and larger clusters were not checked."
    if record.cluster.nodes > 1 and not record.cluster.oversubscribed:
        yield (
            "The record's ranks spun while they waited for its network, so messages are priced too "
            "high. A record from one node is better."
        )
