"""Trainer groups: a few workers of one node look like one worker to the servers.

The first of them pulls for all and hands out the weights, at every step. Their gradients merge,
weighted by samples, before it pushes.
"""

from dataclasses import replace

import numpy as np

from psbench.cluster.transport import Parts
from psbench.strategies.base import Job, Pull, Strategy, Turn
from psbench.strategies.collectives import (
    Inbox,
    Operation,
    Round,
    Rounds,
    Router,
    Traffic,
    are_same,
    rows_of,
    shares_of,
)
from psbench.strategies.wrappers import started
from psbench.tables.backend import Buffer
from psbench.tables.keys import slices
from psbench.tables.spec import Contents, Params, Push
from psbench_kernels import Array


def leaders_job(job: Job) -> Job:
    """The job as servers see it."""
    return replace(job, team=job.team.leaders or job.team)


class TrainerGroup(Strategy):
    """Wraps a strategy that only the group's first worker, its leader, runs."""

    def __init__(self, job: Job, kind: type[Strategy]) -> None:
        super().__init__(job)
        backend, self._in_step = job.backend, kind.synchronous
        self._transport = job.transport(job.team.trainer, collective=True)
        self._leader = started(kind, leaders_job(job)) if self._transport.rank == 0 else None
        self.holding = self._leader.holding if self._leader else None
        self.copies = self._leader.copies if self._leader else []
        self._rounds = Rounds(job, self._transport, self._carry_out)
        sparse = [table for table in job.tables if table.sparse]
        dense = [table for table in job.tables if not table.sparse]
        self._routers = {t.name: Router(t, backend, self._transport, [0], None) for t in sparse}
        self._dense = {t.name: backend.xp.empty(t.width, t.dtype) for t in dense}
        self._inboxes = {t.name: Inbox(backend, t.dtype) for t in dense}
        self._scratch = {t.name: Buffer(backend, t.dtype) for t in job.tables}
        # By table, the leader's pull for the whole group, and the group's pulls that it serves.
        self._group_pulls: dict[str, Pull] = {}
        self._served: dict[str, Traffic] = {}
        self._dense_is_stale = True
        self._update = 0

    def next_turn(self) -> Turn:
        if self._in_step:
            return super().next_turn()
        self._rounds.hold(Operation.TURN)
        return Turn(self._update, self._transport.rank, self._transport.size)

    def route(self, pull: Pull) -> None:
        for name in pull.keys:
            self._routers[name].deal(pull)

    def finish_pull(self, pull: Pull) -> Params:
        self._rounds.hold(Operation.of(pull), shares_of(self._routers, pull))
        return rows_of(self._routers, pull, self._dense)

    def commit(self, push: Push) -> None:
        pushed = {
            n: (self._to_leader(g).sizes, push.pulls.get(n, 0)) for n, g in push.grads.items()
        }
        self._rounds.hold(Operation.STEP, {}, pushed, push)

    def stand_by(self) -> None:
        if self._leader:
            self._leader.stand_by()
        self._rounds.hold(Operation.FLUSH)

    def flush(self) -> None:
        super().flush()
        self._rounds.hold(Operation.FLUSH)
        if self._leader:
            self._leader.flush()
        self._rounds.hold(Operation.FLUSH)
        self._dense_is_stale = True

    def pause(self) -> None:
        self.flush()
        if self._leader:
            self._leader.pause()

    def withheld(self) -> dict[str, Contents]:
        return self._leader.withheld() if self._leader else {}

    def _to_leader(self, array: Array) -> Parts:
        return Parts.end_to_end(array, len(array) * (np.arange(self._transport.size) == 0))

    def _carry_out(self, round_: Round) -> None:
        if round_.operation == Operation.TURN:
            own = self._leader.next_turn().update if self._leader else 0
            self._update = int(
                self._transport.swap_counts(np.full((self._transport.size, 1), own))[0, 0]
            )
        elif round_.operation == Operation.STEP:
            self._step(round_)
        else:
            self._pull(round_)

    def close(self) -> None:
        if self._leader:
            self._leader.close()

    def _pull(self, round_: Round) -> None:
        self.meter.switch("pull")
        values = {}
        if params := self._pull_for_all(round_.pulled, round_.operation == Operation.PULL):
            for name, rows in params.rows.items():
                count, width = len(rows.inverse), rows.values.shape[1]
                values[name] = self._scratch[name].empty(count, width)
                self.backend.kernels.pool(*rows, None, None, values[name].reshape(count, 1, width))
        else:
            self.meter.switch("wait")
        pulled = round_.pulled.items()
        self._transport.exchange(*(self._routers[n].rows(own, values.get(n)) for n, own in pulled))
        if self._dense_is_stale:
            for name in self._inboxes:
                self._transport.broadcast(self._dense[name])
        self._dense_is_stale = False

    def _pull_for_all(self, pulled: dict[str, Traffic], train: bool = True) -> Params | None:
        lanes = {name: self._routers[name].keys(traffic) for name, traffic in pulled.items()}
        self._transport.exchange(*lanes.values())
        self._served |= pulled
        if not self._leader:
            return None
        keys = {name: lane.incoming.array for name, lane in lanes.items()}
        replaced = {self._group_pulls.pop(name) for name in keys.keys() & self._group_pulls}
        for earlier in replaced - set(self._group_pulls.values()):
            earlier.close()
        pull = self._leader.pull(keys, train)
        self._group_pulls |= dict.fromkeys(keys, pull)
        params = pull.wait()
        if not keys:
            pull.close()
        self._dense = params.dense
        self.meter.switch("pull")
        return params

    def _step(self, round_: Round) -> None:
        self.meter.switch("push")
        if self._dense_is_stale:
            self._pull_for_all({})  # the leader may still hold the last step's means
        merged = {}
        for name, traffic in round_.pushed.items():
            if name in self._routers:
                if not are_same(traffic, self._served.get(name)):
                    self._pull_for_all({name: traffic})
                lane = self._routers[name].grads(traffic, round_.own)
            else:
                own = round_.own.grads.get(name, self._dense[name][:0])
                lane = self._inboxes[name].lane(self._to_leader(own), traffic.counts)
            self._transport.exchange(lane)
            if self._leader:
                merged[name] = self._mean(name, lane.incoming.array, round_)
        if self._leader:
            ids = {name: pull.id for name, pull in self._group_pulls.items()}
            step = round_.lr_scale, round_.steps, round_.hyperparameters
            self._leader.commit(Push(merged, sum(round_.samples), *step, ids))
            while self._group_pulls:
                self._group_pulls.popitem()[1].close()
        self._dense_is_stale, self._served = True, {}

    def _mean(self, name: str, grads: Array, round_: Round) -> Array:
        pushers = [
            (grads[p], p, n)
            for p, n in zip(
                slices(round_.pushed[name].counts.tolist()), round_.samples, strict=True
            )
        ]
        if name not in self._routers:
            total = self._scratch[name].zeros(len(self._dense[name]))
            for grad, _, samples in filter(lambda pusher: len(pusher[0]), pushers):
                grad *= samples
                total += grad
        else:
            values, inverse = self._group_pulls[name].wait().rows[name]
            total = self._scratch[name].zeros(*values.shape)
            for grad, part, samples in pushers:
                bags = grad.reshape(len(grad), 1, grad.shape[1])
                self.backend.kernels.merge(bags, inverse[part], None, None, float(samples), total)
        total /= sum(round_.samples)
        return total
