"""Lines of words with spaces between them, a block at a time, as arrays of positions."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from psbench.data.cells import CELLS_PER_BLOCK, Values
from psbench.data.text import blocks
from psbench_kernels import Array
from psbench_kernels.cpu.jit import inlined, kernel

_OTHER_SPACES = re.compile(r"[^\S\x00-\x7f]")
_NEWLINE, _SPACE, _HASH, _COLON, _ZERO, _NINE = b"\n #:09"


@dataclass(frozen=True)
class Tokens:
    """The words of some rows. Row `r` has words `offsets[r]` up to `offsets[r + 1]`."""

    words: Values
    colons: Array  # [3, words]: where the first three are, or else the word's end
    others: Array  # bit `n` says that part `n` of a word holds something besides digits
    offsets: Array
    lines: Array
    next_line: int  # after the block's last
    share_read: float

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def rows(self) -> Array:
        """Each word's."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def has_parts(self, count: int) -> Array:
        """Whether colons cut each word into two parts, or three, or leave it as one."""
        enough = self.colons[count - 2] < self.words.ends if count > 1 else True
        return enough & (self.colons[count - 1] == self.words.ends)

    def part(self, number: int) -> Values:
        """Of each word. It is empty where the word has too few."""
        ends = self.colons[number]
        starts = np.minimum(self.colons[number - 1] + 1, ends) if number else self.words.starts
        return Values(self.words.text, starts, ends)

    def is_digits(self, number: int) -> Array:
        """Whether that part of each word is."""
        starts = self.colons[number - 1] + 1 if number else self.words.starts
        return (starts < self.colons[number]) & (self.others & (1 << number) == 0)

    def cut(self, start: int, stop: int) -> "Tokens":
        offsets, lines = self.offsets[start : stop + 1], self.lines[start:stop]
        own = np.s_[offsets[0] : offsets[-1]]
        words, colons, others = self.words[own], self.colons[:, own], self.others[own]
        offsets = offsets - offsets[0]
        return replace(
            self, words=words, colons=colons, others=others, offsets=offsets, lines=lines
        )


def tokens_of(text: str, first_line: int, comments: bool, share: float = 1.0) -> Tokens:
    """A line that starts with # is no row. With `comments`, any # ends its line."""
    text = text if text.isascii() else _OTHER_SPACES.sub(" ", text)
    data = np.frombuffer(text.encode() + b"\n", np.uint8)
    most_words, most_rows = len(data) // 2 + 1, int(np.count_nonzero(data == _NEWLINE))
    starts, ends = np.empty((2, most_words), np.int64)
    colons, others = np.empty((3, most_words), np.int64), np.empty(most_words, np.uint8)
    offsets, lines = np.zeros(most_rows + 1, np.int64), np.empty(most_rows, np.int64)
    rows = _tokenize(data, comments, starts, ends, colons, others, offsets, lines)
    words, next_line = Values(data, starts, ends), first_line + most_rows - 1
    return Tokens(words, colons, others, offsets, lines + first_line, next_line, share).cut(0, rows)


def blocks_of(path: Path, most_rows: int, comments: bool, width: int = 1) -> Iterator[Tokens]:
    """The first rows of a file, so few at a time that a cell for each of `width` slots fits."""
    line, step = 1, 4 * CELLS_PER_BLOCK // width + 1
    for text, share_read in blocks(path, lambda: line):  # noqa: B023 (it is meant to follow)
        tokens = tokens_of(text, line, comments, share_read)
        count, line = min(len(tokens), most_rows), tokens.next_line
        for start in range(0, count, step):
            yield tokens.cut(start, min(start + step, count))
        if not (most_rows := most_rows - count):
            return


def without_leading_zeros(values: Values) -> Values:
    starts = values.starts.copy()
    padded = np.flatnonzero(values.text[starts] == _ZERO)
    while len(padded := padded[starts[padded] + 1 < values.ends[padded]]):
        starts[padded] += 1
        padded = padded[values.text[starts[padded]] == _ZERO]
    return Values(values.text, starts, values.ends)


def where(values: Values, among: Array, wanted: Callable[[str], bool]) -> Array:
    """Which values are `wanted`. It asks Python only about those `among` them."""
    answers, asked = np.zeros(len(values), bool), np.flatnonzero(among)
    answers[asked] = values[asked].map(wanted)
    return answers


def by_cell(values: Values, cells: Array, count: int) -> tuple[bytes, Array, Array]:
    """The values' text in the order of their cells, each cell's offset, and that order."""
    offsets = np.append(0, np.bincount(cells, minlength=count).cumsum())
    size = values.ends.sum() - values.starts.sum() + len(values)
    order, data = np.empty_like(cells), np.zeros(size, np.uint8)
    _by_cell(values.text, values.starts, values.ends, cells, offsets.copy(), order, data)
    return data.tobytes(), offsets, order


@kernel
def _tokenize(
    text: Array,
    comments: bool,
    starts: Array,
    ends: Array,
    colons: Array,
    others: Array,
    offsets: Array,
    lines: Array,
) -> int:
    at = words = rows = line = 0
    while at < len(text):
        if text[at] == _HASH and (comments or words == offsets[rows]):
            while text[at] != _NEWLINE:
                at += 1
        if text[at] == _NEWLINE:
            if words > offsets[rows]:
                lines[rows], offsets[rows + 1] = line, words
                rows += 1
            line += 1
        if _is_space(text[at]):
            at += 1
            continue
        word, found, other = np.uint64(words), 0, 0
        starts[word] = at
        while True:
            while _is_digit(text[np.uint64(at)]):
                at += 1
            byte = text[np.uint64(at)]
            if byte == _COLON and found < 3:
                colons[np.uint64(found), word] = at
                found += 1
            elif _is_space(byte) or (comments and byte == _HASH):
                break
            else:
                other |= 1 << found
            at += 1
        for missing in range(found, 3):
            colons[np.uint64(missing), word] = at
        ends[word], others[word] = at, other
        words += 1
    return rows


@inlined
def _is_digit(byte: int) -> bool:
    return _ZERO <= byte <= _NINE


@inlined
def _is_space(byte: int) -> bool:
    """As to Python's `split`."""
    return byte <= _SPACE and (9 <= byte <= 13 or byte >= 28)


@kernel
def _by_cell(
    text: Array, starts: Array, ends: Array, cells: Array, places: Array, order: Array, data: Array
) -> None:
    for at in range(len(cells)):
        order[places[cells[at]]] = at
        places[cells[at]] += 1
    size = np.uint64(0)
    for at in order:
        for position in range(starts[at], ends[at]):
            data[size] = text[np.uint64(position)]
            size += np.uint64(1)
        size += np.uint64(1)
