"""Rows to predict. Their columns have the roles that they had in training, and need no label."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np

from psbench.data import scan
from psbench.data.columns import refuse_non_number
from psbench.data.dataset import describe
from psbench.data.encoding import Encoding
from psbench.data.fields import is_number, label_class
from psbench.data.layout import (
    MOST_TITLE_ROWS,
    Layout,
    by_column,
    find_decimal_mark,
    find_separator,
    header_names,
    read_head,
    trimmed,
)
from psbench.data.prepare import Scaling
from psbench.data.store import map_rows, write_rows
from psbench.errors import InputError

Rows = list[list[str]]
# For each column of the training file, where this file has it.
Places = dict[int, int]


def prepare_unseen(folder: Path, path: Path, encoding: Encoding) -> None:
    """Write a data set whose `train` is the file's rows, in order, with labels of 0."""
    layout, places = _read_layout(path, encoding)
    dense, slots = ([places[at] for at in encoding.positions(r)] for r in ("dense", "categorical"))
    profile = scan.profile(layout, None, dense)
    for at, kinds in profile.kinds.items():
        if set(kinds) - {"number", "missing"}:
            refuse_non_number(layout, at, fixed=True)
    scaling = Scaling(np.array(encoding.mean), np.array(encoding.deviation))
    batches = scan.read_batches(layout, None, [], dense, slots)
    write_rows(folder / "train", map(scaling.apply, batches))
    write_rows(folder / "test", [map_rows(folder / "train").slice(0, 0)])
    describe(folder, 0, layout.notes + profile.notes, None)


def _read_layout(path: Path, encoding: Encoding) -> tuple[Layout, Places]:
    lines = read_head(path, "csv")
    features = sorted(encoding.positions("dense") + encoding.positions("categorical"))
    separator = find_separator(lines, encoding.separator + "\t;,|")
    rows = list(trimmed(csv.reader(lines, delimiter=separator, skipinitialspace=True)))
    wanted = {encoding.names[at].lower() for at in features} - {""}
    shared = [len(wanted.intersection(map(str.lower, row))) for row in rows[:MOST_TITLE_ROWS]]
    header = 2 * max(shared) > len(wanted)
    if header:
        start = shared.index(max(shared))
    else:
        fewest_fields = min(2, len(encoding.names) - 1)
        start = next((at for at, row in enumerate(rows) if len(row) >= fewest_fields), 0)
    notes = [f"skipped above the table: {' '.join(row)[:50]!r}" for row in rows[:start] if any(row)]
    body = [row for row in rows[start + header :] if row]
    if not body:
        raise InputError(f"{path} has a header but no rows.")

    if header:
        names = header_names(path, rows[start], body, notes)
        places = _by_name(names, encoding)
    else:
        places = _by_position(path, body, encoding, notes)
        names = [encoding.names[at] for at in places]
        # Only a number shows that the first row is data, and not a header of other names.
        first = dict(zip(places, body[0], strict=False))
        if encoding.header and not any(map(is_number, first.values())):
            places = {}
    if missing := [encoding.names[at] for at in features if at not in places]:
        raise InputError(
            f"{path} lacks columns that the model was trained on: "
            f"{', '.join(map(repr, missing[:20]))}. Add them, under those names."
        )

    layout = Layout(
        path=path,
        format="tsv" if separator == "\t" else "csv",
        separator=separator,
        decimal_mark=encoding.decimal_mark,
        header=header,
        names=names,
        most_fields=max(len(names), *map(len, body)),
        skipped_rows=start + header,
        head=by_column(body, len(names)),
        notes=notes,
        keeps_empty_rows=True,
    )
    if separator != encoding.separator:
        mark = find_decimal_mark(body, notes) if separator == ";" else "."
        layout = replace(layout, decimal_mark=mark)
    return layout, places


def _by_name(names: list[str], encoding: Encoding) -> Places:
    """Columns may come in any order. Those that share a name keep theirs."""
    unclaimed: list[str | None] = [name.lower() for name in names]
    places = {}
    for at, name in enumerate(map(str.lower, encoding.names)):
        if name in unclaimed:
            places[at] = unclaimed.index(name)
            unclaimed[places[at]] = None
    return places


def _by_position(path: Path, body: Rows, encoding: Encoding, notes: list[str]) -> Places:
    """The training file's columns, or all of them but the label."""
    expected, [label] = len(encoding.names), encoding.positions("label")
    width = max(map(len, body))
    columns = by_column(body, width)
    if width < expected - 1 or any(map(any, columns[expected:])):
        raise InputError(
            f"{path} has {width} columns, but the model was trained on {expected}. Give the same "
            "columns in the same order, with or without the label."
        )
    # An empty last field may be a column, or only a separator that ends the line.
    labelled = width >= expected and (
        any(columns[expected - 1])
        or set(map(label_class, columns[label])) <= {"", *encoding.classes}
    )
    if not labelled:
        notes.append(f"read as the training file's columns without the label, column {label + 1}")
    present = [at for at in range(expected) if labelled or at != label]
    return {at: place for place, at in enumerate(present)}
