"""Each worker trains a copy of its own, and every few steps trades changes with the servers.

Beside its weights w, a worker keeps a base b. With N workers and the servers' weights W:

    send:     d = (w - b) / N;  b += d;  W += d
    receive:  w += W - b;  b = W

It sends the rows that it touched since its last exchange, and receives those that anyone changed.
Nobody waits for another worker. The model that is evaluated and saved is W. This is Paddle's
GEO-SGD, a form of local SGD (Stich, ICLR 2019).
"""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

from psbench.ps import Kind
from psbench.ps.client import Reply
from psbench.ps.peer import Peer
from psbench.ps.server import Server
from psbench.strategies.base import Interval, Job, Pull, Turn
from psbench.strategies.parameter_server import ParameterServer
from psbench.tables.bounds import Bounds
from psbench.tables.keys import Deduplicator
from psbench.tables.spec import NO_PULL, Contents, Params, Push
from psbench.tables.store import Store
from psbench_kernels import Array


class ChangesServer(Server):
    """Adds up the workers' changes, and tells each which rows changed since it last asked."""

    _rewrites = 0

    def serve(self) -> None:
        if self._rewrites != self.store.rewrites:
            self._rewrites = self.store.rewrites
            vars(self).pop("_unseen", None)
        super().serve()

    def update(self, peers: Sequence[Peer]) -> None:
        [peer] = peers
        self.count([push := peer.pushed()])
        # Each of the worker's steps was an update; the exchange has been counted as one.
        self.store.updates[0] += peer.request.steps
        self.meter.tally.updates += peer.request.steps - 1
        for name, delta in push.grads.items():
            if name in self.store.dense:
                self.store.dense[name].weights += delta.values
                continue
            self.store.sparse[name].add(delta.rows, delta.values)
            keys = peer.pushed_keys[name].copy()
            for unseen in self._unseen:
                unseen[name].append(keys)

    def changed_for(self, peer: Peer) -> dict[str, Array]:
        if peer.request.kind != Kind.TRADE:
            return {}
        changed = {}
        for name, parts in self._unseen[peer.rank].items():
            if parts:
                keys = self.backend.xp.concatenate(parts)
                changed[name] = self._deduplicator.distinct(keys)[0].copy()
                parts.clear()
        return changed

    @cached_property
    def _unseen(self) -> list[dict[str, list[Array]]]:
        """By worker and table. At first it is every row, which a checkpoint may have set."""
        rows = {name: self.backend.to_device(t.keys()) for name, t in self.store.sparse.items()}
        return [{name: [keys] for name, keys in rows.items()} for _ in self.peers]

    @cached_property
    def _deduplicator(self) -> Deduplicator:
        return Deduplicator(self.backend)


class Geo(ParameterServer):
    synchronous = False
    server_class = ChangesServer
    sends_gradients, turns_rise, delays_dense = False, False, True
    defaults: ClassVar = {
        "geo_steps": Interval(help="geo: local steps between exchanges.", usual=100)
    }

    @classmethod
    def obstacle_to(cls, bounds: Bounds) -> str | None:
        return "each of its workers keeps a copy of every row"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._period = self.options["geo_steps"]
        self._own = Store.private(job.tables, job.backend)
        self._base = Store.private([table.plain() for table in job.tables], job.backend)
        self.copies = [self._own, self._base]
        self._touched: dict[str, list[Array]] = {name: [] for name in self._own.sparse}
        # The keys of each table's pulls, and which pulls have come since the last exchange.
        self._pulled: dict[tuple[str, int], Array] = {}
        self._noted: set[tuple[str, int]] = set()
        self._steps = self._steps_since = self._turns_taken = 0
        self._block = self.workers.rank
        self._in_touch = False  # whether it has the servers' weights yet

    def next_turn(self) -> Turn:
        # An exchange brings a block of turns. Blocks interleave, so a short run is shared too.
        row, column = divmod(self._block, self.workers.size)
        self._turns_taken += 1
        return Turn((row * self._period + self._turns_taken - 1) * self.workers.size + column)

    def route(self, pull: Pull) -> None:
        if not pull.train:  # training reads the worker's own copy
            super().route(pull)

    def read(self, pull: Pull) -> None:
        if not pull.train:
            super().read(pull)

    def finish_pull(self, pull: Pull) -> Params:
        if not pull.train:
            return super().finish_pull(pull)
        if not self._in_touch:
            self._exchange()
        params = self._own.pull(pull.keys, True, pull.id)
        for name, distinct in params.keys.items():
            self._pulled[name, pull.id] = distinct
            self._touched[name].append(distinct.copy())
            self._noted.add((name, pull.id))
        return params

    def commit(self, push: Push) -> None:
        self.meter.switch("update")
        step = self._own.next_step(push.samples, push.lr_scale, push.hyperparameters)
        self._own.update(push.grads, step, push.pulls)
        for name in self._touched.keys() & push.grads.keys():
            if (pull := (name, push.pulls.get(name, 0))) not in self._noted:
                self._touched[name].append(self._pulled[pull].copy())
        self._steps += push.steps
        self._steps_since += 1
        if self._steps_since == self._period:
            self._block, self._turns_taken = self._exchange(wants_turn=True).turn, 0

    def finish(self, kind: Kind) -> None:
        if self._steps_since:
            self._exchange()
        super().finish(kind)
        self._in_touch &= kind != Kind.STOP  # during a pause, the servers' weights may be set
        self._block, self._turns_taken = self.workers.rank, 0

    def withheld(self) -> dict[str, Contents]:
        own, base = self._own.contents(), self._base.contents()
        return {
            n: table._replace(weights=table.weights - base[n].weights) for n, table in own.items()
        }

    def _exchange(self, wants_turn: bool = False) -> Reply:
        self.meter.switch("push")
        push = None
        if self._steps_since:
            pulls = dict.fromkeys(self._own.sparse, NO_PULL)
            push = Push(self._deltas(), samples=1, lr_scale=1.0, steps=self._steps, pulls=pulls)
        reply, changed = self.client.trade(push, self.dense, wants_turn)
        self._noted.clear()
        self._steps, self._steps_since, self._in_touch = 0, 0, True
        self.meter.switch("update")
        for name, weights in self.dense.items():
            own, base = self._own.dense[name].weights, self._base.dense[name].weights
            own += weights - base
            base[:] = weights
        for name, changed_keys, weights in changed:
            own_rows, base_rows = (
                self._own.readers[name, NO_PULL],
                self._base.readers[name, NO_PULL],
            )
            weights -= base_rows.read(changed_keys, create=True)
            own_rows.locate(changed_keys)
            own_rows.add(weights)
            base_rows.add(weights)
        return reply

    def _deltas(self) -> dict[str, Array]:
        """d for every table. It moves the base."""
        deltas, workers = {}, self.workers.size
        for name, table in self._own.dense.items():
            deltas[name] = (table.weights - self._base.dense[name].weights) / workers
            self._base.dense[name].weights += deltas[name]
        for name, touched in self._touched.items():
            if touched:
                keys = self.client.deal(name, self.backend.xp.concatenate(touched)).keys
                deltas[name] = delta = self._own.readers[name, NO_PULL].read(keys, create=True)
                delta -= self._base.readers[name, NO_PULL].read(keys, create=True)
                delta[:, self._own.sparse[name].spec.counts :] /= workers  # counts go whole
                self._base.readers[name, NO_PULL].add(delta)
                touched.clear()
        return deltas
