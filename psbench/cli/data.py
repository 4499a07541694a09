"""`psbench data`: show how a file is read."""

from dataclasses import asdict
from json import dumps
from typing import Annotated, Any

import typer

from psbench.data.options import DataOptions


def _as_in_run(name: str, metavar: str, **limits: Any) -> Any:
    help = DataOptions.declared()[name].help
    return typer.Option(metavar=metavar, help=help, **limits)


def data(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, a folder or a pattern.")],
    format: Annotated[str | None, _as_in_run("format", "NAME")] = None,
    label: Annotated[str | None, _as_in_run("label", "NAME|NUMBER")] = None,
    dense: Annotated[str | None, _as_in_run("dense", "COLUMNS")] = None,
    categorical: Annotated[str | None, _as_in_run("categorical", "COLUMNS")] = None,
    ignore: Annotated[str | None, _as_in_run("ignore", "COLUMNS")] = None,
    slots: Annotated[str | None, _as_in_run("slots", "SCHEMA")] = None,
    max_rows: Annotated[int | None, _as_in_run("max_rows", "N", min=1)] = None,
    cache_dir: Annotated[str | None, _as_in_run("cache_dir", "DIR")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show how data is read: its rows, its label and the role of each column."""
    # Imported here, so that --help starts without Numba.
    from psbench.data.conversion import converted
    from psbench.data.options import FileOptions
    from psbench.data.progress import Bar
    from psbench.data.source import Source
    from psbench.data.summary import summarise
    from psbench.report.data import print_summary

    options = FileOptions(
        format=format,
        label=label,
        dense=dense,
        categorical=categorical,
        ignore=ignore,
        slots=slots,
        max_rows=max_rows,
    )
    source = Source.at(path, options, Bar())
    with converted(source, cache_dir) as rows:
        summary = summarise(source, rows)
    if json:
        print(dumps(asdict(summary), indent=2))
    else:
        print_summary(summary)
