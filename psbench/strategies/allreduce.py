"""Every worker holds the whole model, and all apply the same mean gradient at each step.

Dense gradients are allreduced. Sparse ones take the two halves of an allreduce by key: each key's
gradients go to one worker, which sums them and sends the sum to all. So a key is merged once, and
the bytes follow the distinct keys, however many workers share them.
"""

from psbench.cluster.transport import Parts
from psbench.strategies.base import Job, Pull
from psbench.strategies.collectives import Round
from psbench.strategies.lockstep import Lockstep
from psbench.tables.admission import sparse_table
from psbench.tables.optimizers import Step
from psbench.tables.spec import NO_PULL, Params, Rows
from psbench.traffic import Amounts, Layout, Sizes, Stage, Work, all_to_all, computing, dense_sum


class Allreduce(Lockstep):
    def __init__(self, job: Job) -> None:
        super().__init__(
            job, [sparse_table(spec, job.backend) for spec in job.tables if spec.sparse]
        )

    def finish_pull(self, pull: Pull) -> Params:
        params = Params(self.store.dense_weights(), {}, {})
        for name in pull.keys:
            dealt = self.routers[name].pulls[pull.id]
            values = self.store.readers[name, pull.id].read(dealt.keys, create=pull.train)
            params.rows[name], params.keys[name] = Rows(values, dealt.rows.inverse), dealt.keys
        return params

    def step_sparse(self, round_: Round, step: Step) -> None:
        for name in filter(self.routers.__contains__, round_.traffic):
            self.meter.switch("push")
            router, workers = self.routers[name], self.workers.size
            keys, grads = router.reduce(round_, asked=False)
            keys, grads, _ = router.spread(
                Parts.to_all(keys, workers), Parts.to_all(grads, workers)
            )
            self.meter.switch("update")
            self.store.readers[name, NO_PULL].update_keys(keys, grads, step)

    @staticmethod
    def amounts(sizes: Sizes, at: Layout) -> Amounts:
        own, union, workers = sizes.rows(1), sizes.rows(at.workers), at.workers
        update = union.lookup_bytes + union.held_bytes + sizes.dense_held_bytes
        stages = [
            computing(sizes, own.lookup_bytes),
            dense_sum(sizes, at),
            all_to_all(sizes, at, own.keyed_bytes / workers, arrays=2, touched=own.merge_bytes),
            all_to_all(sizes, at, union.keyed_bytes / workers, arrays=2),
            Stage(Work(touched_bytes=update)),
        ]
        return Amounts(
            stages, sizes.all_rows().held_bytes + sizes.dense_copy_bytes + union.keyed_bytes
        )
