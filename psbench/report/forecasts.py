"""What `predict` says: speeds on other clusters, and what to buy."""

from collections.abc import Iterator, Sequence

from rich.table import Column, Table

from psbench.errors import counted
from psbench.files import printable
from psbench.predict import Calibration, Crossover, Forecast, crossovers, in_words, measured_error
from psbench.predict.buying import Advice, Offer
from psbench.report.terminal import console, roles, ruled, say
from psbench.traffic import Site

_FORECAST_TITLES = ("workers", "servers", "predicted samples/s", "lost to network", "MB a node")
_FAR_LONGER = 10  # than the runs, from where a job's length is an extrapolation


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
        say(f"  {_crossover(calibration, crossover, [forecast.site for forecast in forecasts])}")
    say("", *_forecast_notes(calibration, strategies))


def _forecast_table(forecast: Forecast) -> Table:
    table = ruled("strategy", *(Column(title, justify="right") for title in _FORECAST_TITLES))
    for entry in sorted(forecast.predictions, key=lambda e: (not e.own_costs, -e.samples_per_s)):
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


def _crossover(calibration: Calibration, crossover: Crossover, sites: Sequence[Site]) -> str:
    winner, loser = (
        name + "*" * (name not in calibration.measured)
        for name in (crossover.winner, crossover.loser)
    )
    before, after = _site_words(crossover.before), _site_words(crossover.after)
    varied = [axis for axis in before if len({getattr(site, axis) for site in sites}) > 1]
    where = ", ".join(before[axis] for axis in varied if before[axis] == after[axis])
    return (
        f"{winner} overtakes {loser} as the fastest"
        f"{' synchronous one' if crossover.synchronous else ''} between {before[crossover.axis]} "
        f"and {after[crossover.axis]}{f' ({where})' if where else ''}."
    )


def _forecast_notes(calibration: Calibration, strategies: Sequence[str]) -> Iterator[str]:
    options, cluster = calibration.sizes.options, calibration.record.cluster
    if set(strategies) - calibration.measured.keys():
        yield "*: not in the record, so priced with the other strategies' costs, and put last."
    if {"downpour", "geo"} & set(strategies):
        yield (
            f"As in the record, downpour pushes dense gradients every {options['merge_steps']} "
            f"steps, and geo exchanges every {options['geo_steps']}."
        )
    yield (
        "MB a node: tables and message buffers. Speed is not time to accuracy: stale gradients "
        "and large global batches need more samples. For that, give --samples."
    )
    yield in_words(measured_error())
    if cluster.nodes > 1 and not (cluster.oversubscribed or cluster.simulated):
        yield (
            "The record's ranks spun while they waited for its network, so messages are priced too "
            "high. A record from one node is better."
        )


def print_advice(advice: Advice) -> None:
    say(f"Predicted, not measured: {question(advice)}", "")
    if offers := advice.shortlist():
        first, *others = offer_titles(advice)
        columns = (Column(title, justify="right", no_wrap=True) for title in others)
        table = ruled(Column(first, overflow="fold"), *columns, padding=(0, 0, 0, 1))
        for offer in offers:
            table.add_row(*map(printable, offer_cells(advice, offer)))
        console().print(table, "")
    say(*conclusions(advice), "", *advice_notes(advice))


def question(advice: Advice) -> str:
    job, record = advice.job, advice.calibration.record
    rows = f" and {job.rows:,.0f} rows" if job.rows else ""
    shared = [
        w for axis, w in _site_words(advice.offers[0].site).items() if axis not in _varied(advice)
    ]
    return (
        f"{record.config.get('model')} on {record.data.name}, with {job.samples:,.0f} samples{rows}"
        f". Every cluster has {', '.join(shared)}, and cores like the records' "
        f"({record.cluster.processor})."
    )


def offer_titles(advice: Advice) -> list[str]:
    cost = "cost" if advice.job.price else "node-hours"
    return [
        "cluster",
        "strategy",
        "roles",
        "GB a node",
        "samples",
        "hours",
        "at best",
        cost,
        "note",
    ]


