"""Reading CSV and TSV text into cells."""

import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from psbench.data import loops
from psbench.data.cells import Cells, zero_byte
from psbench.data.source import open_text, share_read
from psbench.errors import InputError
from psbench_kernels import Array

MOST_TITLE_ROWS = 20
_BLOCK_CHARACTERS = 1 << 20
_FIELD_END, _ROW_END = b"\0", b"\xff"  # once quotes are gone: no field holds these


@dataclass(frozen=True, kw_only=True)
class Splitter:
    first_file: Path
    separator: str
    header: list[str] | None  # as the first file has it
    skipped_rows: int  # of the first file: title, empty and header rows
    width: int
    most_fields: int  # more than the width when lines end in a separator
    keeps_empty_rows: bool = False  # those with separators: each is owed a prediction

    def read(self, path: Path, most_rows: int) -> Iterator[Cells]:
        with open_text(path) as file:
            line = self._skip_top(path, file) + 1
            while most_rows and (text := file.read(_BLOCK_CHARACTERS) + file.readline()):
                text = text if text.endswith("\n") else text + "\n"
                if (zero := text.find("\0")) >= 0:
                    line += text.count("\n", 0, zero)
                    raise zero_byte(f"{path}, line {line}")
                if '"' in text:
                    data, lines = self._unquoted(path, text, file, line, most_rows)
                    marks = _FIELD_END + _ROW_END
                else:  # A line is a row, and each separator ends a field.
                    data = text.encode()
                    count = np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))
                    lines = line + np.arange(count + 1)
                    marks = self.separator.encode() + b"\n"
                cells = self._cells(path, data, marks, lines[:-1], most_rows, share_read(file))
                line, most_rows = int(lines[-1]), most_rows - len(cells)
                if len(cells):
                    yield cells

    def _skip_top(self, path: Path, file: TextIO) -> int:
        """Returns the number of lines above the rows."""
        reader = rows_of(file, self.separator)
        if path == self.first_file:
            list(islice(reader, self.skipped_rows))
        elif self.header and _plain(self.header) not in map(
            _plain, islice(reader, MOST_TITLE_ROWS)
        ):
            raise InputError(
                f"{path} does not start with the header of {self.first_file}. Give every file the "
                "same header, or leave this one out with a pattern."
            )
        return reader.line_num

    def _unquoted(
        self, path: Path, text: str, file: TextIO, line: int, most_rows: int
    ) -> tuple[bytes, Array]:
        """The rows that start in `text`, and the line of each and of the next."""
        lines = io.StringIO(text).readlines()
        own_lines = len(lines)

        def lines_and_more() -> Iterator[str]:
            yield from lines[:own_lines]
            for more in file:  # A quoted line break may carry the last row past the block.
                lines.append(more)
                yield more

        reader, rows, firsts = rows_of(lines_and_more(), self.separator), [], [0]
        try:
            while firsts[-1] < own_lines and most_rows:
                fields = next(reader)
                row = "\0".join(fields)
                if "\n" in row:  # as meant, or a quote was left open
                    list(rows_of(lines[firsts[-1] : reader.line_num], self.separator, strict=True))
                # A row of one empty field gets a second, to tell it from a blank line.
                rows.append(row.encode() or _FIELD_END * (self.width == 1 and fields == [""]))
                firsts.append(reader.line_num)
                most_rows -= bool(row.strip(" \t\xa0\0"))
        except csv.Error as error:
            raise open_quote(path, line + firsts[-1]) from error
        return _ROW_END.join([*rows, b""]), line + np.array(firsts)

    def _cells(
        self, path: Path, data: bytes, marks: bytes, lines: Array, most_rows: int, share: float
    ) -> Cells:
        text = np.frombuffer(data, np.uint8)
        starts, ends = np.zeros((2, len(lines), self.width), np.int64)
        counts, filled = np.zeros((2, len(lines)), np.int64)
        breaks = np.flatnonzero((text == marks[0]) | (text == marks[1]))
        loops.split(text, breaks, marks[1], starts, ends, counts, filled)
        rows = np.flatnonzero((filled > 0) | (self.keeps_empty_rows & (counts > 1)))[:most_rows]
        long = (filled > self.width) | ((counts > self.most_fields) & (filled > 0))
        for row in rows[long[rows]][:1]:
            raise InputError(
                f"{path}, line {lines[row]}: {counts[row]} fields, but the table has {self.width} "
                f"columns. Remove the extra fields, or quote any field that holds "
                f"{self.separator!r}."
            )
        if len(rows) < len(lines):
            starts, ends = starts[rows], ends[rows]
        return Cells(
            path=path,
            lines=lines[rows],
            width=self.width,
            text=text,
            starts=starts.ravel(),
            ends=ends.ravel(),
            offsets=_counting(starts.size.bit_length())[: starts.size + 1],
            share_read=share,
            short_rows=int((counts[rows] < self.width).sum()),
        )


def rows_of(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def open_quote(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: a field opens a quote and does not end with one (within "
        f"{csv.field_size_limit():,} characters). Quote the whole field, and write each quote "
        'inside it as "".'
    )


@cache
def _counting(bits: int) -> Array:
    """0, 1, 2 and so on, made once for all blocks."""
    return np.arange(1 << bits)


def _plain(header: list[str]) -> str:
    return "\0".join(name.strip().lower() for name in header).rstrip("\0")
