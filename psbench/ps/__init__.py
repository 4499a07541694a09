"""What a worker and a server say to each other.

A request is a header followed by arrays, which travel straight from where they lie: first keys,
then a step's gradients, each in table order, which has the dense tables first. The reply is a
header, and the weights in table order. Gradients need no keys if they name their pull, whose row
numbers the server has kept. A server answers each worker's requests in order.

A synchronous worker sends its next keys before it computes. The server finds their rows
meanwhile, and reads them only after the update.

A synchronous server's large shards travel in pieces. It updates and returns one while the next
arrives, so both directions of a link are in use. A piece of a sparse table is a range of hashes.

A header says the same to every server, but for the numbers of keys at its end. So a worker writes
all of them at once, and a server reads one for all the workers that are in step.

Ranks are numbered within the team: workers first, then servers.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from psbench.tables.keys import even_slices
from psbench.tables.spec import NO_PULL, TableSpec
from psbench_kernels import Array

ABSENT = -1
# Nothing overlaps the first piece's way up, and each piece costs Python a message.
MOST_PIECES, _LEAST_PIECE_BYTES = 16, 2**17
_PIECE_S = 1e-4  # what a piece of rows costs a server and a worker together
_KEPT_HEADERS = 64


class Kind(IntEnum):
    """What a request asks for. Any that gets a reply may bring a step's gradients along."""

    PULL = 0  # weights for training: make missing rows
    PEEK = 1  # weights, if any, with zeros for missing rows
    FIND = 2  # find the rows of a later pull now; there is no reply
    EARLY = 3  # take dense gradients of a step that has not ended; there is no reply
    TRADE = 4  # the rows that changed, and their keys
    FLUSH = 5  # a reply once every worker has flushed
    STOP = 6  # as FLUSH, and the worker asks nothing more until the server serves again


class Asked(NamedTuple):
    """The weights that a request asks for."""

    train: bool
    pull: int  # its id
    tables: tuple[str, ...]
    pieces: int  # of each sparse table: a power of two, so that workers' pieces nest


class Request(NamedTuple):
    kind: Kind
    asked: Asked
    found: bool = False  # whether the pull's keys came earlier
    wants_turn: bool = False  # whether the server hands out the next batch number
    ahead: int = 0  # how many steps the worker will compute before the one that needs this pull
    samples: int = 0
    steps: int = ABSENT  # that have ended, and whose gradients follow
    lr_scale: float = 1.0
    hyperparameters: Sequence[float] = ()
    pushed: Sequence[str] = ()  # the tables
    # By table, the id of the pull that a gradient belongs to, or NO_PULL if its keys come along.
    pushed_pulls: Mapping[str, int] = {}

    @property
    def ends_step(self) -> bool:
        return self.steps != ABSENT

    @property
    def flushes(self) -> bool:
        return self.kind >= Kind.FLUSH


NO_REQUEST = Request(Kind.PEEK, Asked(False, NO_PULL, (), 1))


class Headers:
    """A request travels as float64, which holds whole numbers exactly."""

    _SCALARS = 9

    def __init__(self, tables: Iterable[str], hyperparameters: int) -> None:
        self.tables, self._zeros = list(tables), (0.0,) * hyperparameters
        self._common = self._SCALARS + 3 * len(self.tables) + hyperparameters
        self.most_values = self._common + (1 + MOST_PIECES) * len(self.tables)
        self._request = lru_cache(_KEPT_HEADERS)(self._parse)

    def write(self, request: Request, servers: int, sizes: Sequence[Array]) -> Array:
        """A row for each server. For each array of keys, `sizes` is `[servers, pieces]`."""
        asked, tables = request.asked, self.tables
        common = [
            *(request.kind, asked.pull, asked.pieces, request.found, request.wants_turn),
            *(request.ahead, request.samples, request.steps, request.lr_scale),
            *(name in asked.tables for name in tables),
            *(name in request.pushed for name in tables),
            *(request.pushed_pulls.get(name, 0) for name in tables),
            *(request.hyperparameters or self._zeros),
        ]
        return np.concatenate((np.full((servers, len(common)), common), *sizes), axis=1)

    def read(self, header: Array) -> tuple[Request, list[float]]:
        """The request, and the sizes of its keys' pieces, which anything may follow."""
        return self._request(header[: self._common].tobytes()), header[self._common :].tolist()

    def _parse(self, common: bytes) -> Request:
        values, tables = np.frombuffer(common).tolist(), self.tables
        kind, pull, pieces, found, wants_turn, *counts = map(int, values[: self._SCALARS - 1])
        lr_scale, *rest = values[self._SCALARS - 1 :]
        pulled, pushed, pulls = (rest[n * len(tables) :][: len(tables)] for n in range(3))
        asked = Asked(kind in (Kind.PULL, Kind.FIND), pull, tuple(compress(tables, pulled)), pieces)
        ahead, samples, steps = counts
        return Request(
            *(Kind(kind), asked, bool(found), bool(wants_turn), ahead, samples, steps, lr_scale),
            *(tuple(rest[3 * len(tables) :]), tuple(compress(tables, pushed))),
            dict(zip(tables, map(int, pulls), strict=True)),
        )


def blank_replies(tables: int, peers: int) -> Array:
    """A reply's header has the next turn, then for each table how many changed rows follow."""
    return np.zeros((peers, 1 + tables), np.int64)


def in_table_order(tables: Iterable[TableSpec]) -> dict[str, TableSpec]:
    return {table.name: table for table in sorted(tables, key=lambda table: table.sparse)}


def piece_count(shard_bytes: float) -> int:
    return int(min(max(shard_bytes // _LEAST_PIECE_BYTES, 1), MOST_PIECES))


def row_piece_count(wire_s: float, tables: int) -> int:
    """For rows that take so long between one worker and one server, each way.

    With P pieces, a step waits for 1/P of that, and pays for each table P times.
    """
    best = math.sqrt(wire_s / (max(tables, 1) * _PIECE_S))
    return 1 << (int(min(max(best, 1), MOST_PIECES)).bit_length() - 1)


def pieces_of(spec: TableSpec, size: int, synchronous: bool) -> list[slice]:
    """Of a shard with so many dense weights. A table of whole tensors is updated whole."""
    if not synchronous or spec.framework_optimizer or (spec.usage_flags and not spec.mean):
        return [slice(0, size)]
    return even_slices(size, piece_count(spec.scale * size * np.dtype(spec.dtype).itemsize))
