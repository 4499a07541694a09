"""Records and `comm`'s measurements as tables for the terminal, within 100 columns."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from psbench.errors import counted
from psbench.evidence import LEAST_REPEATS
from psbench.files import printable
from psbench.metric import AUC
from psbench.record import CommRecord, Estimate, Record, Result, SimulationError
from psbench.report.study import Change, Study, outcome
from psbench.report.verdict import (
    bottlenecks,
    next_command,
    scope,
    verdict,
    winners,
    winning_recipe,
)

WIDTH = 100
_NAME_WIDTH = len("allreduce")
PHASES = {"compute": "model", "pull": "pull", "push": "push", "update": "apply", "wait": "wait"}
_LONGEST_TITLE = 8  # of a metric, in the table
_SHARES_LEGEND = (
    " % of a worker's time: running the model, pulling weights, pushing gradients, applying them, "
    "waiting for others."
)
_COMM_TITLES = ("roles", "bytes", "ms", "±", "MB/s", "MPI ms", "of MPI", "updating ms", "wrong")
ruled = partial(Table, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def console(stderr: bool = False) -> Console:
    """Plain, since a launcher hides whether output is piped. Users' text is never markup."""
    plain = Console(stderr=stderr, markup=False, emoji=False, color_system=None)
    plain.width = WIDTH
    return plain


def say(*lines: str, stderr: bool = False) -> None:
    for line in lines:
        console(stderr).print(printable(line))


def print_record(record: Record) -> None:
    out = console()
    say(*setup(record), "")
    _print_results(record)
    say("", *footnotes(record), legend(record) + _SHARES_LEGEND, "", f"Verdict: {verdict(record)}")
    for found in bottlenecks(record):
        line = printable(f"{found.strategy}, {found.cause}: {found.evidence}.")
        out.print(textwrap.fill(line, WIDTH, initial_indent="  ", subsequent_indent="    "))
    out.print(f"Next: {next_command(record)}")
    out.print(printable(f"Record: {record.config.get('out')}"), soft_wrap=True)
    if lines := winning_recipe(record):
        out.print(printable(f"To train with {winners(record)[0].strategy}:"))
        for line in lines:
            out.print(printable(f"  {line}"), soft_wrap=True)
    say(*(f"Warning: {warning}" for warning in record.warnings), stderr=True)


def print_study(study: Study) -> None:
    outcomes = [(run.label(), *outcome(run.record)[1:]) for run in study.runs]
    _print_table(("run", "first to the target", "", ""), outcomes)
    say(f"Verdict: {study.verdict()}")
    say(*study.provenance())
    places: dict[str, list[str]] = {}
    for run in study.runs:
        for warning in run.record.warnings:
            places.setdefault(warning, []).append(run.label())
    for warning, labels in places.items():
        where = "" if len(labels) == len(study.runs) else f" ({'; '.join(labels)})"
        say(f"Warning{where}: {warning}", stderr=True)


def print_estimates(estimates: list[Estimate], simulated: SimulationError | None) -> None:
    able = [estimate for estimate in estimates if not estimate.skipped]
    lines = [
        (name, f"~{size / 1e6:,.1f}", f"~{speed:,.0f}", str(trainings), f"~{seconds:,.1f}")
        for name, _, size, speed, trainings, seconds in able
    ]
    _print_table(("strategy", "tables, MB", "samples/s", "trainings", "seconds"), lines)
    for estimate in estimates:
        if estimate.skipped:
            say(f"{estimate.strategy} would be skipped: {estimate.skipped}.")
    say(
        f"Estimate: about {sum(estimate.seconds for estimate in able):,.1f} s of training, scaled "
        "from the first few steps; preparing, checks, evaluation and a late arrival add to it. "
        "Memory is an estimate for the tables in the fullest machine or GPU; each rank's program, "
        "batches and buffers add to it. No record was written."
    )
    if simulated:
        say(f"The speeds are simulated, and the seconds are what simulating takes. {simulated}")


def print_changes(changes: list[Change], differences: list[str]) -> None:
    _print_table(("strategy", "figure", "old", "new", "change (95%)", ""), changes)
    worse = dict.fromkeys(change.strategy for change in changes if change.regressed)
    say("Speeds and times are geometric means over the repeats.")
    say(*differences, f"Regression: {', '.join(worse)}." if worse else "No regression shown.")
    if any(change.judgement == "too few repeats" for change in changes):
        say(f"Noise cannot be told from fewer than {LEAST_REPEATS} repeats. Raise --repeats.")


def _print_table(titles: Sequence[str], lines: Iterable[Sequence[str]]) -> None:
    table = ruled(*(Column(title, overflow="fold") for title in titles))
    for line in lines:
        table.add_row(*map(printable, line))
    console().print(table, "")


