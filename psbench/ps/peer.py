"""A server's side of the conversation with one worker."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from psbench.cluster.codecs import Codecs
from psbench.cluster.transport import Transfers, Transport
from psbench.ps import ABSENT, Kind, Request, blank_reply, in_table_order, pieces_of
from psbench.tables.backend import Buffer
from psbench.tables.keys import joined, slices
from psbench.tables.spec import NO_PULL, ByPull
from psbench.tables.store import Store, readers_of
from psbench_kernels import Array

Item = TypeVar("Item")


class Located(NamedTuple):
    """A pull's row numbers, and the pieces in which its rows and their gradients travel."""

    numbers: Array
    pieces: list[slice]


class Gradient(NamedTuple):
    values: Array
    pieces: list[slice]
    rows: Array  # the numbers of a sparse table's rows that it belongs to


class Pushed(NamedTuple):
    """A push on a server. Its arrays last until the worker's next request."""

    worker: int
    request: Request
    version: int  # how many of the server's updates its weights included
    grads: dict[str, Gradient]

    def copy(self) -> "Pushed":
        grads = {
            n: Gradient(g.values.copy(), g.pieces, g.rows.copy()) for n, g in self.grads.items()
        }
        return self._replace(grads=grads)


class Peer:
    def __init__(
        self,
        rank: int,
        store: Store,
        transport: Transport,
        codecs: Codecs,
        hyperparameters: int,
        synchronous: bool,
    ) -> None:
        self.rank, self._store, self._transport, self._codecs = rank, store, transport, codecs
        self._synchronous, backend = synchronous, store.backend
        self._tables = in_table_order(table.spec for table in store.tables.values())
        self._dense_pieces = {
            name: pieces_of(table.spec, len(table.weights), synchronous)
            for name, table in store.dense.items()
        }
        self._readers = readers_of(store.sparse, backend)
        # A pull may take the id of the one whose gradients it comes with, so each id has two.
        self._numbers = ByPull(lambda _: deque(Buffer(backend, np.int64) for _ in range(2)))
        self._located: dict[tuple[str, int], Located] = {}
        self._grads, self._weights = (
            {name: Buffer(backend, t.spec.dtype) for name, t in store.tables.items()}
            for _ in range(2)
        )
        self._pulled_keys, self._pushed_keys = (
            {name: Buffer(backend, np.uint64) for name in store.sparse} for _ in range(2)
        )
        self.header = np.zeros(Request.size(len(store.tables), hyperparameters))
        self._hyperparameters, self._reply = hyperparameters, blank_reply(len(store.tables))
        self.transfers = Transfers()  # what must end before its request is handled
        # The arrays of a synchronous step are awaited only when they are needed: the keys together,
        # and each table's gradients piece by piece.
        self._keys_due: Transfers | None = None
        self._pieces_due: dict[str, list[Transfers]] = {}

        self.clock = 0  # steps since the last flush
        self.versions = {0: 0}  # by pull id, the server's updates that its weights include
        self.request = Request.read(self.header, len(store.tables), hyperparameters)
        self.grads: dict[str, Array] = {}
        self.pushed_keys: dict[str, Array] = {}  # of gradients that belong to no pull
        self._pushed_pulls: dict[str, int] = {}
        self._pushed: dict[str, Located] = {}
        self._keys: dict[str, Array] = {}
        self._owed: dict[str, list[slice]] = {}  # the pieces that it pulls, and has not got

    def begin(self) -> None:
        """Start receiving the arrays that the header announces."""
        ended = self.request.ends_step  # otherwise some may have come ahead of their step
        self.request = request = Request.read(self.header, len(self._tables), self._hyperparameters)
        if ended:
            self.grads = {}
        self._pushed_pulls = dict(zip(self._tables, request.pushed_pulls, strict=True))
        pushed, pulled = (
            {name: n for name, n in zip(self._tables, counts, strict=True) if n != ABSENT}
            for counts in (request.pushed, request.pulled)
        )
        self.pushed_keys, self._pushed, self._keys, self._owed = {}, {}, {}, {}
        lazily = self._synchronous and request.ends_step
        self._keys_due = Transfers() if lazily else None
        for name in filter(self._pushed_keys.__contains__, pushed):
            if (pull := self._pushed_pulls[name]) == NO_PULL:
                self.pushed_keys[name] = self._receive_keys(self._pushed_keys[name], pushed[name])
            else:
                self._pushed[name] = self._located[name, pull]
        piece_sizes = iter(request.piece_sizes)
        for name, count in pulled.items():
            if name in self._dense_pieces:
                self._owed[name] = list(self._dense_pieces[name])
                continue
            if request.pieces:
                self._keys[name] = self._receive_keys(self._pulled_keys[name], count)
                pieces = slices([next(piece_sizes) for _ in range(request.pieces)])
                (buffers := self._numbers[name, request.pull]).rotate()
                self._located[name, request.pull] = Located(buffers[0].empty(count), pieces)
            self._owed[name] = list(self._located[name, request.pull].pieces)
        for name, count in pushed.items():
            self._receive_grads(name, count, lazily)

    def find_rows(self) -> None:
        for name, keys in self._keys.items():
            self._store.sparse[name].find_or_insert(
                keys, self._located[name, self.request.pull].numbers
            )

    def pushed(self) -> Pushed:
        """Under a synchronous server, each part of a gradient must still be awaited."""
        grads = {}
        for name, values in self.grads.items():
            if name in self.pushed_keys:
                self._readers[name, NO_PULL].locate(self.pushed_keys[name])
                rows = self._readers[name, NO_PULL].numbers
            else:
                rows = self._pushed[name].numbers if name in self._pushed else values[:0]
            grads[name] = Gradient(values, self._pushed_pieces(name), rows)
        version = self.versions.get(max([*self._pushed_pulls.values(), 0]), 0)
        return Pushed(self.rank, self.request, version, grads)

    def pieces_owed(self, name: str) -> int:
        """In how many pieces this table's weights go back, if they do."""
        return len(self._owed.get(name, ()))

    def await_part(self, name: str, part: int, parts: int) -> None:
        """For one of so many equal shares of the gradient's pieces."""
        if self._keys_due and name in self._pulled_keys:
            self._transport.wait(self._keys_due, "a worker's keys")
            self._keys_due = None
        for due in share(self._pieces_due.get(name, []), part, parts):
            self._transport.wait(due, "a worker's gradients")

    def await_request(self) -> None:
        for due in (self._keys_due, *(due for own in self._pieces_due.values() for due in own)):
            if due:
                self._transport.wait(due, "a worker's gradients and keys")
        self._keys_due, self._pieces_due = None, {}

    def return_part(self, name: str, parts_left: int) -> None:
        """Send the next share of a table's weights ahead of the reply, if it pulls them."""
        if owed := self._owed.get(name):
            due = len(owed) // parts_left
            self._send_weights(name, owed[:due])
            del owed[:due]
            self._transport.post()

    def reply(self, turn: int, changed: Mapping[str, Array]) -> None:
        """`changed` holds the keys that a trade sends back, in table order."""
        self._reply[:] = [turn, *(len(changed.get(name, ())) for name in self._tables)]
        self._transport.send_header(self._reply, self.rank, self.transfers)
        for name, pieces in self._owed.items():
            if pieces:
                self._send_weights(name, pieces)
        for name, keys in changed.items():
            self._send(keys)
            self._send(self._readers[name, NO_PULL].read(keys, create=False))
        self._transport.post()

    def _pushed_pieces(self, name: str) -> list[slice]:
        if name in self._pushed:
            return self._pushed[name].pieces
        return self._dense_pieces.get(name) or [slice(0, len(self.grads[name]))]

    def _receive_keys(self, buffer: Buffer, count: int) -> Array:
        keys = buffer.empty(count)
        self._transport.receive(keys, self.rank, self._keys_due or self.transfers)
        return keys

    def _receive_grads(self, name: str, count: int, lazily: bool) -> None:
        shape = (count, self._tables[name].width) if self._tables[name].sparse else (count,)
        self.grads[name] = grads = self._grads[name].empty(*shape)
        pieces = self._pushed_pieces(name)
        dues = [Transfers() if lazily else self.transfers for _ in pieces]
        if lazily:
            self._pieces_due[name] = dues
        for piece, due in zip(pieces, dues, strict=True):
            self._transport.receive(grads[piece], self.rank, due, self._codecs.grads.get(name))

    def _send_weights(self, name: str, pieces: list[slice]) -> None:
        if name in self._store.dense:
            weights = self._store.dense[name].weights
            # A synchronous update needs this worker's next push, so it cannot overtake these.
            if not self._synchronous:
                weights, live = self._weights[name].empty(len(weights)), weights
                weights[:] = live
        else:
            table, own = self._store.sparse[name], joined(pieces)
            numbers = self._located[name, self.request.pull].numbers
            weights = self._weights[name].empty(len(numbers), table.spec.width)
            locate = table.find_or_insert if self.request.kind == Kind.PULL else table.find
            with self._store.backend.graph():
                if name in self._keys:
                    locate(self._keys[name][own], numbers[own])
                table.read(numbers[own], weights[own])
        codec = self._codecs.rows.get(name) if self.request.kind == Kind.PULL else None
        for piece in pieces:
            self._transport.send(weights[piece], self.rank, self.transfers, codec)

    def _send(self, array: Array) -> None:
        self._transport.send(array, self.rank, self.transfers)


def share(pieces: list[Item], part: int, parts: int) -> list[Item]:
    return pieces[len(pieces) * part // parts : len(pieces) * (part + 1) // parts]
