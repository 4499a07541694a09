"""What `predict` says to buy, in words for a manager."""

from collections.abc import Iterator

from rich.table import Column

from psbench.files import printable
from psbench.predict.buying import Advice, Offer
from psbench.report.forecasts import basis, figure, site_words, spanned, varied
from psbench.report.terminal import console, roles, ruled, say

_TIGHT, _SOONER = 0.7, 0.75  # of a memory, and of the choice's hours
_REMEDIES = {
    "simulation": "the simulation itself. A short run on rented nodes would settle it",
    "network": "the network. A profile from psbench comm on two such nodes would narrow it",
    "step": "the model's time on that GPU. A record from one such GPU would narrow it",
    "gpu": "psbench's work on tables on that GPU. A short run on one such node would settle it",
    "size": "a cluster that is larger than any that was simulated. Only a real run settles it",
    "learning": "how many samples it needs. A longer psbench learn would narrow it",
}


def print_advice(advice: Advice) -> None:
    say(f"Predicted, not measured: {question(advice)}", "", *conclusions(advice), "")
    if found := list(changes(advice)):
        say("What would change it:", *(f"  {change}" for change in found), "")
    if offers := advice.shortlist():
        first, *others = titles(advice)
        columns = (Column(title, justify="right", no_wrap=True) for title in others)
        table = ruled(Column(first, overflow="fold"), *columns, padding=(0, 0, 0, 1))
        for offer in offers:
            table.add_row(*map(printable, cells(advice, offer)))
        console().print(table, "")
    say(*notes(advice))


def question(advice: Advice) -> str:
    job, record = advice.job, advice.calibration.record
    rows = f" and {job.rows:,.0f} rows" if job.rows else ""
    deadline = f", within {figure(job.deadline_s / 3600)} hours" if job.deadline_s else ""
    text = f"{record.config.get('model')} on {record.data.name}, with {job.samples:,.0f} samples"
    sites = list(advice.forecasts)
    if _is_named(advice):
        return f"{text}{rows}{deadline}."
    shared = (
        w for axis, w in site_words(sites[0]).items() if axis not in ("nodes", *varied(sites))
    )
    return f"{text}{rows}{deadline}. Every cluster has {', '.join(shared)}."


def conclusions(advice: Advice) -> list[str]:
    """The first is the choice."""
    if not advice.offers:
        return ["No strategy can run on these clusters. Give them more ranks."]
    if not any(offer.fits for offer in advice.offers):
        least = min(offer.fullness for offer in advice.offers)
        return [
            f"No cluster fits: the best needs {figure(least)} times the memory that it has. Allow "
            "more nodes, or more memory."
        ]
    if not (choice := advice.choice):
        return ["No run shows how many samples a strategy needs where it fits. Run psbench learn."]
    lead = "Choose" if advice.cheapest else "No cluster meets the deadline. The fastest is"
    lines = [f"{lead} {_named(advice, choice)}: {_outlook(advice, choice)}."]
    others = [own for own in advice.shortlist() if own is not choice]
    if tied := [_named(advice, own) for own in others if advice.ties_with(choice, own)]:
        lines.append(f"It is a tie with {'; and with '.join(tied)}.")

    def beside(title: str, offer: Offer | None) -> None:
        if offer and offer is not choice:
            late = ", which is too late" * (not offer.in_time)
            how = "That is a tie." if advice.ties_with(choice, offer) else _against(choice, offer)
            lines.append(
                f"{title} is {_named(advice, offer)}: {_outlook(advice, offer)}{late}. {how}"
            )

    serves = bool(choice.prediction.servers)
    rival = advice.best(lambda own: bool(own.prediction.servers) != serves)
    beside(f"The best {'without' if serves else 'with'} parameter servers", rival)
    owned = advice.best(lambda own: own.cluster.machine.owned and own.cluster.spare.owned)
    beside("The best on machines that you own", None if owned is rival else owned)
    on_gpus = bool(choice.prediction.gpu_bytes)
    across = advice.best(lambda own: bool(own.prediction.gpu_bytes) != on_gpus)
    beside(
        f"The best on {'CPUs' if on_gpus else 'GPUs'}", None if across in (rival, owned) else across
    )
    return lines


