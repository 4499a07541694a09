"""A worker's connection to all servers."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from psbench.cluster.codecs import Codec
from psbench.cluster.topology import Team
from psbench.cluster.transport import Transfers, Transport
from psbench.ps import (
    ABSENT,
    Flag,
    Request,
    blank_reply,
    in_table_order,
    pieces_of,
    row_piece_count,
)
from psbench.tables.backend import Backend, Buffer
from psbench.tables.keys import dense_parts, joined, slices
from psbench.tables.spec import NO_PULL, ByPull, Params, Push, TableSpec
from psbench.tables.store import Dealt
from psbench_kernels import Array

Cut = tuple[Array, list[list[slice]]]  # an array, and each server's pieces of it
Keys = tuple[Array, list[slice]]  # and each server's part

_NO_PUSH = Push({}, samples=0, lr_scale=1.0, steps=0)
_DISTINCT_SHARE = 0.5  # of a batch's keys, roughly: pieces are chosen before it is known


class _Order(NamedTuple):
    """A request to all servers."""

    flags: Flag
    push: Push
    pull: int
    ahead: int
    pieces: int
    keys: list[Keys]
    grads: dict[str, Cut]
    answers: dict[str, Cut]


class Reply:
    """What the servers answer to one request. It is whole once `Client.wait` has returned."""

    def __init__(self) -> None:
        self.params = Params({}, {}, {})
        self.transfers = Transfers()
        self.headers: list[Array] = []  # one from each server
        self.sent: list[object] = []  # the request's arrays, kept until they have left

    @property
    def turn(self) -> int:
        """The batch number that the first server handed out, if the request asked."""
        return int(self.headers[0][0])


class Client:
    def __init__(
        self,
        tables: Sequence[TableSpec],
        backend: Backend,
        transport: Transport,
        codecs: Mapping[str, Codec],
        team: Team,
        hyperparameters: int,
        synchronous: bool,
    ) -> None:
        self._tables = specs = in_table_order(tables)
        self._transport, self._codecs, self._hyperparameters = transport, codecs, hyperparameters
        self._servers = range(len(team.roles.workers), transport.size)
        self._dense_pieces = {
            spec.name: [
                [
                    slice(part.start + piece.start, part.start + piece.stop)
                    for piece in pieces_of(spec, part.stop - part.start, synchronous)
                ]
                for part in dense_parts(spec, len(self._servers))
            ]
            for spec in tables
            if not spec.sparse
        }
        # Asynchronous workers fill both directions without pieces, by pulling ahead.
        self._link_bytes_per_s = team.link_bytes_per_s if synchronous and backend.on_host else inf
        self._pulls = ByPull(lambda name: Dealt(specs[name], backend))
        self._changed = {
            t.name: (Buffer(backend, np.uint64), Buffer(backend, t.dtype))
            for t in tables
            if t.sparse
        }
        self._next = Reply()

    def initialise(self, weights: Mapping[str, Array]) -> None:
        """Give the servers their first dense weights. They answer nobody before this."""
        for name, by_server in self._dense_pieces.items():
            for server, pieces in zip(self._servers, by_server, strict=True):
                self._transport.send(weights[name][joined(pieces)], server, self._next.transfers)
        self._transport.wait(self._next.transfers, "the servers to start")

    def deal(self, name: str, keys: Array) -> Dealt:
        """For the next push, whose rows then follow this order and name NO_PULL as their pull."""
        return self._pulls[name, NO_PULL].deal(keys, len(self._servers))

    def request(
        self,
        flags: Flag,
        push: Push | None = None,
        pull: int = NO_PULL,
        keys: Mapping[str, Array] = {},
        dense: Mapping[str, Array] = {},
        ahead: int = 0,
    ) -> Reply:
        """Push, and then pull these keys' rows, and dense tables into these arrays."""
        own_keys, grads = self._pushed(push or _NO_PUSH)  # before the id is dealt anew
        pieces = self._piece_count(keys)
        dealt = self._dealt(pull, keys, 0 if Flag.ANNOUNCED in flags else pieces)
        rows, keys = {n: d.rows for n, d in dealt.items()}, {n: d.keys for n, d in dealt.items()}
        self._next.params = Params(dict(dense), rows, keys)
        weights = {**dense, **{name: own.values for name, own in rows.items()}}
        answers = self._cut(weights, dict.fromkeys(keys, pull))
        if push:
            flags |= Flag.STEP | Flag.REPLACE if push.replaces_early else Flag.STEP
        if Flag.ANNOUNCED not in flags:
            own_keys += [(own.keys, own.parts) for own in dealt.values()]
        order = _Order(flags, push or _NO_PUSH, pull, ahead, pieces, own_keys, grads, answers)
        transport, reply = self._transport, self._next
        transport.meter.switch("push")
        reply.headers = [blank_reply(len(self._tables)) for _ in self._servers]
        # Workers start at different servers, so that they do not all queue at the first.
        for turn in range(len(self._servers)):
            shard = (transport.rank + turn) % len(self._servers)
            transport.receive_header(reply.headers[shard], self._servers[shard], reply.transfers)
            self._send(order, shard)
        transport.post()
        self._next = Reply()
        return reply

    def announce(self, pull: int, keys: Mapping[str, Array]) -> None:
        """Send a training pull's keys ahead of its request, which must then say so."""
        pieces = self._piece_count(keys)
        dealt = self._dealt(pull, keys, pieces)
        own_keys = [(own.keys, own.parts) for own in dealt.values()]
        rows = self._cut(
            {n: own.rows.values for n, own in dealt.items()}, dict.fromkeys(keys, pull)
        )
        order = _Order(Flag.ANNOUNCE, _NO_PUSH, pull, 0, pieces, own_keys, {}, rows)
        for shard in range(len(self._servers)):
            self._send(order, shard)
        self._transport.keep_moving(self._next.transfers)

    def wait(self, reply: Reply) -> Reply:
        self._transport.meter.switch("wait")
        self._transport.wait(reply.transfers, "the servers' reply")
        reply.sent.clear()
        return reply

    def done(self, reply: Reply) -> bool:
        return self._transport.done(reply.transfers)

    def push_early(self, name: str, grads: Array) -> None:
        """Start a dense gradient on its way. The next push counts it in."""
        order = _Order(Flag.EARLY, _NO_PUSH, NO_PULL, 0, 1, [], self._cut({name: grads}, {}), {})
        for shard, pieces in enumerate(self._dense_pieces[name]):
            if len(grads[joined(pieces)]):
                self._send(order, shard)
        self._transport.post()

    def trade(
        self, flags: Flag, push: Push | None, dense: Mapping[str, Array]
    ) -> tuple[Reply, list[tuple[str, Array, Array]]]:
        """Push, and pull the dense weights.

        Returns each sparse table's name, and the keys and weights of the rows that changed.
        """
        reply, changed = self.wait(self.request(flags | Flag.TRADE, push, 0, dense=dense)), []
        for column, (name, table) in enumerate(self._tables.items(), start=1):
            if table.sparse:
                parts = slices([int(header[column]) for header in reply.headers])
                changed_keys = self._changed[name][0].empty(parts[-1].stop)
                weights = self._changed[name][1].empty(parts[-1].stop, table.width)
                for server, part in zip(self._servers, parts, strict=True):
                    self._transport.receive(changed_keys[part], server, reply.transfers)
                    self._transport.receive(weights[part], server, reply.transfers)
                changed.append((name, changed_keys, weights))
        return self.wait(reply), changed

    def _dealt(self, pull: int, keys: Mapping[str, Array], pieces: int) -> dict[str, Dealt]:
        """In table order. Without `pieces`, they have been dealt already."""
        dealt = {name: self._pulls[name, pull] for name in self._tables if name in keys}
        for name, own in dealt.items() if pieces else ():
            own.deal(keys[name], len(self._servers), pieces)
        return dealt

    def _piece_count(self, keys: Mapping[str, Array]) -> int:
        if self._link_bytes_per_s == inf:
            return 1
        specs = self._tables
        size_bytes = sum(
            len(own) * specs[name].width * np.dtype(specs[name].dtype).itemsize
            for name, own in keys.items()
        )
        wire_s = _DISTINCT_SHARE * size_bytes / len(self._servers) / self._link_bytes_per_s
        return row_piece_count(wire_s, len(keys))

    def _pushed(self, push: Push) -> tuple[list[Keys], dict[str, Cut]]:
        grads = self._cut(push.grads, push.pulls)
        without_pull = (name for name in grads if push.pulls.get(name) == NO_PULL)
        dealt = [self._pulls[name, NO_PULL] for name in without_pull if self._tables[name].sparse]
        # Copies, since the next push may be dealt before this one has left.
        return [(own.keys.copy(), own.parts) for own in dealt], grads

    def _cut(self, arrays: Mapping[str, Array], pulls: Mapping[str, int]) -> dict[str, Cut]:
        return {
            name: (
                arrays[name],
                self._dense_pieces.get(name) or self._pulls[name, pulls.get(name, 0)].pieces,
            )
            for name in filter(arrays.__contains__, self._tables)
        }

    def _send(self, order: _Order, shard: int) -> None:
        transport, server, transfers = self._transport, self._servers[shard], self._next.transfers
        push = order.push
        grads, answers = (
            {
                name: [array[piece] for piece in pieces[shard]]
                for name, (array, pieces) in cut.items()
            }
            for cut in (order.grads, order.answers)
        )
        header = Request(
            *(order.flags, push.samples, push.steps, order.pull, order.ahead, order.pieces),
            [sum(map(len, grads[name])) if name in grads else ABSENT for name in self._tables],
            [push.pulls.get(name, 0) for name in self._tables],
            [sum(map(len, answers[name])) if name in answers else ABSENT for name in self._tables],
            *(push.lr_scale, push.hyperparameters),
            [
                len(piece)
                for name in answers
                if self._tables[name].sparse
                for piece in answers[name]
            ],
        ).header(self._hyperparameters)
        self._next.sent += header, order
        for pieces in answers.values() if Flag.ANNOUNCE not in order.flags else ():
            for piece in pieces:
                transport.receive(piece, server, transfers)
        transport.send_header(header, server, transfers)
        for keys, parts in order.keys:
            transport.send(keys[parts[shard]], server, transfers)
        for name, pieces in grads.items():
            for piece in pieces:
                transport.send(piece, server, transfers, self._codecs.get(name))
