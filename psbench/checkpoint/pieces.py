"""A table or shard to files and back, a few pieces in memory at a time.

A sparse piece holds `keys` and their `rows`, and any `usage` of those. A dense piece holds
`planes`: a run of weights, and below it one line for each part of their state. The counts of keys
that wait for a row have pieces of their own. A piece of the state is opaque bytes here.
"""

import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors.numpy

from psbench import machine
from psbench.checkpoint.folder import Piece, SavedTable, Shape, damaged, piece_name
from psbench.checkpoint.index import index_of
from psbench.errors import DivergedError, InputError
from psbench.files import sync
from psbench.tables.admission import AdmittingTable
from psbench.tables.dense import DenseTable
from psbench.tables.keys import even_slices, slices
from psbench.tables.sparse import SparseTable
from psbench_kernels import Array
from psbench_kernels.hashing import mix, shard_of

PIECE_BYTES = 8 << 20
WAITING = "waiting"  # starts the name of a piece of counts
INDEX = "index"
_PIECES_IN_FLIGHT = 4

Table = DenseTable | SparseTable
Tensors = dict[str, Array]


def shape_of(table: Table) -> Shape:
    spec = table.spec
    return Shape(
        sparse=spec.sparse,
        width=spec.width,
        columns=table.columns,
        optimizer="ctr" if spec.ctr else spec.optimizer.name,
        dtype=spec.dtype,
    )


