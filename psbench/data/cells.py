"""A block of rows as text. Every format is read into these, so that one set of rules serves all.

Values are trimmed and numbers are parsed here, in Numba. In SQL, either costs more than a
conversion can afford: DuckDB's cast also takes `007` and `1_000`, so it needs a regex beside it.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from psbench.errors import InputError
from psbench_kernels import Array
from psbench_kernels.cpu.jit import inlined, kernel
from psbench_kernels.hashing import mix

# How a value is written: not as a plain number, or like 748, 1748, 1.748 or 17.48.
OTHER, SMALL, WHOLE, GROUPED, FRACTION = FORMS = range(5)
CELLS_PER_BLOCK = 1 << 17

_SPACE, _TAB, _MINUS, _ZERO = b" \t-0"
_NO_BREAK_LEAD, _NO_BREAK_TAIL = "\xa0".encode()
_MOST_WHOLE_DIGITS, _MOST_DIGITS = 15, 40
_mix = inlined(mix)
_unsigned = np.uint64  # as an index, it spares Numba's check for a negative one


@dataclass(frozen=True)
class Values:
    """Texts that are not empty. Value `at` is `text[starts[at] : ends[at]]`."""

    text: Array
    starts: Array
    ends: Array

    @classmethod
    def of(cls, texts: Sequence[str], sizes: Array) -> tuple["Values", Array]:
        """As `Cells.select`, of cells that have so many of these texts each."""
        data = "\0".join([*texts, ""]).encode(errors="replace")
        text, (starts, ends) = np.frombuffer(data, np.uint8), np.empty((2, len(texts)), np.int64)
        bags = np.zeros(len(sizes) + 1, np.int64)
        if _cut(text, sizes, starts, ends, bags) < len(data):
            raise InputError("an id holds a zero byte. Remove it.")
        return cls(text, starts[: bags[-1]], ends[: bags[-1]]), bags

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, which: Array | slice) -> "Values":
        return Values(self.text, self.starts[which], self.ends[which])

    def texts(self) -> list[str]:
        data, spans = self.text.data, zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        return [str(data[start:end], "utf-8") for start, end in spans]

    def keys(self, bags: Array | None = None, tables: Sequence[int] = (0,)) -> Array:
        keys = np.empty(len(self), np.uint64)
        bags = np.array([0, len(self)]) if bags is None else bags
        hash_bags(self.text, self.starts, self.ends, bags, np.array(tables, np.int64), keys)
        return keys

    def parsed(self, decimal_mark: str) -> tuple[Array, Array]:
        """Each value's number and form."""
        numbers, forms = np.empty(len(self)), np.empty(len(self), np.uint8)
        _parse(self.text, self.starts, self.ends, ord(decimal_mark), numbers, forms)
        return numbers, forms

    def counts(self) -> Counter[str]:
        _, firsts, counts = np.unique(self.keys(), return_index=True, return_counts=True)
        return Counter(dict(zip(self[firsts].texts(), counts.tolist(), strict=True)))

    def map(self, function: Callable[[str], float]) -> Array:
        """The function of each value. It is called once for each distinct text."""
        _, firsts, which = np.unique(self.keys(), return_index=True, return_inverse=True)
        return np.array([*map(function, self[firsts].texts())])[which]


class Numbers(NamedTuple):
    values: Values
    bags: Array
    numbers: Array  # One of form OTHER has not been read.
    forms: Array


@dataclass(frozen=True, kw_only=True)
class Cells:
    """Cell `row * width + column` holds values `offsets[cell]` up to `offsets[cell + 1]`.

    Delimited text has no offsets. Each of its cells holds one value, which is not yet trimmed.
    """

    path: Path
    lines: Array  # of each row in its file, from 1
    width: int
    data: bytes  # the values in UTF-8, cell by cell, each ended by a zero byte
    share_read: float  # of the file, with this block
    known_ends: Array | None = None  # where the zero bytes are
    offsets: Array = field(default_factory=lambda: np.empty(0, np.int64))
    weights: Array | None = None  # of each value
    short_rows: int = 0
    unit: str = "line"
    _parsed: dict[object, Numbers] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def ends(self) -> Array:
        if self.known_ends is not None:
            return self.known_ends
        return np.flatnonzero(np.frombuffer(self.data, np.uint8) == 0)

    def where(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.lines[row]}"

    def select(self, columns: Sequence[int]) -> tuple[Values, Array]:
        """These columns' values, and the offsets of a bag of them for each row and column."""
        text, wanted = np.frombuffer(self.data, np.uint8), np.array(columns, np.int64)
        starts, ends = np.empty((2, len(self.ends)), np.int64)
        bags = np.zeros(len(self) * len(columns) + 1, np.int64)
        _select(text, self.ends, self.offsets, len(self), self.width, wanted, starts, ends, bags)
        return Values(text, starts[: bags[-1]], ends[: bags[-1]]), bags

    def numbers(self, columns: Sequence[int], decimal_mark: str) -> Numbers:
        """Parsed once, though checking and converting both ask."""
        if (wanted := (*columns, decimal_mark)) not in self._parsed:
            values, bags = self.select(columns)
            self._parsed[wanted] = Numbers(values, bags, *values.parsed(decimal_mark))
        return self._parsed[wanted]

    def weights_of(self, columns: Sequence[int]) -> Array | None:
        """Of the values that `select` gives for these columns."""
        if self.weights is None:
            return None
        cells = (np.arange(len(self))[:, None] * self.width + np.array(columns, np.int64)).ravel()
        starts, sizes = self.offsets[cells], self.offsets[cells + 1] - self.offsets[cells]
        return self.weights[
            np.repeat(starts - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())
        ]

    def first_texts(self, column: int) -> list[str]:
        """Each row's first value in this column, or an empty text."""
        values, bags = self.select([column])
        filled = np.diff(bags) > 0
        firsts = iter(values[bags[:-1][filled]].texts())
        return [next(firsts) if has_one else "" for has_one in filled]


