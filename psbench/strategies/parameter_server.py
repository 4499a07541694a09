"""Parameters are sharded over server ranks. In each step a worker makes one round trip to each:
its gradients and next keys go out, and the weights come back."""

import math
from collections.abc import Mapping

from psbench.cluster.roles import Roles, with_servers
from psbench.cluster.topology import Cluster
from psbench.cluster.transport import Transport
from psbench.config import Settings
from psbench.ps.client import Client, Push
from psbench.ps.server import Server
from psbench.ps.wire import Flag
from psbench.strategies.base import Job, Strategy
from psbench.tables.spec import Params
from psbench_kernels import Array


class ParameterServer(Strategy):
    @classmethod
    def roles(cls, cluster: Cluster, settings: Settings) -> Roles:
        return with_servers(cluster.nodes, settings.servers, settings.server_nodes)

    @classmethod
    def server(cls, job: Job) -> Server:
        assert job.team.members is not None
        bound = cls.lead_bound(job.settings)
        return Server(
            job.tables,
            job.backend,
            job.team.members,
            len(job.team.roles.workers),
            job.meter,
            synchronous=cls.synchronous,
            bound=math.inf if bound is None else bound,
        )

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert job.team.members is not None
        transport = Transport(job.team.members, job.meter)
        self._client = Client(job.tables, job.backend, transport, self.workers.size, job.meter)
        if self.workers.rank == 0:
            self._client.initialise(job.initial)
        self._unsent: Push | None = None
        self._dense_is_stale = True
        self._turn: int | None = self.workers.rank

    def next_turn(self) -> int:
        if self.synchronous:
            return super().next_turn()
        # The first server deals out batches, so a slow worker simply gets fewer. Each pull
        # fetches the turn after its own, which therefore costs no message.
        turn, self._turn = self._turn, None
        assert turn is not None, "each turn needs a pull"
        return turn

    def pull(self, keys: Mapping[str, Array], train: bool = True) -> Params:
        flags = Flag.TRAIN if train else Flag(0)
        if self._turn is None:
            flags |= Flag.TURN
        params = self._client.exchange(flags, self._unsent, keys, dense=self._dense_is_stale)
        self._unsent, self._dense_is_stale = None, False
        if self._turn is None:
            self._turn = self._client.turn
        return params

    def commit(self, grads: Mapping[str, Array], samples: int) -> None:
        if self._unsent:  # a step without a pull
            self._client.exchange(Flag(0), self._unsent, {}, dense=False)
        self._unsent, self._dense_is_stale = Push(grads, samples, self.lr_scale), True

    def flush(self) -> None:
        super().flush()
        self._flush(Flag.FLUSH)

    def pause(self) -> None:
        super().flush()
        self._flush(Flag.FLUSH | Flag.STOP)

    def _flush(self, flags: Flag) -> None:
        self._client.exchange(flags, self._unsent, {}, dense=False)
        self._unsent, self._dense_is_stale, self._turn = None, True, self.workers.rank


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