def offer_cells(advice: Advice, offer: Offer) -> list[str]:
    prediction = offer.prediction
    notes = {
        "unmeasured": not offer.measured,
        "late": offer.hours and not offer.in_time,
        "extrapolated": offer.extrapolated,
    }
    return [
        _cluster(advice, offer),
        prediction.strategy,
        roles(prediction.workers, prediction.servers),
        _figure(prediction.node_bytes / 1e9),
        f"{offer.samples_factor:.1f}×" if offer.samples_factor else "-",
        *map(_figure, (offer.hours, offer.least_hours, offer.cost)),
        ", ".join(note for note, applies in notes.items() if applies),
    ]


def conclusions(advice: Advice) -> list[str]:
    def named(title: str, offer: Offer) -> str:
        cost = f"at a cost of {_figure(offer.cost)}"
        if not advice.job.price:
            cost = f"or {_figure(offer.cost)} node-hours"
        doubt = " (extrapolated)" if offer.extrapolated else ""
        return (
            f"{title}: {offer.prediction.strategy} on {_cluster(advice, offer)}, in "
            f"{_figure(offer.hours)} hours, {cost}{doubt}."
        )

    if not any(offer.fits for offer in advice.offers):
        least_gb = min(offer.prediction.node_bytes for offer in advice.offers) / 1e9
        return [
            f"No cluster fits: the least that a node needs is {_figure(least_gb)} GB. Give more "
            "--nodes, or more --node-memory."
        ]
    if not advice.fastest:
        return [
            "No run shows that a strategy reaches the target on a cluster that fits. Simulate "
            "these strategies with that many workers, with --tune or a higher --cap."
        ]
    fastest = named("Fastest", advice.fastest)
    if not advice.cheapest:
        return ["No cluster meets the deadline.", fastest]
    return [
        named("Cheapest in time" if advice.job.deadline_s else "Cheapest", advice.cheapest),
        fastest,
    ]


def advice_notes(advice: Advice) -> Iterator[str]:
    needs, records = advice.needs, advice.calibration.records
    simulated = [record for record in records if record.cluster.simulated]
    yield (
        "samples: how many times as many as one worker it needs, from "
        f"{counted(len(records), 'run')} to {records[0].metric.at(needs.target)}, "
        f"{len(simulated)} of them simulated. at best: the hours if it needed no more. Each "
        "cluster is listed with its soonest strategy."
    )
    shortlist = advice.shortlist()
    if any(offer.extrapolated for offer in shortlist):
        yield "extrapolated: no run of that strategy had so many workers. Simulate one that has."
    if not all(offer.measured for offer in shortlist):
        yield "unmeasured: no run has that strategy, so the samples that it needs are unknown."
    if missed := {o.prediction.strategy for o in advice.offers if o.measured and not o.hours}:
        yield f"Left out where a run missed the target: {', '.join(sorted(missed))}."
    if (times := advice.job.samples / needs.least_samples) > _FAR_LONGER:
        yield (
            f"All hours extrapolate to a job {times:,.0f} times as long as the runs. A long job "
            'usually loses less to many workers, so expect a time between "at best" and "hours".'
        )
    if advice.job.rows:
        yield (
            "GB a node: tables and message buffers, without the data. A batch is taken to have as "
            "many distinct keys as in the runs, and a row to be as quick to reach."
        )
    yield in_words(measured_error())
    if simulated and simulated[-1].simulation_error:
        yield str(simulated[-1].simulation_error)


def _varied(advice: Advice) -> set[str]:
    sites = [_site_words(offer.site) for offer in advice.offers]
    return {"nodes"} | {axis for axis in sites[0] if len({site[axis] for site in sites}) > 1}


def _cluster(advice: Advice, offer: Offer) -> str:
    varied = _varied(advice)
    return ", ".join(words for axis, words in _site_words(offer.site).items() if axis in varied)


def _figure(value: float | None) -> str:
    """To three digits."""
    if value is None:
        return "-"
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"
