"""A saved sparse table that is looked up where it lies, without being loaded."""

import mmap
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from psbench import machine
from psbench.checkpoint.folder import Piece, SavedTable
from psbench.checkpoint.index import index_of, layout
from psbench.checkpoint.pieces import content_of, opened
from psbench_kernels import Array
from psbench_kernels.cpu.jit import inlined, kernel
from psbench_kernels.cpu.keys import mix, shard_of
from psbench_kernels.cpu.memory import address, prefetch
from psbench_kernels.cpu.rowops import copy_row

_WORD = 8  # bytes
_ROUNDS, _AHEAD, _ONE = 5, 8, np.uint64(1)


class MappedTable:
    """All its files lie side by side in one range of addresses, which is counted in words.

    Unless they are to be `mapped`, they are read into it, and their checksums are verified.
    """

    def __init__(self, folder: Path, saved: SavedTable, mapped: bool) -> None:
        self._shape, self._folder, self._mapped, self._end = saved.shape, folder, mapped, 0
        files = [*saved.pieces, *saved.index]
        room = sum(piece.size_bytes + 2 * mmap.PAGESIZE for piece in files)
        room += _WORD * sum(piece.rows for piece in saved.pieces)  # for any index that is lacking
        self._bytes = machine.address_range(room + mmap.PAGESIZE)
        self._words, self._values = self._bytes.view(np.uint64), self._bytes.view(saved.shape.dtype)

        row_bytes = _WORD + saved.shape.columns * self._values.itemsize
        indexes = {(piece.generation, piece.shard): piece for piece in saved.index}
        by_run = defaultdict[tuple[str, int], list[Piece]](list)
        for piece in saved.pieces:
            by_run[piece.generation, piece.shard].append(piece)
        self._saves, pieces = list[Array](), list[tuple[int, int, int]]()
        for generation, shards in {p.generation: p.shards for p in saved.pieces[::-1]}.items():
            self._saves.append(runs := np.empty((shards, 6), np.int64))  # the newest first
            for shard in range(shards):
                own, first = by_run[generation, shard], len(pieces)
                pieces += [(self._add(p), p.rows, p.size_bytes - p.rows * row_bytes) for p in own]
                index = indexes.get((generation, shard))
                start = self._add(index) if index else self._add_index(pieces[first:])
                sizes = [piece.rows for piece in own]
                runs[shard] = start, sum(sizes), first, len(own), *layout(sizes or [0])
        self._pieces = np.array(pieces, np.int64).reshape(-1, 3)

    def rows(self, keys: Array) -> Array:
        """Their weights, or zeros where they have none."""
        words, values, columns = self._words, self._values, self._shape.columns
        out = np.zeros((len(keys), self._shape.width), values.dtype)
        wanted, guesses = np.arange(len(keys)), np.empty(len(keys), np.int64)
        for runs in self._saves:
            _guess(words, runs, keys, wanted, guesses)
            left = _read(words, values, columns, runs, self._pieces, keys, guesses, wanted, out)
            wanted = wanted[:left]
        return out

    def _add(self, piece: Piece) -> int:
        room = self._room(piece.size_bytes)
        if self._mapped:
            with opened(self._folder, piece) as file:
                machine.map_over(self._bytes[room], file.fileno())
        else:
            self._bytes[room] = np.frombuffer(content_of(self._folder, piece), np.uint8)
        return room.start // _WORD

    def _add_index(self, pieces: list[tuple[int, int, int]]) -> int:
        """Versions 1 and 2 stored none."""
        keys = [self._words[_first_key(self._words, at, rest) :][:n] for at, n, rest in pieces]
        room = self._room(_WORD * sum(map(len, keys)))
        if keys:
            self._bytes[room] = index_of(keys).view(np.uint8)
        return room.start // _WORD

    def _room(self, size_bytes: int) -> slice:
        start = self._end
        self._end += size_bytes + -size_bytes % mmap.PAGESIZE
        return slice(start, start + size_bytes)


def _first_key(words: Array, start: int, rest_bytes: int) -> int:
    """A piece starts with its header's length. Even a damaged one leads nowhere outside it."""
    return (
        start
        + 1
        + max(0, min(int(np.int64(words[start] >> np.uint64(3))), rest_bytes // _WORD - 1))
    )


_first_key_in = inlined(_first_key)


@kernel
def _guess(words: Array, runs: Array, keys: Array, wanted: Array, out: Array) -> None:
    """About where each key is in its shard's index.

    Hashes are even, so each round leaves the square root of the error, and few pages are read. All
    keys make one round before the next, so that their reads overlap.
    """
    for round_ in range(_ROUNDS):
        for i, which in enumerate(wanted):
            hashed = mix(keys[which])
            start, count = runs[shard_of(hashed, np.uint64(len(runs)))][:2]
            at = out[i] if round_ else start
            gap = np.int64((hashed >> _ONE) - (words[at] >> _ONE))
            out[i] = max(
                start, min(at + int(gap * 2.0**-63 * count * len(runs)), start + count - 1)
            )
            prefetch(address(words, out[i]))


@inlined
def _find(words: Array, run: Array, pieces: Array, key: Any, at: int, sure: bool) -> Any:
    """The word at which its piece's keys start, their count, and its row; the row is -1 if it has
    none. Only if it must be `sure` does it read the key there."""
    start, count, first_piece, piece_count, stride, mask = run
    wanted = mix(key) & ~np.uint64(mask)
    while at > start and words[at - 1] >= wanted:
        at -= 1
    while at < start + count and words[at] <= wanted | np.uint64(mask):
        if words[at] >= wanted:
            piece, row = divmod(np.int64(words[at]) & mask, stride)
            own = pieces[first_piece + min(piece, piece_count - 1)]
            first = _first_key_in(words, own[0], own[2])
            if row < own[1] and (not sure or words[first + row] == key):
                return first, own[1], row
        at += 1
    return 0, 0, -1


@kernel
def _read(
    words: Array,
    values: Array,
    columns: int,
    runs: Array,
    pieces: Array,
    keys: Array,
    guesses: Array,
    wanted: Array,
    out: Array,
) -> int:
    """Fill those `wanted` lines of `out` that one save has. The rest stay, and are counted."""
    left, in_a_word = 0, _WORD // values.itemsize
    for i in range(-_AHEAD, len(wanted)):
        for own in (i + _AHEAD, i):
            if 0 <= own < len(wanted):
                key = keys[wanted[own]]
                run = runs[shard_of(mix(key), np.uint64(len(runs)))]
                first, count, row = _find(words, run, pieces, key, guesses[own], own == i)
                source = (first + count) * in_a_word + row * columns
                if own > i:
                    prefetch(address(words, first + row))
                    prefetch(address(values, source))
                    prefetch(address(values, source + out.shape[1] - 1))
                elif row < 0:
                    wanted[left] = wanted[i]
                    left += 1
                else:
                    copy_row(out.shape[1], address(out, wanted[i]), address(values, source))
    return left
