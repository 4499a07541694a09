"""What the top of a text table shows: its separator, its header and whether it is Criteo's."""

import csv
import gzip
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import TextIO

from psbench.data.fields import LABEL_NAMES, MISSING, is_number, is_value, label_class
from psbench.errors import InputError

SEPARATORS = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "bar"}
CRITEO_NAMES = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]

_HEAD_LINES = 1000
MOST_TITLE_ROWS = 20
_READABLE = "psbench reads CSV and TSV text, plain or gzipped: save the table as one of those"
_OTHER_FORMATS = {
    "a Parquet file": rb"PAR1",
    "a zip archive or a spreadsheet": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "compressed with bzip2, xz or zstd": rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd",
    "a tar archive": rb"(?s:.{257})ustar[\0 ]",
    "JSON": rb'[\[\s]*\{\s*"',
}
_SPARSE_LINE = re.compile(r"[^\s,;|]+(\s+[\w.-]+(:[\w.+-]+){1,2})*\s*(#.*\s*)?")


@dataclass(frozen=True, kw_only=True)
class Layout:
    path: Path
    format: str
    separator: str
    decimal_mark: str
    header: bool
    names: list[str]  # one a column; empty where the file gives none
    most_fields: int  # more than the columns when lines end in a separator
    skipped_rows: int  # title, empty and header rows
    head: list[list[str]]  # the first rows' trimmed fields, column by column
    notes: list[str]
    keeps_empty_rows: bool = False  # those with separators: each is owed a prediction

    def describe(self, column: int) -> str:
        name = self.names[column]
        return f"column {column + 1}" + (f" ({name!r})" if name else "")

    def find(self, wanted: Callable[[list[str]], bool]) -> tuple[str, list[str]]:
        """Where the first such row is, and its fields. Slow: for messages only."""
        with open_text(self.path) as file:
            reader = csv.reader(file, delimiter=self.separator, skipinitialspace=True)
            for row in trimmed(islice(reader, self.skipped_rows, None)):
                padded = row + [""] * (len(self.names) - len(row))
                if any(row) and wanted(padded):
                    return f"{self.path}, line {reader.line_num}", padded
        return str(self.path), [""] * len(self.names)

    def check_quotes(self) -> None:
        """Refuse a quote that is never closed, and so would swallow the rows after it."""
        with open_text(self.path) as file:
            reader = csv.reader(file, delimiter=self.separator, skipinitialspace=True, strict=True)
            line = 1
            try:
                for _ in reader:
                    line = reader.line_num + 1
            except csv.Error as error:
                raise InputError(
                    f"{self.path}, line {line}: a field opens a quote and does not end with one. "
                    'Quote the whole field, and write each quote inside it as "".'
                ) from error


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        opener = gzip.open if is_gzip(path) else open
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from error
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def read_layout(path: Path, format: str | None, label: str | None) -> Layout:
    lines = read_head(path, format)
    separator = find_separator(lines, {"tsv": "\t", "csv": ";,|"}.get(format or "", "\t;,|"))
    rows = list(trimmed(csv.reader(lines, delimiter=separator, skipinitialspace=True)))
    if not any(any(row[1:]) for row in rows):
        raise InputError(
            f"{path} has only one column{f' as {format}' if format else ''}. A table needs a label "
            "and features, separated by tabs, commas, semicolons or bars (not by spaces)."
        )

    start, header = _find_start(rows, (label.strip().lower(),) if label else ())
    titles = [" ".join(row).strip() for row in rows[:start] if any(row)]
    notes = [f"skipped above the table: {title[:50]!r}" for title in titles]
    body = [row for row in rows[start + header :] if any(row)]
    if not body:
        raise InputError(f"{path} has a header but no rows.")
    most_fields = max(multimode(map(len, body)))
    if header:
        names = header_names(path, rows[start], body, notes)
        most_fields = max(most_fields, len(rows[start]))
        criteo = {name.lower() for name in CRITEO_NAMES[1:]} <= {name.lower() for name in names}
    else:
        criteo = format in (None, "criteo") and _is_criteo(path, body, format)
        names = CRITEO_NAMES if criteo else [""] * most_fields
    if format == "criteo" and not criteo:
        raise InputError(
            f"{path} is not in Criteo's layout (a label, I1 to I13, C1 to C26). Drop --format."
        )

    decimal_mark = find_decimal_mark(body, notes) if separator == ";" else "."
    return Layout(
        path=path,
        format=format or ("criteo" if criteo else "tsv" if separator == "\t" else "csv"),
        separator=separator,
        decimal_mark=decimal_mark,
        header=header,
        names=names,
        most_fields=max(most_fields, len(names)),
        skipped_rows=start + header,
        head=by_column(body, len(names)),
        notes=notes,
    )


def read_head(path: Path, format: str | None) -> list[str]:
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    if not path.is_file():
        raise InputError(f"{path} is a folder or a pipe. Give one CSV or TSV file.")
    with open_text(path) as file:
        magic = file.buffer.read(512)
        for name, pattern in _OTHER_FORMATS.items():
            if re.match(pattern, magic):
                raise InputError(f"{path} is {name}. {_READABLE}.")
        file.seek(0)
        lines = list(islice(file, _HEAD_LINES))
    filled = [line.strip() for line in lines if line.strip()]
    if not filled:
        raise InputError(f"{path} is empty.")
    if format is None and ":" in "".join(filled) and all(map(_SPARSE_LINE.fullmatch, filled)):
        raise InputError(f"{path} holds index:value pairs (LIBSVM, libffm, Paddle). {_READABLE}.")
    return lines


def find_separator(lines: list[str], choices: str) -> str:
    """The one that splits the most lines, and then splits them most evenly."""

    def score(separator: str) -> tuple[int, int]:
        unquoted = re.sub(r'"[^"]*"', "", "".join(lines)).split("\n")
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
    if fields and not proofs:
        notes.append(f"{fields[0]} is read as a decimal: remove the points if they mark thousands")
    return "."


def _find_start(rows: list[list[str]], given: tuple[str, ...]) -> tuple[int, bool]:
    """The table's first row, below any titles, and whether it is a header."""
    label_names = {*LABEL_NAMES, *(name for name in given if not name.isdigit())}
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
    path: Path, header: list[str], body: list[list[str]], notes: list[str]
) -> list[str]:
    width = max(multimode(map(len, body)))
    if width != len(header) + 1 or not any(row[-1] for row in body if len(row) == width):
        return header
    # R leaves its row names unnamed. Any other missing name could belong anywhere.
    numbers = [int(row[0]) for row in body if row[0].isdecimal()]
    counts_up = len(numbers) == len(body) and numbers == sorted(set(numbers))
    if counts_up and not re.search("id|index|row", header[0].lower()):
        notes.append("the header is one name short: the first column is read as row names")
        return ["", *header]
    raise InputError(
        f"{path}: the header has {len(header)} names but the rows have {width} fields. Add the "
        "missing name; if the first column holds row names, call it id."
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


def trimmed(rows: Iterable[list[str]]) -> Iterator[list[str]]:
    return ([field.strip() for field in row] for row in rows)


def by_column(rows: list[list[str]], width: int) -> list[list[str]]:
    return [[row[at] if at < len(row) else "" for row in rows] for at in range(width)]
