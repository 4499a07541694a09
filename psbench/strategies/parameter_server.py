"""Parameters are sharded over server ranks. In each step a worker makes one round trip to each:
its gradients and next keys go out, and the weights come back."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from psbench.cluster.roles import Roles, with_servers
from psbench.cluster.topology import Cluster
from psbench.config import Settings
from psbench.ps.client import Client
from psbench.ps.server import Server
from psbench.ps.wire import Flag
from psbench.strategies.base import Job, Strategy, Turn
from psbench.tables.spec import Params, Push, TableSpec
from psbench_kernels import Array


class ParameterServer(Strategy):
    server_class: ClassVar[type[Server]] = Server
    sends_ahead: ClassVar[bool] = True

    @classmethod
    def roles(cls, cluster: Cluster, settings: Settings) -> Roles:
        return with_servers(cluster.nodes, settings.servers, settings.server_nodes)

    @classmethod
    def server(cls, job: Job) -> Server:
        assert job.team.members is not None
        assert job.team.servers is not None
        bound = cls.lead_bound(job.settings)
        return cls.server_class(
            job.tables,
            job.backend,
            job.team.members,
            job.team.servers,
            job.transport(job.team.members),
            job.codecs() if cls.sends_gradients else {},
            synchronous=cls.synchronous,
            bound=math.inf if bound is None else bound,
            terms=len(job.terms),
            clip_norm=job.clip_norm if cls.synchronous else None,
        )

    @classmethod
    def clips_mean(cls, tables: Sequence[TableSpec]) -> bool:
        return cls.synchronous

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        codecs = job.codecs() if self.sends_gradients else {}
        transport = job.transport(job.team.members)
        self.client = Client(
            job.tables, job.backend, transport, codecs, self.workers.size, len(job.terms)
        )
        if self.workers.rank == 0:
            self.client.initialise(job.initial)
        self.unsent: Push | None = None
        self.stale = set(self.client.dense)  # the dense tables that the next pull must fetch
        self._piecemeal, self._gone_ahead = job.piecemeal, set[str]()
        self._turn: int | None = self.workers.rank

    def next_turn(self) -> Turn:
        if self.synchronous:
            return super().next_turn()
        # The first server deals out batches, so a slow worker simply gets fewer. Each pull
        # fetches the turn after its own, which therefore costs no message.
        turn, self._turn = self._turn, None
        assert turn is not None, "each turn needs a pull"
        return Turn(turn)

    def fetch(self, keys: Mapping[str, Array], train: bool) -> Params:
        flags = Flag.TRAIN if train else Flag(0)
        if self._turn is None:
            flags |= Flag.TURN
        params = self.client.exchange(flags, self.unsent, keys, self.stale)
        self.unsent, self.stale = None, set()
        if self._turn is None:
            self._turn = self.client.turn
        return params

    def send_ahead(self, name: str, grads: Array, samples: int) -> None:
        if self.sends_ahead:
            self.send_unsent()
            self.client.send_ahead(name, grads)
            self._gone_ahead.add(name)

    def commit(self, push: Push) -> None:
        self.send_unsent()  # after a step without a pull
        self.stale = self.client.dense.keys() & (
            push.grads if self._piecemeal else self.client.dense
        )
        if self._gone_ahead:
            rest = {name: grad for name, grad in push.grads.items() if name not in self._gone_ahead}
            push, self._gone_ahead = push._replace(grads=rest), set()
        self.unsent = push

    def send_unsent(self) -> None:
        if self.unsent:
            self.client.exchange(Flag(0), self.unsent)
            self.unsent = None

    def flush(self) -> None:
        self.finish(Flag.FLUSH)

    def pause(self) -> None:
        self.finish(Flag.FLUSH | Flag.STOP)

    def finish(self, flags: Flag) -> None:
        """Send the last request before a flush or a pause."""
        super().flush()
        self.client.exchange(flags, self.unsent)
        self.unsent, self.stale, self._turn = None, set(self.client.dense), self.workers.rank


class SynchronousServer(ParameterServer):
    """A server averages all workers' gradients, applies them once, and only then replies."""

    synchronous = True


class AsynchronousServer(ParameterServer):
    """A server applies each push as it arrives, and replies at once."""

    synchronous = False


class BoundedServer(AsynchronousServer):
    """As asynchronous, but a worker too far ahead of the slowest waits for its reply."""

    @classmethod
    def lead_bound(cls, settings: Settings) -> int | None:
        return settings.staleness