def changes(advice: Advice) -> Iterator[str]:
    if not (choice := advice.choice):
        return
    sure = None
    if choice.in_time and choice.hours * choice.doubt.high > choice.deadline_h:
        sure = advice.best(lambda own: own.hours * own.doubt.high <= own.deadline_h)
        remedy = "No cluster is sure to meet it."
        if sure:
            remedy = f"To be sure, take {_named(advice, sure)}: {_outlook(advice, sure)}."
        yield f"It may miss the deadline. {remedy}"
    sooner = advice.best(lambda own: own.hours < _SOONER * choice.hours)
    if sooner and sooner is not sure:
        yield f"If you need it sooner, take {_named(advice, sooner)}: {_outlook(advice, sooner)}."
    rival = advice.best(lambda own: own.in_time and own.cluster.machine != choice.cluster.machine)
    if rival and choice.cost and (machine := rival.cluster.machine).price:
        own_cost = rival.hours * rival.cluster.site.hardware.nodes * machine.price
        if (share := (choice.cost - (rival.cost - own_cost)) / own_cost) > 0:
            yield (
                f"If an hour of {machine.name} cost under {figure(share * machine.price)}, and not "
                f"{machine.price:g}, {_named(advice, rival)} would be cheaper."
            )
        if rival.cost * rival.doubt.low < choice.cost * choice.doubt.high:
            yield f"The range of {_named(advice, rival)} overlaps this one, so it may be cheaper."
    if choice.fullness > _TIGHT:
        yield f"It fills {choice.fullness:.0%} of the memory, so more rows may need more nodes."
    cause, doubt = max(choice.doubts.items(), key=lambda own: own[1].high / own[1].low)
    yield f"The largest doubt, {spanned(1, doubt)} times the hours, is {_REMEDIES[cause]}."


def titles(advice: Advice) -> list[str]:
    cost = "cost" if _is_priced(advice) else "node-hours"
    return ["cluster", "strategy", "roles", "samples", "hours", "range", cost, "note"]


def cells(advice: Advice, offer: Offer) -> list[str]:
    prediction, choice = offer.prediction, advice.choice
    notes = {
        "tie": choice and offer is not choice and advice.ties_with(choice, offer),
        "late": not offer.in_time,
        "fastest": offer is advice.fastest,
    }
    return [
        _cluster(advice, offer),
        prediction.strategy,
        roles(prediction.workers, prediction.servers),
        f"{figure(offer.samples_factor or 1)}×{'*' * offer.extrapolated}",
        figure(offer.hours),
        spanned(offer.hours, offer.doubt),
        figure(offer.cost),
        ", ".join(note for note, applies in notes.items() if applies),
    ]


def notes(advice: Advice) -> Iterator[str]:
    shortlist = advice.shortlist()
    beyond = " *: beyond the batches or the staleness that were tried."
    yield (
        "Each strategy is listed at its best size on each machine. samples: how many times as many "
        f"as one worker it needs.{beyond * any(offer.extrapolated for offer in shortlist)}"
    )
    listed = {offer.prediction.strategy for offer in shortlist}
    fitting = {offer.prediction.strategy for offer in advice.offers if offer.fits}
    if too_large := {offer.prediction.strategy for offer in advice.offers} - fitting:
        yield f"Left out, since their tables fit on no cluster: {', '.join(sorted(too_large))}."
    if unknown := fitting - listed:
        yield f"Left out, since no run shows the samples they need: {', '.join(sorted(unknown))}."
    if free := {own.cluster.machine.name for own in advice.offers if not own.cluster.machine.price}:
        yield f"These count as free: {', '.join(sorted(free))}. Give a price for running them."
    yield advice.learning.basis(advice.job.samples)
    yield from basis(advice.calibration, list(advice.forecasts.values()))


def _is_named(advice: Advice) -> bool:
    return any(offer.cluster.machine.name for offer in advice.offers)


def _is_priced(advice: Advice) -> bool:
    return bool(advice.job.price) or _is_named(advice)


def _cluster(advice: Advice, offer: Offer) -> str:
    site, machine, spare = offer.cluster
    if machine.name:
        servers = f", with servers on {offer.spare_nodes} of {spare.name}" * bool(offer.spare_nodes)
        return f"{site.hardware.nodes} of {machine.name}{servers}"
    shown = {"nodes", *varied(list(advice.forecasts)), "spare_nodes"}
    shown -= set() if offer.spare_nodes else {"spare_nodes"}
    return ", ".join(words for axis, words in site_words(site).items() if axis in shown)


def _named(advice: Advice, offer: Offer) -> str:
    return f"{offer.prediction.strategy} on {_cluster(advice, offer)}"


def _outlook(advice: Advice, offer: Offer) -> str:
    hours, cost = (
        f"{figure(own)}{{}} ({spanned(own, offer.doubt)})" for own in (offer.hours, offer.cost)
    )
    price = f"a cost of {cost.format('')}" if _is_priced(advice) else cost.format(" node-hours")
    return f"about {hours.format(' hours')}, for {price if offer.cost else 'no cost'}"


def _against(choice: Offer, offer: Offer) -> str:
    cost = f"{figure(offer.cost / choice.cost)} times the cost and " if choice.cost else ""
    return f"That is {cost}{figure(offer.hours / choice.hours)} times the hours."
