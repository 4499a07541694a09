"""Finding the columns that a model was trained on, in another file."""

from collections import Counter
from itertools import takewhile, zip_longest
from math import prod
from pathlib import Path

from psbench.data import delimited
from psbench.data.delimited import SEPARATORS, Delimited, by_column
from psbench.data.encoding import FEATURES, Encoding
from psbench.data.fields import MISSING, is_number, is_value, label_class
from psbench.data.reader import Reader
from psbench.data.source import Source
from psbench.data.text import MOST_TITLE_ROWS, sample_of
from psbench.errors import InputError

Places = dict[int, int]  # for each column of the training file, where this file has it
_UNLIKELY = 0.01


def places_in(reader: Reader, trained: Encoding) -> Places:
    """By name where both files have names, and otherwise by position."""
    if reader.header and trained.header:
        return by_name(reader.names, trained)
    if len(reader.names) != len(trained.names):
        raise InputError(
            f"{reader.path} has {len(reader.names)} columns, but the training file has "
            f"{len(trained.names)}. Give both files a header, or the same columns in the same "
            "order."
        )
    named = by_name(reader.names, trained) if all(trained.names) else {}
    return named if len(named) == len(trained.names) else dict(enumerate(range(len(reader.names))))


def require_columns(reader: Reader, places: Places, trained: Encoding, *roles: str) -> None:
    if missing := [trained.describe(at) for at in trained.positions(*roles) if at not in places]:
        raise InputError(
            f"{reader.path} lacks columns that the model was trained on: "
            f"{', '.join(missing[:20])}. Add them, under those names."
        )
    # In delimited text, a list would pass for one id.
    slots = zip_longest(trained.positions("categorical"), trained.separators)
    for at in trained.positions("dense") + [at for at, separator in slots if not separator]:
        if reader.separator and trained.width(at) > 1:
            raise InputError(
                f"{trained.names[at]!r} held lists in training, which {reader.path} cannot hold. "
                f"Give these rows as {trained.format} too."
            )


def open_unlabelled(source: Source, lines: list[str], encoding: Encoding) -> tuple[Reader, Places]:
    """Delimited text to predict, whose top cannot be told by a label."""
    path, in_folders = sample_of(source.files), source.partitions([], encoding.names)
    separator = delimited.find_separator(lines, filter(None, [encoding.separator, *SEPARATORS]))
    rows = delimited.split_head(path, lines, separator)
    wanted = {encoding.names[at].lower() for at in encoding.positions(*FEATURES)}
    wanted -= {"", *map(str.lower, in_folders)}
    shared = [len(wanted.intersection(map(str.lower, row))) for row in rows[:MOST_TITLE_ROWS]]
    has_header = has_names = 2 * max(shared) > len(wanted)
    if has_names:
        start = shared.index(max(shared))
    else:
        fewest_fields = min(2, len(encoding.names) - len(in_folders) - 1)
        start = next((at for at, row in enumerate(rows) if len(row) >= fewest_fields), 0)
        start += _padded_title(rows[start:])
        has_header = not encoding.header and _starts_with_names(path, rows[start:])
    notes = [f"skipped above the table: {' '.join(row)[:50]!r}" for row in rows[:start] if any(row)]
    body = [row for row in rows[start + has_header :] if row]
    if not body:
        raise InputError(f"{path} has a header but no rows.")

    if has_names:
        names, remarks = delimited.header_names(source, rows[start], body, encoding)
        more, notes = source.partitions(names, encoding.names), notes + remarks
        places = by_name(names + more, encoding)
    else:
        index = has_header and not rows[start][0]  # as pandas writes it, without a name
        own = len(encoding.names) - len(in_folders)
        more = in_folders if encoding.names[own:] == in_folders else []
        found = _by_position(path, [row[index:] for row in body], encoding, len(more), notes)
        places = {at: place + index for place, at in enumerate(found)}
        names = [""] * index + [encoding.names[at] for at in found[: len(found) - len(more)]]
        notes += ["the first row is a header, which training lacked: read by position"] * has_header
        # Only a number shows that the first row is data, and not a header of other names.
        if encoding.header and not any(map(is_number, body[0])):
            places = {}

    decimal_mark = encoding.decimal_mark
    if separator != encoding.separator:
        decimal_mark = delimited.find_decimal_mark(body, notes) if separator == ";" else "."
    reader = Delimited(
        source=source,
        format="tsv" if separator == "\t" else "csv",
        names=names + more,
        partitions=more,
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


def _padded_title(rows: list[list[str]]) -> int:
    """How many rows a spreadsheet's title takes: words in the first column, then an empty row."""
    top = [*takewhile(lambda row: not any(row[1:]) and not any(map(is_number, row)), rows)]
    is_title = 1 < len(top) < len(rows) and any(top[0]) and not any(top[-1]) and len(top[0]) > 2
    return len(top) * is_title


def _starts_with_names(path: Path, rows: list[list[str]]) -> bool:
    """Whether the first row is unlike the rest, where training had no names to compare it with."""
    first, below = rows[0], [row for row in rows[1:] if any(row)]
    columns = [
        (name, Counter(text for text in column if text.lower() not in MISSING))
        for name, column in zip(first, by_column(below, len(first)), strict=True)
        if name.lower() not in MISSING
    ]
    names = [name for name, _ in columns]
    if not (below and names):
        return False
    if len(names) > 1 and all(map(str.isdecimal, names)):  # pandas numbers unnamed columns
        numbers = [int(name[:9]) for name in names]
        is_numbered = numbers == sorted(set(numbers)) and numbers[-1] <= len(numbers)
        if not is_numbered or len(names) > 3 or not first[0]:
            return is_numbered
    elif any(map(is_value, names)) or any(name in counts for name, counts in columns):
        return False
    elif any(counts and all(map(is_number, counts)) for _, counts in columns) or all(
        not _has_digit(name) and all(map(_has_digit, counts)) for name, counts in columns
    ):
        return True
    # The chance that a row of data has a value of its own in each column, by Good and Turing.
    elif prod(([*c.values()].count(1) + 1) / (c.total() + 1) for _, c in columns) > _UNLIKELY:
        return False
    raise InputError(
        f"{path} starts with {', '.join(names)[:50]!r}, which may be a header, but the training "
        "file had none. Remove that line if it is a header, or else move it further down."
    )


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def by_name(names: list[str], encoding: Encoding) -> Places:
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


def _by_position(
    path: Path, body: list[list[str]], encoding: Encoding, in_folders: int, notes: list[str]
) -> list[int]:
    """The training file's columns, or all but the label. So many of the last are `in_folders`."""
    expected, [label] = len(encoding.names) - in_folders, encoding.positions("label")
    width = max(map(len, body))
    columns = by_column(body, width)
    if width < expected - (label < expected) or any(map(any, columns[expected:])):
        raise InputError(
            f"{path} has {width} columns, but the model was trained on {expected}. Give the same "
            "columns in the same order, with or without the label."
        )
    # An empty last field may be a column, or only a separator that ends the line.
    labelled = width >= expected and (
        any(columns[expected - 1])
        or label >= expected
        or set(map(label_class, columns[label])) <= {"", *encoding.classes}
    )
    if width >= expected and not (labelled or encoding.classes):
        raise InputError(
            f"{path} has no header, and its last column is empty, so psbench cannot tell whether "
            "the label is there. Add a header."
        )
    if not labelled:
        notes.append(f"read as the training file's columns without the label, column {label + 1}")
    return [at for at in range(len(encoding.names)) if labelled or at != label]
