"""A worker's connection to all servers."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple, Self

import numpy as np

from psbench.cluster.codecs import Codecs
from psbench.cluster.topology import Team
from psbench.cluster.transport import Transfers, Transport
from psbench.ps import (
    ABSENT,
    Kind,
    Request,
    blank_reply,
    in_table_order,
    pieces_of,
    row_piece_count,
)
from psbench.tables.backend import Backend, Buffer
from psbench.tables.keys import dense_parts, joined, slices
from psbench.tables.spec import NO_PULL, ByPull, Push, TableSpec
from psbench.tables.store import Dealt
from psbench_kernels import Array

Cut = tuple[Array, list[list[slice]]]  # an array, and each server's pieces of it
Keys = tuple[Array, list[slice]]  # and each server's part

_NO_PUSH = Push({}, samples=0, lr_scale=1.0, steps=ABSENT)
_DISTINCT_SHARE = 0.5  # of a batch's keys, roughly: pieces are chosen before it is known


class Message(NamedTuple):
    """A request to all servers, before it is cut into each one's part."""

    kind: Kind
    push: Push = _NO_PUSH
    keys: Sequence[Keys] = ()
    grads: Mapping[str, Cut] = {}
    answers: Mapping[str, Cut] = {}
    pull: int = NO_PULL
    pieces: int = 1
    ahead: int = 0
    wants_turn: bool = False


class Pieced(Dealt):
    parts: list[slice]  # of the keys and rows, by server
    pieces: list[list[slice]]  # of each server's part

    def deal(self, keys: Array, shards: int, pieces: int = 1) -> Self:
        """A shard is a range of hashes, so its pieces are the shards of a finer deal."""
        fine = slices(super().deal(keys, shards * pieces).sizes.tolist())
        self.pieces = [fine[start : start + pieces] for start in range(0, len(fine), pieces)]
        self.parts = fine if pieces == 1 else list(map(joined, self.pieces))
        return self


