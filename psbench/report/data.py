"""What `psbench data` shows of a table, counted from the batches that training would get."""

from dataclasses import asdict
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Column, Table

from psbench.data import conversion
from psbench.data.dataset import StoredRows
from psbench.data.delimited import SEPARATORS
from psbench.data.objectives import Binary
from psbench.data.source import Source
from psbench.files import printable


def summarise(source: Source, table: conversion.Table, rows: StoredRows) -> dict[str, Any]:
    """As --json prints it."""
    positives = keys = 0
    encoding, binary = table.encoding, table.encoding.label_kind == Binary.kind
    seen = [np.empty(0, np.uint64)]
    for batch in rows.chunks(0, rows.count):
        positives += int(np.count_nonzero(batch.labels))
        keys += len(batch.keys)
        seen.append(np.unique(batch.keys))
        # Merging only when the new keys outnumber the merged ones keeps the work linear.
        if sum(map(len, seen[1:])) > len(seen[0]):
            seen = [np.unique(np.concatenate(seen))]
    return {
        "path": source.name,
        "files": len(source.files),
        "format": table.encoding.format,
        "separator": SEPARATORS.get(table.encoding.separator),  # of delimited text
        "header": table.encoding.header,
        "rows": rows.count,
        "label_kind": encoding.label_kind,
        "classes": encoding.spellings,
        "positives": positives if binary else None,
        "positive_label": encoding.spellings[1] if binary else None,
        "dense_features": len(encoding.owners),
        "slots": len(encoding.positions("categorical")),
        "keys": keys,  # occurrences
        "unique_keys": len(np.unique(np.concatenate(seen))),
        "columns": [asdict(column) for column in table.columns],
        "notes": table.notes,
    }


def print_summary(summary: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = min(console.width, 100) if console.is_terminal else 100
    header = "with a header" if summary["header"] else "no header"
    layout = f", {summary['separator']}-separated, {header}" if summary["separator"] else ""
    share, label = 0.0, {"Label": "a number"}
    if summary["label_kind"] == Binary.kind:
        share = summary["positives"] / summary["rows"]
        label = {"Positives": "{positives:,} ({share:.1%}), labelled {positive_label}"}
    elif summary["classes"]:
        label = {"Label": f"one of {len(summary['classes']):,} classes"}
    facts = {
        "File": "{path} ({files:,} files)" if summary["files"] > 1 else "{path}",
        "Format": "{format}" + layout,
        "Rows": "{rows:,}",
        **label,
        "Features": "{dense_features} dense, {slots} categorical",
        "Keys": "{keys:,}, of which {unique_keys:,} are unique",
    }
    grid = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for name, template in facts.items():
        grid.add_row(name, printable(template.format(share=share, **summary)))
    for note in summary["notes"]:
        grid.add_row("Note", printable(note))

    columns = Table(box=None, pad_edge=False)
    columns.add_column("#", justify="right")
    columns.add_column("Column", overflow="fold", max_width=24)
    columns.add_column("Role")
    columns.add_column("Reason")
    columns.add_column("Example", overflow="fold", max_width=20)
    for number, column in enumerate(summary["columns"], start=1):
        name, example = printable(column["name"]), column["example"]
        example = example if len(example) <= 20 else example[:17] + "..."
        role = column["role"] + (f" ×{column['width']}" if column["width"] > 1 else "")
        columns.add_row(str(number), name, role, column["reason"], printable(example))
    console.print(grid, "", columns)
