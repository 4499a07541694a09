"""`psbench report` and `psbench compare`: read records. Neither needs MPI."""

from pathlib import Path
from typing import Annotated

import typer

from psbench.errors import InputError
from psbench.record import Record

_Records = Annotated[
    list[Path], typer.Argument(metavar="RECORD...", help="Records, or folders of them.")
]


def report(
    records: _Records,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="One page, with plots.")] = None,
    markdown: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Verdicts and tables.")
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A row for each run and strategy.")
    ] = None,
    picture: Annotated[
        Path | None, typer.Option(metavar="FILE", help="One overview, as .svg or .png.")
    ] = None,
) -> None:
    """Make reports from one record or many. Without a file to write, print the verdict."""
    from psbench.report import documents, terminal
    from psbench.report.study import Study

    paths = [path for path in (html, markdown, csv, picture) if path]
    if picture and picture.suffix.lower() not in (".svg", ".png"):
        raise InputError(f"--picture {picture} must name a .svg or .png file.")
    if any(path.suffix.lower() == ".json" for path in paths):
        raise InputError("a report in a .json file could replace a record. Give it another name.")
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("two reports would go to the same file. Give each its own.")
    study = Study.read(records)
    makers = ((html, documents.html), (markdown, documents.markdown), (csv, documents.spreadsheet))
    for path, make in makers:
        if path:
            save(path, make(study).encode())
    if picture:
        from psbench.report.figures import overview

        save(picture, overview(study, picture.suffix.lower()[1:]))
    if not paths and len(study.runs) == 1:
        terminal.print_record(study.runs[0].record)
    elif not paths:
        terminal.print_study(study)


def save(path: Path, content: bytes) -> None:
    from psbench.report.terminal import printable

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Give another file.") from error
    print(f"Report: {printable(str(path))}", flush=True)


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The record to judge by.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The record to judge.")],
    tolerance: Annotated[
        float, typer.Option(help="The share by which a speed or time may worsen and not count.")
    ] = 0.05,
) -> None:
    """Compare two records, and exit with 1 if the new one is worse beyond noise."""
    from psbench.report.compare import changes, differences
    from psbench.report.terminal import print_changes

    if not 0 <= tolerance <= 10:
        raise InputError(f"--tolerance is {tolerance}, but must be a share from 0 to 10.")
    before, after = Record.read(old), Record.read(new)
    found = changes(before, after, tolerance)
    print_changes(found, differences(before, after))
    if any(change.regressed for change in found):
        raise typer.Exit(1)
