"""`psbench data`: show how a file is read."""

from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import Annotated

import typer


def data(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A CSV or TSV table, plain or gzipped.")
    ],
    label: Annotated[
        str | None,
        typer.Option(metavar="NAME|NUMBER", help="The label column, by name or number from 1."),
    ] = None,
    format: Annotated[
        str | None, typer.Option(metavar="NAME", help="criteo, csv or tsv. Recognised if left out.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show how a data file is read: its rows, its label and the role of each column."""
    # Imported here, so that other commands start without DuckDB.
    from psbench.data.summary import summarise
    from psbench.data.table import open_table
    from psbench.report.data import print_summary

    summary = summarise(open_table(path, label=label, format=format))
    if json:
        print(dumps(asdict(summary), indent=2))
    else:
        print_summary(summary)
