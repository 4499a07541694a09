"""From the cells of categorical columns to keys: many ids in a cell, and one spelling for each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from psbench.data.cells import Values
from psbench.data.encoding import Encoding
from psbench_kernels import Array
from psbench_kernels.cpu.jit import inlined, kernel

SEPARATORS = {"bar": "|", "semicolon": ";", "caret": "^", "comma": ",", "space": " "}

_BRACKETS, _QUOTES = tuple(map(tuple, (b"[]", b"()", b"{}"))), tuple(b"'\"")
_SPACE, _MINUS, _ZERO, _NINE, _POINT = b" -09."
_WIDE_SPACES = 0x202F, 0x205F, 0x3000  # beside those from 0x2000 on
_BRACKETED = re.compile(r"\[.*\]|\(.*\)|\{.*\}", re.DOTALL)


@dataclass(frozen=True)
class Ids:
    """How the slots' values become keys."""

    separators: Sequence[str]  # by slot; empty where a cell is one id
    tables: Sequence[int]  # by slot
    key_version: int

    @classmethod
    def of(cls, encoding: Encoding) -> "Ids":
        tables = encoding.tables or range(len(encoding.positions("categorical")))
        return cls(encoding.separators, list(tables), encoding.key_version)

    def keys(self, values: Values, bags: Array, decimal_mark: str) -> tuple[Array, Array, int]:
        """The keys, their bags, and how many ids were written like 17.0."""
        if any(self.separators):
            marks = np.array([ord(own or "\0") for own in self.separators], np.uint8)
            most = int((values.ends - values.starts + 1).sum()) // 2
            starts, ends = np.empty((2, most + 1), np.int64)
            whole, bags = bags, np.zeros_like(bags)
            _split(values.text, values.starts, values.ends, whole, marks, starts, ends, bags)
            values = Values(values.text, starts, ends)[: bags[-1]]
        respelled = 0
        if self.key_version > 1:
            values = Values(values.text, values.starts.copy(), values.ends.copy())
            respelled = _respell(values.text, values.starts, values.ends, ord(decimal_mark))
        return values.keys(bags, self.tables), bags, respelled


def separator_in(cells: Sequence[str]) -> str | None:
    """The name of the first separator that occurs. A space may be part of an id, so it is last."""
    inside = "".join(cell.strip("[](){} ") for cell in cells)
    return next((name for name, mark in SEPARATORS.items() if mark in inside), None)


def looks_like_lists(name: str, cells: Sequence[str]) -> bool:
    """Whether a column's first cells seem to hold several ids each. It is only for a hint."""
    cells = [cell for cell in cells if cell]
    if not (separator := separator_in(cells)):
        return False
    if name.endswith(":token_seq") or all(map(_BRACKETED.fullmatch, cells)):
        return True
    parts = [cell.split(SEPARATORS[separator]) for cell in cells]
    if separator in ("comma", "space"):  # names and sentences have these too
        numbers = all(part.strip().isdecimal() for own in parts for part in own if part)
        return numbers and len(set(map(len, parts))) > 1
    return 10 * sum(len(own) > 1 for own in parts) >= len(parts)


@kernel
def _split(
    text: Array,
    whole_starts: Array,
    whole_ends: Array,
    whole_bags: Array,
    separators: Array,
    starts: Array,
    ends: Array,
    bags: Array,
) -> None:
    """Brackets around a cell go, and so do quotes around an id between brackets."""
    count = 0
    for bag in range(len(bags) - 1):
        separator = separators[bag % len(separators)]
        for at in range(whole_bags[bag], whole_bags[bag + 1]):
            start, end = whole_starts[at], whole_ends[at]
            if not separator:
                starts[count], ends[count] = start, end
                count += 1
                continue
            listed = (text[start], text[end - 1]) in _BRACKETS
            if listed:
                start, end = start + 1, end - 1
            while start < end:
                start = _without_spaces(text, start, end)[0]
                quoted = listed and start < end and text[start] in _QUOTES
                stop = _next(text, start + 1, end, text[start]) if quoted else start
                following = _next(text, stop, end, separator)
                first, last = (start + 1, stop) if quoted else (start, following)
                starts[count], ends[count] = _without_spaces(text, first, last)
                count += starts[count] < ends[count]
                start = following + 1
        bags[bag + 1] = count


@inlined
def _next(text: Array, start: int, end: int, mark: int) -> int:
    """NumPy breaks a long array's line where it would print a space."""
    while start < end and text[start] != mark and not (mark == _SPACE and text[start] < _SPACE):
        start += 1
    return start


@kernel
def _respell(text: Array, starts: Array, ends: Array, decimal_mark: int) -> int:
    """Any of Unicode's spaces go from both ends, and 17.0 becomes 17."""
    count = 0
    for at in range(len(starts)):
        start, end = _without_spaces(text, starts[at], ends[at])
        point = end - 1
        while point > start and text[point] == _ZERO:
            point -= 1
        if start < point < end - 1 and (text[point] == _POINT or text[point] == decimal_mark):
            first = start + (text[start] == _MINUS)
            is_whole = first < point
            for position in range(first, point):
                is_whole &= _ZERO <= text[position] <= _NINE
            end, count = point if is_whole else end, count + is_whole
        starts[at], ends[at] = start, end
    return count


@inlined
def _without_spaces(text: Array, start: int, end: int) -> tuple[int, int]:
    while start < end:
        last = end - 1
        while last > start and text[last] & 0xC0 == 0x80:  # inside a character
            last -= 1
        leading = _space_at(text, start, end)
        if leading:
            start += leading
        elif _space_at(text, last, end):
            end = last
        else:
            break
    return start, end


@inlined
def _space_at(text: Array, at: int, end: int) -> int:
    """The bytes of the space that starts here in UTF-8, or 0."""
    lead = np.int64(text[at])
    if lead < 0x80:
        return 1 if lead == _SPACE or 9 <= lead <= 13 else 0
    if lead == 0xC2:
        return 2 if text[at + 1] == 0xA0 else 0
    if lead & 0xF0 != 0xE0 or at + 2 >= end:
        return 0
    code = (lead & 15) << 12 | (np.int64(text[at + 1]) & 63) << 6 | np.int64(text[at + 2]) & 63
    return 3 if 0x2000 <= code <= 0x200B or code in _WIDE_SPACES else 0