def bag_of(bags: Array, value: int) -> int:
    return int(np.searchsorted(bags, value, "right")) - 1


def zero_byte(where: str) -> InputError:
    return InputError(f"{where}: a field holds a zero byte. Remove it, or save the file in UTF-8.")


@kernel
def _select(
    text: Array,
    all_ends: Array,
    offsets: Array,
    rows: int,
    width: int,
    columns: Array,
    starts: Array,
    ends: Array,
    bags: Array,
) -> None:
    count = bag = 0
    delimited = len(offsets) == 0
    for row in range(rows):
        for column in columns:
            cell = row * width + column
            first, last = (cell, cell + 1) if delimited else (offsets[cell], offsets[cell + 1])
            for at in range(first, last):
                start, end = all_ends[_unsigned(at - 1)] + 1 if at else 0, all_ends[_unsigned(at)]
                if delimited:
                    start, end = trimmed(text, start, end)
                starts[_unsigned(count)], ends[_unsigned(count)] = start, end
                count += start < end
            bag += 1
            bags[_unsigned(bag)] = count


@kernel
def _cut(text: Array, sizes: Array, starts: Array, ends: Array, bags: Array) -> int:
    count, end = 0, -1
    for bag, size in enumerate(sizes):
        for _ in range(size):
            start = end = end + 1
            while text[_unsigned(end)]:
                end += 1
            starts[count], ends[count] = trimmed(text, start, end)
            count += starts[count] < ends[count]
        bags[bag + 1] = count
    return end + 1


@inlined
def trimmed(text: Array, start: int, end: int) -> tuple[int, int]:
    while start < end:
        first, last = text[_unsigned(start)], text[_unsigned(end - 1)]
        if first in (_SPACE, _TAB):
            start += 1
        elif last in (_SPACE, _TAB):
            end -= 1
        elif first == _NO_BREAK_LEAD and text[start + 1] == _NO_BREAK_TAIL:
            start += 2
        elif last == _NO_BREAK_TAIL and text[end - 2] == _NO_BREAK_LEAD:
            end -= 2
        else:
            break
    return start, end


@kernel
def _parse(
    text: Array, starts: Array, ends: Array, decimal_mark: int, numbers: Array, forms: Array
) -> None:
    """Numbers like -12 and 3.5, which nearly all are."""
    for at in range(len(starts)):
        negative = text[starts[at]] == _MINUS
        start, end = starts[at] + negative, ends[at]
        value, scale, point, plain = 0.0, 1.0, end, end - start <= _MOST_DIGITS
        for position in range(start, end):
            digit = np.int64(text[_unsigned(position)]) - _ZERO
            if 0 <= digit <= 9:
                value = 10 * value + digit
                if point < end:
                    scale *= 10
            elif text[_unsigned(position)] == decimal_mark and point == end:
                point = position
            else:
                plain = False
                break
        numbers[at] = -value / scale if negative else value / scale
        digits, leading_zero = point - start, text[start] == _ZERO
        if not plain or not 0 < digits <= _MOST_WHOLE_DIGITS or (digits > 1 and leading_zero):
            forms[at] = OTHER
        elif point == end:
            forms[at] = SMALL if digits <= 3 else WHOLE
        elif digits <= 3 and end - point == 4 and not leading_zero:
            forms[at] = GROUPED
        else:
            forms[at] = FRACTION


@kernel
def hash_bags(
    text: Array, starts: Array, ends: Array, bags: Array, tables: Array, keys: Array
) -> None:
    """The key of a categorical value: a fixed 64-bit hash of its table and its UTF-8 text.

        key = mix(table << 32 | length in bytes), then for each 8 bytes: key = mix(key ^ word)

    Words are little-endian, the last padded with zeros; `mix` is SplitMix64's output function.
    Value `at` is `text[starts[at] : ends[at]]`, and the bags go through the slots in turn.
    `tables` has each slot's: its own number, or that of the first slot that it shares rows with.
    """
    slot = 0
    for bag in range(len(bags) - 1):
        for at in range(bags[bag], bags[bag + 1]):
            start, end = starts[_unsigned(at)], ends[_unsigned(at)]
            key = _mix(np.uint64(tables[slot] << 32 | end - start))
            for first in range(start, end, 8):
                word = np.uint64(0)
                if end - first >= 8:  # a fixed count compiles to one load
                    for byte in range(8):
                        word |= np.uint64(text[_unsigned(first + byte)]) << np.uint64(8 * byte)
                else:
                    for byte in range(end - first):
                        word |= np.uint64(text[_unsigned(first + byte)]) << np.uint64(8 * byte)
                key = _mix(key ^ word)
            keys[_unsigned(at)] = key
        slot = slot + 1 if slot + 1 < len(tables) else 0
