"""Asynchronous servers, with dense traffic taken off the critical path.

Sparse rows are pulled and pushed at every step. Dense gradients are summed over several steps
before they are pushed, and fresh dense weights arrive in the background, to be taken up between
two steps. A table that is not pushed is frozen. One that is not pulled keeps, for this worker,
the dense weights of the last flush, or reads as zeros if it is sparse.
"""

from collections.abc import Mapping

from psbench.config import listed
from psbench.ps.wire import Flag
from psbench.strategies.base import Job
from psbench.strategies.parameter_server import AsynchronousServer
from psbench.tables.spec import Params, Push
from psbench_kernels import Array

USUAL_MERGE_STEPS = 13


class Downpour(AsynchronousServer):
    sends_ahead = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings, names = job.settings, [table.name for table in job.tables]
        self._merge_steps = settings.merge_steps or USUAL_MERGE_STEPS
        self._pull_every = settings.pull_every
        self._pushed = set(names if settings.push_tables is None else listed(settings.push_tables))
        self._unpulled = (
            set()
            if settings.pull_tables is None
            else set(names) - set(listed(settings.pull_tables))
        )
        dense = [table for table in job.tables if not table.sparse and table.name in self._pushed]
        self._sums = {table.name: job.backend.xp.empty(table.width, table.dtype) for table in dense}
        self._summed: set[str] = set()
        self._steps_summed = self._pushes = 0

    def fetch(self, keys: Mapping[str, Array], train: bool) -> Params:
        params = super().fetch(keys, train)
        for name in self._unpulled & params.rows.keys() if train else ():
            params.rows[name].values.fill(0)
        return params

    def commit(self, push: Push) -> None:
        self.send_unsent()
        grads = {name: grad for name, grad in push.grads.items() if name in self._pushed}
        for name in self._sums.keys() & grads.keys():
            if name in self._summed:
                self._sums[name] += grads.pop(name)
            else:
                self._sums[name][:] = grads.pop(name)
                self._summed.add(name)
        self.unsent = push._replace(grads=grads)
        self._steps_summed += 1
        if self._steps_summed == self._merge_steps:
            self._pushes += 1
            if self._pushes % self._pull_every == 0:
                self.client.pull_in_background(self._sums.keys() - self._unpulled)
            self._add_sums()

    def finish(self, flags: Flag) -> None:
        self._add_sums()
        super().finish(flags)

    def _add_sums(self) -> None:
        if self._summed:
            push = self.unsent or Push(
                {}, samples=1, lr_scale=self.lr_scale, steps=0, terms=self.terms
            )
            grads = {**push.grads, **{name: self._sums[name] for name in self._summed}}
            self.unsent = push._replace(grads=grads, samples=max(push.samples, 1))
        self._summed, self._steps_summed = set(), 0
