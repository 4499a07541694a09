"""What a worker and a server say to each other.

A request is a header followed by arrays, which travel straight from where they lie: first keys,
then a step's gradients, each in table order, which has the dense tables first. The reply is a
header, and the weights in table order. Gradients need no keys if they name their pull, whose row
numbers the server has kept. A server answers each worker's requests in order.

A synchronous worker sends its next keys before it computes. The server finds their rows
meanwhile, and reads them only after the update.

A synchronous server's large shards travel in pieces. It updates and returns one while the next
arrives, so both directions of a link are in use. A piece of a sparse table is a range of hashes.

Ranks are numbered within the team: workers first, then servers.
"""

import math
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from psbench.tables.keys import even_slices
from psbench.tables.spec import TableSpec
from psbench_kernels import Array

ABSENT = -1
# Nothing overlaps the first piece's way up, and each piece costs Python a message.
MOST_PIECES, _LEAST_PIECE_BYTES = 16, 2**17
_PIECE_S = 1e-4  # what a piece of rows costs a server and a worker together
_COUNTS = 7  # whole numbers that start a header


class Kind(IntEnum):
    """What a request asks for. Any that gets a reply may bring a step's gradients along."""

    PULL = 0  # weights for training: make missing rows
    PEEK = 1  # weights, if any, with zeros for missing rows
    FIND = 2  # find the rows of a later pull now; there is no reply
    EARLY = 3  # take dense gradients of a step that has not ended; there is no reply
    TRADE = 4  # the rows that changed, and their keys
    FLUSH = 5  # a reply once every worker has flushed
    STOP = 6  # as FLUSH, and the worker asks nothing more until the server serves again


class Request(NamedTuple):
    """A request's header. It travels as float64, which holds whole numbers exactly."""

    kind: Kind
    wants_turn: bool  # whether the server hands out the next batch number
    samples: int
    steps: int  # that have ended, and whose gradients follow; or ABSENT
    pull: int  # the id of the pull that it asks for
    ahead: int  # how many steps the worker will compute before the one that needs this pull
    # Of each sparse table that it pulls: a power of two, so that workers' pieces nest. It is 0 if
    # the keys do not follow, since their rows have been found.
    pieces: int
    # By table: the rows (or weights, if dense) that are pushed, or ABSENT; the id of the pull that
    # they belong to, or NO_PULL if their keys come along; and the rows that are pulled, or ABSENT.
    pushed: list[int]
    pushed_pulls: list[int]
    pulled: list[int]
    lr_scale: float
    hyperparameters: Sequence[float]
    piece_sizes: list[int]  # end to end

    @property
    def ends_step(self) -> bool:
        return self.steps != ABSENT

    @property
    def flushes(self) -> bool:
        return self.kind >= Kind.FLUSH

    @staticmethod
    def size(tables: int, hyperparameters: int) -> int:
        """At most."""
        return _COUNTS + 1 + (3 + MOST_PIECES) * tables + hyperparameters

    def header(self, hyperparameters: int) -> Array:
        by_table = *self.pushed, *self.pushed_pulls, *self.pulled
        reals = self.lr_scale, *(self.hyperparameters or [0] * hyperparameters)
        return np.array([*self[:_COUNTS], *by_table, *reals, *self.piece_sizes], np.float64)

    @classmethod
    def read(cls, header: Array, tables: int, hyperparameters: int) -> "Request":
        reals = _COUNTS + 3 * tables
        sizes = reals + 1 + hyperparameters
        whole = header[:reals].astype(int).tolist()
        kind, wants_turn, samples, steps, pull, ahead, pieces, *counts = whole
        by_table = counts[:tables], counts[tables : 2 * tables], counts[2 * tables :]
        lr_scale, *own = header[reals:sizes].tolist()
        piece_sizes = header[sizes : sizes + pieces * tables].astype(int).tolist()
        start = Kind(kind), wants_turn, samples, steps, pull, ahead, pieces
        return cls(*start, *by_table, lr_scale, own, piece_sizes)


def blank_reply(tables: int) -> Array:
    """A reply's header: the next turn, then for each table how many changed rows follow."""
    return np.zeros(1 + tables, np.int64)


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
