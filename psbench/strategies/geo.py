"""Each worker trains a copy of its own, and every few steps trades changes with the servers.

Beside its weights w, a worker keeps a base b. With N workers and the servers' weights W:

    send:     d = (w - b) / N;  b += d;  W += d
    receive:  w += W - b;  b = W

It sends the rows that it touched since its last exchange, and receives those that anyone changed.
Nobody waits for another worker. The model that is evaluated and saved is W.
"""

from collections.abc import Mapping

from psbench.ps.changes import ChangesServer
from psbench.ps.wire import Flag
from psbench.strategies.base import Job, Turn
from psbench.strategies.parameter_server import AsynchronousServer
from psbench.tables.spec import Contents, Params, Push
from psbench.tables.store import Store
from psbench_kernels import Array

USUAL_GEO_STEPS = 100


class Geo(AsynchronousServer):
    server_class = ChangesServer
    sends_gradients = sends_ahead = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._period = job.settings.geo_steps or USUAL_GEO_STEPS
        self._own = Store.private(job.tables, job.backend)
        self._base = Store.private([table.plain() for table in job.tables], job.backend)
        self._touched: dict[str, list[Array]] = {name: [] for name in self._own.sparse}
        self._steps = self._steps_since = self._turns_taken = 0
        self._block = self.workers.rank
        self._in_touch = False  # whether it has the servers' weights yet

    def next_turn(self) -> Turn:
        # An exchange brings a block of turns. Blocks interleave, so a short run is shared too.
        row, column = divmod(self._block, self.workers.size)
        self._turns_taken += 1
        return Turn((row * self._period + self._turns_taken - 1) * self.workers.size + column)

    def fetch(self, keys: Mapping[str, Array], train: bool) -> Params:
        if not train:
            return super().fetch(keys, train)
        if not self._in_touch:
            self._exchange(Flag(0))
        params = self._own.pull(keys, create=True, exact=True)
        for name, distinct in params.keys.items():
            self._touched[name].append(distinct.copy())
        return params

    def commit(self, push: Push) -> None:
        self.meter.switch("update")
        self._own.update(push.grads, self._own.next_step(push.samples, push.lr_scale, push.terms))
        self._steps += push.steps
        self._steps_since += 1
        if self._steps_since == self._period:
            self._exchange(Flag.TURN)
            self._block, self._turns_taken = self.client.turn, 0

    def finish(self, flags: Flag) -> None:
        if self._steps_since:
            self._exchange(Flag(0))
        super().finish(flags)
        self._block, self._turns_taken = self.workers.rank, 0

    def withheld(self) -> dict[str, Contents]:
        own, base = self._own.contents(), self._base.contents()
        return {
            n: table._replace(weights=table.weights - base[n].weights) for n, table in own.items()
        }

    def _exchange(self, flags: Flag) -> None:
        self.meter.switch("push")
        keys, deltas = self._deltas()
        push = (
            Push(deltas, samples=1, lr_scale=1.0, steps=self._steps) if self._steps_since else None
        )
        changed = self.client.trade(flags, push, keys)
        self._steps, self._steps_since, self._in_touch = 0, 0, True
        self.meter.switch("update")
        for name, weights in self.client.dense.items():
            own, base = self._own.dense[name].weights, self._base.dense[name].weights
            own += weights - base
            base[:] = weights
        for name, changed_keys, weights in changed:
            own_rows, base_rows = self._own.readers[name], self._base.readers[name]
            weights -= base_rows.read(changed_keys, create=True)
            own_rows.locate(changed_keys)
            own_rows.add(weights)
            base_rows.add(weights)

    def _deltas(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """The touched keys, and d for every table. It moves the base."""
        keys, deltas, workers = {}, {}, self.workers.size
        for name, table in self._own.dense.items() if self._steps_since else ():
            deltas[name] = (table.weights - self._base.dense[name].weights) / workers
            self._base.dense[name].weights += deltas[name]
        for name, touched in self._touched.items():
            if touched and self._steps_since:
                keys[name] = self.client.deal(name, self.backend.xp.concatenate(touched))[0]
                deltas[name] = delta = self._own.readers[name].read(keys[name], create=True)
                delta -= self._base.readers[name].read(keys[name], create=True)
                delta[:, self._own.sparse[name].spec.counts :] /= workers  # counts go whole
                self._base.readers[name].add(delta)
                touched.clear()
        return keys, deltas
