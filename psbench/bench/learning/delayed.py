"""One process that learns as asynchronous workers do: it applies each gradient some steps late."""

from collections import deque
from typing import ClassVar

from psbench.strategies.base import Job, Pull
from psbench.strategies.single import Single
from psbench.tables.spec import NO_PULL, Params, Push
from psbench_kernels import Array


class Delayed(Single):
    """A flush applies nothing early, since a long job seldom stops its workers."""

    synchronous = False
    defaults: ClassVar = {"delay": 0}  # in updates

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._keys: dict[tuple[str, int], Array] = {}
        self._late: deque[tuple[Push, dict[str, Array]]] = deque()

    def finish_pull(self, pull: Pull) -> Params:
        params = super().finish_pull(pull)
        self._keys |= {(name, pull.id): keys for name, keys in params.keys.items()}
        return params

    def commit(self, push: Push) -> None:
        assert self.holding is not None
        store = self.holding.store
        grads = {name: grad.copy() for name, grad in push.grads.items()}
        rows = grads.keys() & store.sparse.keys()
        keys = {name: self._keys[name, push.pulls.get(name, 0)].copy() for name in rows}
        self._late.append((push._replace(grads=grads), keys))
        if len(self._late) > self.options["delay"]:
            push, keys = self._late.popleft()
            self.meter.applied(push.steps, staleness=self.options["delay"])
            for name, own in keys.items():
                store.readers[name, NO_PULL].locate(own)
            step = store.next_step(push.samples, push.lr_scale, push.hyperparameters)
            store.update(push.grads, step, dict.fromkeys(keys, NO_PULL))
