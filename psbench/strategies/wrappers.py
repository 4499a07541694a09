"""What can be added to any strategy, by wrapping it."""

import math

import numpy as np

from psbench.strategies.base import Job, Pull, Stage, Strategy, Turn
from psbench.tables.backend import Buffer
from psbench.tables.spec import Contents, Params, Push, Rows
from psbench.tables.store import Store
from psbench_kernels import Array
from psbench_kernels.reference.compression import SCRATCH


class Wrapper(Strategy):
    """Passes everything on to another strategy."""

    def __init__(self, job: Job, inner: Strategy) -> None:
        super().__init__(job)
        self.inner, self.holding, self.open_pulls = inner, inner.holding, inner.open_pulls
        self.lookahead, self.ahead, self.copies = inner.lookahead, inner.ahead, inner.copies

    def next_turn(self) -> Turn:
        return self.inner.next_turn()

    def route(self, pull: Pull) -> None:
        self.inner.route(pull)

    def find(self, pull: Pull) -> None:
        self.inner.find(pull)

    def read(self, pull: Pull) -> None:
        self.inner.read(pull)

    def finish_pull(self, pull: Pull) -> Params:
        return self.inner.finish_pull(pull)

    def start_push(self, name: str, grads: Array, samples: int) -> None:
        self.inner.start_push(name, grads, samples)

    def stand_by(self) -> None:
        self.inner.stand_by()

    def commit(self, push: Push) -> None:
        self.inner.commit(push)

    def flush(self) -> None:
        self.inner.flush()

    def pause(self) -> None:
        self.inner.pause()

    def withheld(self) -> dict[str, Contents]:
        return self.inner.withheld()

    def close(self) -> None:
        self.inner.close()


class Fetching(Wrapper):
    """Gives several open pulls to a strategy that writes `fetch`, and so knows only its last."""

    route, read = Strategy.route, Strategy.read  # `fetch` opens pulls of its own

    def __init__(self, job: Job, inner: Strategy) -> None:
        super().__init__(job, inner)
        self.lookahead, self.ahead, self.open_pulls = 1, Stage.OPENED, []
        self._pulls: dict[tuple[str, int], Pull] = {}
        self._fetched: dict[str, int] = {}  # by table, the id of the pull that it fetched last

    def finish_pull(self, pull: Pull) -> Params:
        dense, rows, keys = self.inner.fetch(pull.keys, pull.train)
        for name in pull.keys:
            self._pulls[name, pull.id], self._fetched[name] = pull, pull.id
        rows = {
            name: Rows(values.copy(), inverse.copy()) for name, (values, inverse) in rows.items()
        }
        return Params(dense, rows, {name: distinct.copy() for name, distinct in keys.items()})

    def commit(self, push: Push) -> None:
        grads = dict(push.grads)
        for name, grad in push.grads.items():
            if name in self._fetched and self._fetched[name] != push.pulls.get(name, 0):
                pull = self._pulls[name, push.pulls.get(name, 0)]
                values, inverse = self.inner.fetch({name: pull.keys[name]}, True).rows[name]
                self._fetched[name] = pull.id
                grads[name] = self.backend.xp.zeros(values.shape, grad.dtype)
                grads[name][inverse] = grad[pull.wait().rows[name].inverse]
        self.inner.commit(push._replace(grads=grads, pulls={}))


class TopK(Wrapper):
    """Only the largest share of each table's gradient travels (top-k with error feedback).

    The rest is kept by weight, where the gradients lie, and added to its next gradient.
    """

    def __init__(self, job: Job, inner: Strategy, share: float) -> None:
        super().__init__(job, inner)
        self._share, self._tables = share, {table.name: table for table in job.tables}
        self._held = Store.private([t.plain(init_scale=0) for t in job.tables], job.backend)
        self.copies = [*inner.copies, self._held]
        self._sizes = Buffer(job.backend, np.int32)
        self._scratch = job.backend.xp.empty(SCRATCH, np.int64)
        self._keys: dict[tuple[str, int], Array] = {}

    def finish_pull(self, pull: Pull) -> Params:
        params = self.inner.finish_pull(pull)
        self._keys |= {(name, pull.id): keys for name, keys in params.keys.items()}
        return params

    def commit(self, push: Push) -> None:
        for name, grad in push.grads.items():
            table = self._tables[name]
            if table.sparse:
                reader = self._held.readers[name, 0]
                held = reader.read(self._keys[name, push.pulls.get(name, 0)], create=True)
                self._split(grad[:, table.counts :], held[:, table.counts :])
                reader.table.write(reader.numbers, held)
            else:
                held = self._held.dense[name].weights
                self._split(grad[None, table.usage_flags :], held[None, table.usage_flags :])
        self.inner.commit(push)

    def withheld(self) -> dict[str, Contents]:
        """As changes under SGD at a rate of 1."""
        return {name: t._replace(weights=-t.weights) for name, t in self._held.contents().items()}

    def _split(self, grad: Array, held: Array) -> None:
        if grad.size:
            count, sizes = math.ceil(self._share * grad.size), self._sizes.empty(grad.size)
            with self.backend.graph():
                self.backend.kernels.keep_largest(grad, held, count, sizes, self._scratch)


def started(kind: type[Strategy], job: Job) -> Strategy:
    strategy = kind(job)
    return strategy if kind.fetch is Strategy.fetch else Fetching(job, strategy)