def setup(record: Record) -> list[str]:
    """What was trained, on what and how."""
    config: dict[str, Any] = defaultdict(lambda: None, record.config)
    data = record.data
    optimizers = str(config["optimizer"])
    if config.get("table") == "ctr":
        optimizers += f" (rows: CTR, CVM {config['cvm']})"
    elif config["sparse_optimizer"] != optimizers:
        optimizers += f" (rows: {config['sparse_optimizer']})"
    optimizers = "its own optimizer" if record.own_optimizer else optimizers
    per = "worker and step" if config["batch_size"] else "update"
    batch = f"{config['batch_size'] or config['global_batch'] or 0:,} per {per}"
    if "batch_size" in str(config["search"]):
        batch = "tuned batches"
    length = config["cap"] if record.raced else config["samples"]
    race = "Each run ends at the target, or after " if record.raced else ""
    most = max((len(result.repeats) for result in record.results), default=0)
    repeats = counted(config["repeats"], "repeat")
    if most > config["repeats"]:
        repeats = f"{config['repeats']} to {most} repeats"
    lines = [
        f"{config['model']} with {optimizers} on {printable(data.name)}, {scope(record)}",
        f"{race}{counted(length, 'sample')} ({length / max(data.train_rows, 1):.3g} × "
        f"{counted(data.train_rows, 'row')}), {batch}, {repeats}",
    ]
    scoring = f"Scored on {counted(data.test_rows, 'held-out row')}"
    if data.validation_rows and not record.raced:
        scoring += f" at the best point on {data.validation_rows:,} validation rows"
    if record.target is not None:
        scoring += f"; target {record.metric.at(record.target)}"
    if data.best_auc and record.metric == AUC:
        scoring += f"; best possible {data.best_auc:.4f}"
    if data.positive_label not in (None, "1"):
        scoring += f"; positive label {printable(data.positive_label)}"
    lines.append(scoring)
    schedules: dict[str, list[str]] = {}
    for r in record.results:
        if r.updates is not None and None not in (r.lr, r.sparse_lr, r.global_batch):
            rate = f"{r.lr:.3g}" + (f" (rows: {r.sparse_lr:.3g})" if r.sparse_lr != r.lr else "")
            samples = min(r.global_batch or 0, r.samples or record.config["samples"])
            steps = f"{counted(r.updates, 'update')} of {samples:,}"
            tuned = next((trial.options for trial in r.tuning if trial.chosen), {})
            own = "".join(f", {name.replace('_', ' ')} {value}" for name, value in tuned.items())
            schedules.setdefault(f"{steps} at learning rate {rate}{own}", []).append(r.strategy)
    return lines + [f"  {', '.join(names)}: {text}" for text, names in schedules.items()]


def titles(record: Record) -> tuple[str, ...]:
    name = printable(record.metric.name)
    score = name if len(name) <= _LONGEST_TITLE else "score"
    times = ["time to target"] + ["core each"] * _has_core_each(record)
    return "roles", "samples/s", "±", "vs single", score, *times, "bytes/sample", "check"


def _has_core_each(record: Record) -> bool:
    return record.target is not None and any(result.core_each for result in record.results)


def legend(record: Record) -> str:
    metric, title = record.metric, titles(record)[4]
    name = "" if title == metric.name else f"{metric.name} "
    better = "higher" if metric.higher_is_better else "lower"
    chance = "" if record.chance is None else f", and guessing gives {record.chance:.4g}"
    return (
        "roles: workers (w) compute gradients, servers (s) hold weights. samples/s: from empty "
        f"tables, so while rows are being made. ±: half the range over repeats. {title}: {name}on "
        f"held-out rows; {better} is better{chance}. check: whether a separate test proved the "
        "strategy's arithmetic."
    )


def footnotes(record: Record) -> Iterator[str]:
    measured = [result for result in record.results if result.repeats]
    steady = [
        f"{r.strategy} {r.steady_samples_per_s:,.0f}" for r in measured if r.steady_samples_per_s
    ]
    if steady:
        yield f"Steady samples/s, once the rows exist: {'; '.join(steady)}."
    for result in measured:
        for name, census in result.repeats[0].bounded_tables.items():
            yield f"{result.strategy}, table {printable(name)}, first repeat: {census}."
    if _has_core_each(record):
        yield "core each: the time to target with a core for each rank, from one simulated round."
    if record.cluster.simulated:
        yield "Every time and speed here is simulated. Scores, bytes and checks are real."
    if record.simulation_error and (record.cluster.simulated or _has_core_each(record)):
        yield str(record.simulation_error)
    if local := [result.strategy for result in measured if not result.crosses_nodes]:
        yield f"Cannot span nodes: {', '.join(local)}."
    if record.cluster.gpus and any(result.device == "cpu" for result in record.results):
        on_cpu = [result.strategy for result in record.results if result.device == "cpu"]
        yield f"* ran on the CPU: {', '.join(on_cpu)}."
    for plain, packed in pairwise(record.results):
        if packed.compress and plain.bytes_per_sample and packed.bytes_per_sample:
            cost = ""
            if packed.score is not None and plain.score is not None and not record.raced:
                cost = f", {record.metric.name} {round(packed.score - plain.score, 4) + 0.0:+.4f}"
            change = packed.bytes_per_sample / plain.bytes_per_sample - 1
            yield f"{packed.compress} on {plain.strategy}: bytes {change:+.0%}{cost}"


