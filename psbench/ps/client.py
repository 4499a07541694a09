"""A worker's connection to all servers."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from math import inf
from typing import Self

import numpy as np

from psbench.cluster.codecs import Codecs
from psbench.cluster.topology import Team
from psbench.cluster.transport import Transfers, Transport
from psbench.ps import (
    NO_REQUEST,
    Asked,
    Headers,
    Kind,
    Request,
    blank_replies,
    in_table_order,
    pieces_of,
    row_piece_count,
)
from psbench.tables.backend import Backend, Buffer
from psbench.tables.keys import dense_parts, slices
from psbench.tables.spec import NO_PULL, ByPull, Push, TableSpec
from psbench.tables.store import Dealt
from psbench_kernels import Array

Pieces = list[list[slice]]  # for each piece, every server's part
Keys = tuple[Array, list[slice], Array]  # with every server's part, and the sizes of its pieces

_DISTINCT_SHARE = 0.5  # of a batch's keys, roughly: pieces are chosen before it is known


class Pieced(Dealt):
    pieces: Pieces  # of the keys and rows
    by_server: Keys

    def deal(self, keys: Array, shards: int, pieces: int = 1) -> Self:
        """A shard is a range of hashes, so its pieces are the shards of a finer deal."""
        sizes = super().deal(keys, shards * pieces).sizes.reshape(shards, pieces)
        fine = slices(self.sizes.tolist())
        self.pieces = [fine[piece::pieces] for piece in range(pieces)]
        self.by_server = self.keys, fine if pieces == 1 else slices(sizes.sum(1).tolist()), sizes
        return self


class Reply:
    """The room for the servers' answer to one request. It is whole after `Client.wait`."""

    def __init__(self, pull: int = NO_PULL, dense: Mapping[str, Array] = {}) -> None:
        self.pull, self.dense = pull, dense
        self.dealt: dict[str, Pieced] = {}  # the sparse tables, in table order
        self.pieces = 1  # of each of those for a server
        self.found = False  # whether the servers have their keys
        self.transfers = Transfers()
        self.headers = np.empty((0, 0), np.int64)  # one from each server

    @property
    def turn(self) -> int:
        """The batch number that the first server handed out, if the request asked."""
        return int(self.headers[0, 0])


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
        self._transport, self._codecs = transport, codecs
        self._headers = Headers(specs, hyperparameters)
        self._servers = range(len(team.roles.workers), transport.size)
        self._dense_parts = {
            spec.name: dense_parts(spec, len(self._servers)) for spec in tables if not spec.sparse
        }
        self._dense_pieces = {
            name: _dense_pieces(specs[name], parts, synchronous)
            for name, parts in self._dense_parts.items()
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
        self._asked: dict[tuple[str, int], Pieces] = {}  # by table and pull
        self._sending = Transfers()  # what has no reply of its own is awaited with the next request

    def initialise(self, weights: Mapping[str, Array]) -> None:
        """Give the servers their first dense weights. They answer nobody before this."""
        for name, parts in self._dense_parts.items():
            self._transport.scatter(weights[name], parts, self._servers, self._sending)
        self._transport.wait(self._sending, "the servers to start")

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
        asked = Asked(True, reply.pull, tuple(reply.dealt), reply.pieces)
        self._send(Request(Kind.FIND, asked), [own.by_server for own in reply.dealt.values()])
        reply.found = True

    def request(
        self, kind: Kind, push: Push | None, reply: Reply, ahead: int = 0, wants_turn: bool = False
    ) -> Reply:
        """Push, and then pull all that the reply has room for."""
        transport, servers, transfers = self._transport, self._servers, self._sending
        transport.meter.switch("push")
        reply.transfers, reply.headers = transfers, blank_replies(len(self._tables), len(servers))
        transport.receive_headers(reply.headers, servers, transfers)
        codecs = self._codecs.rows if kind == Kind.PULL else {}
        for name, (weights, pieces) in (room := self._room_in(reply)).items():
            for parts in pieces:
                transport.gather(weights, parts, servers, transfers, codecs.get(name))
        asked = Asked(kind == Kind.PULL, reply.pull, tuple(room), reply.pieces)
        request = Request(kind, asked, reply.found, wants_turn, ahead)
        keys = [] if reply.found else [own.by_server for own in reply.dealt.values()]
        if push:
            self._push(request, push, keys)
        else:
            self._send(request, keys)
        # Only now, since a pull may take the id of the one whose gradients it goes with.
        self._asked |= {(name, reply.pull): own.pieces for name, own in reply.dealt.items()}
        transport.post()
        self._sending = Transfers()
        return reply

    def wait(self, reply: Reply) -> Reply:
        self._transport.meter.switch("wait")
        self._transport.wait(reply.transfers, "the servers' reply")
        return reply

    def push_early(self, name: str, grads: Array) -> None:
        """Start a dense gradient on its way. The next push counts it in."""
        holder, request = self._tables[name].server, Request(Kind.EARLY, NO_REQUEST.asked)
        servers = self._servers if holder is None else self._servers[holder : holder + 1]
        headers = self._headers.write(request._replace(pushed=[name]), len(servers), [])
        self._transport.send_headers(headers, servers, self._sending)
        self._send_grads(name, grads, self._dense_pieces[name])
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
                parts = slices(reply.headers[:, column].tolist())
                changed_keys = self._changed[name][0].empty(parts[-1].stop)
                weights = self._changed[name][1].empty(parts[-1].stop, table.width)
                for array in (changed_keys, weights):
                    self._transport.gather(array, parts, self._servers, reply.transfers)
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

    def _room_in(self, reply: Reply) -> dict[str, tuple[Array, Pieces]]:
        dense = self._dense_pieces
        room = {name: (reply.dense[name], dense[name]) for name in dense if name in reply.dense}
        for name, dealt in reply.dealt.items():
            room[name] = dealt.rows.values, dealt.pieces
        return room

    def _push(self, request: Request, push: Push, pulled_keys: Sequence[Keys]) -> None:
        keys, grads = [], {}
        for name in filter(push.grads.__contains__, self._tables):
            if name in self._dense_pieces:
                grads[name] = self._dense_pieces[name]
            elif (pull := push.pulls.get(name, 0)) != NO_PULL:
                grads[name] = self._asked[name, pull]
            else:
                dealt = self._pulls[name, NO_PULL]
                keys.append((dealt.keys.copy(), *dealt.by_server[1:]))  # the next is dealt soon
                grads[name] = dealt.pieces
        request = request._replace(
            samples=push.samples,
            steps=push.steps,
            lr_scale=push.lr_scale,
            hyperparameters=push.hyperparameters,
            pushed=tuple(grads),
            pushed_pulls=push.pulls,
        )
        self._send(request, [*keys, *pulled_keys])
        for name, pieces in grads.items():
            self._send_grads(name, push.grads[name], pieces)

    def _send(self, request: Request, keys: Sequence[Keys]) -> None:
        headers = self._headers.write(request, len(self._servers), [sizes for *_, sizes in keys])
        self._transport.send_headers(headers, self._servers, self._sending)
        for array, parts, _ in keys:
            self._transport.scatter(array, parts, self._servers, self._sending)

    def _send_grads(self, name: str, grads: Array, pieces: Pieces) -> None:
        codec = self._codecs.grads.get(name)
        for parts in pieces:
            self._transport.scatter(grads, parts, self._servers, self._sending, codec)


def _dense_pieces(spec: TableSpec, parts: Sequence[slice], synchronous: bool) -> Pieces:
    by_server = (
        [
            slice(part.start + piece.start, part.start + piece.stop)
            for piece in pieces_of(spec, part.stop - part.start, synchronous)
        ]
        for part in parts
    )
    return list(map(list, zip_longest(*by_server, fillvalue=slice(0, 0))))
