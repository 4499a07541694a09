"""Trainer groups: a few workers of one node look like one worker to the servers.

The first of them pulls for all and hands out the weights, at every step. Their gradients merge,
weighted by samples, before it pushes.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np

from psbench.config import Settings
from psbench.ps.server import Server
from psbench.strategies.base import Job, Strategy, Turn
from psbench.strategies.owners import NOTHING, Inbox, Router, dealt, pulled
from psbench.strategies.rounds import Round, Rounds, Wish
from psbench.tables.backend import Buffer
from psbench.tables.keys import slices
from psbench.tables.spec import Contents, Params, Push, Rows
from psbench_kernels import Array


def in_trainer_groups(kind: type[Strategy]) -> type[Strategy]:
    """`kind`, run by the first worker of each of the team's trainers."""
    traits = (
        "synchronous",
        "racy",
        "crosses_nodes",
        "sends_gradients",
        "runs_on_gpus",
        "uses_collectives",
        "roles",
        "clips_mean",
    )
    return type(kind.__name__, (Trainer,), {"inner": kind} | {t: getattr(kind, t) for t in traits})


def _leaders_job(job: Job) -> Job:
    assert job.team.leaders is not None
    return replace(job, team=job.team.leaders)


class Trainer(Strategy):
    inner: ClassVar[type[Strategy]]

    @classmethod
    def lead_bound(cls, settings: Settings) -> int | None:
        return cls.inner.lead_bound(settings)

    @classmethod
    def server(cls, job: Job) -> Server:
        return cls.inner.server(_leaders_job(job))

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        backend = job.backend
        self._transport = job.transport(job.team.trainer, collective=True)
        self._leader = self.inner(_leaders_job(job)) if self._transport.rank == 0 else None
        self.holding = self._leader.holding if self._leader else None
        self._rounds = Rounds(
            self._transport, [table.name for table in job.tables], len(job.terms), self._carry_out
        )
        sparse = [table for table in job.tables if table.sparse]
        dense = [table for table in job.tables if not table.sparse]
        self._routers = {t.name: Router(t, backend, self._transport, [0], None) for t in sparse}
        self._dense = {t.name: backend.xp.empty(t.width, t.dtype) for t in dense}
        self._inboxes = {t.name: Inbox(backend, t.dtype) for t in dense}
        self._scratch = {t.name: Buffer(backend, t.dtype) for t in job.tables}
        self._pulled_rows: dict[str, Rows] = {}  # the leader's, for the keys of all
        self._dense_is_stale = True
        self._update = 0

    def next_turn(self) -> Turn:
        if self.synchronous:
            return super().next_turn()
        self._rounds.hold(Wish.TURN, {})
        return Turn(self._update, self._transport.rank, self._transport.size)

    def fetch(self, keys: Mapping[str, Array], train: bool) -> Params:
        self._rounds.hold(Wish.PULL if train else Wish.PEEK, dealt(self._routers, keys))
        return pulled(self._dense, self._routers, keys)

    def commit(self, push: Push) -> None:
        parts = {
            name: self._routers[name].parts if name in self._routers else self._to_leader(len(grad))
            for name, grad in push.grads.items()
        }
        self._rounds.hold(Wish.STEP, parts, push)

    def flush(self) -> None:
        super().flush()
        self._rounds.hold(Wish.FLUSH, {})
        if self._leader:
            self._leader.flush()
        self._rounds.hold(Wish.FLUSH, {})
        self._dense_is_stale = True

    def pause(self) -> None:
        self.flush()
        if self._leader:
            self._leader.pause()

    def withheld(self) -> dict[str, Contents]:
        return self._leader.withheld() if self._leader else {}

    def _to_leader(self, size: int) -> list[slice]:
        return [slice(0, size)] + [NOTHING] * (self._transport.size - 1)

    def _carry_out(self, round_: Round) -> None:
        if round_.wish == Wish.TURN:
            own = self._leader.next_turn().update if self._leader else 0
            self._update = int(
                self._transport.swap_counts(np.full((self._transport.size, 1), own))[0, 0]
            )
        elif round_.wish == Wish.STEP:
            self._step(round_)
        else:
            self._pull(round_)

    def _pull(self, round_: Round) -> None:
        self.meter.switch("pull")
        asked = {name: self._routers[name].ask(round_) for name in round_.traffic}
        values = {name: self._routers[name].rows.values[NOTHING] for name in asked}
        if self._leader:
            params = self._leader.fetch(asked, train=round_.wish == Wish.PULL)
            self._dense = params.dense
            self._pulled_rows |= params.rows
            self.meter.switch("pull")
            for name, rows in params.rows.items():
                count, width = len(rows.inverse), rows.values.shape[1]
                values[name] = self._scratch[name].empty(count, width)
                self.backend.kernels.pool(*rows, None, None, values[name].reshape(count, 1, width))
        else:
            self.meter.switch("wait")
        for name in asked:
            self._routers[name].answer(round_, values[name])
        for name in self._inboxes if self._dense_is_stale else ():
            self._transport.broadcast(self._dense[name])
        self._dense_is_stale = False

    def _step(self, round_: Round) -> None:
        self.meter.switch("push")
        if self._leader and self._dense_is_stale:
            self._leader.fetch({}, train=True)  # it may still hold the last step's means
        merged = {}
        for name, traffic in round_.traffic.items():
            if name in self._routers:
                keys, grads = self._routers[name].collect(round_)
            else:
                own = round_.own.grads.get(name, self._dense[name][NOTHING])
                parts = self._to_leader(len(own))
                grads, lane = self._inboxes[name].lane(
                    [own[part] for part in parts], traffic.counts
                )
                self._transport.exchange(lane)
                keys = None
            if self._leader:
                merged[name] = self._mean(name, keys, grads, round_)
        if self._leader:
            self._leader.commit(
                Push(merged, sum(round_.samples), round_.lr_scale, round_.steps, round_.terms)
            )
        self._dense_is_stale = True

    def _mean(self, name: str, keys: Array | None, grads: Array, round_: Round) -> Array:
        assert self._leader is not None
        pushers = [
            (grads[p], p, n)
            for p, n in zip(slices(round_.traffic[name].counts), round_.samples, strict=True)
        ]
        if keys is None:
            total = self._scratch[name].zeros(len(self._dense[name]))
            for grad, _, samples in filter(lambda pusher: len(pusher[0]), pushers):
                grad *= samples
                total += grad
        else:
            if not self._routers[name].pushers_pulled_last(round_):
                self._pulled_rows |= self._leader.fetch({name: keys}, train=True).rows
            values, inverse = self._pulled_rows[name]
            total = self._scratch[name].zeros(*values.shape)
            for grad, part, samples in pushers:
                bags = grad.reshape(len(grad), 1, grad.shape[1])
                self.backend.kernels.merge(bags, inverse[part], None, None, float(samples), total)
        total /= sum(round_.samples)
        return total
