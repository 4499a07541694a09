"""CSV and TSV text: what its top shows of the table, and its rows."""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import multimode

from psbench.data.cells import Cells
from psbench.data.encoding import Encoding
from psbench.data.fields import LABEL_NAMES, MISSING, RATING_NAMES, is_number, is_value, label_class
from psbench.data.reader import Reader
from psbench.data.source import Source
from psbench.data.splitting import Shape, Splitter
from psbench.data.text import MOST_TITLE_ROWS, sample_of
from psbench.errors import InputError

SEPARATORS = {
    "\t": "tab",
    ";": "semicolon",
    ",": "comma",
    "|": "bar",
    "\x01": "control-A",
    "::": "double-colon",
}
_SHORT = "the header is one name short"
_RATINGS_NAMES = ["user_id", "item_id", "rating", "timestamp"]
_RATING = re.compile(r"\d+,\d+,(10|\d(\.\d)?),\d{9,10}")
CRITEO_NAMES = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
CRITEO_FEATURES = {name.lower() for name in CRITEO_NAMES[1:]}


@dataclass(kw_only=True)
class Delimited(Reader):
    top: list[list[str]]  # the sample file's title and empty rows, and then any header
    first_rows: list[list[str]]  # below those
    most_fields: int  # more than the files have columns when lines end in a separator
    keeps_empty_rows: bool = False  # those with separators: each is owed a prediction

    @cached_property
    def head(self) -> list[list[str]]:
        rows, more = self.first_rows[: self.source.options.max_rows], self.from_folders(self.path)
        own = by_column(rows, len(self.names) - len(self.partitions))
        return own + [[value] * len(rows) for value in more.decode().split("\0")[:-1]]

    def read_file(self, path: Path, most_rows: int) -> Iterator[Cells]:
        width, more = len(self.names) - len(self.partitions), self.from_folders(path)
        shape = Shape(width, self.most_fields, self.keeps_empty_rows)
        with closing(Splitter(path, self.separator)) as splitter:
            self._skip_top(path, splitter.rows())
            while most_rows and (cells := splitter.cells(shape, most_rows, more)):
                for what, line in splitter.first_lines.items():
                    if not any(note.startswith(what) for note in self.notes):
                        self.notes.append(f"{what}, first in {path}, line {line}")
                most_rows -= len(cells)
                yield cells

    def _skip_top(self, path: Path, rows: Iterator[list[str]]) -> None:
        if path == self.path:
            list(islice(rows, len(self.top)))
        elif self.header:
            filled = map(_plain, islice(filter(any, rows), MOST_TITLE_ROWS))
            header = _plain(self.top[-1])
            if next(filled, header) != header and header not in filled:  # unless it is empty
                raise InputError(
                    f"{path} does not start with the header of {self.path}. Give every file the "
                    "same header, or leave this one out with a pattern."
                )


def by_column(rows: list[list[str]], width: int) -> list[list[str]]:
    return [[row[at] if at < len(row) else "" for row in rows] for at in range(width)]


def _plain(header: list[str]) -> str:
    return "\0".join(name.strip().lower() for name in header).rstrip("\0")


def open_delimited(
    source: Source, lines: list[str], format: str | None, trained: Encoding | None
) -> Delimited:
    """`lines` are the first of the sample file."""
    label = trained.names[trained.positions("label")[0]] if trained else source.options.label
    path, (tab, *others) = sample_of(source.files), SEPARATORS
    choices = {"tsv": [tab], "csv": others}.get(format or "", [*SEPARATORS])
    separator = find_separator(lines, choices)
    rows = split_head(path, lines, separator)
    if not any(any(row[1:]) for row in rows):
        raise InputError(
            f"{path} has only one column{f' as {format}' if format else ''}. A table needs a label "
            "and features, separated by tabs, commas, semicolons, bars or :: (not by spaces). "
            "For Paddle's MultiSlot text, give its schema with --slots."
        )

    start, header = _find_start(rows, (label or "").strip().lower())
    titles = [" ".join(row).strip() for row in rows[:start] if any(row)]
    notes = [f"skipped above the table: {title[:50]!r}" for title in titles]
    body = [row for row in rows[start + header :] if any(row)]
    if not body:
        raise InputError(f"{path} has a header but no rows.")
    most_fields = max(multimode(map(len, body)))
    if header:
        names, remarks = header_names(source, rows[start], body, trained)
        notes += remarks
        most_fields = max(most_fields, len(rows[start]))
        criteo = CRITEO_FEATURES.issubset(map(str.lower, names))
    else:
        criteo = format in (None, "criteo") and _is_criteo(path, body, format)
        names = CRITEO_NAMES if criteo else [""] * most_fields
        if separator == "::" and all(_RATING.fullmatch(",".join(row)) for row in body):
            names = _RATINGS_NAMES
            notes.append(f"the columns are named as in MovieLens: {', '.join(names)}")
    if format == "criteo" and not criteo:
        raise InputError(
            f"{path} is not in Criteo's layout (a label, I1 to I13, C1 to C26). Drop --format."
        )
    is_whole = trained and not header and len(names) >= len(trained.names)
    more = [] if is_whole else source.partitions(names, trained.names if trained else None)
    return Delimited(
        source=source,
        format=format or ("criteo" if criteo else "tsv" if separator == "\t" else "csv"),
        names=names + more,
        partitions=more,
        top=rows[: start + header],
        first_rows=body,
        most_fields=max(most_fields, len(names)),
        header=header,
        separator=separator,
        decimal_mark=find_decimal_mark(body, notes) if separator == ";" else ".",
        notes=notes,
    )


