"""What a source's columns are, whatever its format, and passes over its rows."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from psbench.data.ahead import ahead
from psbench.data.cells import Cells, bag_of
from psbench.data.source import Source

Role = Literal["label", "dense", "categorical", "ignored"]
Decision = tuple[Role, str]  # with its reason

HEAD_ROWS = 1000
# Their slots have names, but no order.
_UNORDERED = ("libffm", "slot:id", "id:slot")


@dataclass(frozen=True, kw_only=True)
class Layout:
    source: Source
    format: str
    names: list[str]  # one a column; empty where the file gives none
    head: list[list[str]]  # the first rows' trimmed fields, column by column
    read_file: Callable[[Path, int], Iterator[Cells]]  # at most so many rows of one of the files
    header: bool = True
    separator: str = ""  # of delimited text
    decimal_mark: str = "."
    declared: dict[int, Decision] = field(default_factory=dict)  # by a type or a schema
    notes: list[str] = field(default_factory=list)

    @property
    def path(self) -> Path:
        return self.source.files[0]

    def describe(self, column: int) -> str:
        name = self.names[column]
        if self.format in _UNORDERED:
            return f"slot {name!r}"
        return f"column {column + 1}" + (f" ({name!r})" if name else "")

    def columns_called(self, given: str) -> list[int]:
        """By number from 1, or by name in any letter case."""
        given = given.strip()
        if (
            self.format not in _UNORDERED
            and given.isdecimal()
            and 0 < int(given) <= len(self.names)
        ):
            return [int(given) - 1]
        if self.names.count(given) == 1 and given:
            return [self.names.index(given)]
        return [at for at, name in enumerate(self.names) if name and name.lower() == given.lower()]

    def blocks(self, doing: str) -> Iterator[Cells]:
        return read_blocks(self.source, self.read_file, doing)

    def find(self, column: int, wanted: Callable[[str], bool]) -> tuple[str, str]:
        """Where the first such value is, and its text. It takes a pass: for messages only."""
        for cells in self.blocks("finding the row"):
            places, bags = cells.select([column])
            texts, which = cells.distinct(places)
            hits = np.flatnonzero(np.array([*map(wanted, texts)], bool)[which])
            found = [(bag_of(bags, hit), texts[which[hit]]) for hit in hits[:1]]
            if wanted(""):
                found += [(int(row), "") for row in np.flatnonzero(np.diff(bags) == 0)[:1]]
            if found:
                row, text = min(found)
                return cells.where(row), text
        return str(self.path), ""


def read_blocks(
    source: Source, read_file: Callable[[Path, int], Iterator[Cells]], doing: str
) -> Iterator[Cells]:
    """One pass over the files, up to --max-rows."""
    limit, rows = source.options.max_rows or sys.maxsize, 0
    for number, path in enumerate(source.files):
        for cells in ahead(read_file(path, limit - rows)):
            rows += len(cells)
            yield cells
            share = (number + cells.share_read) / len(source.files)
            source.progress(doing, max(share, rows / limit))
        if rows == limit:
            return
