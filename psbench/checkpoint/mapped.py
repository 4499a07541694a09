"""A saved sparse table that is looked up where it lies, without being loaded."""

import mmap
from collections import defaultdict
from pathlib import Path

import numpy as np

from psbench import machine
from psbench.checkpoint.folder import Piece, SavedTable
from psbench.checkpoint.index import index_of, layout
from psbench.checkpoint.pieces import content_of, opened
from psbench_kernels import Array
from psbench_kernels.cpu.jit import inlined, kernel
from psbench_kernels.cpu.keys import mix, shard_of

_WORD = 8  # bytes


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
        generations, runs, pieces = (list[tuple[int, ...]]() for _ in range(3))
        for generation, shards in {p.generation: p.shards for p in saved.pieces[::-1]}.items():
            generations.append((len(runs), shards))
            for shard in range(shards):
                own, first = by_run[generation, shard], len(pieces)
                pieces += [(self._add(p), p.rows, p.size_bytes - p.rows * row_bytes) for p in own]
                index = indexes.get((generation, shard))
                start = self._add(index) if index else self._add_index(pieces[first:])
                sizes = [piece.rows for piece in own]
                runs.append((start, sum(sizes), first, len(own), *layout(sizes or [0])))
        self._generations, self._runs, self._pieces = (
            np.array(own, np.int64).reshape(-1, width)
            for own, width in ((generations, 2), (runs, 6), (pieces, 3))
        )

    def rows(self, keys: Array) -> Array:
        """Their weights, or zeros where they have none."""
        out = np.empty((len(keys), self._shape.width), self._values.dtype)
        places = self._generations, self._runs, self._pieces
        _read(self._words, self._values, self._shape.columns, *places, keys, out)
        return out

    def _add(self, piece: Piece) -> int:
        room = self._room(piece.size_bytes)
        if self._mapped:
            with opened(self._folder, piece) as file:
                machine.map_over(self._bytes[room], file.fileno())
        else:
            self._bytes[room] = np.frombuffer(content_of(self._folder, piece), np.uint8)
        return room.start // _WORD

    def _add_index(self, pieces: list[tuple[int, ...]]) -> int:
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


@inlined
def _search(words: Array, low: int, high: int, wanted: np.uint64) -> int:
    """The first entry that is no less. Hashes are even, so guessing its place reads few pages."""
    while low < high and words[low] < wanted:
        if words[high - 1] < wanted:
            return high
        share = (wanted - words[low]) / (words[high - 1] - words[low])
        guess = min(low + int(share * (high - 1 - low)), high - 2)
        if words[guess] < wanted:
            low = guess + 1
        else:
            low, high = low + 1, guess
    return low


@inlined
def _find(words: Array, run: Array, pieces: Array, key: np.uint64) -> tuple[int, int]:
    """The word at which its piece's rows start, and its row there; or -1."""
    start, count, first_piece, piece_count, stride, mask = run
    wanted = mix(key) & ~np.uint64(mask)
    for at in range(_search(words, start, start + count, wanted), start + count):
        if words[at] & ~np.uint64(mask) != wanted:
            break
        piece, row = divmod(np.int64(words[at]) & mask, stride)
        own = pieces[first_piece + min(piece, piece_count - 1)]
        first = _first_key_in(words, own[0], own[2])
        if row < own[1] and words[first + row] == key:
            return first + own[1], row
    return 0, -1


@kernel
def _read(
    words: Array,
    values: Array,
    columns: int,
    generations: Array,
    runs: Array,
    pieces: Array,
    keys: Array,
    out: Array,
) -> None:
    for i in range(len(keys)):
        start, row = 0, -1
        for first_run, shards in generations:  # the newest first
            shard = np.int64(shard_of(mix(keys[i]), np.uint64(shards)))
            start, row = _find(words, runs[first_run + shard], pieces, keys[i])
            if row >= 0:
                break
        first = start * (_WORD // values.itemsize) + row * columns
        for column in range(out.shape[1]):
            out[i, column] = values[np.uint64(first + column)] if row >= 0 else 0