class Reply:
    """The room for the servers' answer to one request. It is whole after `Client.wait`."""

    def __init__(self, pull: int = NO_PULL, dense: Mapping[str, Array] = {}) -> None:
        self.pull, self.dense = pull, dense
        self.dealt: dict[str, Pieced] = {}  # the sparse tables, in table order
        self.pieces = 1  # of each of those for a server; 0 once the servers have their keys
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
        codecs: Codecs,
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
        self._link_bytes_per_s = (
            team.link_bytes_per_s if synchronous and not backend.is_gpu else inf
        )
        self._pulls = ByPull(lambda name: Pieced(specs[name], backend))
        self._changed = {
            t.name: (Buffer(backend, np.uint64), Buffer(backend, t.dtype))
            for t in tables
            if t.sparse
        }
        self._asked: dict[tuple[str, int], list[list[slice]]] = {}  # the pieces, by table and pull
        self._sending = Reply()  # what has no reply of its own is awaited with the next request

    def initialise(self, weights: Mapping[str, Array]) -> None:
        """Give the servers their first dense weights. They answer nobody before this."""
        sending = Transfers()
        for name, by_server in self._dense_pieces.items():
            for server, pieces in zip(self._servers, by_server, strict=True):
                self._transport.send(weights[name][joined(pieces)], server, sending)
        self._transport.wait(sending, "the servers to start")

    def deal(self, name: str, keys: Array) -> Dealt:
        """For the next push, whose rows then follow this order and name NO_PULL as their pull."""
        return self._pulls[name, NO_PULL].deal(keys, len(self._servers))

    def route(self, pull: int, keys: Mapping[str, Array]) -> Reply:
        reply = Reply(pull)
        reply.pieces = self._piece_count(keys)
        for name in filter(keys.__contains__, self._tables):
            dealt = self._pulls[name, pull]
            reply.dealt[name] = dealt.deal(keys[name], len(self._servers), reply.pieces)
        return reply

    def find(self, reply: Reply) -> None:
        """Send a training pull's keys ahead of its request."""
        message = self._pulling(Message(Kind.FIND), reply)
        for shard in range(len(self._servers)):
            self._send(message, shard)
        reply.pieces = 0

    def request(
        self, kind: Kind, push: Push | None, reply: Reply, ahead: int = 0, wants_turn: bool = False
    ) -> Reply:
        """Push, and then pull all that the reply has room for."""
        message = Message(kind, ahead=ahead, wants_turn=wants_turn)
        message = self._pulling(self._pushing(message, push) if push else message, reply)
        transport, sending = self._transport, self._sending
        transport.meter.switch("push")
        reply.transfers, reply.sent = sending.transfers, sending.sent
        reply.headers = [blank_reply(len(self._tables)) for _ in self._servers]
        # Workers start at different servers, so that they do not all queue at the first.
        for turn in range(len(self._servers)):
            shard = (transport.rank + turn) % len(self._servers)
            transport.receive_header(reply.headers[shard], self._servers[shard], reply.transfers)
            self._send(message, shard)
        transport.post()
        self._sending = Reply()
        return reply

    def wait(self, reply: Reply) -> Reply:
        self._transport.meter.switch("wait")
        self._transport.wait(reply.transfers, "the servers' reply")
        reply.sent.clear()
        return reply

    def push_early(self, name: str, grads: Array) -> None:
        """Start a dense gradient on its way. The next push counts it in."""
        message = Message(Kind.EARLY, grads={name: (grads, self._dense_pieces[name])})
        for shard, pieces in enumerate(self._dense_pieces[name]):
            if len(grads[joined(pieces)]):
                self._send(message, shard)
        self._transport.post()

    def trade(
        self, push: Push | None, dense: Mapping[str, Array], wants_turn: bool
    ) -> tuple[Reply, list[tuple[str, Array, Array]]]:
        """Push, and pull the dense weights.

        Returns each sparse table's name, and the keys and weights of the rows that changed.
        """
        reply, changed = Reply(0, dense), []
        self.wait(self.request(Kind.TRADE, push, reply, wants_turn=wants_turn))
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

    def _pushing(self, message: Message, push: Push) -> Message:
        keys, grads = [], {}
        for name in filter(push.grads.__contains__, self._tables):
            if name in self._dense_pieces:
                pieces = self._dense_pieces[name]
            elif (pull := push.pulls.get(name, 0)) != NO_PULL:
                pieces = self._asked[name, pull]
            else:
                dealt = self._pulls[name, NO_PULL]
                keys.append((dealt.keys.copy(), dealt.parts))  # the next push may be dealt soon
                pieces = dealt.pieces
            grads[name] = push.grads[name], pieces
        return message._replace(push=push, keys=keys, grads=grads)

    def _pulling(self, message: Message, reply: Reply) -> Message:
        dense, keys = self._dense_pieces, list(message.keys)
        answers = {name: (reply.dense[name], dense[name]) for name in dense if name in reply.dense}
        for name, dealt in reply.dealt.items():
            answers[name] = dealt.rows.values, dealt.pieces
            self._asked[name, reply.pull] = dealt.pieces
            if reply.pieces:
                keys.append((dealt.keys, dealt.parts))
        return message._replace(keys=keys, answers=answers, pull=reply.pull, pieces=reply.pieces)

    def _send(self, message: Message, shard: int) -> None:
        transport, server, push = self._transport, self._servers[shard], message.push
        transfers = self._sending.transfers
        grads, answers = (
            {
                name: [array[piece] for piece in pieces[shard]]
                for name, (array, pieces) in cut.items()
            }
            for cut in (message.grads, message.answers)
        )
        header = Request(
            *(message.kind, message.wants_turn, push.samples, push.steps),
            *(message.pull, message.ahead, message.pieces),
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
        self._sending.sent += header, message
        if message.kind != Kind.FIND:
            codecs = self._codecs.rows if message.kind == Kind.PULL else {}
            for name, pieces in answers.items():
                for piece in pieces:
                    transport.receive(piece, server, transfers, codecs.get(name))
        transport.send_header(header, server, transfers)
        for keys, parts in message.keys:
            transport.send(keys[parts[shard]], server, transfers)
        for name, pieces in grads.items():
            for piece in pieces:
                transport.send(piece, server, transfers, self._codecs.grads.get(name))
