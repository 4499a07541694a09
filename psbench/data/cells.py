"""A block of rows as text. Every format is read into these, so that one set of rules serves all."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from psbench.data import loops
from psbench.errors import InputError
from psbench_kernels import Array


@dataclass(frozen=True, kw_only=True)
class Cells:
    """Cell `row * width + column` holds the values at `offsets[cell]` up to `offsets[cell + 1]`."""

    path: Path
    lines: Array  # of each row in its file, from 1
    width: int
    text: Array  # uint8, UTF-8
    starts: Array  # of each value in the text
    ends: Array
    offsets: Array
    share_read: float  # of the file, with this block
    weights: Array | None = None  # of each value
    short_rows: int = 0
    unit: str = "line"

    @classmethod
    def of(
        cls,
        path: Path,
        lines: Array,
        width: int,
        *,
        data: bytes,
        owners: Array,
        share_read: float,
        weights: Array | None = None,
        unit: str = "line",
    ) -> "Cells":
        """From values that each end in a zero byte, and the number of the cell that owns each."""
        text = np.frombuffer(data, np.uint8)
        ends = np.flatnonzero(text == 0)
        order = np.argsort(owners, kind="stable")
        sizes = np.bincount(owners, minlength=len(lines) * width)
        return cls(
            path=path,
            lines=lines,
            width=width,
            text=text,
            starts=np.concatenate(([0], ends + 1))[order],
            ends=ends[order],
            offsets=np.concatenate(([0], np.cumsum(sizes))),
            share_read=share_read,
            weights=None if weights is None else weights[order],
            unit=unit,
        )

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.lines[row]}"

    def select(self, columns: Sequence[int]) -> tuple[Array, Array]:
        """The places of these columns' values, and the offsets of a bag for each row and column."""
        places = np.empty(len(self.starts), np.int64)
        bags = np.empty(len(self) * len(columns) + 1, np.int64)
        wanted = np.array(columns, np.int64)
        loops.select(self.starts, self.ends, self.offsets, self.width, wanted, places, bags)
        return places[: bags[-1]], bags

    def keys(self, places: Array, bags: Array, slots: int) -> Array:
        keys = np.empty(len(places), np.uint64)
        loops.hash_bags(self.text, self.starts, self.ends, places, bags, slots, keys)
        return keys

    def plain_numbers(self, places: Array, decimal_mark: str) -> tuple[Array, Array]:
        """Each value as a number, and its form. One of form OTHER is not read."""
        numbers, forms = np.empty(len(places)), np.empty(len(places), np.uint8)
        loops.parse(self.text, self.starts, self.ends, places, ord(decimal_mark), numbers, forms)
        return numbers, forms

    def distinct(self, places: Array) -> tuple[list[str], Array]:
        """The texts at these places, once each, and which of them each place has."""
        keys = self.keys(places, np.array([0, len(places)]), 1)
        _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
        return self.texts(places[firsts]), which

    def texts(self, places: Array) -> list[str]:
        spans = zip(self.starts[places].tolist(), self.ends[places].tolist(), strict=True)
        data = self.text.data
        return [str(data[start:end], "utf-8") for start, end in spans]

    def head(self, rows: int) -> list[list[str]]:
        """For each column, the first value of each of the first rows, or an empty text."""
        columns = []
        for column in range(self.width):
            places, bags = self.select([column])
            filled = np.diff(bags[: rows + 1]) > 0
            firsts = iter(self.texts(places[bags[: len(filled)][filled]]))
            columns.append([next(firsts) if has_one else "" for has_one in filled])
        return columns


def bag_of(bags: Array, value: int) -> int:
    return int(np.searchsorted(bags, value, "right")) - 1


def zero_byte(where: str) -> InputError:
    return InputError(f"{where}: a field holds a zero byte. Remove it, or save the file in UTF-8.")