class Writer:
    """Copies tables piece by piece, and leaves the writing to threads.

    It waits for them only while it holds more than `most_held_bytes` of copies. A copy is dropped
    once the system's file cache has it, so nobody waits for the disk before `written`.
    """

    def __init__(self, generation: Path, piece_bytes: int, most_held_bytes: int) -> None:
        self._generation, self._piece_bytes = generation, piece_bytes
        self._most_held_bytes = max(most_held_bytes, _PIECES_IN_FLIGHT * piece_bytes)
        self._threads, self._syncer = ThreadPoolExecutor(_PIECES_IN_FLIGHT), ThreadPoolExecutor(2)
        self._syncs: list[Future[None]] = []
        self._held: deque[tuple[Future[Piece], int]] = deque()
        self._pieces: dict[str, list[Future[Piece]]] = {}
        self._state: list[Future[Piece]] = []
        self._diverged: str | None = None
        self._unindexed: dict[str, tuple[str, list[Array], int, int]] = {}

    def add(self, table: Table, number: int, shard: int, shards: int, only: Array | None) -> None:
        """All that is held here of table `number`, or `only` these rows. It may then change."""
        rows = max(1, self._piece_bytes // row_bytes(table))
        chunks: Iterator[Tensors]
        if isinstance(table, SparseTable):
            chunks = (_tensors(table, *chunk) for chunk in table.export(rows, only, usage=True))
        else:
            chunks = ({"planes": planes} for planes in table.export(rows))
        pieces = self._pieces[table.spec.name] = []
        if isinstance(table, AdmittingTable):
            entries, most = table.waiting.entries(), self._piece_bytes // 8 + 1
            for piece, start in enumerate(range(0, len(entries), most)):
                part = entries[start : start + most]
                file = piece_name(WAITING + str(number), shard, piece)
                facts = safetensors.numpy.save({"waiting": part}), shard, shards, len(part)
                pieces.append(self._threads.submit(self._write, file, *facts))
        keys, file = list[Array](), piece_name(INDEX + str(number), shard, 0, "u64")
        self._unindexed[table.spec.name] = file, keys, shard, shards
        for tensors in chunks:
            keys += [tensors["keys"]] if table.spec.sparse else []
            values = tensors["rows" if table.spec.sparse else "planes"]
            if not np.isfinite(values).all():
                self._diverged = table.spec.name
                return
            # Made here and not in the threads, whose allocators would each keep the memory.
            content = safetensors.numpy.save(tensors)
            file = piece_name(f"table{number}", shard, len(pieces))
            place = {"shard": shard, "shards": shards, "rows": values.size // table.columns}
            pieces.append(self._threads.submit(self._write, file, content, **place))
            self._held.append((pieces[-1], len(content)))
            while sum(size for _, size in self._held) > self._most_held_bytes:
                if self._held.popleft()[0].exception():
                    return

    def add_state(self, content: bytes, shard: int, shards: int) -> None:
        file = piece_name("state", shard, 0)
        self._state.append(self._threads.submit(self._write, file, content, shard, shards, 0))

    def written(self) -> tuple[dict[str, list[Piece]], list[Piece]]:
        """Each table's pieces and the state's, once all are on the disk.

        It refuses values that are not finite.
        """
        for name, (file, keys, shard, shards) in self._unindexed.items():
            if keys:
                entries = index_of(keys)
                facts = entries.view(np.uint8).data, shard, shards, len(entries)
                self._pieces[name].append(self._threads.submit(self._write, file, *facts))
        self._threads.shutdown()
        machine.return_free_memory()
        self._syncer.shutdown()
        if self._diverged is not None:
            raise DivergedError(f"table {self._diverged!r} holds values that are not finite")
        for own in self._syncs:
            own.result()
        tables = {name: [own.result() for own in pieces] for name, pieces in self._pieces.items()}
        return tables, [own.result() for own in self._state]

    def _write(
        self, name: str, content: bytes | memoryview, shard: int, shards: int, rows: int
    ) -> Piece:
        path = self._generation / name
        with path.open("xb") as file:
            file.write(content)
        self._syncs.append(self._syncer.submit(sync, path))
        return Piece(
            generation=self._generation.name,
            file=name,
            shard=shard,
            shards=shards,
            rows=rows,
            size_bytes=len(content),
            crc32=zlib.crc32(content),
        )


def _tensors(table: SparseTable, keys: Array, stored: Array) -> Tensors:
    rows, usage = map(np.ascontiguousarray, np.hsplit(stored, [table.columns]))
    return {"keys": keys, "rows": rows} | ({"usage": usage} if usage.size else {})


def row_bytes(table: Table) -> int:
    return table.columns * np.dtype(table.spec.dtype).itemsize


def rows_of(table: Table) -> int:
    return len(table if isinstance(table, SparseTable) else table.weights)


def read_table(folder: Path, saved: SavedTable, table: Table, shard: int, shards: int) -> None:
    """Fill one shard of a table, reading only the pieces that may hold some of it."""
    if isinstance(table, SparseTable):
        _read_sparse(folder, saved, table, shard, shards)
    else:
        _read_dense(folder, saved, table, even_slices(saved.shape.width, shards)[shard])


def saved_rows(folder: Path, saved: SavedTable) -> Iterator[tuple[Array, Array]]:
    """All keys and rows of a sparse table, piece by piece. A key's later row is the newer."""
    for tensors in _read_ahead(folder, saved.pieces):
        yield tensors["keys"], tensors["rows"]


def saved_planes(folder: Path, saved: SavedTable) -> Array:
    """A whole dense table."""
    pieces = _read_ahead(folder, saved.pieces)
    return np.concatenate([tensors["planes"] for tensors in pieces], axis=1)


def _read_sparse(
    folder: Path, saved: SavedTable, table: SparseTable, shard: int, shards: int
) -> None:
    def own_parts(pieces: list[Piece]) -> Iterator[Tensors]:
        # Shard i of n owns the hashes from i/n to (i+1)/n of their range.
        pieces = [
            piece
            for piece in pieces
            if shard * piece.shards // shards <= piece.shard
            and piece.shard <= ((shard + 1) * piece.shards - 1) // shards
        ]
        for piece, tensors in zip(pieces, _read_ahead(folder, pieces), strict=True):
            if piece.shards % shards:  # otherwise each saved shard lies within one of ours
                hashes = tensors[WAITING] if WAITING in tensors else mix(tensors["keys"])
                own = shard_of(hashes, np.uint64(shards)) == shard
                tensors = {name: values[own] for name, values in tensors.items()}
            yield tensors

    table.reserve(saved.rows // shards)
    for part in own_parts(saved.pieces):
        if len(part["keys"]):
            rows = np.hstack((part["rows"], part["usage"])) if "usage" in part else part["rows"]
            table.restore(part["keys"], rows)
    if isinstance(table, AdmittingTable):
        table.waiting.clear()
        if parts := [part[WAITING] for part in own_parts(saved.waiting)]:
            table.waiting.add(np.concatenate(parts))  # at once, as they come in hash order


def _read_dense(folder: Path, saved: SavedTable, table: DenseTable, own: slice) -> None:
    for piece, run in zip(saved.pieces, slices([p.rows for p in saved.pieces]), strict=True):
        start, stop = max(run.start, own.start), min(run.stop, own.stop)
        if start < stop:
            planes = _read_piece(folder, piece)["planes"]
            table.restore(start - own.start, planes[:, start - run.start : stop - run.start])


def _read_piece(folder: Path, piece: Piece) -> Tensors:
    return safetensors.numpy.load(content_of(folder, piece))


@contextmanager
def opened(folder: Path, piece: Piece) -> Iterator[BinaryIO]:
    path = piece.path(folder)
    try:
        with path.open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) != piece.size_bytes:
                raise damaged(path, f"it has {size:,} bytes, not {piece.size_bytes:,}")
            yield file
    except OSError as error:
        raise InputError(f"cannot read the checkpoint file {path}: {error.strerror}.") from error


def content_of(folder: Path, piece: Piece) -> bytes:
    with opened(folder, piece) as file:
        content = file.read()
    if zlib.crc32(content) != piece.crc32:
        raise damaged(piece.path(folder), "its checksum is wrong")
    return content


def _read_ahead(folder: Path, pieces: Iterable[Piece]) -> Iterator[Tensors]:
    """A few pieces ahead in threads, so that the disk works while the table does."""
    pending: deque[Future[Tensors]] = deque()
    with ThreadPoolExecutor(_PIECES_IN_FLIGHT) as threads:
        for piece in pieces:
            pending.append(threads.submit(_read_piece, folder, piece))
            if len(pending) == _PIECES_IN_FLIGHT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