def _print_results(record: Record) -> None:
    """Long names give way to the figures. The table passes its width before a short one does."""
    out, table = console(), _table(record)
    unfolded = out.measure(table, options=out.options.update_width(100 * WIDTH)).maximum
    longest = max((len(str(name)) for name in table.columns[0].cells), default=0)
    out.width = max(WIDTH, unfolded - max(longest - _NAME_WIDTH, 0))
    out.print(table)


def _table(record: Record) -> Table:
    table = ruled(Column("strategy", overflow="fold"), padding=0)
    times = "% of a worker's time".center(26) + "\n" + " ".join(f"{n:>4}" for n in PHASES.values())
    heads = ["roles", "samples/s", "±", "vs\nsingle", titles(record)[4], "time to\ntarget"]
    heads += ["core\neach"] * _has_core_each(record)
    gap = "" if _has_core_each(record) else " "  # there is room for it only without that column
    for title in (*heads, "bytes/\nsample", times, "check"):
        table.add_column(title if title is times else gap + title, justify="right", no_wrap=True)
    for result, cells in result_rows(record):
        # A compressed entry stands right under its plain twin.
        name = " +" + result.strategy.rpartition("+")[2] if result.compress else result.strategy
        if record.cluster.gpus and result.device == "cpu":
            name += "*"
        table.add_row(printable(name), *cells[:-1], _shares(result), cells[-1])
    return table


def result_rows(record: Record) -> list[tuple[Result, list[str]]]:
    """Each strategy with its cells under `titles`."""
    single = next((r.samples_per_s for r in record.results if r.strategy == "single"), None)
    return [(r, _cells(record, r, single)) for r in record.results]


def _shares(result: Result) -> str:
    phases = result.phases_s or {}
    if not (total_s := sum(phases.values())):
        return ""
    return " ".join(
        f"{100 * phases.get(phase, 0) / total_s:{max(4, len(name))}.0f}"
        for phase, name in PHASES.items()
    )


def _cells(record: Record, result: Result, single_per_s: float | None) -> list[str]:
    if not (result.samples_per_s and result.repeats and result.check):
        return ["", "skipped" if result.skipped else "not run", *[""] * (len(titles(record)) - 2)]
    reached = sum(repeat.time_to_target_s is not None for repeat in result.repeats)
    to_target, core_each = "-", "-"
    if record.target is not None:
        to_target = _time(result.time_to_target_s)
        core_each = _time(result.core_each.time_to_target_s) if result.core_each else "-"
        if 0 < reached < len(result.repeats):
            to_target += f" {reached}/{len(result.repeats)}"
    return [
        roles(result.workers, result.servers),
        f"{result.samples_per_s:,.0f}",
        f"{result.spread:.0%}" if len(result.repeats) > 1 else "-",
        f"{result.samples_per_s / single_per_s:.2f}×" if single_per_s else "-",
        "-" if result.diverged or result.score is None else record.metric.text(result.score),
        "diverged" if result.diverged else to_target,
        *[core_each] * _has_core_each(record),
        _short(result.bytes_per_sample or 0),
        "ok" if result.check.passed else "FAILED",
    ]


def roles(workers: int, servers: int) -> str:
    return f"{workers}w" + (f"+{servers}s" if servers else "")


def _time(seconds: float | None) -> str:
    if not seconds:
        return "missed"
    return f"{seconds:.{3 if seconds < 0.1 else 2 if seconds < 10 else 0}f}s"


def _short(count: float) -> str:
    if count < 99_999:
        return f"{count:,.0f}"
    return f"{count / 1e3:.0f}k" if count < 1e7 else f"{count / 1e6:.0f}M"


def print_comm(record: CommRecord) -> None:
    cluster = record.cluster
    columns = [Column(f" {title}", justify="right", no_wrap=True) for title in _COMM_TITLES]
    table = ruled("operation", *columns, padding=0)
    for result in record.results:
        trials, both_ways = result.trials_s["psbench"], result.operation == "push+pull"
        table.add_row(
            result.operation,
            roles(result.workers, result.servers),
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
        f"{'Simulated' if cluster.simulated else 'Measured'}: {cluster.ranks} ranks on "
        f"{counted(cluster.nodes, 'node')} with "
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
    if link := record.link:
        say(
            f"Between two nodes: {link.bits_per_s / 1e9:.3g} Gbit/s, and "
            f"{link.latency_s * 1e6:.3g} µs one way. The file of --out is a profile for --simulate "
            "and predict."
        )
    if wrong := sum(result.wrong_values for result in record.results):
        say(f"psbench: {wrong:,} values arrived wrong. Run psbench doctor.", stderr=True)