def split_head(path: Path, lines: list[str], separator: str) -> list[list[str]]:
    """The rows that start on these lines, which are the file's first."""
    with closing(Splitter(path, separator)) as splitter:
        rows = splitter.rows()
        return [row for _ in lines if splitter.line <= len(lines) for row in islice(rows, 1)]


def find_separator(lines: list[str], choices: Iterable[str]) -> str:
    """The one that splits the most lines, and then splits them most evenly."""
    unquoted = re.sub(r'"[^"]*"', "", "".join(lines)).split("\n")

    def score(separator: str) -> tuple[int, int]:
        counts = [count for line in unquoted if (count := line.strip().count(separator))]
        return len(counts), max((counts.count(count) for count in set(counts)), default=0)

    return max(choices, key=score)


def find_decimal_mark(body: list[list[str]], notes: list[str]) -> str:
    """Semicolons often go with decimal commas. 1,5 proves that; 1,234 may be a thousand."""
    fields = [field for row in body for field in row if re.fullmatch(r"-?\d+[.,]\d+", field)]
    proofs = [field for field in fields if not re.fullmatch(r"-?[1-9]\d?\d?[.,]\d{3}", field)]
    if any("," in field for field in proofs):
        notes.append("numbers are read with a decimal comma")
        return ","
    return "."


def _find_start(rows: list[list[str]], label: str) -> tuple[int, bool]:
    """The table's first row, below any titles, and whether it is a header."""
    label_names = {*LABEL_NAMES, label} if label and not label.isdigit() else {*LABEL_NAMES}
    top = [(at, row) for at, row in enumerate(rows[:MOST_TITLE_ROWS]) if any(row)]
    for at, row in top:
        if _names_a_label(row, rows[at + 1 :], label_names):
            return at, True
        if sum(map(is_value, row)) > 1 or is_value(row[0]):
            break
    for at, row in enumerate(rows):
        is_title = not any(row[1:]) and not is_value("".join(row))
        if not is_title:
            return at, _is_header(row, [later for later in rows[at + 1 :] if any(later)])
    raise AssertionError("some row has a second field")


def _names_a_label(row: list[str], below: list[list[str]], label_names: set[str]) -> bool:
    """Whether a field such as `click` is the name of a label, and not one more category."""
    for column, field in enumerate(row):
        if field.lower() in label_names and sum(map(bool, row)) > 1:
            values = {other[column] for other in below if len(other) > column and other != row}
            if field not in values and len(set(map(label_class, values)) - {""}) <= 2:
                return True
    return False


def _is_header(row: list[str], below: list[list[str]]) -> bool:
    if any(map(is_value, set(row) - set(LABEL_NAMES))):
        numbered = [field for field in row if field]  # as pandas names columns that have no names
        return len(numbered) > 3 and numbered == list(map(str, range(len(numbered))))
    columns = zip(row, by_column(below, len(row)), strict=True)
    named = [(name, set(column)) for name, column in columns if name.lower() not in MISSING]
    above_numbers = any(all(map(is_number, values - {""})) and any(values) for _, values in named)
    return above_numbers or not any(name in values for name, values in named)


def header_names(
    source: Source, header: list[str], body: list[list[str]], trained: Encoding | None
) -> tuple[list[str], list[str]]:
    """A name for each column, and any note. R leaves its row names unnamed."""
    width = max(multimode(map(len, body)))
    if width != len(header) + 1 or not any(row[-1] for row in body if len(row) == width):
        return header, []
    columns, options = by_column(body, width), source.options
    are_names = len(set(columns[0])) == len(body) and not any(
        re.fullmatch(r"-?\d*[.,]\d+|", name) for name in columns[0]
    )
    # Which end lacks its name: as in training, or where only that gives the label two values.
    first = last = False
    labels = {options.label.strip().lower()} if options.label else {*LABEL_NAMES}
    if trained and trained.header:
        first, last = not trained.names[0], "" in trained.names[1:]
    elif options.label_kind in (None, "binary") and labels.isdisjoint(RATING_NAMES):
        counts = [len({*map(label_class, column)} - {""}) for column in columns]
        pairs = [counts[at : at + 2] for at, name in enumerate(header) if name.lower() in labels]
        first = bool(pairs) and all(own > 2 and shifted == 2 for own, shifted in pairs)
        last = bool(pairs) and all(own == 2 and shifted > 2 for own, shifted in pairs)
    has_id = re.fullmatch("_?id|index|row[_ .]?(id|names?)?", header[0].lower())
    if are_names and (first or not (has_id or (last and trained))):
        return ["", *header], [f"{_SHORT}: the first column is read as row names"]
    if last:
        return [*header, ""], [f"{_SHORT}: the last column is read as having none"]
    raise InputError(
        f"{sample_of(source.files)}: the header has {len(header)} names but the rows have {width} "
        "fields. Add the missing name; if the first column holds row names, call it id."
    )


def _is_criteo(path: Path, body: list[list[str]], format: str | None) -> bool:
    width = max(map(len, body))
    if not 30 <= width <= 41:
        return False
    # Each column goes by its usual field, so that a stray value is reported as one.
    letters = ""
    for column in by_column(body, width):
        fields = [field.lower() for field in column if field.lower() not in MISSING]
        ids = sum(bool(re.fullmatch("[0-9a-f]{8}", field)) for field in fields)
        letters += " " if not fields else "C" if 2 * ids > len(fields) else "I"
    if re.fullmatch("[I ]{13}C[C ]{0,25}", letters.rstrip()):
        raise InputError(
            f"{path} has no label: it is in the layout of Criteo's test file, 13 numbers and "
            "26 ids. Give a file with labels, such as Criteo's train.txt."
        )
    forced = format == "criteo" and width == len(CRITEO_NAMES)
    return forced or bool(re.fullmatch("I[I ]{13}[C ]{14,25}C", letters.rstrip()))
