"""The server's loop. Its three kinds differ in when a push is applied and a reply released."""

from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from psbench.cluster.codecs import Codec
from psbench.cluster.group import Group
from psbench.cluster.transport import Listener, Transfers, Transport
from psbench.ps import ABSENT, Flag, Request, blank_reply
from psbench.tables.backend import Backend, Buffer
from psbench.tables.dense import DenseTable
from psbench.tables.keys import Merger, dense_parts, slices
from psbench.tables.optimizers import Step, agreed_scale, clipping
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import NO_PULL, TableSpec
from psbench.tables.store import Holding, Reader, Store, readers_of
from psbench_kernels import Array

_ORDER_KEPT = 2**16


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
        ended = Flag.STEP in self.request.flags  # otherwise some may have come ahead of their step
        self.request = Request.read(self.header, len(self._store.tables))
        if ended or Flag.REPLACE in self.request.flags:
            self.grads = {}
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
        lr_scale = agreed_scale(first.lr_scale, (peer.request.lr_scale for peer in peers))
        step = self._store.next_step(samples, lr_scale, tuple(first.hyperparameters))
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


class Server:
    """Holds one shard of every table.

    A worker gets its reply once it leads the slowest worker by at most `bound` steps. If
    `synchronous`, pushes are held until every worker has sent one, and then applied as one.
    """

    def __init__(
        self,
        tables: Sequence[TableSpec],
        backend: Backend,
        members: Group,
        servers: Group,
        transport: Transport,
        codecs: Mapping[str, Codec],
        *,
        synchronous: bool,
        bound: float,
        hyperparameters: int,
        clip_norm: float | None,
    ) -> None:
        shard, shards, workers = servers.rank, servers.size, members.size - servers.size
        self.store = Store(
            [
                SparseTable(spec, backend)
                if spec.sparse
                else DenseTable(spec, backend, dense_parts(spec, shards)[shard])
                for spec in tables
            ],
            backend,
        )
        self._transport, self._waiter, self.meter = (transport, members.waiter, transport.meter)
        self.backend = backend
        self._synchronous, self._bound = synchronous, bound
        self._averager = Averager(self.store, backend, clip_norm, servers)
        self.peers = [
            Peer(rank, self.store, backend, self._transport, codecs, hyperparameters)
            for rank in range(workers)
        ]
        self._listener = Listener(members)
        self._stops = 0
        self._arriving: list[Peer] = []  # their arrays are on the way
        self._unapplied: list[Peer] = []
        self._unanswered: list[Peer] = []
        self._training = list(self.peers)  # those that have not flushed
        self._updates = 0
        self.order = deque[int](maxlen=_ORDER_KEPT)  # whose pushes it applied last, for the checks
        self._next_turn = workers  # each worker's first turn is its own rank
        self.holding = Holding(self.store, dict.fromkeys(self.store.tables, (shard, shards)))
        first_weights = Transfers()
        for table in self.store.dense.values():
            self._transport.receive(table.weights, 0, first_weights)
        self._transport.wait(first_weights, "the first worker's weights")

    def serve(self) -> None:
        """Returns once every worker has paused."""
        self._stops = 0
        for peer in self.peers:
            self._listener.listen(peer.header, peer.rank)
        while self._stops < len(self.peers):
            self._handle(self._waiter.until(self._arrival, "a worker's request"))
            self.meter.enter(None)
        for peer in self.peers:
            self._transport.wait(peer.transfers, "a worker to take its last reply")

    def update(self, peers: Sequence[Peer]) -> None:
        """Make one update from these workers' pushes."""
        self._averager.apply(peers)

    def changed_for(self, peer: Peer) -> dict[str, Array]:
        """Keys whose rows the worker should get without having asked for them."""
        return {}

    def _arrival(self) -> Peer | None:
        """A worker whose request has come whole."""
        for rank in self._listener.heard():
            self.peers[rank].begin()
            self._arriving.append(self.peers[rank])
        for peer in self._arriving:
            if self._transport.done(peer.transfers):
                self._arriving.remove(peer)
                return peer
        return None

    def _handle(self, peer: Peer) -> None:
        if Flag.EARLY in peer.request.flags:
            self._listener.listen(peer.header, peer.rank)
            return
        self._unanswered.append(peer)
        if Flag.STEP in peer.request.flags:
            peer.clock += 1
            self._unapplied.append(peer)
        if Flag.FLUSH in peer.request.flags:
            self._training.remove(peer)
        if self._unapplied and (
            not self._synchronous or set(self._training) <= set(self._unapplied)
        ):
            self._apply()
        if self._training:
            limit = min(other.clock for other in self._training) + self._bound
            ready = [
                p
                for p in self._unanswered
                if p.clock <= limit and Flag.FLUSH not in p.request.flags
            ]
        else:
            ready = list(self._unanswered)
            self._training, self._next_turn = list(self.peers), len(self.peers)
            for other in self.peers:
                other.clock = 0
        for other in ready:
            self._answer(other)

    def _apply(self) -> None:
        self.meter.enter("update")
        # In rank order, so that rounding does not depend on who came first.
        peers, self._unapplied = sorted(self._unapplied, key=lambda peer: peer.rank), []
        first = peers[0]
        version = first.versions.get(max(first.pushed_pulls.values(), default=0), 0)
        self.meter.applied(sum(peer.request.steps for peer in peers), self._updates - version)
        self.order.extend(peer.rank for peer in peers)
        self._updates += 1
        self.update(peers)

    def _answer(self, peer: Peer) -> None:
        self.meter.enter("pull" if peer.request.flags & (Flag.TRAIN | Flag.STEP) else None)
        self._unanswered.remove(peer)
        peer.versions[peer.request.pull] = self._updates
        # A synchronous update needs this worker's next push, so it cannot overtake the reply.
        peer.reply(
            self._next_turn,
            weights_may_change=not self._synchronous,
            changed=self.changed_for(peer),
        )
        self._next_turn += Flag.TURN in peer.request.flags
        if Flag.STOP in peer.request.flags:
            self._stops += 1
        else:
            self._listener.listen(peer.header, peer.rank)
