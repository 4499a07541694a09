"""Where the ranks are, how many cores each has, and which compute gradients or hold parameters."""

from __future__ import annotations

import math
import os
import socket
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from psbench import machine
from psbench.cluster.clock import clock
from psbench.cluster.group import Group, Waiter
from psbench.cluster.hardware import Hardware
from psbench.cluster.launch import MPI, killed_after
from psbench.cluster.rollcall import RollCall
from psbench.config import Options, option
from psbench.errors import CannotRunError, counted

_PROBES, _PROBE_BYTES, _PROBE_TAG = 3, 2**19, 1
_LEAST_START_S = 15.0


@dataclass(frozen=True, kw_only=True)
class RoleOptions(Options):
    title = "Ranks"
    servers: int | None = option(None, "Server ranks. Default: a quarter of the ranks.", least=1)
    server_nodes: int | None = option(None, "Give servers the last N nodes.", least=1)
    ranks_per_trainer: int = option(1, "Workers of a node that servers see as one.", least=1)
    threads: int | None = option(None, "A rank's threads. Default: what is fastest.", least=1)
    timeout: float = option(
        300.0, "Seconds to wait for a rank before giving up, or inf.", least=1, endless=True
    )


@dataclass(frozen=True)
class Roles:
    workers: tuple[int, ...]
    servers: tuple[int, ...] = ()
    ranks_per_trainer: int = 1


def all_workers(nodes: Sequence[Sequence[int]]) -> Roles:
    return Roles(tuple(sorted(rank for node in nodes for rank in node)))


