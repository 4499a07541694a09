"""The commands that only read files: `data`, `report`, `compare` and `predict`. None needs MPI."""

import json
import re
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from psbench.cli.flags import taken
from psbench.config import choose, listed
from psbench.data.source import Bar, DataOptions, FileOptions, Source
from psbench.errors import InputError
from psbench.predict import PREDICTABLE, Calibration, crossovers, forecast, measured_error
from psbench.record import Record
from psbench.report.study import Study, changes, differences
from psbench.traffic import Site

_Records = Annotated[
    list[Path], typer.Argument(metavar="RECORD...", help="Records, or folders of them.")
]
_BITS_PER_S = {"mbit": 1e6, "gbit": 1e9}
_SECONDS = {"us": 1e-6, "ms": 1e-3}
_MOST_NODES, _MOST_PER_NODE, _MOST_SITES = 4096, 1024, 256


def _as_in_run(name: str, metavar: str, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=DataOptions.declared()[name].help, **limits)


def data(
    context: typer.Context,
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, a folder or a pattern.")],
    format: Annotated[str | None, _as_in_run("format", "NAME")] = None,
    label: Annotated[str | None, _as_in_run("label", "NAME|NUMBER")] = None,
    label_kind: Annotated[str | None, _as_in_run("label_kind", "binary|number|classes")] = None,
    dense: Annotated[str | None, _as_in_run("dense", "COLUMNS")] = None,
    categorical: Annotated[str | None, _as_in_run("categorical", "COLUMNS")] = None,
    ignore: Annotated[str | None, _as_in_run("ignore", "COLUMNS")] = None,
    slots: Annotated[str | None, _as_in_run("slots", "SCHEMA")] = None,
    max_rows: Annotated[int | None, _as_in_run("max_rows", "N", min=1)] = None,
    cache_dir: Annotated[str | None, _as_in_run("cache_dir", "DIR")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show how data is read: its rows, its label and the role of each column."""
    # Imported here, so that --help starts without Numba.
    from psbench.data.conversion import converted
    from psbench.report.data import print_summary, summarise

    source = Source.at(path, taken(FileOptions, dict(context.params)), Bar())
    with converted(source, cache_dir) as (table, rows):
        summary = summarise(source, table, rows)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary)


def _file(help: str) -> Any:
    return typer.Option(metavar="FILE", help=help)


def report(
    records: _Records,
    html: Annotated[Path | None, _file("One page, with plots.")] = None,
    markdown: Annotated[Path | None, _file("Verdicts and tables.")] = None,
    csv: Annotated[Path | None, _file("A row for each run and strategy.")] = None,
    picture: Annotated[Path | None, _file("One overview, as .svg or .png.")] = None,
    target: Annotated[
        float | None, typer.Option(help="Decide again, for this score, from the stored curves.")
    ] = None,
) -> None:
    """Make reports from one record or many. Without a file to write, print the verdict."""
    from psbench.report import documents, terminal

    paths = [path for path in (html, markdown, csv, picture) if path]
    if picture and picture.suffix.lower() not in (".svg", ".png"):
        raise InputError(f"--picture {picture} must name a .svg or .png file.")
    if any(path.suffix.lower() == ".json" for path in paths):
        raise InputError("a report in a .json file could replace a record. Give it another name.")
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("two reports would go to the same file. Give each its own.")
    study = Study.read(records, target)
    makers = ((html, documents.html), (markdown, documents.markdown), (csv, documents.spreadsheet))
    for path, make in makers:
        if path:
            documents.save(path, make(study).encode())
    if picture:
        from psbench.report.figures import overview

        documents.save(picture, overview(study, picture.suffix.lower()[1:]))
    if not paths and len(study.runs) == 1:
        terminal.print_record(study.runs[0].record)
    elif not paths:
        terminal.print_study(study)


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The record to judge by.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The record to judge.")],
    tolerance: Annotated[
        float, typer.Option(help="The share by which a speed or time may worsen and not count.")
    ] = 0.05,
) -> None:
    """Compare two records, and exit with 1 if the new one is worse beyond noise."""
    from psbench.report.terminal import print_changes

    if not 0 <= tolerance <= 10:
        raise InputError(f"--tolerance is {tolerance}, but must be a share from 0 to 10.")
    before, after = Record.read(old), Record.read(new)
    found = changes(before, after, tolerance)
    print_changes(found, differences(before, after))
    if any(change.regressed for change in found):
        raise typer.Exit(1)


def predict(
    record: Annotated[Path, typer.Argument(metavar="RECORD", help="What psbench run wrote.")],
    nodes: Annotated[str, typer.Option(help="Nodes with workers.")] = "2,8,64",
    bandwidth: Annotated[str, typer.Option(help="Of a node's link: mbit or gbit.")] = "25gbit",
    latency: Annotated[str, typer.Option(help="One way: us or ms.")] = "50us",
    ranks_per_node: Annotated[str, typer.Option(help="Ranks on each node.")] = "4",
    cores_per_node: Annotated[str | None, typer.Option(help="Default: one a rank.")] = None,
    server_nodes: Annotated[str, typer.Option(help="Spare nodes, for servers only.")] = "0",
    servers: Annotated[int | None, typer.Option(min=1, help="Default: the best number.")] = None,
    strategies: Annotated[str, typer.Option(help="Names, or all that cross nodes.")] = "all",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Estimate speed and memory on other clusters. A flag that describes one may be a list."""
    axes: dict[str, list[Any]] = {
        "nodes": _counts("--nodes", nodes, 1, _MOST_NODES),
        "bits_per_s": _quantities("--bandwidth", bandwidth, _BITS_PER_S),
        "latency_s": _quantities("--latency", latency, _SECONDS),
        "ranks_per_node": _counts("--ranks-per-node", ranks_per_node, 1, _MOST_PER_NODE),
    }
    if cores_per_node:
        axes["cores_per_node"] = _counts("--cores-per-node", cores_per_node, 1, _MOST_PER_NODE)
    axes["server_nodes"] = _counts("--server-nodes", server_nodes, 0, _MOST_NODES)
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    sites = [Site(**{"cores_per_node": point["ranks_per_node"]} | point) for point in points]
    if len(sites) > _MOST_SITES:
        raise InputError(f"the lists make {len(sites)} clusters. Ask for at most {_MOST_SITES}.")
    if not all(site.bits_per_s for site in sites):
        raise InputError("--bandwidth must be above 0.")
    names = [
        choose("strategy across nodes", name, [*PREDICTABLE, "all"])
        for name in listed(strategies) or [""]
    ]
    names = [name for name in PREDICTABLE if name in names or "all" in names]
    calibration = Calibration(Record.read(record))
    forecasts = [forecast(calibration, site, names, servers) for site in sites]
    if as_json:
        content = {"prediction_schema": 1, "predicted": True, "measured_error": measured_error()}
        content["forecasts"] = [asdict(entry) for entry in forecasts]
        content["crossovers"] = [asdict(entry) for entry in crossovers(forecasts)]
        print(json.dumps(content, indent=1, allow_nan=False))
        return
    from psbench.report.terminal import print_forecasts

    print_forecasts(calibration, names, forecasts)


def _counts(flag: str, text: str, least: int, most: int) -> list[int]:
    items = listed(text) or [""]
    for item in items:
        if not re.fullmatch("[0-9]{1,9}", item) or not least <= int(item) <= most:
            raise InputError(f"{flag} has {item!r}. Give whole numbers from {least} to {most}.")
    return sorted(set(map(int, items)))


def _quantities(flag: str, text: str, units: dict[str, float]) -> list[float]:
    values = set()
    for item in listed(text) or [""]:
        found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) *([a-z]+)", item.lower())
        if not found or found[2] not in units:
            examples = " or ".join(f"10{unit}" for unit in units)
            raise InputError(f"{flag} has {item!r}. Give a number and a unit, such as {examples}.")
        values.add(float(found[1]) * units[found[2]])
    return sorted(values)
