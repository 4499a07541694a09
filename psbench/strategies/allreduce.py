"""Every worker holds the whole model, and all apply the same mean gradient at each step.

Dense gradients are allreduced. Sparse ones take the two halves of an allreduce by key: each key's
gradients go to one worker, which sums them and sends the sum to all. So a key is merged once, and
the bytes follow the distinct keys, however many workers share them.

The dense sum overlaps the first half, and finding the next pull's rows the second.
"""

from functools import partial

from psbench.cluster.transport import Parts
from psbench.strategies.base import Job, Pull, Stage
from psbench.strategies.collectives import Round, counts_from, rows_of
from psbench.strategies.lockstep import Lockstep
from psbench.tables.admission import sparse_table
from psbench.tables.backend import Task
from psbench.tables.optimizers import Step
from psbench.tables.spec import NO_PULL, Params, Push


class Allreduce(Lockstep):
    def __init__(self, job: Job) -> None:
        super().__init__(
            job, [sparse_table(spec, job.backend) for spec in job.tables if spec.sparse]
        )
        self.lookahead = 2 if self.routers else 1

    def find(self, pull: Pull) -> None:
        for name in pull.keys:
            keys = self.routers[name].pulls[pull.id].keys
            self.store.readers[name, pull.id].locate(keys, create=pull.train)

    def read(self, pull: Pull) -> None:
        if pull.stage < Stage.FOUND:
            self.find(pull)

    def finish_pull(self, pull: Pull) -> Params:
        params = rows_of(self.routers, pull, self.store.dense_weights())
        with self.backend.graph():
            for name, rows in params.rows.items():
                reader = self.store.readers[name, pull.id]
                reader.table.read(reader.numbers, rows.values)
        return params

    def step_sparse(self, round_: Round, step: Step, meanwhile: Task) -> None:
        pushed = [
            (n, self.routers[n], own) for n, own in round_.pushed.items() if n in self.routers
        ]
        keys = {name: router.keys(own) for name, router, own in pushed}
        grads = {name: router.grads(own, round_.own) for name, router, own in pushed}
        self.transport.exchange(*keys.values(), *grads.values(), meanwhile=meanwhile)
        distinct, sums = {}, {}
        for name, (_, came, _) in grads.items():
            parts = self.mergers[name].split(came.array, came.sizes, round_.weights)
            merged = self.mergers[name].merge(keys[name].incoming.array, *parts)
            distinct[name], sums[name] = (Parts.to_all(own, self.workers.size) for own in merged)
        counts = counts_from(self.transport, list(distinct.values()))
        for (name, router, _), own in zip(pushed, counts, strict=True):
            keys[name], grads[name] = router.keyed(distinct[name], sums[name], own)
        find_next = partial(self._find_after, round_.own)
        self.transport.exchange(*keys.values(), *grads.values(), meanwhile=find_next)
        self.meter.switch("update")
        for name, lane in grads.items():
            reader = self.store.readers[name, NO_PULL]
            reader.update_keys(keys[name].incoming.array, lane.incoming.array, step)

    def _find_after(self, push: Push) -> None:
        if pull := self.pull_after(push, Stage.OPENED):
            with self.meter.during("pull"):
                pull.advance(Stage.FOUND)
