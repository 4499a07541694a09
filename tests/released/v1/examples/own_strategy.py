"""A strategy from outside psbench: every worker sends its whole gradient to every other.

    mpirun -n 3 python examples/own_strategy.py        # the conformance test
    cd examples && mpirun -n 4 python -m psbench --strategies allreduce,own_strategy:AllToAll

It is slow, and short enough to read.
"""

from collections.abc import Mapping

import numpy as np

from psbench.strategy import Holding, Job, Params, Push, Store, Strategy, check_strategy


class AllToAll(Strategy):
    synchronous = True
    runs_on_gpus = sends_gradients = False  # it has no GPU path, and no compression
    defaults = {"wire": "float64"}  # noqa: RUF012 (try --strategy-options wire=float16)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.store = Store.private(job.tables, job.backend)
        self.holding = Holding(self.store)
        self.keys: dict[str, np.ndarray] = {}
        for name, table in self.store.dense.items():
            table.weights[:] = self.workers.comm.bcast(job.initial.get(name))

    def fetch(self, keys: Mapping[str, np.ndarray], train: bool) -> Params:
        params = self.store.pull(keys, create=train)
        self.keys |= params.keys
        return params

    def commit(self, push: Push) -> None:
        self.exchange(push)

    def flush(self) -> None:
        super().flush()
        while self.exchange(None):  # those with more data must not wait in vain
            pass

    def exchange(self, push: Push | None) -> bool:
        """Apply the mean of all workers' pushes. False if nobody had one."""
        self.meter.switch("push")
        message = None
        if push:
            grads = {name: grad.astype(self.options["wire"]) for name, grad in push.grads.items()}
            message = push._replace(grads=grads), self.keys
            self.meter.sent((self.workers.size - 1) * sum(g.nbytes for g in grads.values()))
        heard = [message for message in self.workers.comm.allgather(message) if message]
        if heard:
            self.meter.switch("update")
            self.store.apply_mean(heard)
            self.meter.applied(len(heard))
        return bool(heard)


if __name__ == "__main__":
    print(check_strategy(AllToAll))
