"""CSV and TSV text: what its top shows of the table, and its rows, a block of lines at a time.

DuckDB splits a block in which each line is a row. It numbers no rows, and it silently misreads an
unclosed quote and a quote after two spaces. So Python's `csv` takes any block whose quotes are not
plain, and any that DuckDB refuses, and either reads it or names the broken line.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, tee
from pathlib import Path
from statistics import multimode
from tempfile import TemporaryFile
from typing import Any, NamedTuple, TextIO

import numpy as np

from psbench.data.cells import CELLS_PER_BLOCK, Cells, zero_byte
from psbench.data.fields import LABEL_NAMES, MISSING, is_number, is_value, label_class
from psbench.data.reader import Reader, ahead, database
from psbench.data.source import Source, open_text, share_read
from psbench.errors import InputError
from psbench_kernels import Array

MOST_TITLE_ROWS = 20
_BLOCK_CHARACTERS = 1 << 22
_SPACES = " \t\xa0"
# No field equals the null string, so NULL means that the row ended early.
_QUERY = """
    SELECT encode(text) AS text, short, extra <> '' AS long,
        NOT regexp_full_match(text, $empty_row) OR ($keeps_empty_rows AND separated) AS kept
    FROM (
        SELECT concat({fields}) AS text, concat('', {extra_fields}) AS extra,
            #{width} IS NULL AS short, #2 IS NOT NULL AS separated
        FROM read_csv($path, columns = $columns, sep = $separator, quote = '"', escape = '"',
            header = false, auto_detect = false, null_padding = true, nullstr = chr(10),
            max_line_size = $most_bytes, buffer_size = $most_bytes))
