"""Each node keeps the whole sparse table in host memory, dealt among its workers, and only the
rows of the current pass on their devices. So the model may be larger than the GPUs.

Pulls stay inside the node. Gradients merge on the device, then in the node, then across nodes,
and every node applies all of them once a step. Dense gradients are allreduced.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from psbench.strategies.base import Job
from psbench.strategies.owners import NOTHING, Inbox, counts_from
from psbench.strategies.rounds import Round, Wish
from psbench.strategies.sharded import Sharded
from psbench.tables.backend import Buffer, cpu_backend
from psbench.tables.keys import Deduplicator, Merger, slices
from psbench.tables.optimizers import Step
from psbench.tables.passes import PassTable
from psbench.tables.spec import Params
from psbench_kernels import Array

USUAL_PASS_STEPS = 32


class Heter(Sharded):
    def __init__(self, job: Job) -> None:
        assert job.team.workers is not None
        self._nodes = job.team.worker_nodes
        self._node = next(node for node in self._nodes if job.team.workers.rank in node)
        super().__init__(job, owners=self._node, home=cpu_backend())
        self.pass_steps = job.settings.pass_steps or USUAL_PASS_STEPS
        tables, backend = self.store.sparse.items(), job.backend
        self._passes = {name: PassTable(table, backend) for name, table in tables}
        self._mergers = {name: Merger(table.spec, backend) for name, table in tables}
        sizes = {len(node) for node in self._nodes}
        self._dealers = {size: Deduplicator(backend) for size in sizes}
        self._dealt = {
            (name, size): Buffer(backend, t.spec.dtype) for name, t in tables for size in sizes
        }
        self._pass_inbox, self._pass_keys = Inbox(backend, "uint64"), Deduplicator(backend)
        self._no_keys = backend.xp.empty(0, np.uint64)
        self._announced: dict[str, Array] = {}
        self._steps_announced = 0

    def announce(self, coming: Sequence[Mapping[str, Array]]) -> None:
        self._steps_announced = len(coming) if any(coming) else 0
        by_table = {name: [keys[name] for keys in coming if name in keys] for name in self._passes}
        self._begin_pass(
            {name: self.backend.xp.concatenate(parts) for name, parts in by_table.items() if parts}
        )

    def fetch(self, keys: Mapping[str, Array], train: bool) -> Params:
        if train and self._steps_announced <= 0:  # then these keys are a pass of their own
            self._begin_pass({name: wanted.copy() for name, wanted in keys.items()})
        return super().fetch(keys, train)

    def end_step(self) -> None:
        self._steps_announced -= 1
        super().end_step()

    def flush(self) -> None:
        super().flush()
        self.meter.switch("update")
        for table in self._passes.values():
            table.write_back()
        self._announced, self._steps_announced = {}, 0

    def carry_out(self, round_: Round) -> None:
        if round_.wish != Wish.PASS:
            super().carry_out(round_)
            return
        self.meter.switch("pull")
        for name in round_.traffic:
            # Nodes are replicas, so each needs the keys of all. A worker that did not ask for
            # this pass names its keys again, since it may still be using them.
            outgoing, _ = self._for_every_node(name, self._announced.get(name, self._no_keys), None)
            keys, lane = self._pass_inbox.lane(outgoing, counts_from(self.transport, outgoing))
            self.transport.exchange(lane)
            self._passes[name].build(self._pass_keys.distinct(keys)[0])

    def read(self, name: str, keys: Array, train: bool) -> Array:
        return self._passes[name].read(keys) if train else self._passes[name].peek(keys)

    def apply(self, name: str, keys: Array, grads: Array, step: Step) -> None:
        if len(self._nodes) > 1:
            keys, grads, counts = self.routers[name].spread(
                *self._for_every_node(name, keys, grads)
            )
            parts = [grads[part] for part in slices(counts)]
            keys, grads = self._mergers[name].merge(keys, parts, [1.0] * len(parts))
        self.meter.switch("update")
        self._passes[name].update(keys, grads, step)

    def _begin_pass(self, keys: dict[str, Array]) -> None:
        self._announced |= keys
        if keys:
            self.rounds.hold(Wish.PASS, dict.fromkeys(keys, [NOTHING] * self.workers.size))

    def _for_every_node(
        self, name: str, keys: Array, grads: Array | None
    ) -> tuple[list[Array], list[Array]]:
        """By worker, the distinct keys that it owns in its node, and their gradients if given."""
        dealt = {size: self._dealt_among(size, name, keys, grads) for size in self._dealers}
        shares = {
            rank: dealt[len(node)][place] for node in self._nodes for place, rank in enumerate(node)
        }
        in_order = [shares[rank] for rank in sorted(shares)]
        return [share[0] for share in in_order], [share[1] for share in in_order]

    def _dealt_among(
        self, size: int, name: str, keys: Array, grads: Array | None
    ) -> list[tuple[Array, Array]]:
        if grads is not None and size == len(self._node):
            # The keys that this worker owns have the same place in any node of the same size.
            parts = [slice(None) if rank == self.workers.rank else NOTHING for rank in self._node]
            return [(keys[part], grads[part]) for part in parts]
        keys, inverse, parts = self._dealers[size].by_shard(keys, size)
        if grads is None:
            return [(keys[part], keys[part]) for part in parts]
        dealt = self._dealt[name, size].zeros(*grads.shape)
        self.backend.kernels.merge(
            grads.reshape(len(grads), 1, grads.shape[1]), inverse, None, None, 1.0, dealt
        )
        return [(keys[part], dealt[part]) for part in parts]
