"""A server's side of the conversation with one worker."""

from collections.abc import Mapping

import numpy as np

from psbench.cluster.codecs import Codec
from psbench.cluster.transport import Transfers, Transport
from psbench.ps import ABSENT, Flag, Request, blank_reply, in_table_order, pieces_of
from psbench.tables.backend import Buffer
from psbench.tables.spec import NO_PULL
from psbench.tables.store import Reader, Store, readers_of
from psbench_kernels import Array


class Peer:
    def __init__(
        self,
        rank: int,
        store: Store,
        transport: Transport,
        codecs: Mapping[str, Codec],
        hyperparameters: int,
        synchronous: bool,
    ) -> None:
        self.rank, self._store, self._transport, self._codecs = rank, store, transport, codecs
        self._synchronous, backend = synchronous, store.backend
        self._tables = in_table_order(table.spec for table in store.tables.values())
        self.pieces = {
            name: pieces_of(table.spec, len(table.weights), synchronous)
            for name, table in store.dense.items()
        }
        self.readers = readers_of(store.sparse, backend)
        self._grads = {name: Buffer(backend, t.spec.dtype) for name, t in store.tables.items()}
        self._keys = {name: Buffer(backend, np.uint64) for name in store.sparse}
        self._copies = {name: Buffer(backend, t.spec.dtype) for name, t in store.dense.items()}
        self.header = np.zeros(Request.size(len(store.tables), hyperparameters))
        self._reply = blank_reply(len(store.tables))
        self.transfers = Transfers()  # what must end before its request is handled
        # The arrays of a synchronous step are awaited only when they are needed: each dense piece
        # by its table and its start, and the others together.
        self._pieces_due: dict[tuple[str, int], Transfers] = {}
        self._rest_due: Transfers | None = None

        self.clock = 0  # steps since the last flush
        self.versions = {0: 0}  # by pull id, the server's updates that its weights include
        self.request = Request.read(self.header, len(store.tables))
        self.grads: dict[str, Array] = {}
        self.keys: dict[str, Array] = {}
        self.pushed_pulls: dict[str, int] = {}
        self._owed: list[str] = []  # the tables that it pulls, and has not got

    def begin(self) -> None:
        """Start receiving the arrays that the header announces."""
        ended = Flag.STEP in self.request.flags  # otherwise some may have come ahead of their step
        self.request = request = Request.read(self.header, len(self._tables))
        if ended or Flag.REPLACE in request.flags:
            self.grads = {}
        self.pushed_pulls = dict(zip(self._tables, request.pushed_pulls, strict=True))
        self.keys, self._owed = {}, []
        lazily = self._synchronous and Flag.STEP in request.flags
        self._rest_due = Transfers() if lazily else None
        due, receive = self._rest_due or self.transfers, self._transport.receive
        for (name, spec), count in zip(self._tables.items(), request.pushed, strict=True):
            if count == ABSENT:
                continue
            if spec.sparse:
                self.grads[name] = self._grads[name].empty(count, spec.width)
                receive(self.grads[name], self.rank, due, self._codecs.get(name))
                continue
            self.grads[name] = self._grads[name].empty(count)
            for piece in self.pieces[name]:
                own = due
                if lazily:
                    own = self._pieces_due[name, piece.start] = Transfers()
                receive(self.grads[name][piece], self.rank, own, self._codecs.get(name))
        for name, count in zip(self._tables, request.pulled, strict=True):
            if count != ABSENT:
                self._owed.append(name)
                if name in self._keys:
                    self.keys[name] = self._keys[name].empty(count)
                    receive(self.keys[name], self.rank, due)

    def await_piece(self, name: str, start: int) -> None:
        if due := self._pieces_due.pop((name, start), None):
            self._transport.wait(due, "a worker's gradients")

    def await_request(self) -> None:
        while self._pieces_due:
            self.await_piece(*next(iter(self._pieces_due)))
        if self._rest_due:
            self._transport.wait(self._rest_due, "a worker's gradients and keys")
            self._rest_due = None

    def pushed_rows(self, name: str) -> Reader:
        """Those that its gradient of a sparse table belongs to."""
        return self.readers[name, self.pushed_pulls[name]]

    def return_piece(self, name: str, piece: slice) -> None:
        """Send dense weights ahead of the reply, if it pulls them. They must come in order."""
        if name in self._owed:
            self._send(self._store.dense[name].weights[piece])
            self._transport.post()
            if piece == self.pieces[name][-1]:
                self._owed.remove(name)

    def reply(self, turn: int, changed: Mapping[str, Array]) -> None:
        """`changed` holds the keys that a trade sends back, in table order."""
        flags = self.request.flags
        self._reply[:] = [turn, *(len(changed.get(name, ())) for name in self._tables)]
        self._transport.send_header(self._reply, self.rank, self.transfers)
        for name in self._owed:
            if name in self._store.dense:
                weights = self._store.dense[name].weights
                # A synchronous update needs this worker's next push, so it cannot overtake these.
                if not self._synchronous:
                    weights, live = self._copies[name].empty(len(weights)), weights
                    weights[:] = live
                for piece in self.pieces[name]:
                    self._send(weights[piece])
            elif Flag.TRADE not in flags:
                reader = self.readers[name, self.request.pull]
                self._send(reader.read(self.keys[name], create=Flag.TRAIN in flags))
        for name, keys in changed.items():
            self._send(keys)
            self._send(self.readers[name, NO_PULL].read(keys, create=False))
        self._transport.post()

    def _send(self, array: Array) -> None:
        self._transport.send(array, self.rank, self.transfers)
