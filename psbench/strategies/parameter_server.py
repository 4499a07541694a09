"""What the strategies with servers share. Parameters are sharded over server ranks.

In each step a worker makes one round trip to each: its last gradients and next keys go out, and
the weights come back.
"""

import math
from collections import deque
from collections.abc import Iterable
from typing import ClassVar

from psbench.cluster.codecs import Codecs
from psbench.ps import Kind
from psbench.ps.client import Client, Reply
from psbench.ps.server import Server
from psbench.strategies.base import Job, Pull, Stage, Strategy
from psbench.tables.spec import NO_PULL, Params, Push
from psbench_kernels import Array


class ParameterServer(Strategy):
    uses_servers = True
    server_class: ClassVar[type[Server]] = Server

    @classmethod
    def server(cls, job: Job) -> Server:
        assert job.team.members is not None
        assert job.team.servers is not None
        bound = cls.lead_bound(job.options)
        return cls.server_class(
            job.tables,
            job.backend,
            job.team.members,
            job.team.servers,
            job.transport(job.team.members),
            job.codecs() if cls.sends_gradients else Codecs(),
            synchronous=cls.synchronous,
            bound=math.inf if bound is None else bound,
            hyperparameters=job.hyperparameters,
            pushes_per_update=cls.pushes_per_update(job.options),
        )

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        codecs = job.codecs() if self.sends_gradients else Codecs()
        self.client = Client(
            *(job.tables, job.backend, job.transport(job.team.members), codecs, job.team),
            *(job.hyperparameters, self.synchronous),
        )
        self._dense_specs = {table.name: table for table in job.tables if not table.sparse}
        self._spares: dict[str, list[Array]] = {name: [] for name in self._dense_specs}
        self.dense = self.spares(self._dense_specs)  # the latest weights that have arrived
        if self.workers.rank == 0:
            for name, own in self.dense.items():
                own[:] = job.backend.to_device(job.initial[name].astype(own.dtype))
            self.client.initialise(self.dense)
        self.unsent: Push | None = None  # it travels with the next request
        self.stale = set(self._dense_specs)  # the dense tables that the next pull must fetch
        self.in_flight: deque[Reply] = deque()
        self._dense_pull = 0  # the id of the pull that brought the dense weights
        self._partial_steps = job.partial_steps
        self._pushed_early = set[str]()

    def route(self, pull: Pull) -> None:
        self.meter.switch("pull")
        pull.state = self.client.route(pull.id, pull.keys)

    def read(self, pull: Pull) -> None:
        self.request(pull)

    def request(self, pull: Pull, ahead: int = 0, wants_turn: bool = False) -> None:
        # New weights may overwrite the present ones, if those serve no other pull.
        others = [other.state for other in pull.others() if other.stage >= Stage.READ]
        for name in self.stale & self.dense.keys():
            if all(reply in self.in_flight and name in reply.dense for reply in others):
                self._spares[name].append(self.dense.pop(name))
        pull.state.dense, kind = self.spares(self.stale), Kind.PULL if pull.train else Kind.PEEK
        self.in_flight.append(self.client.request(kind, self.unsent, pull.state, ahead, wants_turn))
        self.unsent, self.stale = None, set()

    def finish_pull(self, pull: Pull) -> Params:
        while pull.state in self.in_flight:
            self._receive_oldest()
        dealt = pull.state.dealt.items() if pull.keys else ()  # it may have joined another
        rows, keys = {n: own.rows for n, own in dealt}, {n: own.keys for n, own in dealt}
        return Params(dict(self.dense), rows, keys)

    def start_push(self, name: str, grads: Array, samples: int) -> None:
        if not self.delays_dense:
            self.send_unsent()
            self.client.push_early(name, grads)
            self._pushed_early.add(name)

    def stand_by(self) -> None:
        self.send_unsent()

    def commit(self, push: Push) -> None:
        dense = self._dense_specs
        self.stale |= dense.keys() & (push.grads if self._partial_steps and push.samples else dense)
        rest = {name: grad for name, grad in push.grads.items() if name not in self._pushed_early}
        pulls = push.pulls or dict.fromkeys(dense, self._dense_pull)  # for their staleness
        self.send_later(push._replace(grads=rest, pulls=pulls))
        self._pushed_early = set()

    def flush(self) -> None:
        self.finish(Kind.FLUSH)

    def pause(self) -> None:
        self.finish(Kind.STOP)

    def finish(self, kind: Kind) -> None:
        """Send the last request before a flush or a pause."""
        super().flush()
        self.client.wait(self.client.request(kind, self.unsent, Reply()))
        while self.in_flight:
            self._receive_oldest()
        self.unsent, self.stale = None, set(self._dense_specs)

    def send_later(self, push: Push) -> None:
        self.send_unsent()  # after a step without a pull
        # With a pull from ahead, the next wait may return before this push has left.
        if any(pull.stage is Stage.READ for pull in self.open_pulls):
            push = push._replace(grads={name: grad.copy() for name, grad in push.grads.items()})
        self.unsent = push

    def send_unsent(self) -> None:
        if self.unsent:
            self.client.wait(self.client.request(Kind.PEEK, self.unsent, Reply()))
            self.unsent = None

    def spares(self, names: Iterable[str]) -> dict[str, Array]:
        """Arrays in which dense weights can arrive."""
        specs, free, empty = self._dense_specs, self._spares, self.backend.xp.empty
        return {
            n: free[n].pop() if free[n] else empty(specs[n].width, specs[n].dtype) for n in names
        }

    def _receive_oldest(self) -> None:
        reply = self.client.wait(self.in_flight.popleft())
        for name in reply.dense.keys() & self.dense.keys():
            self._spares[name].append(self.dense[name])
        self.dense |= reply.dense
        if reply.dense and reply.pull != NO_PULL:
            self._dense_pull = reply.pull
