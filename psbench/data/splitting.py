"""Cutting delimited text into rows and fields, as Python's `csv` does, but for stray quotes.

Many files are never quoted, and a quote that happens to start a field would swallow their rows. So
a row is in doubt if its quotes span lines or leave it short, and the lines around it decide.
"""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from psbench.data.cells import CELLS_PER_BLOCK, Cells, trimmed
from psbench.data.fields import is_value
from psbench.data.text import LONGEST_ROW, blocks
from psbench.errors import InputError
from psbench_kernels import Array
from psbench_kernels.cpu.jit import inlined, kernel

MOST_COLUMNS = 100_000
STRAY, SPANNING = "stray quotes are read as text", "quoted fields hold line breaks"
_QUOTE, _NEWLINE, _SPACE = b'"\n '
_CONTEXT_BYTES, _CONTEXT_LINES, _LINE = 1 << 16, 20, re.compile(rb".+")
_DONE, _TOO_MANY, _CLOSED, _BROKEN, _OPEN = range(5)  # why the kernel stops; the last are doubts
_UNJUDGED, _QUOTING, _TEXT = range(3)  # the quotes of the row that it starts at
_unsigned = np.uint64  # as an index, it spares Numba's check for a negative one


class Shape(NamedTuple):
    width: int = 0  # Rows are padded or cut to it. With 0, all stay as they are, empty ones too.
    most_fields: int = MOST_COLUMNS  # more than the width where lines end in a separator
    keeps_empty_rows: bool = False  # those with separators


