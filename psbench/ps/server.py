"""The server's loop. Its kinds differ in when a push is applied and a reply released."""

from collections import Counter, deque
from collections.abc import Sequence

from psbench.cluster.codecs import Codecs
from psbench.cluster.group import Group
from psbench.cluster.transport import Listener, Transfers, Transport
from psbench.ps import Kind
from psbench.ps.averager import Averager
from psbench.ps.peer import Peer, Pushed
from psbench.tables.admission import sparse_table
from psbench.tables.backend import Backend
from psbench.tables.dense import DenseTable
from psbench.tables.keys import dense_parts
from psbench.tables.spec import TableSpec
from psbench.tables.store import Holding, Store
from psbench_kernels import Array

_ORDER_KEPT = 2**16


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
        codecs: Codecs,
        *,
        synchronous: bool,
        bound: float,
        hyperparameters: int,
        pushes_per_update: int,
    ) -> None:
        shard, shards, workers = servers.rank, servers.size, members.size - servers.size
        self.store = Store(
            [
                sparse_table(spec, backend)
                if spec.sparse
                else DenseTable(spec, backend, dense_parts(spec, shards)[shard])
                for spec in tables
            ],
            backend,
        )
        self._transport, self._waiter, self.meter = (transport, members.waiter, transport.meter)
        self.backend = backend
        self._synchronous, self._bound = synchronous, bound
        self.pushes_per_update = pushes_per_update
        self._averager = Averager(self.store, self.meter)
        self.peers = [
            Peer(rank, self.store, self._transport, codecs, hyperparameters, synchronous)
            for rank in range(workers)
        ]
        self._listener = Listener(members)
        self._stops = 0
        self._arriving: list[Peer] = []  # their arrays are on the way
        self._unapplied: list[Peer] = []
        self._unanswered: list[Peer] = []
        self._clocks = Counter({0: workers})  # of the workers that have not flushed
        self._pushed = 0  # how many of those have a push that is not applied
        self._updates = 0
        # For the checks: of its last updates, each push's worker and number of steps.
        self.order = deque[list[tuple[int, int]]](maxlen=_ORDER_KEPT)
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
        """These workers' pushes are due."""
        self.apply([peer.pushed() for peer in peers], peers if self._synchronous else ())

    def flush(self) -> None:
        """Every worker has flushed, and none has its reply yet."""

    def apply(self, pushes: Sequence[Pushed], streams: Sequence[Peer] = ()) -> None:
        """Make one update."""
        self.count(pushes)
        self._averager.apply(pushes, streams)

    def count(self, pushes: Sequence[Pushed]) -> None:
        for push in pushes:
            staleness = self._updates - push.version if push.request.steps else 0
            self.meter.applied(push.request.steps, staleness, updates=int(push is pushes[0]))
        self.order.append([(push.worker, push.request.steps) for push in pushes])
        self._updates += 1

    def changed_for(self, peer: Peer) -> dict[str, Array]:
        """Keys whose rows the worker should get without having asked for them."""
        return {}

    def _arrival(self) -> Peer | None:
        """A worker whose request can be handled."""
        for rank in self._listener.heard():
            self.peers[rank].begin()
            self._arriving.append(self.peers[rank])
        for peer in self._arriving:
            if self._transport.done(peer.transfers):
                self._arriving.remove(peer)
                return peer
        return None

    def _handle(self, peer: Peer) -> None:
        request = peer.request
        if request.kind == Kind.FIND:
            self.meter.enter("pull")
            peer.find_rows()
        if request.kind in (Kind.FIND, Kind.EARLY):
            self._listener.listen(peer.header, peer.rank)
            return
        self._unanswered.append(peer)
        slowest = min(self._clocks)
        self._clocks -= Counter([peer.clock])
        if request.ends_step:
            peer.clock += 1
            self._unapplied.append(peer)
        if not request.flushes:
            self._clocks[peer.clock] += 1
            self._pushed += request.ends_step
        if self._unapplied and (not self._synchronous or self._pushed == self._clocks.total()):
            self._update()
        if self._clocks:
            limit = min(self._clocks) + self._bound
            # Others can have become ready only if the slowest has moved.
            waiting = [peer] if min(self._clocks) == slowest else self._unanswered
            ready = [
                p for p in waiting if p.clock + p.request.ahead <= limit and not p.request.flushes
            ]
        else:
            self.flush()
            ready = list(self._unanswered)
            self._clocks, self._next_turn = Counter({0: len(self.peers)}), len(self.peers)
            for other in self.peers:
                other.clock = 0
        for other in ready:
            self._answer(other)

    def _update(self) -> None:
        self.meter.enter("update")
        # In rank order, so that rounding does not depend on who came first.
        peers, self._unapplied = sorted(self._unapplied, key=lambda peer: peer.rank), []
        self._pushed = 0
        self.update(peers)
        for peer in peers:  # an update need not look at all that came
            peer.await_request()

    def _answer(self, peer: Peer) -> None:
        request = peer.request
        self.meter.enter("pull" if request.kind == Kind.PULL or request.ends_step else None)
        self._unanswered.remove(peer)
        peer.versions[request.pull] = self._updates
        peer.reply(self._next_turn, self.changed_for(peer))
        self._next_turn += request.wants_turn
        if request.kind == Kind.STOP:
            self._stops += 1
        else:
            self._listener.listen(peer.header, peer.rank)
