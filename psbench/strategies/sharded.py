"""Sparse rows are sharded over the workers themselves, and dense weights are whole on each.

Keys, rows and their gradients go all-to-all, dense gradients are allreduced, and every step waits
for the slowest worker. There are no server ranks. Across nodes, each node's keys are merged first.

The next pull's keys travel with a step's gradients, and its rows return right after the update.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from psbench.cluster.transport import Lane, Parts
from psbench.strategies.base import Job, Pull, Stage
from psbench.strategies.collectives import (
    Operation,
    Round,
    Traffic,
    are_same,
    counts_from,
    rows_of,
    shares_of,
)
from psbench.strategies.lockstep import Lockstep
from psbench.strategies.relay import Relay, rails_of
from psbench.tables.admission import sparse_table
from psbench.tables.backend import Backend, Task
from psbench.tables.optimizers import Step
from psbench.tables.spec import Params, Push
from psbench_kernels import Array


class Sharded(Lockstep):
    def __init__(
        self, job: Job, owners: Sequence[int] | None = None, home: Backend | None = None
    ) -> None:
        """Rows are dealt among `owners` (all workers), and lie in `home` (this worker's device)."""
        workers, nodes = job.team.workers, job.team.worker_nodes
        assert workers is not None
        rails = [] if owners or job.devices.gpu_of else rails_of(nodes)
        owners = owners or [rank for rail in rails for rank in rail] or range(workers.size)
        node = next(node for node in nodes if workers.rank in node)
        specs = {spec.name: spec for spec in job.tables if spec.sparse}
        tables = [sparse_table(spec, home or job.backend) for spec in specs.values()]
        super().__init__(job, tables, owners, relays=node if rails else None)
        if tables:
            self.lookahead, self.ahead = 2, Stage.FOUND
        self._rail, self._relays = None, {}
        if rails and tables:
            place, shape = node.index(workers.rank), (len(rails), len(nodes))
            self._rail = job.transport(workers.subgroup(rails[place], workers.waiter))
            self._relays = {
                name: Relay(spec, job.backend, place, shape, self.codecs.grads.get(name))
                for name, spec in specs.items()
            }
        self._found: dict[str, Traffic | None] = {}  # the pulls whose rows the owners still know

    def commit(self, push: Push) -> None:
        pull = self.pull_after(push, Stage.FOUND)
        if self.step(push, shares_of(self.routers, pull) if pull else {}).pulled and pull:
            pull.state = self.store.updates.item()  # a further step would outdate its rows

    def finish_pull(self, pull: Pull) -> Params:
        if pull.keys and pull.state != self.store.updates.item():
            self.rounds.hold(Operation.of(pull), shares_of(self.routers, pull))
        return rows_of(self.routers, pull, self.store.dense_weights())

    def stand_by(self) -> None:
        if self.routers:
            self.rounds.hold(Operation.FLUSH)

    def flush(self) -> None:
        super().flush()
        self._found = {}

    def carry_out(self, round_: Round) -> None:
        if round_.operation == Operation.STEP:
            super().carry_out(round_)
        else:
            self.meter.switch("pull")
            keys, _ = self._to_owners(round_.pulled)
            self._answer(round_.pulled, keys, train=round_.operation == Operation.PULL)

    def step_sparse(self, round_: Round, step: Step, meanwhile: Task) -> None:
        pushed = {name: own for name, own in round_.pushed.items() if name in self.routers}
        lost = {n: own for n, own in pushed.items() if not are_same(own, self._found.get(n))}
        if lost:  # usually the gradients are those of the last pulls
            self._read(lost, self._to_owners(lost)[0], train=True)
        grads = {name: self.routers[name].grads(own, round_.own) for name, own in pushed.items()}
        weights = round_.weights if grads else []
        keys, came = self._to_owners(round_.pulled, grads, weights, meanwhile)
        weights = [1.0] * self._rail.size if self._rail else weights
        for name, lane in came.items():
            self.apply(name, lane.incoming, weights, step)
        if keys:
            self.meter.switch("pull")
            self._answer(round_.pulled, keys, train=True)

    def close(self) -> None:
        super().close()
        if self._rail:
            self._rail.free()

    def read_owned(self, name: str, keys: Array, train: bool) -> Array:
        """The weights of keys that this worker owns."""
        return self.store.readers[name, 0].read(keys, create=train)

    def apply(self, name: str, grads: Parts, weights: Sequence[float], step: Step) -> None:
        """Update the rows that it last read."""
        self.meter.switch("update")
        reader, merger = self.store.readers[name, 0], self.mergers[name]
        # Row numbers identify rows as well as keys do, and spare a second lookup.
        parts = merger.split(grads.array, grads.sizes, weights)
        numbers, sums = merger.merge(reader.numbers.view(np.uint64), *parts)
        with self.backend.graph():
            reader.table.update(numbers.view(np.int64), sums, 1.0, step)

    def _to_owners(
        self,
        pulled: Mapping[str, Traffic],
        grads: Mapping[str, Lane] = {},
        weights: Sequence[float] = (),
        meanwhile: Task = lambda: None,
    ) -> tuple[dict[str, Array], Mapping[str, Lane]]:
        """Returns the keys that came, and the last lanes of the gradients that went with them."""
        keys = {name: self.routers[name].keys(traffic) for name, traffic in pulled.items()}
        if self._rail:
            self.transport.exchange(*grads.values(), *keys.values())
            # Gradients first, while the relays still have their keys.
            grads = {n: self._relays[n].grads(own.incoming, weights) for n, own in grads.items()}
            dealt = [self._relays[name].deal(lane.incoming.array) for name, lane in keys.items()]
            counts = zip(keys, counts_from(self._rail, dealt), strict=True)
            keys = {name: self._relays[name].keys(own) for name, own in counts}
        last = self._rail or self.transport
        last.exchange(*grads.values(), *keys.values(), meanwhile=meanwhile)
        return {name: lane.incoming.array for name, lane in keys.items()}, grads

    def _read(
        self, pulled: Mapping[str, Traffic], keys: Mapping[str, Array], train: bool
    ) -> dict[str, Array]:
        self._found |= pulled if train else dict.fromkeys(pulled)
        return {name: self.read_owned(name, own, train) for name, own in keys.items()}

    def _answer(
        self, pulled: Mapping[str, Traffic], keys: Mapping[str, Array], train: bool
    ) -> None:
        rows, codecs = self._read(pulled, keys, train), self.codecs.rows if train else {}
        if self._rail:
            lanes = {n: self._relays[n].rows(own, codecs.get(n)) for n, own in rows.items()}
            self._rail.exchange(*lanes.values())
            rows = {n: self._relays[n].repeated(own.incoming.array) for n, own in lanes.items()}
            codecs = {}  # within a node, a copy is quicker
        back = (self.routers[n].rows(pulled[n], own, codecs.get(n)) for n, own in rows.items())
        self.transport.exchange(*back)
