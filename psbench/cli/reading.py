"""The commands that only read files: `data`, `report` and `compare`. None needs MPI."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from psbench.cli.flags import flags_of, parameter, taken, with_flags
from psbench.data.source import Bar, DataOptions, FileOptions, Source
from psbench.errors import InputError
from psbench.record import Record
from psbench.report.study import Study, changes, differences

_Records = Annotated[
    list[Path], typer.Argument(metavar="RECORD...", help="Records, or folders of them.")
]
_Path = Annotated[str, typer.Argument(metavar="PATH", help="A file, a folder or a pattern.")]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@with_flags(
    flags_of(FileOptions) | {"cache_dir": DataOptions.declared()["cache_dir"]},
    parameter("path", _Path),
    parameter("as_json", _Json, False),
)
def data(given: dict[str, Any]) -> None:
    """Show how data is read: its rows, its label and the role of each column."""
    # Imported here, so that --help starts without Numba.
    from psbench.data.conversion import converted
    from psbench.report.data import print_summary, summarise

    source = Source.at(given["path"], taken(FileOptions, given), Bar())
    with converted(source, given.get("cache_dir")) as (table, rows):
        summary = summarise(source, table, rows)
    if given.get("as_json"):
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
    from psbench.predict.learning import is_of_learning
    from psbench.report import documents, learning, terminal

    html = None if html == Path("none") else html  # as for run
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
        record = study.runs[0].record
        (learning.print_learning if is_of_learning(record) else terminal.print_record)(record)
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