"""
SEPARATORS = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "bar"}
CRITEO_NAMES = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
CRITEO_FEATURES = {name.lower() for name in CRITEO_NAMES[1:]}


class _Split(NamedTuple):
    """The rows that start in a block of lines."""

    texts: Array  # bytes: a field for each column, with zero bytes between them
    lines: Array
    short: Array
    next_line: int
    error: InputError | None = None  # of the row after these, which --max-rows may not reach


@dataclass(kw_only=True)
class Delimited(Reader):
    top: list[list[str]]  # the first file's title and empty rows, and then any header
    first_rows: list[list[str]]  # below those
    most_fields: int  # more than there are columns when lines end in a separator
    keeps_empty_rows: bool = False  # those with separators: each is owed a prediction

    @cached_property
    def head(self) -> list[list[str]]:
        return by_column(self.first_rows[: self.source.options.max_rows], len(self.names))

    def read_file(self, path: Path, most_rows: int) -> Iterator[Cells]:
        width = len(self.names)
        with open_text(path) as file, ThreadPoolExecutor(2) as pool:
            for coming in ahead(self._split_blocks(path, file, pool)):
                rows = coming.result()
                if rows.error and len(rows.lines) < most_rows:
                    raise rows.error
                count, step = min(len(rows.lines), most_rows), CELLS_PER_BLOCK // width + 1
                for start in range(0, count, step):
                    part = slice(start, min(start + step, count))
                    yield Cells(
                        path=path,
                        lines=rows.lines[part],
                        width=width,
                        data=b"\0".join([*rows.texts[part], b""]),
                        share_read=share_read(file),
                        short_rows=int(rows.short[part].sum()),
                    )
                if not (most_rows := most_rows - count):
                    return

    def _split_blocks(self, path: Path, file: TextIO, pool: Executor) -> Iterator[Future[_Split]]:
        ends, line = f"{self.separator}\n", self._skip_top(path, file) + 1
        # Each quote opens a field, and is closed at that field's end, on the same line.
        plain_quotes = rf'(?:[^"]*+(?<![^{ends}])(?:"[^"\n]*+")++(?![^{ends}]))*+[^"]*+'
        while text := file.read(_BLOCK_CHARACTERS) + file.readline():
            text = text if text.endswith("\n") else text + "\n"
            plain = "\0" not in text and ('"' not in text or re.fullmatch(plain_quotes, text))
            if plain and len(self.names) > 1:  # In one column, DuckDB takes a blank line for a row.
                first, line = line, line + text.count("\n")
                yield pool.submit(self._split_with_duckdb, path, text, first, line)
            else:
                yield (split := pool.submit(self._split_with_csv, path, text, line, file))
                line = split.result().next_line

    def _skip_top(self, path: Path, file: TextIO) -> int:
        """Returns the number of lines above the rows."""
        rows = csv_rows(file, self.separator)
        if path == self.path:
            list(islice(rows, len(self.top)))
        elif self.header and _plain(self.top[-1]) not in map(_plain, islice(rows, MOST_TITLE_ROWS)):
            raise InputError(
                f"{path} does not start with the header of {self.path}. Give every file the same "
                "header, or leave this one out with a pattern."
            )
        return rows.line_num

    def _split_with_duckdb(self, path: Path, text: str, line: int, next_line: int) -> _Split:
        import duckdb

        width, fields = len(self.names), [f"#{at + 1}" for at in range(self.most_fields)]
        query = _QUERY.format(
            fields=", chr(0), ".join(fields[:width]),
            extra_fields=", ".join(fields[width:]),
            width=width,
        )
        with TemporaryFile() as block, database().cursor() as cursor:
            block.writelines([b"\n", text.encode()])  # DuckDB would drop a U+FEFF at the start.
            size_bytes = block.tell()
            block.seek(0)  # on macOS, whoever opens /dev/fd/N shares its position
            parameters = {
                "path": f"/dev/fd/{block.fileno()}",
                "columns": {f"c{at}": "VARCHAR" for at in range(self.most_fields)},
                "most_bytes": 2 * size_bytes,  # so that no line is too long
                "separator": self.separator,
                "empty_row": f"[\\x00{_SPACES}]*",
                "keeps_empty_rows": self.keeps_empty_rows,
            }
            cursor.execute("SET enable_progress_bar = false; PRAGMA disable_optimizer")
            try:
                rows = cursor.execute(query, parameters).fetchnumpy()
            except duckdb.InvalidInputException:
                rows = None
        if rows is None or rows["long"].any():
            return self._split_with_csv(path, text, line, ())
        kept, lines = rows["kept"], np.arange(line, next_line)
        if len(kept) != len(lines):  # DuckDB has skipped blank lines.
            lines = line + np.flatnonzero([*map(len, text.split("\n"))])
        return _Split(rows["text"][kept], lines[kept], rows["short"][kept], next_line)

    def _split_with_csv(self, path: Path, text: str, line: int, rest: Iterable[str]) -> _Split:
        """A quoted line break may carry the last row into the `rest` of the file."""
        width, own_lines = len(self.names), io.StringIO(text).readlines()
        to_split, to_check = tee(chain(own_lines, rest))
        rows, texts, lines, short, error = csv_rows(to_split, self.separator), [], [], [], None
        try:
            while (done := rows.line_num) < len(own_lines):
                fields = next(rows)
                written = "".join(islice(to_check, rows.line_num - done))
                if self._is_row(path, line + done, fields, written):
                    texts.append("\0".join(fields[:width] + [""] * (width - len(fields))).encode())
                    lines.append(line + done)
                    short.append(len(fields) < width)
        except csv.Error:
            error = open_quote(path, line + done)
        except InputError as refusal:
            error = refusal
        next_line = line + rows.line_num
        return _Split(np.array(texts, object), np.array(lines), np.array(short), next_line, error)

    def _is_row(self, path: Path, line: int, fields: list[str], written: str) -> bool:
        """False for a row to skip. A broken one is refused."""
        width, content = len(self.names), "".join(fields)
        if "\0" in content:
            line += written.count("\n", 0, written.index("\0"))
            raise zero_byte(f"{path}, line {line}")
        if "\n" in content:  # as meant, or a quote was left open
            list(csv_rows(io.StringIO(written), self.separator, strict=True))
        if not content.strip(_SPACES):
            has_fields = len(fields) > 1 or (width == 1 and written.strip() == '""')
            return self.keeps_empty_rows and has_fields
        if len(fields) > self.most_fields or "".join(fields[width:]).strip(_SPACES):
            raise InputError(
                f"{path}, line {line}: {len(fields)} fields, but the table has {width} columns. "
                f"Remove the extra fields, or quote any field that holds {self.separator!r}."
            )
        return True


def csv_rows(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def by_column(rows: list[list[str]], width: int) -> list[list[str]]:
    return [[row[at] if at < len(row) else "" for row in rows] for at in range(width)]


def open_quote(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: a field opens a quote and does not end with one (within "
        f"{csv.field_size_limit():,} characters). Quote the whole field, and write each quote "
        'inside it as "".'
    )


def _plain(header: list[str]) -> str:
    return "\0".join(name.strip().lower() for name in header).rstrip("\0")


def open_delimited(
    source: Source, lines: list[str], format: str | None, label: str | None
) -> Delimited:
    """`lines` are the first of the first file."""
    path = source.files[0]
    separator = find_separator(lines, {"tsv": "\t", "csv": ";,|"}.get(format or "", "\t;,|"))
    rows = split_head(path, lines, separator)
    if not any(any(row[1:]) for row in rows):
        raise InputError(
            f"{path} has only one column{f' as {format}' if format else ''}. A table needs a label "
            "and features, separated by tabs, commas, semicolons or bars (not by spaces). For "
            "Paddle's MultiSlot text, give its schema with --slots."
        )

    start, header = _find_start(rows, (label or "").strip().lower())
    titles = [" ".join(row).strip() for row in rows[:start] if any(row)]
    notes = [f"skipped above the table: {title[:50]!r}" for title in titles]
    body = [row for row in rows[start + header :] if any(row)]
    if not body:
        raise InputError(f"{path} has a header but no rows.")
    most_fields = max(multimode(map(len, body)))
    if header:
        names = header_names(path, rows[start], body, notes)
        most_fields = max(most_fields, len(rows[start]))
        criteo = CRITEO_FEATURES.issubset(map(str.lower, names))
    else:
        criteo = format in (None, "criteo") and _is_criteo(path, body, format)
        names = CRITEO_NAMES if criteo else [""] * most_fields
    if format == "criteo" and not criteo:
        raise InputError(
            f"{path} is not in Criteo's layout (a label, I1 to I13, C1 to C26). Drop --format."
        )
    return Delimited(
        source=source,
        format=format or ("criteo" if criteo else "tsv" if separator == "\t" else "csv"),
        names=names,
        top=rows[: start + header],
        first_rows=body,
        most_fields=max(most_fields, len(names)),
        header=header,
        separator=separator,
        decimal_mark=find_decimal_mark(body, notes) if separator == ";" else ".",
        notes=notes,
    )


def split_head(path: Path, lines: list[str], separator: str) -> list[list[str]]:
    rows, reader, line = [], csv_rows(lines, separator), 1
    try:
        for row in reader:
            rows.append([field.strip() for field in row])
            line = reader.line_num + 1
    except csv.Error as error:
        raise open_quote(path, line) from error
    return rows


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
    path: Path, header: list[str], body: list[list[str]], notes: list[str]
) -> list[str]:
    width = max(multimode(map(len, body)))
    if width != len(header) + 1 or not any(row[-1] for row in body if len(row) == width):
        return header
    # R leaves its row names unnamed. Any other missing name could belong anywhere.
    firsts = {row[0] for row in body}
    are_names = len(firsts) == len(body) and not any(
        re.fullmatch(r"-?\d*[.,]\d+|", n) for n in firsts
    )
    if are_names and not re.fullmatch("_?id|index|row[_ .]?(id|names?)?", header[0].lower()):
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
