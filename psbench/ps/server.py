"""The server's loop. Its kinds differ in when a push is applied and a reply released."""

from collections import Counter, deque
from collections.abc import Sequence

from psbench.cluster.codecs import Codecs
from psbench.cluster.group import Group
from psbench.cluster.transport import Listener, Transfers, Transport
from psbench.ps import Headers, Kind, in_table_order, pieces_of
from psbench.ps.answers import Answers, grouped
from psbench.ps.averager import Averager
from psbench.ps.peer import Due, Peer, Pushed
from psbench.tables.admission import sparse_table
from psbench.tables.backend import Backend
from psbench.tables.dense import DenseTable
from psbench.tables.keys import dense_parts
from psbench.tables.spec import TableSpec
from psbench.tables.store import Holding, Store
from psbench_kernels import Array

_ORDER_KEPT = 2**16
# A server that is behind answers so many workers at once. More would wait for each other, and then
# all compute while it has nothing to do.
_ANSWERED_TOGETHER = 8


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
        self._bound = bound
        self.pushes_per_update = pushes_per_update
        self._due = Due(transport) if synchronous else None
        pieces = {
            name: pieces_of(table.spec, len(table.weights), synchronous)
            for name, table in self.store.dense.items()
        }
        self._answers = Answers(self.store, transport, codecs, pieces, synchronous)
        self._averager = Averager(self.store, self.meter, self._answers, self._due)
        headers = Headers(in_table_order(tables), hyperparameters)
        self.peers = [
            Peer(rank, self.store, transport, codecs, headers, pieces, self._due)
            for rank in range(workers)
        ]
        self._listener = Listener(members)
        self._stops = 0
        self._arriving: list[Peer] = []  # their arrays are on the way
        self._unapplied: list[Peer] = []
        self._unanswered: dict[int, Peer] = {}  # by rank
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
            self._handle(self._waiter.until(self._arrivals, "a worker's request"))
        self._answers.settle()
        for peer in self.peers:
            self._transport.wait(peer.transfers, "a worker to take its last reply")

    def update(self, peers: Sequence[Peer]) -> None:
        """These workers' pushes are due."""
        streams = [peer for peer in peers if peer.is_owed] if self._due else []
        self.apply([peer.pushed() for peer in peers], streams)

    def flush(self) -> None:
        """Every worker has flushed, and none has its reply yet."""

    def apply(self, pushes: Sequence[Pushed], streams: Sequence[Peer] = ()) -> None:
        """Make one update."""
        self.count(pushes)
        self._averager.apply(pushes, grouped(streams))
        for peer in streams:
            peer.is_owed = False

    def count(self, pushes: Sequence[Pushed]) -> None:
        for push in pushes:
            staleness = self._updates - push.version if push.request.steps else 0
            self.meter.applied(push.request.steps, staleness, updates=int(push is pushes[0]))
        self.order.append([(push.worker, push.request.steps) for push in pushes])
        self._updates += 1

    def changed_for(self, peer: Peer) -> dict[str, Array]:
        """Keys whose rows the worker should get without having asked for them."""
        return {}

    def _hear(self) -> None:
        for rank in self._listener.heard():
            self.peers[rank].begin()
            self._arriving.append(self.peers[rank])

    def _arrivals(self) -> list[Peer]:
        """The workers whose requests can be handled."""
        self._hear()
        arrived, arriving = list[Peer](), list[Peer]()
        for peer in self._arriving:
            (arrived if self._transport.done(peer.transfers) else arriving).append(peer)
        self._arriving = arriving
        return arrived

    def _handle(self, peers: Sequence[Peer]) -> None:
        for group in grouped(peer for peer in peers if peer.request.kind == Kind.FIND):
            self.meter.enter("pull")
            self._answers.find(group)
            self.meter.enter(None)
        ready: list[Peer] = []
        for peer in peers:
            if peer.request.kind in (Kind.FIND, Kind.EARLY):
                self._listener.listen(peer.header, peer.rank)
            else:
                ready += [self._unanswered.pop(other.rank) for other in self._take(peer)]
            if len(ready) >= _ANSWERED_TOGETHER or (ready and peer is peers[-1]):
                self._answer(ready)
                ready = []
        if self.meter.phase:
            self.meter.enter(None)

    def _take(self, peer: Peer) -> list[Peer]:
        """Returns the workers that can be answered now."""
        request, self._unanswered[peer.rank], slowest = peer.request, peer, min(self._clocks)
        self._clocks[peer.clock] -= 1
        if not self._clocks[peer.clock]:
            del self._clocks[peer.clock]
        if request.ends_step:
            peer.clock += 1
            self._unapplied.append(peer)
        if not request.flushes:
            self._clocks[peer.clock] += 1
            self._pushed += request.ends_step
        if self._unapplied and (not self._due or self._pushed == self._clocks.total()):
            self._update()
        if not self._clocks:
            self.flush()
            self._clocks, self._next_turn = Counter({0: len(self.peers)}), len(self.peers)
            for other in self.peers:
                other.clock = 0
            return list(self._unanswered.values())
        limit = (now_slowest := min(self._clocks)) + self._bound
        # Others can have become ready only if the slowest has moved.
        waiting = [peer] if now_slowest == slowest else self._unanswered.values()
        return [p for p in waiting if p.clock + p.request.ahead <= limit and not p.request.flushes]

    def _update(self) -> None:
        if self._due:
            self._answers.settle()
        if self.meter.phase != "update":
            self.meter.enter("update")
        # In rank order, so that rounding does not depend on who came first.
        peers, self._unapplied = sorted(self._unapplied, key=lambda peer: peer.rank), []
        self._pushed = 0
        self.update(peers)
        if self._due:  # an update need not look at all that came
            self._due.await_all()

    def _answer(self, peers: Sequence[Peer]) -> None:
        trains = any(peer.request.asked.train or peer.request.ends_step for peer in peers)
        self.meter.enter("pull" if trains else None)
        for group in grouped(peer for peer in peers if peer.is_owed):
            self._answers.send(group)
        for peer in peers:
            request = peer.request
            peer.versions[request.asked.pull] = self._updates
            peer.reply(self._next_turn, self.changed_for(peer))
            self._next_turn += request.wants_turn
            if request.kind == Kind.STOP:
                self._stops += 1
            else:
                self._listener.listen(peer.header, peer.rank)
        self._transport.post()
        self.meter.enter(None)
        self._hear()  # so that the next arrays travel while it works
