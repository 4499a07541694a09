"""Every worker holds the whole model, and all apply the same mean gradient at each step.

Dense gradients are allreduced. Sparse ones take the two halves of an allreduce by key: each key's
gradients go to one worker, which sums them and sends the sum to all. So a key is merged once, and
the bytes follow the distinct keys, however many workers share them.
"""

from collections.abc import Mapping

from psbench.strategies.base import Job
from psbench.strategies.lockstep import Lockstep
from psbench.strategies.rounds import Round
from psbench.tables.optimizers import Step
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import Params, Rows
from psbench_kernels import Array


class Allreduce(Lockstep):
    def __init__(self, job: Job) -> None:
        super().__init__(
            job, [SparseTable(spec, job.backend) for spec in job.tables if spec.sparse]
        )

    def fetch(self, keys: Mapping[str, Array], train: bool) -> Params:
        params = Params(self.store.dense_weights(), {}, {})
        for name, wanted in keys.items():
            router = self.routers[name]
            router.deal(wanted)
            values = self.store.readers[name].read(router.keys, create=train)
            params.rows[name], params.keys[name] = Rows(values, router.rows.inverse), router.keys
        return params

    def step_sparse(self, round_: Round, step: Step) -> None:
        for name in filter(self.routers.__contains__, round_.traffic):
            self.meter.switch("push")
            router, workers = self.routers[name], self.workers.size
            keys, grads = router.reduce(round_)
            keys, grads, _ = router.spread([keys] * workers, [grads] * workers)
            self.meter.switch("update")
            self.store.readers[name].update_keys(keys, grads, step)
