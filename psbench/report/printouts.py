"""What `comm` measured and what `predict` expects, as tables for the terminal."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table

from psbench.predict import Calibration, Crossover, Forecast, crossovers, in_words, measured_error
from psbench.record import CommRecord
from psbench.report.terminal import console, say
from psbench.report.verdict import counted
from psbench.traffic import Site

_COMM_TITLES = ("roles", "bytes", "ms", "±", "MB/s", "MPI ms", "of MPI", "updating ms", "wrong")
_FORECAST_TITLES = ("workers", "servers", "predicted samples/s", "lost to network", "MB a node")


def print_comm(record: CommRecord) -> None:
    cluster = record.cluster
    table = Table("operation", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    for title in _COMM_TITLES:
        table.add_column(f" {title}", justify="right", no_wrap=True)
    for result in record.results:
        trials, both_ways = result.trials_s["psbench"], result.operation == "push+pull"
        table.add_row(
            result.operation,
            f"{result.workers}w" + (f"+{result.servers}s" if result.servers else ""),
            f"{result.size_bytes:,}",
            f"{result.seconds * 1e3:,.3f}",
            f"{(max(trials) - min(trials)) / 2 / result.seconds:.0%}",
            f"{result.size_bytes * (1 + both_ways) / result.seconds / 1e6:,.1f}",
            f"{result.mpi_seconds * 1e3:,.3f}",
            f"{result.share_of_mpi:.2f}",
            f"{result.updating_seconds * 1e3:,.3f}" if result.updating_seconds else "-",
            f"{result.wrong_values:,}",
        )
    say(
        f"Measured: {cluster.ranks} ranks on {counted(cluster.nodes, 'node')} with "
        f"{counted(cluster.cores, 'core')}, device {cluster.device}, {cluster.mpi}"
        + (f", network: {cluster.network}" if cluster.network else "")
    )
    console().print(table)
    say(
        "ms: the median time of one operation by all workers at once, without the optimizer. "
        "±: half the range over trials. MB/s: one worker's bytes over that time. MPI ms: plain MPI "
        "moving the same bytes between host buffers. of MPI: psbench's share of that speed. "
        f"updating ms: with the servers' averaging and {record.optimizer} update. "
        "wrong: values that differed in a separate check."
    )
    if wrong := sum(result.wrong_values for result in record.results):
        say(f"psbench: {wrong:,} values arrived wrong. Run psbench doctor.", stderr=True)


def print_forecasts(
    calibration: Calibration, strategies: Sequence[str], forecasts: Sequence[Forecast]
) -> None:
    record, turns = calibration.record, list(crossovers(forecasts))
    say(
        f"Predicted, not measured: {record.config.get('model')} on {record.data.name}, "
        f"{calibration.batch:,.0f} samples per worker and step, with cores like the record's "
        f"({record.cluster.processor})."
    )
    for forecast in forecasts:
        say("", ", ".join(_site_words(forecast.site).values()))
        console().print(_forecast_table(forecast))
        predicted = {prediction.strategy for prediction in forecast.predictions}
        if missing := [name for name in strategies if name not in predicted]:
            say(f"Too few ranks for the servers of {', '.join(missing)}.")
    if len(forecasts) > 1:
        say("", "Crossovers:" if turns else "No crossover: the lead never changes.")
    for crossover in turns:
        say(f"  {_crossover(crossover, [forecast.site for forecast in forecasts])}")
    say("", *_forecast_notes(calibration, strategies))


def _forecast_table(forecast: Forecast) -> Table:
    table = Table("strategy", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in _FORECAST_TITLES:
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


def _site_words(site: Site) -> dict[str, str]:
    return {
        "nodes": counted(site.nodes, "node"),
        "ranks_per_node": f"{counted(site.ranks_per_node, 'rank')} a node",
        "cores_per_node": f"{counted(site.cores_per_node, 'core')} a node",
        "server_nodes": counted(site.server_nodes, "spare node"),
        "bits_per_s": f"{site.bits_per_s / 1e9:g} Gbit/s",
        "latency_s": f"{site.latency_s * 1e6:g} µs",
    }


def _crossover(crossover: Crossover, sites: Sequence[Site]) -> str:
    before, after = _site_words(crossover.before), _site_words(crossover.after)
    varied = [axis for axis in before if len({getattr(site, axis) for site in sites}) > 1]
    where = ", ".join(before[axis] for axis in varied if before[axis] == after[axis])
    return (
        f"{crossover.winner} overtakes {crossover.loser} as the fastest"
        f"{' synchronous one' if crossover.synchronous else ''} between {before[crossover.axis]} "
        f"and {after[crossover.axis]}{f' ({where})' if where else ''}."
    )


def _forecast_notes(calibration: Calibration, strategies: Sequence[str]) -> Iterator[str]:
    options, cluster = calibration.sizes.options, calibration.record.cluster
    if set(strategies) - calibration.measured.keys():
        yield "*: not in the record, so priced with the other strategies' costs."
    if {"downpour", "geo"} & set(strategies):
        yield (
            f"As in the record, downpour pushes dense gradients every {options['merge_steps']} "
            f"steps, and geo exchanges every {options['geo_steps']}."
        )
    yield (
        "MB a node: tables and message buffers. Speed is not time to accuracy: stale gradients "
        "and large global batches need more samples."
    )
    yield f"{in_words(measured_error())} Other strategies and larger clusters were not checked."
    if cluster.nodes > 1 and not cluster.oversubscribed:
        yield (
            "The record's ranks spun while they waited for its network, so messages are priced too "
            "high. A record from one node is better."
        )
