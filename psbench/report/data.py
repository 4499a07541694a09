"""The output of `psbench data`."""

from rich.console import Console
from rich.table import Column, Table

from psbench.data.summary import Summary
from psbench.report.terminal import printable


def print_summary(summary: Summary) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = min(console.width, 100) if console.is_terminal else 100
    header = "with a header" if summary.header else "no header"
    layout = f", {summary.separator}-separated, {header}" if summary.separator else ""
    share = summary.positives / summary.rows
    facts = {
        "File": summary.path + (f" ({summary.files:,} files)" if summary.files > 1 else ""),
        "Format": summary.format + layout,
        "Rows": f"{summary.rows:,}",
        "Positives": f"{summary.positives:,} ({share:.1%}), labelled {summary.positive_label}",
        "Features": f"{summary.dense_features} dense, {summary.slots} categorical",
        "Keys": f"{summary.keys:,}, of which {summary.unique_keys:,} are unique",
    }
    grid = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for name, value in [*facts.items(), *(("Note", note) for note in summary.notes)]:
        grid.add_row(name, printable(value))

    columns = Table(box=None, pad_edge=False)
    columns.add_column("#", justify="right")
    columns.add_column("Column", overflow="fold", max_width=24)
    columns.add_column("Role")
    columns.add_column("Reason")
    columns.add_column("Example", overflow="fold", max_width=20)
    for number, column in enumerate(summary.columns, start=1):
        example = column.example if len(column.example) <= 20 else column.example[:17] + "..."
        role = column.role + (f" ×{column.width}" if column.width > 1 else "")
        columns.add_row(
            str(number), printable(column.name), role, column.reason, printable(example)
        )
    console.print(grid, "", columns)
