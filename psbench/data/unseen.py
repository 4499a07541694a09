"""Rows to predict. Their columns have the roles that they had in training, and need no label."""

from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path

import numpy as np

from psbench.data import formats, scan
from psbench.data.cache import cached
from psbench.data.columns import check_points, require_numbers
from psbench.data.dataset import describe
from psbench.data.delimited import (
    by_column,
    find_decimal_mark,
    find_separator,
    header_names,
    split_head,
)
from psbench.data.encoding import Encoding
from psbench.data.fields import is_number, label_class
from psbench.data.layout import Layout
from psbench.data.prepare import Scaling
from psbench.data.source import Source
from psbench.data.splitting import MOST_TITLE_ROWS, Splitter
from psbench.data.store import map_rows, write_rows
from psbench.data.table import require_lists_fit
from psbench.errors import InputError

Rows = list[list[str]]
# For each column of the training file, where this file has it.
Places = dict[int, int]


def prepared_unseen(
    source: Source, encoding: Encoding, cache_dir: str | None
) -> AbstractContextManager[Path]:
    """The folder of a data set whose `train` is the source's rows, in order, with labels of 0."""
    return cached(
        cache_dir, "unseen", [source], asdict(encoding), lambda to: _write(to, source, encoding)
    )


def _write(folder: Path, source: Source, encoding: Encoding) -> None:
    format, lines = formats.recognise(source, encoding)
    if format is None:
        layout, places = _read_delimited(source, lines, encoding)
    else:
        layout = formats.read_layout(source, encoding)
        places = _by_name(layout.names, encoding)
    features = sorted(encoding.positions("dense") + encoding.positions("categorical"))
    if missing := [encoding.names[at] or str(at + 1) for at in features if at not in places]:
        raise InputError(
            f"{layout.path} lacks columns that the model was trained on: "
            f"{', '.join(map(repr, missing[:20]))}. Add them, under those names."
        )
    require_lists_fit(layout, encoding)

    dense = {places[at]: encoding.width(at) for at in encoding.positions("dense")}
    slots = [places[at] for at in encoding.positions("categorical")]
    profile = scan.profile(layout, None, list(dense))
    notes = layout.notes + profile.notes
    for at in dense:
        require_numbers(layout, profile, at, settled=True)
        check_points(layout, profile, at, True, notes)
    scaling = Scaling(np.array(encoding.mean), np.array(encoding.deviation))
    batches = scan.read_batches(layout, None, [], dense, slots)
    write_rows(folder / "train", map(scaling.apply, batches), lasting=True)
    write_rows(folder / "test", [map_rows(folder / "train").slice(0, 0)])
    describe(folder, 0, notes, None)


def _read_delimited(source: Source, lines: list[str], encoding: Encoding) -> tuple[Layout, Places]:
    path = source.files[0]
    features = sorted(encoding.positions("dense") + encoding.positions("categorical"))
    separator = find_separator(lines, encoding.separator + "\t;,|")
    rows = split_head(path, lines, separator)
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

    decimal_mark = encoding.decimal_mark
    if separator != encoding.separator:
        decimal_mark = find_decimal_mark(body, notes) if separator == ";" else "."
    splitter = Splitter(
        first_file=path,
        separator=separator,
        header=rows[start] if header else None,
        skipped_rows=start + header,
        width=len(names),
        most_fields=max(len(names), *map(len, body)),
        keeps_empty_rows=True,
    )
    layout = Layout(
        source=source,
        format="tsv" if separator == "\t" else "csv",
        names=names,
        head=by_column(body, len(names)),
        read_file=splitter.read,
        header=header,
        separator=separator,
        decimal_mark=decimal_mark,
        notes=notes,
    )
    return layout, places


def _by_name(names: list[str], encoding: Encoding) -> Places:
    """Columns may come in any order. Those that share a name keep theirs."""
    if names == encoding.names:
        return {at: at for at in range(len(names))}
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