class Splitter:
    def __init__(self, path: Path, separator: str) -> None:
        self.line = 1  # of the next row
        self.first_lines: dict[str, int] = {}  # with STRAY or SPANNING quotes
        self._path, self._separator = path, separator
        self._text, self._at, self._share_read = b"", 0, 0.0
        self._blocks = blocks(path, lambda: self.line + self._text.count(b"\n", self._at))

    def close(self) -> None:
        self._blocks.close()

    def rows(self) -> Iterator[list[str]]:
        """One at a time, for the top of a file. It refuses no quote."""
        while cells := self.cells(Shape(), 1):
            fields = [field.strip() for field in cells.data[:-1].decode().split("\0")]
            yield fields if fields != [""] else []

    def cells(self, shape: Shape, most_rows: int, more: bytes = b"") -> Cells | None:
        """Some of the next rows, or None at the end. Each also gets the zero-ended `more`."""
        width, mark = shape.width + more.count(0), self._separator.encode()
        most_rows = min(most_rows, CELLS_PER_BLOCK // max(width, 1) + 1)
        rows = np.empty((most_rows, 2), np.int64)  # each one's line, and whether it is short
        ends = np.empty(most_rows * width + shape.most_fields + 2, np.int64)
        count = 0
        while not count:
            if self._at == len(self._text) and not self._read_on():
                return None
            text, verdict = np.frombuffer(self._text, np.uint8), _UNJUDGED
            data = np.empty(len(text) - self._at + most_rows * (width + len(more)), np.uint8)
            fixed = text, mark[0], len(mark), *shape, np.frombuffer(more, np.uint8)
            place = np.array([self._at, self.line, 0, 0])  # and the rows and fields so far
            while True:
                why, end, fields = _split(*fixed, verdict, place, data, ends, rows)
                self._at, self.line, count, filled = place.tolist()
                near_the_end = why >= _CLOSED and end + _CONTEXT_BYTES > len(text)
                if why == _DONE or (near_the_end and self._read_on()):
                    break
                if why == _TOO_MANY:
                    raise self._too_many(shape, fields)
                verdict = self._judge(shape, why, end)
        return Cells(
            path=self._path,
            lines=rows[:count, 0],
            width=width,
            data=data[: ends[filled - 1] + 1].tobytes(),
            known_ends=ends[:filled],
            share_read=self._share_read,
            short_rows=int(rows[:count, 1].sum()),
        )

    def _read_on(self) -> bool:
        """It doubles the text that is left, so that a long quoted field takes linear time."""
        left = len(self._text) - self._at
        if left > LONGEST_ROW:
            return False
        while len(self._text) - self._at <= 2 * left and (block := next(self._blocks, None)):
            self._text, self._at = self._text[self._at :] + block[0].encode(), 0
            self._share_read = block[1]
        return len(self._text) - self._at > left

    def _judge(self, shape: Shape, why: int, end: int) -> int:
        """Whether the next row's quotes are text: its lines must look like rows without them."""
        spans_lines = self._text.find(b"\n", self._at) + 1 < end
        own = self._plain_rows(self._at, end if why == _CLOSED else len(self._text))
        widths = range(shape.width, shape.most_fields + 1) if shape.width else [len(own[0])]
        full = [row for row in own if len(row) in widths]
        in_prose = self._separator in ",;|"  # so a quoted field may well hold it
        if why != _CLOSED:  # One line alone may be the end of a file that was cut off.
            are_text = own[:2] == full[:2] and len(full) > in_prose
        else:
            least = 4 if in_prose or self._text.count(b'"', self._at, end) > 2 else 1
            are_text = len(full) >= max(least, len(own) // 2 + 1)
            are_text = are_text and _alike(full, self._plain_rows(end, end + _CONTEXT_BYTES))
        if not are_text and (why == _OPEN or (why == _BROKEN and spans_lines)):
            if not shape.width:
                return _TEXT
            raise InputError(
                f"{self._path}, line {self.line}: a field opens a quote and does not end with "
                'one. Quote the whole field, and write each quote inside it as "".'
            )
        if are_text or spans_lines:
            self.first_lines.setdefault(STRAY if are_text else SPANNING, self.line)
        return _TEXT if are_text else _QUOTING

    def _plain_rows(self, start: int, end: int) -> list[list[str]]:
        lines = islice(_LINE.finditer(self._text, start, end), _CONTEXT_LINES)
        texts = (line[0].decode(errors="ignore") for line in lines)  # the last may be cut
        return [text.split(self._separator, MOST_COLUMNS) for text in texts]

    def _too_many(self, shape: Shape, fields: int) -> InputError:
        if not shape.width:
            return InputError(
                f"{self._path}, line {self.line}: {fields:,} fields, but a table may have "
                f"{MOST_COLUMNS:,} columns at most. Give each row a line of its own."
            )
        return InputError(
            f"{self._path}, line {self.line}: {fields} fields, but the table has {shape.width} "
            f"columns. Remove the extra fields, or quote any field that holds {self._separator!r}."
        )


def _alike(rows: list[list[str]], below: list[list[str]]) -> bool:
    """Whether in some column, all rows after the first hold numbers, or what true rows hold."""
    for at, (first, *rest) in enumerate(zip(*rows, strict=False)):
        known = first, *(row[at] for row in below if len(row) > at)
        usual = {text for text in known if text.strip() and '"' not in text}
        if usual.issuperset(rest) or all(is_value(text.strip()) for text in (first, *rest)):
            return True
    return False


@kernel
def _split(
    text: Array,
    mark: int,
    mark_length: int,
    width: int,
    most_fields: int,
    keeps_empty_rows: bool,
    more: Array,
    verdict: int,
    place: Array,
    data: Array,
    ends: Array,
    rows: Array,
) -> tuple[int, int, int]:
    """Append rows to `data`, and move the `place` past them. The separator is `mark`, repeated.

    Returns why it stopped, and of a row that made it stop, its end and its number of fields.
    """
    at, line, count, first = place
    while at < len(text) and count < len(rows):
        start = size = ends[first - 1] + 1 if first else 0
        fields, breaks, quoted, why = 0, 0, False, _CLOSED
        while not fields or text[_unsigned(at - 1)] != _NEWLINE:
            while text[_unsigned(at)] == _SPACE:
                at += 1
            closed = -1
            if text[_unsigned(at)] == _QUOTE and verdict != _TEXT:
                at += 1
                while at < len(text) and (text[at] != _QUOTE or text[at + 1] == _QUOTE):
                    data[_unsigned(size)], breaks = text[at], breaks + (text[at] == _NEWLINE)
                    at, size = at + 1 + (text[at] == _QUOTE), size + 1
                if at == len(text):
                    return _OPEN, at, fields
                at, closed, quoted = at + 1, size, True
            while True:
                byte = text[_unsigned(at)]
                if byte == _NEWLINE or (byte == mark and text[at + mark_length - 1] == mark):
                    break
                data[_unsigned(size)], at, size = byte, at + 1, size + 1
            if closed >= 0 and not _is_blank(data, closed, size):
                why = _BROKEN
            data[_unsigned(size)], ends[_unsigned(first + min(fields, most_fields))] = 0, size
            at, size, fields = at + (mark_length if byte == mark else 1), size + 1, fields + 1
        if quoted and verdict == _UNJUDGED and (breaks or fields < width):
            return why, at, fields

        filled = min(fields, most_fields)  # the fields up to the last that holds something
        while filled and _is_blank(
            data, ends[first + filled - 2] + 1 if filled > 1 else start, ends[first + filled - 1]
        ):
            filled -= 1
        if fields > most_fields:  # Their ends are not kept.
            for position in range(start, size):
                filled += data[position] > _SPACE
        if (fields > most_fields and (filled or not width)) or filled > width > 0:
            return _TOO_MANY, at, fields
        if filled or not width or (keeps_empty_rows and (fields > 1 or (quoted and width == 1))):
            rows[count, 0], rows[count, 1] = line, fields < width
            count, first = count + 1, first + min(fields, width or fields)
            size = ends[first - 1] + 1
            for extra in range(min(fields - width, 0), len(more)):  # the padding comes first
                data[size], ends[first] = more[extra] if extra >= 0 else 0, size
                first, size = first + (data[size] == 0), size + 1
        line, verdict = line + 1 + breaks, _UNJUDGED
        place[0], place[1], place[2], place[3] = at, line, count, first
    return _DONE, at, 0


@inlined
def _is_blank(text: Array, start: int, end: int) -> bool:
    start, end = trimmed(text, start, end)
    return start == end
