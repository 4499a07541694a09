"""The server's loop. Its three kinds differ in when a push is applied and a reply released."""

from collections.abc import Sequence

from psbench.cluster.group import Group
from psbench.cluster.meter import Meter
from psbench.cluster.transport import Listener, Transfers, Transport
from psbench.ps.averaging import Averager
from psbench.ps.peer import Peer
from psbench.ps.wire import Flag
from psbench.tables.backend import Backend
from psbench.tables.dense import DenseTable
from psbench.tables.keys import even_slices
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import TableSpec
from psbench.tables.store import Holding, Store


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
        workers: int,
        meter: Meter,
        *,
        synchronous: bool,
        bound: float,
    ) -> None:
        shard, shards = members.rank - workers, members.size - workers
        self._store = Store(
            [
                SparseTable(spec, backend)
                if spec.sparse
                else DenseTable(spec, backend, even_slices(spec.width, shards)[shard])
                for spec in tables
            ],
            backend,
        )
        self._transport, self._waiter, self._meter = (
            Transport(members, meter),
            members.waiter,
            meter,
        )
        self._synchronous, self._bound = synchronous, bound
        self._averager = Averager(self._store, backend)
        self._peers = [Peer(rank, self._store, backend, self._transport) for rank in range(workers)]
        self._listener = Listener(members)
        self._stops = 0
        self._arriving: list[Peer] = []  # their arrays are on the way
        self._unapplied: list[Peer] = []
        self._unanswered: list[Peer] = []
        self._training = list(self._peers)  # those that have not flushed
        self._updates = 0
        self._next_turn = workers  # each worker's first turn is its own rank
        self.holding = Holding(self._store, dict.fromkeys(self._store.tables, (shard, shards)))
        first_weights = Transfers()
        for table in self._store.dense.values():
            self._transport.receive(table.weights, 0, first_weights)
        self._transport.wait(first_weights, "the first worker's weights")

    def serve(self) -> None:
        """Returns once every worker has paused."""
        self._stops = 0
        for peer in self._peers:
            self._listener.listen(peer.header.array, peer.rank)
        while self._stops < len(self._peers):
            self._handle(self._waiter.until(self._arrival, self._awaited))
            self._meter.enter(None)
        for peer in self._peers:
            self._transport.wait(peer.transfers, "a worker to take its last reply")

    def _arrival(self) -> Peer | None:
        """A worker whose request has come whole."""
        for rank in self._listener.heard():
            self._peers[rank].begin()
            self._arriving.append(self._peers[rank])
        for peer in self._arriving:
            if peer.transfers.done():
                self._arriving.remove(peer)
                return peer
        return None

    def _awaited(self) -> str:
        silent = [peer.rank for peer in self._peers if peer not in self._unanswered]
        return f"a request from worker {', '.join(map(str, silent))}"

    def _handle(self, peer: Peer) -> None:
        self._unanswered.append(peer)
        if Flag.STOP in peer.flags:
            self._stops += 1
        else:
            self._listener.listen(peer.header.array, peer.rank)
        if Flag.STEP in peer.flags:
            peer.clock += 1
            self._unapplied.append(peer)
        if Flag.FLUSH in peer.flags:
            self._training.remove(peer)
        if self._unapplied and (
            not self._synchronous or set(self._training) <= set(self._unapplied)
        ):
            self._apply()
        if self._training:
            limit = min(other.clock for other in self._training) + self._bound
            ready = [p for p in self._unanswered if p.clock <= limit and Flag.FLUSH not in p.flags]
        else:
            ready = list(self._unanswered)
            self._training, self._next_turn = list(self._peers), len(self._peers)
            for other in self._peers:
                other.clock = 0
        for other in ready:
            self._answer(other)

    def _apply(self) -> None:
        self._meter.enter("update")
        # In rank order, so that rounding does not depend on who came first.
        peers, self._unapplied = sorted(self._unapplied, key=lambda peer: peer.rank), []
        self._meter.applied(len(peers), staleness=self._updates - peers[0].version)
        self._updates += 1
        self._averager.apply(peers)

    def _answer(self, peer: Peer) -> None:
        self._meter.enter("pull" if peer.flags & (Flag.TRAIN | Flag.STEP) else None)
        self._unanswered.remove(peer)
        peer.version = self._updates
        # A synchronous update needs this worker's next push, so it cannot overtake the reply.
        peer.reply(self._next_turn, weights_may_change=not self._synchronous)
        self._next_turn += Flag.TURN in peer.flags
