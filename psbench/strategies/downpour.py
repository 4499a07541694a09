"""Asynchronous servers, with dense traffic taken off the critical path.

This follows Downpour SGD (Dean et al., NeurIPS 2012).

Sparse rows are pulled and pushed at every step. Dense gradients are summed over several steps
before they are pushed. Fresh dense weights are read a step ahead.
"""

from typing import ClassVar

from psbench.config import Option, listed
from psbench.ps import Kind
from psbench.ps.client import Reply
from psbench.strategies.base import Interval, Job, Pull, TableNames
from psbench.strategies.ps_async import AsynchronousServer
from psbench.tables.spec import Params, Push


class Downpour(AsynchronousServer):
    delays_dense = True
    defaults: ClassVar = {
        "merge_steps": Interval(help="downpour: steps summed into a dense push.", usual=13),
        "pull_every": Option(1, "downpour: dense pushes between dense pulls.", least=1),
        "pull_tables": TableNames(help="downpour: the tables that are pulled. Default: all."),
        "push_tables": TableNames(help="downpour: the tables that are pushed. Default: all."),
    }

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        names = {table.name for table in job.tables}
        self._pulled, self._pushed = (
            names if chosen is None else set(listed(chosen))
            for chosen in (self.options["pull_tables"], self.options["push_tables"])
        )
        empty_like = job.backend.xp.empty_like
        self._sums = {name: empty_like(self.dense[name]) for name in self._pushed & set(self.dense)}
        self._summed: set[str] = set()
        self._latest = Push({}, samples=0, lr_scale=1.0)
        self._steps_summed = self._pushes = 0
        self._dense_is_due = False

    def finish_pull(self, pull: Pull) -> Params:
        params = super().finish_pull(pull)
        if pull.train:
            for name in params.rows.keys() - self._pulled:
                params.rows[name].values.fill(0)
        if self._dense_is_due:
            due, self._dense_is_due = self._sums.keys() & self._pulled, False
            if self.unsent:  # the pull that takes it along will come from ahead
                self.stale |= due
            else:
                reply = Reply(dense=self.spares(due))
                self.in_flight.append(self.client.request(Kind.PULL, None, reply))
        return params

    def commit(self, push: Push) -> None:
        self.send_unsent()  # it may hold the sums
        grads = {name: grad for name, grad in push.grads.items() if name in self._pushed}
        for name in self._sums.keys() & grads.keys():
            if name in self._summed:
                self._sums[name] += grads.pop(name)
            else:
                self._sums[name][:] = grads.pop(name)
                self._summed.add(name)
        self._latest = push._replace(grads=grads)
        self._steps_summed += 1
        if self._steps_summed < self.options["merge_steps"]:
            self.send_later(self._latest)
            return
        self._pushes += 1
        self._dense_is_due |= self._pushes % self.options["pull_every"] == 0
        self.send_later(self._with_sums(self._latest))

    def finish(self, kind: Kind) -> None:
        if self._summed:
            self.unsent = self._with_sums(self.unsent or self._latest._replace(grads={}, steps=0))
        super().finish(kind)
        self._dense_is_due, self._steps_summed = False, 0

    def _with_sums(self, push: Push) -> Push:
        sums = {name: self._sums[name] for name in self._summed}
        self._summed, self._steps_summed = set(), 0
        samples = max(push.samples, 1) if sums else push.samples
        return push._replace(grads={**push.grads, **sums}, samples=samples)
