"""A table or shard to files and back, a few pieces in memory at a time.

A sparse piece holds `keys` and their `rows`. A dense piece holds `planes`: a run of weights, and
below it one line for each part of their state.
"""

import os
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import safetensors.numpy

from psbench.checkpoint.folder import Piece, SavedTable, Shape, damaged, piece_name
from psbench.errors import DivergedError, InputError
from psbench.tables.dense import DenseTable
from psbench.tables.keys import even_slices, slices
from psbench.tables.sparse import SparseTable
from psbench_kernels import Array
from psbench_kernels.hashing import mix, shard_of

PIECE_BYTES = 8 << 20
_PIECES_IN_FLIGHT = 4

Table = DenseTable | SparseTable
Tensors = dict[str, Array]
Item = TypeVar("Item")
Result = TypeVar("Result")


def shape_of(table: Table) -> Shape:
    spec = table.spec
    return Shape(
        sparse=spec.sparse,
        width=spec.width,
        columns=table.columns,
        optimizer="ctr" if spec.ctr else spec.optimizer.name,
        dtype=spec.dtype,
    )


def write_table(
    generation: Path, table: Table, number: int, shard: int, piece_bytes: int = PIECE_BYTES
) -> list[Piece]:
    """Write what is held here of table `number`. Refuses values that are not finite."""
    rows = max(1, piece_bytes // (table.columns * np.dtype(table.spec.dtype).itemsize))
    chunks: Iterator[Tensors]
    if isinstance(table, SparseTable):
        chunks = ({"keys": keys, "rows": values} for keys, values in table.export(rows))
    else:
        chunks = ({"planes": planes} for planes in table.export(rows))

    def write(numbered: tuple[int, Tensors]) -> Piece:
        piece, tensors = numbered
        values = tensors["rows" if table.spec.sparse else "planes"]
        if not np.isfinite(values).all():
            raise DivergedError(f"table {table.spec.name!r} holds values that are not finite")
        content, name = safetensors.numpy.save(tensors), piece_name(number, shard, piece)
        with (generation / name).open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return Piece(
            file=name,
            shard=shard,
            rows=values.size // table.columns,
            size_bytes=len(content),
            crc32=zlib.crc32(content),
        )

    return list(_overlapped(write, enumerate(chunks)))


def read_table(generation: Path, saved: SavedTable, table: Table, shard: int, shards: int) -> None:
    """Fill one shard of a table, reading only the pieces that may hold some of it."""
    read = partial(_read_piece, generation)
    if isinstance(table, SparseTable):
        _read_sparse(read, saved, table, shard, shards)
    else:
        _read_dense(read, saved, table, even_slices(saved.shape.width, shards)[shard])


def saved_rows(generation: Path, saved: SavedTable) -> Iterator[tuple[Array, Array]]:
    """All keys and rows of a sparse table, piece by piece."""
    for tensors in _overlapped(partial(_read_piece, generation), saved.pieces):
        yield tensors["keys"], tensors["rows"]


def _read_sparse(
    read: Callable[[Piece], Tensors], saved: SavedTable, table: SparseTable, shard: int, shards: int
) -> None:
    # Shard i of n owns the hashes from i/n to (i+1)/n of their range.
    first, last = shard * saved.shards // shards, ((shard + 1) * saved.shards - 1) // shards
    table.reserve(sum(piece.rows for piece in saved.pieces) // shards)
    for tensors in _overlapped(read, (p for p in saved.pieces if first <= p.shard <= last)):
        keys, rows = tensors["keys"], tensors["rows"]
        if saved.shards % shards:  # otherwise each saved shard lies within one of ours
            own = shard_of(mix(keys), np.uint64(shards)) == shard
            keys, rows = keys[own], rows[own]
        if len(keys):
            table.restore(keys, rows)


def _read_dense(
    read: Callable[[Piece], Tensors], saved: SavedTable, table: DenseTable, own: slice
) -> None:
    for piece, run in zip(saved.pieces, slices([p.rows for p in saved.pieces]), strict=True):
        start, stop = max(run.start, own.start), min(run.stop, own.stop)
        if start < stop:
            planes = read(piece)["planes"]
            table.restore(start - own.start, planes[:, start - run.start : stop - run.start])


def _read_piece(generation: Path, piece: Piece) -> Tensors:
    path = generation / piece.file
    try:
        if (size := path.stat().st_size) != piece.size_bytes:
            raise damaged(path, f"it has {size:,} bytes, not {piece.size_bytes:,}")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the checkpoint file {path}: {error.strerror}.") from error
    if zlib.crc32(content) != piece.crc32:
        raise damaged(path, "its checksum is wrong")
    return safetensors.numpy.load(content)


def _overlapped(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, a few items ahead in threads, so that the disk works while the table does."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(_PIECES_IN_FLIGHT) as threads:
        for item in items:
            pending.append(threads.submit(function, item))
            if len(pending) == _PIECES_IN_FLIGHT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
