"""What the top of a text table shows: its separator, its header and whether it is Criteo's."""

import csv
import re
from pathlib import Path
from statistics import multimode

from psbench.data.delimited import MOST_TITLE_ROWS, Delimited, by_column, csv_rows, open_quote
from psbench.data.fields import LABEL_NAMES, MISSING, is_number, is_value, label_class
from psbench.data.source import Source
from psbench.errors import InputError

SEPARATORS = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "bar"}
CRITEO_NAMES = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]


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
        criteo = {name.lower() for name in CRITEO_NAMES[1:]} <= {name.lower() for name in names}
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
