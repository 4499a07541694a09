"""What a server knows of each worker, and how it makes one update from several workers' pushes."""

from collections.abc import Mapping, Sequence

import numpy as np

from psbench.cluster.codecs import Codec
from psbench.cluster.group import Group
from psbench.cluster.transport import Transfers, Transport
from psbench.ps.wire import ABSENT, Flag, Request, blank_reply
from psbench.tables.backend import Backend, Buffer
from psbench.tables.keys import Merger, slices
from psbench.tables.optimizers import Step, clipping
from psbench.tables.spec import NO_PULL
from psbench.tables.store import Reader, Store, readers_of
from psbench_kernels import Array


class Peer:
    """A server's side of the conversation with one worker."""

    def __init__(
        self,
        rank: int,
        store: Store,
        backend: Backend,
        transport: Transport,
        codecs: Mapping[str, Codec],
        hyperparameters: int,
    ) -> None:
        self.rank, self._store, self._transport, self._codecs = rank, store, transport, codecs
        self.readers = readers_of(store.sparse, backend)
        self._grads = {name: Buffer(backend, t.spec.dtype) for name, t in store.tables.items()}
        self._keys = {name: Buffer(backend, np.uint64) for name in store.sparse}
        self._copies = {name: Buffer(backend, t.spec.dtype) for name, t in store.dense.items()}
        self.header = np.zeros(Request.size(len(store.tables), hyperparameters))
        self._reply = blank_reply(len(store.tables))
        self.transfers = Transfers()

        self.clock = 0  # steps since the last flush
        self.versions = {0: 0}  # by pull id, the server's updates that its weights include
        self.request = Request.read(self.header, len(store.tables))
        self.grads: dict[str, Array] = {}
        self.keys: dict[str, Array] = {}
        self.pushed_pulls: dict[str, int] = {}
        self._pulled: list[str] = []

    def begin(self) -> None:
        """Start receiving the arrays that the header announces."""
        if Flag.STEP in self.request.flags:  # otherwise some may have come ahead of their step
            self.grads = {}
        self.request = Request.read(self.header, len(self._store.tables))
        self.pushed_pulls = dict(zip(self._store.tables, self.request.pushed_pulls, strict=True))
        self.keys, self._pulled = {}, []
        for (name, table), count in zip(
            self._store.tables.items(), self.request.pushed, strict=True
        ):
            if count != ABSENT:
                shape = (count, table.spec.width) if table.spec.sparse else (count,)
                self.grads[name] = grads = self._grads[name].empty(*shape)
                self._transport.receive(grads, self.rank, self.transfers, self._codecs.get(name))
        for name, count in zip(self._store.tables, self.request.pulled, strict=True):
            if count != ABSENT:
                self._pulled.append(name)
                if name in self._keys:
                    self.keys[name] = self._keys[name].empty(count)
                    self._transport.receive(self.keys[name], self.rank, self.transfers)

    def pushed_rows(self, name: str) -> Reader:
        """Those that its gradient of a sparse table belongs to."""
        return self.readers[name, self.pushed_pulls[name]]

    def reply(self, turn: int, weights_may_change: bool, changed: Mapping[str, Array]) -> None:
        """`changed` holds the keys that a trade sends back, in table order."""
        flags = self.request.flags
        self._reply[:] = [turn, *(len(changed.get(name, ())) for name in self._store.tables)]
        self._transport.send_header(self._reply, self.rank, self.transfers)
        for name in self._pulled:
            if name in self._store.dense:
                weights = self._store.dense[name].weights
                if weights_may_change:
                    weights, live = self._copies[name].empty(len(weights)), weights
                    weights[:] = live
                self._send(weights)
            elif Flag.TRADE not in flags:
                reader = self.readers[name, self.request.pull]
                self._send(reader.read(self.keys[name], create=Flag.TRAIN in flags))
        for name, keys in changed.items():
            self._send(keys)
            self._send(self.readers[name, NO_PULL].read(keys, create=False))
        self._transport.post()

    def _send(self, array: Array) -> None:
        self._transport.send(array, self.rank, self.transfers)


class Averager:
    """Applies the mean of pushes, weighted by samples."""

    def __init__(
        self, store: Store, backend: Backend, clip_norm: float | None, servers: Group
    ) -> None:
        self._clip_norm, self._servers = clip_norm, servers
        self._store, self._kernels = store, backend.kernels
        self._mergers = {name: Merger(table.spec, backend) for name, table in store.sparse.items()}
        self._numbers = Buffer(backend, np.int64)
        self._first_row = backend.xp.zeros(1, np.int32)

    def apply(self, peers: Sequence[Peer]) -> None:
        # A worker that only joins a step may be behind in its schedule.
        first = next((peer for peer in peers if peer.request.samples), peers[0]).request
        samples = sum(peer.request.samples for peer in peers)
        step = self._store.next_step(samples, first.lr_scale, tuple(first.hyperparameters))
        with clipping(step, self._clip_norm, self._total_squares) as step:
            for name in self._store.tables:
                pushers = [peer for peer in peers if peer.request.samples and name in peer.grads]
                if pushers:
                    apply = self._apply_sparse if name in self._mergers else self._apply_dense
                    apply(name, pushers, step)

    def _total_squares(self, dense: float, sparse: float) -> float:
        return sum(self._servers.allgather(dense + sparse))

    def _apply_dense(self, name: str, pushers: list[Peer], step: Step) -> None:
        # Summing into the first push spares a pass over the weights.
        first, *others = pushers
        total = first.grads[name]
        for peer in others:
            grads, out = peer.grads[name].reshape(1, 1, len(total)), total.reshape(1, len(total))
            self._kernels.merge(
                grads,
                self._first_row,
                None,
                None,
                peer.request.samples / first.request.samples,
                out,
            )
        self._store.dense[name].update(total, first.request.samples / step.samples, step)

    def _apply_sparse(self, name: str, pushers: list[Peer], step: Step) -> None:
        grads = [peer.grads[name] for peer in pushers]
        weights = [peer.request.samples / step.samples for peer in pushers]
        if len(pushers) == 1:
            pushers[0].pushed_rows(name).update(grads[0], weights[0], step)
            return
        # Row numbers identify rows as well as keys do, and spare a second lookup.
        places = slices([len(part) for part in grads])
        numbers = self._numbers.empty(places[-1].stop)
        for peer, place in zip(pushers, places, strict=True):
            numbers[place] = peer.pushed_rows(name).numbers
        distinct, sums = self._mergers[name].merge(
            numbers.view(np.uint64), grads, weights, padded=True
        )
        self._store.sparse[name].update(distinct.view(np.int64), sums, 1.0, step)