def with_servers(
    nodes: Sequence[Sequence[int]], servers: int | None, server_nodes: int | None
) -> Roles:
    """Servers are the last ranks of each node, spread evenly, or all on the last nodes."""
    ranks = all_workers(nodes).workers
    if len(ranks) == 1:
        raise CannotRunError("it needs a server and a worker. Start 2 ranks or more (mpirun -n)")
    if server_nodes and server_nodes >= len(nodes):
        raise CannotRunError(
            f"--server-nodes {server_nodes} leaves none of the {counted(len(nodes), 'node')} "
            "for workers"
        )
    hosts = nodes[-server_nodes:] if server_nodes else nodes
    in_turn = zip_longest(*(reversed(node) for node in reversed(hosts)))
    candidates = [rank for layer in in_turn for rank in layer if rank is not None]
    count = servers or (len(candidates) if server_nodes else max(1, len(ranks) // 4))
    most = min(len(candidates), len(ranks) - 1)
    if count > most:
        raise CannotRunError(f"--servers {count} is too many: these ranks allow at most {most}")
    no_workers = candidates if server_nodes else candidates[:count]
    workers = tuple(rank for rank in ranks if rank not in no_workers)
    return Roles(workers, tuple(sorted(candidates[:count])))


def on_gpus(roles: Roles, with_gpu: Collection[int], pinned: Collection[int]) -> Roles:
    """A worker without a GPU trades places with a rank that has one and is not `pinned`, or else
    it sleeps."""
    lacking = [rank for rank in roles.workers if rank not in with_gpu]
    others = [rank for rank in sorted(with_gpu) if rank not in (*roles.workers, *pinned)]
    trades = dict(zip(others, lacking, strict=False))
    workers = sorted([*(rank for rank in roles.workers if rank in with_gpu), *trades])
    if not workers:
        raise CannotRunError(
            "only its servers have GPUs. Drop --server-nodes and --server-device, or use "
            "--device cpu"
        )
    servers = sorted(trades.get(rank, rank) for rank in roles.servers)
    return replace(roles, workers=tuple(workers), servers=tuple(servers))


@dataclass(frozen=True, kw_only=True)
class Place:
    node: int  # the first rank that this one can share memory with
    host: str  # the physical machine, which may pose as several nodes
    cores: list[int]
    launcher_cores: int  # what it could have without the launcher's binding
    quota: int | None


@dataclass(frozen=True, kw_only=True)
class Team:
    """One rank's part in a set of roles."""

    roles: Roles
    members: Group | None  # the workers, then the servers
    workers: Group | None
    servers: Group | None
    threads: int
    worker_nodes: list[list[int]]  # workers by node, numbered as in `workers`
    link_bytes_per_s: float = math.inf  # between a worker and a server on another node, roughly
    # With several ranks a trainer: this worker's trainer, and the team of trainers' first workers.
    trainer: Group | None = None
    leaders: Team | None = None


class Cluster:
    def __init__(
        self, everyone: Group, places: list[Place], simulated: Hardware | None = None
    ) -> None:
        self.everyone, self.places, self.simulated = everyone, places, simulated
        self.rank, self.size = everyone.rank, everyone.size
        self.speaker = 0  # the rank that reports progress
        self._teams: dict[Roles, Team] = {}
        self._without: dict[tuple[int, ...], Group | None] = {(): everyone}
        nodes: dict[int, list[int]] = {}
        hosts: dict[str, list[int]] = {}
        for rank, place in enumerate(places):
            nodes.setdefault(place.node, []).append(rank)
            hosts.setdefault(place.host, []).append(rank)
        self.nodes, self.hosts = list(nodes.values()), list(hosts.values())
        self.host = hosts[places[self.rank].host]
        # Only servers can use these, which are not among `nodes`.
        self.spare_nodes: list[list[int]] = []
        if simulated:
            self.nodes, self.spare_nodes = (
                self.nodes[: simulated.nodes],
                self.nodes[simulated.nodes :],
            )

    @classmethod
    def of(cls, comm: MPI.Intracomm, timeout_s: float) -> Cluster:
        """Collective. The real ranks of this communicator."""
        waiter = Waiter(roll_call=RollCall(comm, timeout_s), timeout_s=timeout_s, idle=True)
        everyone, node = Group(comm.Dup(), waiter), comm.Split_type(MPI.COMM_TYPE_SHARED, comm.rank)
        own = Place(
            node=node.group.Translate_ranks([0], comm.group)[0],
            host=host_names(everyone.allgather([socket.gethostname(), machine.boot_id()]))[
                comm.rank
            ],
            cores=machine.allowed_cores(),
            launcher_cores=len(machine.allowed_cores(os.getppid())),
            quota=machine.core_quota(),
        )
        node.Free()
        places = [Place(**place) for place in everyone.allgather(vars(own))]
        machine.unlink_mpich_segments()
        return cls(everyone, places)

    @property
    def leads_process(self) -> bool:
        """Whether this rank does what a process needs once. Simulated ranks share theirs."""
        return not (self.simulated and self.rank)

    def cores_of(self, ranks: list[int]) -> int:
        """How many cores these ranks of one machine have between them."""
        cores = len({core for rank in ranks for core in self.places[rank].cores})
        return min(cores, self.places[ranks[0]].quota or cores)

    @property
    def cores(self) -> int:
        return sum(self.cores_of(host) for host in self.hosts)

    @property
    def oversubscribed(self) -> bool:
        return any(len(host) > self.cores_of(host) for host in self.hosts)

    def team(self, roles: Roles) -> Team:
        """Collective the first time for these roles."""
        if roles not in self._teams:
            members = roles.workers + roles.servers
            busy = [rank for rank in self.host if rank in members] or [self.rank]
            cores = self.cores_of(busy)
            # All or none spin: blocking and non-blocking collectives do not match each other.
            spin = all(self.everyone.allgather(len(busy) <= cores))
            waiter = replace(self.everyone.waiter, spin=spin, idle=False)
            servers, share = sum(rank in roles.servers for rank in busy), cores // len(busy)
            if self.rank not in roles.servers:  # workers also get the cores that are left over
                share = (cores - servers * max(share, 1)) // max(1, len(busy) - servers)
            team = self._team(roles, waiter, threads=max(1, min(share, self.cores_of([self.rank]))))
            if (size := roles.ranks_per_trainer) > 1:
                nodes = [[roles.workers[place] for place in node] for node in team.worker_nodes]
                trainers = sorted(
                    node[i : i + size] for node in nodes for i in range(0, len(node), size)
                )
                own = next((trainer for trainer in trainers if self.rank in trainer), [])
                leaders = Roles(tuple(trainer[0] for trainer in trainers), roles.servers)
                team = replace(
                    team,
                    trainer=self.everyone.subgroup(own, waiter),
                    leaders=self._team(leaders, waiter, team.threads),
                )
            self._teams[roles] = team
        return self._teams[roles]

    def without(self, ranks: Sequence[int]) -> Group | None:
        """Collective the first time. All other ranks."""
        if (key := tuple(ranks)) not in self._without:
            others = [rank for rank in range(self.size) if rank not in ranks]
            self._without[key] = self.everyone.subgroup(others, self.everyone.waiter)
        return self._without[key]

    def _team(self, roles: Roles, waiter: Waiter, threads: int) -> Team:
        places = {rank: place for place, rank in enumerate(roles.workers)}
        nodes = ([places[r] for r in node if r in places] for node in self.nodes + self.spare_nodes)
        return Team(
            roles=roles,
            members=self.everyone.subgroup(roles.workers + roles.servers, waiter),
            workers=self.everyone.subgroup(roles.workers, waiter),
            servers=self.everyone.subgroup(roles.servers, waiter),
            threads=threads,
            worker_nodes=[node for node in nodes if node],
            link_bytes_per_s=self._link_speed(roles, waiter),
        )

    def _link_speed(self, roles: Roles, waiter: Waiter) -> float:
        """Collective. It only decides how finely arrays are cut, and changes no result."""
        places, comm, times_s = self.places, self.everyone.comm, [math.inf]
        pairs = ((w, s) for w in roles.workers for s in roles.servers)
        pair = next((p for p in pairs if places[p[0]].node != places[p[1]].node), None)
        if pair is None:
            return math.inf
        probe = np.zeros(_PROBE_BYTES, np.uint8)
        for _ in range(_PROBES if self.rank in pair else 0):
            started_s, other = clock.now_s(), sum(pair) - self.rank
            for post in (comm.Isend, comm.Irecv)[:: 1 if self.rank == pair[0] else -1]:
                waiter.until(post(probe, other, _PROBE_TAG).Test, "a probe of the link")
            times_s.append(clock.now_s() - started_s)
        return 2 * _PROBE_BYTES / self.everyone.allgather(min(times_s))[pair[0]]


def host_names(machines: Sequence[Sequence[str]]) -> list[str]:
    """From each rank's hostname and boot id. Machines that share a hostname are numbered."""
    boots: dict[str, dict[str, int]] = {}
    for name, boot in machines:
        boots.setdefault(name, {}).setdefault(boot, len(boots[name]) + 1)
    return [
        f"{name}#{boots[name][boot]}" if len(boots[name]) > 1 else name for name, boot in machines
    ]


@contextmanager
def starting(timeout_s: float) -> Iterator[None]:
    """Around the start of MPI and of a cluster, where no roll call watches over the ranks yet."""
    seconds = max(timeout_s, _LEAST_START_S)
    message = (
        f"waited {seconds:.0f} s for the other ranks to start. One of them has ended or is stuck "
        "before its first call of psbench. If that is only slow, raise --timeout."
    )
    with killed_after(seconds, message):
        yield
