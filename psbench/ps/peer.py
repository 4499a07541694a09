"""A server's side of the conversation with one worker."""

import numpy as np

from psbench.cluster.transport import Transfers, Transport
from psbench.ps.wire import ABSENT, Flag, Header
from psbench.tables.backend import Backend, Buffer
from psbench.tables.store import Reader, Store
from psbench_kernels import Array


class Peer:
    def __init__(self, rank: int, store: Store, backend: Backend, transport: Transport) -> None:
        self.rank, self._store, self._transport = rank, store, transport
        self.readers = {name: Reader(table, backend) for name, table in store.sparse.items()}
        self._grads = {name: Buffer(backend, t.spec.dtype) for name, t in store.tables.items()}
        self._keys = {name: Buffer(backend, np.uint64) for name in store.sparse}
        self._copies = {name: Buffer(backend, t.spec.dtype) for name, t in store.dense.items()}
        self.header = Header(len(store.tables))
        self._reply = np.zeros(1, np.int64)
        self.transfers = Transfers()

        self.clock = 0  # steps since the last flush
        self.version = 0  # the server's updates when this worker last pulled
        self.flags, self.samples, self.lr_scale = Flag(0), 0, 1.0
        self.grads: dict[str, Array] = {}
        self._wanted: dict[str, Array | None] = {}  # keys, or None for dense weights

    def begin(self) -> None:
        """Start receiving the arrays that the header announces."""
        self.flags, self.samples, self.lr_scale, pushed, pulled = self.header.read()
        self.grads, self._wanted = {}, {}
        for (name, table), count in zip(self._store.tables.items(), pushed, strict=True):
            if count != ABSENT:
                shape = (count, table.spec.width) if table.spec.sparse else (count,)
                self.grads[name] = self._grads[name].empty(*shape)
        for name, count in zip(self._store.tables, pulled, strict=True):
            if count != ABSENT:
                self._wanted[name] = self._keys[name].empty(count) if name in self._keys else None
        for array in (*self.grads.values(), *self._wanted.values()):
            if array is not None:
                self._transport.receive(array, self.rank, self.transfers)

    def reply(self, turn: int, weights_may_change: bool) -> None:
        self._reply[0] = turn
        self._transport.send(self._reply, self.rank, self.transfers, header=True)
        for name, keys in self._wanted.items():
            if keys is not None:
                values = self.readers[name].read(keys, create=Flag.TRAIN in self.flags)
            else:
                values = weights = self._store.dense[name].weights
                if weights_may_change:
                    values = self._copies[name].empty(len(weights))
                    values[:] = weights
            self._transport.send(values, self.rank, self.transfers)
