"""A server's side of the conversation with one worker."""

from collections.abc import Mapping

import numpy as np

from psbench.cluster.codecs import Codec
from psbench.cluster.transport import Transfers, Transport
from psbench.ps.wire import ABSENT, Flag, Request, blank_reply
from psbench.tables.backend import Backend, Buffer
from psbench.tables.store import Reader, Store
from psbench_kernels import Array


class Peer:
    def __init__(
        self,
        rank: int,
        store: Store,
        backend: Backend,
        transport: Transport,
        codecs: Mapping[str, Codec],
        terms: int,
    ) -> None:
        self.rank, self._store, self._transport, self._codecs = rank, store, transport, codecs
        self.readers = {name: Reader(table, backend) for name, table in store.sparse.items()}
        self._grads = {name: Buffer(backend, t.spec.dtype) for name, t in store.tables.items()}
        self._keys = {name: Buffer(backend, np.uint64) for name in store.sparse}
        self._copies = {name: Buffer(backend, t.spec.dtype) for name, t in store.dense.items()}
        self.header = Request.blank(len(store.tables), terms)
        self._reply = blank_reply(len(store.tables))
        self.transfers = Transfers()

        self.clock = 0  # steps since the last flush
        self.version = 0  # the server's updates when this worker last pulled
        self.request = Request.read(self.header, len(store.tables))
        self.grads: dict[str, Array] = {}
        self.keys: dict[str, Array] = {}
        self._dense: list[str] = []  # the dense tables that it asked for

    def begin(self) -> None:
        """Start receiving the arrays that the header announces."""
        if Flag.STEP in self.request.flags:  # otherwise some may have come ahead of their step
            self.grads = {}
        self.request = Request.read(self.header, len(self._store.tables))
        self.keys, self._dense = {}, []
        for (name, table), count in zip(
            self._store.tables.items(), self.request.pushed, strict=True
        ):
            if count != ABSENT:
                shape = (count, table.spec.width) if table.spec.sparse else (count,)
                self.grads[name] = grads = self._grads[name].empty(*shape)
                self._transport.receive(grads, self.rank, self.transfers, self._codecs.get(name))
        for name, count in zip(self._store.tables, self.request.pulled, strict=True):
            if count != ABSENT and name in self._keys:
                self.keys[name] = self._keys[name].empty(count)
                self._transport.receive(self.keys[name], self.rank, self.transfers)
            elif count != ABSENT:
                self._dense.append(name)

    def reply(self, turn: int, weights_may_change: bool, changed: Mapping[str, Array]) -> None:
        """`changed` holds the keys that a trade sends back, in table order."""
        flags = self.request.flags
        self._reply[:] = [turn, *(len(changed.get(name, ())) for name in self._store.tables)]
        self._transport.send_header(self._reply, self.rank, self.transfers)
        for name in sorted(self.keys) if Flag.TRADE not in flags else ():
            self._send(self.readers[name].read(self.keys[name], create=Flag.TRAIN in flags))
        for name in sorted(self._dense):
            weights = self._store.dense[name].weights
            if weights_may_change:
                weights, live = self._copies[name].empty(len(weights)), weights
                weights[:] = live
            self._send(weights)
        for name, keys in changed.items():
            self._send(keys)
            self._send(self.readers[name].read(keys, create=False))

    def _send(self, array: Array) -> None:
        self._transport.send(array, self.rank, self.transfers)
