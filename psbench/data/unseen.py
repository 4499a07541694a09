"""Rows to predict. Their columns have the roles that they had in training, and need no label."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path

from psbench.data import formats, header
from psbench.data.batch import Batch
from psbench.data.cache import cached
from psbench.data.columns import Profile
from psbench.data.conversion import require_lists_fit
from psbench.data.dataset import describe
from psbench.data.delimited import MOST_TITLE_ROWS, Delimited, by_column
from psbench.data.encoding import Encoding
from psbench.data.fields import is_number, label_class
from psbench.data.prepare import Scaling
from psbench.data.reader import Inputs, Reader
from psbench.data.source import Source
from psbench.data.store import map_rows, write_rows
from psbench.errors import InputError

Places = dict[int, int]  # for each column of the training file, where this file has it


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
        reader, places = _open_delimited(source, lines, encoding)
    else:
        reader = formats.open_reader(source, encoding)
        places = _by_name(reader.names, encoding)
    features = sorted(encoding.positions("dense") + encoding.positions("categorical"))
    if missing := [encoding.names[at] or str(at + 1) for at in features if at not in places]:
        raise InputError(
            f"{reader.path} lacks columns that the model was trained on: "
            f"{', '.join(map(repr, missing[:20]))}. Add them, under those names."
        )
    require_lists_fit(reader, encoding)

    dense = {places[at]: encoding.width(at) for at in encoding.positions("dense")}
    slots = [places[at] for at in encoding.positions("categorical")]
    profile = Profile(reader, None, list(dense))
    scaling = Scaling(encoding.mean, encoding.deviation)

    def batches() -> Iterator[Batch]:
        for cells in profile.counted_blocks():
            for at in dense:
                profile.require_numbers(at, given=True)
            yield scaling.apply(reader.batch(cells, Inputs(dense, slots)))

    write_rows(folder / "train", batches(), lasting=True)
    write_rows(folder / "test", [map_rows(folder / "train").slice(0, 0)])
    notes = reader.notes + profile.notes
    for at in dense:
        profile.check_points(at, True, notes)
    describe(folder, notes=notes)


def _open_delimited(source: Source, lines: list[str], encoding: Encoding) -> tuple[Reader, Places]:
    path = source.files[0]
    features = sorted(encoding.positions("dense") + encoding.positions("categorical"))
    separator = header.find_separator(lines, encoding.separator + "\t;,|")
    rows = header.split_head(path, lines, separator)
    wanted = {encoding.names[at].lower() for at in features} - {""}
    shared = [len(wanted.intersection(map(str.lower, row))) for row in rows[:MOST_TITLE_ROWS]]
    has_header = 2 * max(shared) > len(wanted)
    if has_header:
        start = shared.index(max(shared))
    else:
        fewest_fields = min(2, len(encoding.names) - 1)
        start = next((at for at, row in enumerate(rows) if len(row) >= fewest_fields), 0)
    notes = [f"skipped above the table: {' '.join(row)[:50]!r}" for row in rows[:start] if any(row)]
    body = [row for row in rows[start + has_header :] if row]
    if not body:
        raise InputError(f"{path} has a header but no rows.")

    if has_header:
        names = header.header_names(path, rows[start], body, notes)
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
        decimal_mark = header.find_decimal_mark(body, notes) if separator == ";" else "."
    reader = Delimited(
        source=source,
        format="tsv" if separator == "\t" else "csv",
        names=names,
        top=rows[: start + has_header],
        first_rows=body,
        most_fields=max(len(names), *map(len, body)),
        keeps_empty_rows=True,
        header=has_header,
        separator=separator,
        decimal_mark=decimal_mark,
        notes=notes,
    )
    return reader, places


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


def _by_position(path: Path, body: list[list[str]], encoding: Encoding, notes: list[str]) -> Places:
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
