"""What the readers of all formats share: a source's columns, and passes over its rows."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from psbench.data import times
from psbench.data.batch import Batch
from psbench.data.cells import OTHER, Cells, Numbers, bag_of
from psbench.data.fields import class_finder, number_of
from psbench.data.ids import Ids
from psbench.data.source import Source, partition
from psbench.data.text import HEAD_ROWS, sample_of
from psbench.errors import InputError
from psbench_kernels import Array

Item = TypeVar("Item")
Decision = tuple[str, str]  # a column's role (see docs/data.md), and why

_UNORDERED = ("libffm", "slot:id", "id:slot")  # Their slots have names, but no order.


class DenseError(InputError):
    """A row does not fit the dense features."""


@dataclass(frozen=True)
class Inputs:
    """The columns that a batch is made from."""

    dense: dict[int, int]  # with the number of features in each
    slots: list[int]
    ids: Ids
    times: Sequence[int]
    date_orders: Sequence[str]
    weight: int | None = None
    group: int | None = None
    label: int | None = None
    classes: Sequence[str] = ()  # of the label; none if it is a number


@dataclass(kw_only=True)
class Reader(ABC):
    source: Source
    format: str
    names: list[str]  # one a column; empty where the file gives none
    partitions: Sequence[str] = ()  # the last names, whose values are in the folders' names
    header: bool = True
    separator: str = ""  # of delimited text
    decimal_mark: str = "."
    declared: dict[int, Decision] = field(default_factory=dict)  # by a type or a schema
    notes: list[str] = field(default_factory=list)
    has_respelled: bool = False

    @abstractmethod
    def read_file(self, path: Path, most_rows: int) -> Iterator[Cells]:
        """The first rows of one of the files, in blocks that are not empty."""

    @cached_property
    def path(self) -> Path:
        return sample_of(self.source.files)

    def from_folders(self, path: Path) -> bytes:
        """The values that end each row of this file, as `Cells` holds them."""
        values = partition(path)
        return "".join(values.get(name, "") + "\0" for name in self.partitions).encode()

    @cached_property
    def head(self) -> list[list[str]]:
        """The first rows' trimmed fields, column by column."""
        rows = min(HEAD_ROWS, self.source.options.max_rows or HEAD_ROWS)
        for path in (self.path, *self.source.files):
            for cells in self.read_file(path, rows):
                return [cells.first_texts(column) for column in range(cells.width)]
        raise InputError(f"{self.path} has no rows.")

    def describe(self, column: int) -> str:
        name = self.names[column]
        if self.format in _UNORDERED:
            return f"slot {name!r}"
        return f"column {column + 1}" + (f" ({name!r})" if name else "")

    def columns_called(self, given: str) -> list[int]:
        """By number from 1, or by name in any letter case."""
        given = given.strip()
        numbered = self.format not in _UNORDERED
        if numbered and given.isdecimal() and 0 < int(given) <= len(self.names):
            return [int(given) - 1]
        if self.names.count(given) == 1 and given:
            return [self.names.index(given)]
        return [at for at, name in enumerate(self.names) if name and name.lower() == given.lower()]

    def blocks(self, doing: str) -> Iterator[Cells]:
        """One pass over the files, up to --max-rows."""
        files, limit, rows = self.source.files, self.source.options.max_rows or sys.maxsize, 0
        for number, path in enumerate(files):
            for cells in ahead(self.read_file(path, limit - rows)):
                rows += len(cells)
                yield cells
                share = (number + cells.share_read) / len(files)
                self.source.progress(doing, max(share, rows / limit))
            if rows == limit:
                return

    def find(self, column: int, wanted: Callable[[str], bool]) -> tuple[str, str]:
        """Where the first such value is, and its text. It takes a pass: for messages only."""
        for cells in self.blocks("finding the row"):
            values, bags = cells.select([column])
            hits = np.flatnonzero(values.map(wanted))[:1]
            found = [(bag_of(bags, hit), values[hits].texts()[0]) for hit in hits]
            if wanted(""):
                found += [(int(row), "") for row in np.flatnonzero(np.diff(bags) == 0)[:1]]
            if found:
                row, text = min(found)
                return cells.where(row), text
        return str(self.path), ""

    def batch(self, cells: Cells, inputs: Inputs) -> Batch:
        """It lets bad labels and words in dense columns pass: the caller must refuse those."""
        labels = np.zeros(len(cells), np.float32)
        if inputs.label is not None and inputs.classes:
            values, bags = cells.select([inputs.label])
            labels[np.diff(bags) > 0] = values.map(class_finder(inputs.classes))
        elif inputs.label is not None:
            labels = self._dense(cells, [inputs.label], np.ones(1, int)).ravel()
        keys, bags, respelled = inputs.ids.keys(*cells.select(inputs.slots), self.decimal_mark)
        self.has_respelled |= respelled > 0
        dense = self._dense(cells, list(inputs.dense), np.array([*inputs.dense.values()], int))
        return Batch(
            labels=labels,
            dense=np.hstack((dense, self._times(cells, inputs))) if inputs.times else dense,
            keys=keys,
            slots=len(inputs.slots),
            offsets=bags,
            values=cells.weights_of(inputs.slots),
            weights=None if inputs.weight is None else self._weights(cells, inputs.weight),
            groups=None if inputs.group is None else _first_keys(cells, inputs.group),
        )

    def numbers(self, cells: Cells, columns: list[int]) -> Numbers:
        """With the rare spellings that the fast parser leaves, and NaN for what is no number."""
        parsed = cells.numbers(columns, self.decimal_mark)
        others = np.flatnonzero(parsed.forms == OTHER)
        parsed.numbers[others] = parsed.values[others].map(number_of)
        return parsed

    def _times(self, cells: Cells, inputs: Inputs) -> Array:
        columns, orders = inputs.times, inputs.date_orders
        values, bags = cells.select(columns)
        seconds, filled = np.full(len(bags) - 1, np.nan), np.flatnonzero(np.diff(bags))
        seconds[filled] = times.all_seconds(values[bags[filled]], self.decimal_mark, orders)
        if len(broken := np.flatnonzero(np.isinf(seconds))):
            (row, at), [text] = divmod(broken[0], len(columns)), values[bags[broken[:1]]].texts()
            raise DenseError(
                f"{cells.where(row)}: {self.describe(columns[at])} is a time, but holds "
                f"{text!r}{times.problem_with(text, orders)}. Write it as 2024-01-31 12:00:00 or "
                "as a Unix time, or leave the field empty. To train on such texts as categories, "
                "name the column in --categorical."
            )
        return times.features(seconds.reshape(len(cells), len(columns)))

    def _weights(self, cells: Cells, column: int) -> Array:
        weights = self._dense(cells, [column], np.ones(1, int)).ravel()
        if self.format in ("libsvm", "libffm"):  # where a label may stand alone
            weights[np.isnan(weights)] = 1
        if len(broken := np.flatnonzero(~(weights >= 0))):
            raise DenseError(
                f"{cells.where(broken[0])}: the weight, {self.describe(column)}, is "
                f"{cells.first_texts(column)[broken[0]]!r}. Give each row a number from 0."
            )
        return weights

    def _dense(self, cells: Cells, columns: list[int], widths: Array) -> Array:
        """Raw values, and NaN where missing."""
        values, bags, numbers, _ = self.numbers(cells, columns)
        if len(too_large := np.flatnonzero(np.abs(numbers) > np.finfo(np.float32).max)):
            row, at = divmod(bag_of(bags, too_large[0]), len(columns))
            raise DenseError(
                f"{cells.where(row)}: {self.describe(columns[at])} holds "
                f"{values[too_large].texts()[0]}, which is too large for a 32-bit float. Rescale "
                "the column, or leave the field empty."
            )
        sizes = np.diff(bags).reshape(len(cells), len(columns))
        if (uneven := (sizes > 0) & (sizes != widths)).any():
            row, at = np.argwhere(uneven)[0]
            raise DenseError(
                f"{cells.where(row)}: {self.describe(columns[at])} is dense and holds "
                f"{sizes[row, at]} values, where other rows hold {widths[at]}. Give every row "
                "all of them or none."
            )
        dense = np.full((len(cells), widths.sum()), np.nan, np.float32)
        dense[np.repeat(sizes > 0, widths, axis=1)] = numbers
        return dense


def _first_keys(cells: Cells, column: int) -> Array:
    """A key for each row, which is 0 where the cell is empty."""
    values, bags = cells.select([column])
    keys, filled = np.zeros(len(cells), np.uint64), np.flatnonzero(np.diff(bags))
    keys[filled] = values[bags[filled]].keys()
    return keys


def ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, each made in a thread while the caller works on the one before."""
    # The first is not overlapped: both stages compile on it, which two threads may not do at once.
    yield from islice(items, 1)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
