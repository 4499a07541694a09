"""Latency and bandwidth by size: each operation as a strategy does it, and as plain MPI would.

One harness owns the warm-up, the clock and the check. An operation makes its buffers beforehand.
Its `ways` do it so many times: psbench, mpi, and updating if it has an optimizer. `wrong_values`
does it once with known values, psbench's way, and counts those that arrive here wrong. Both are
collective over a team's members.
"""

import gc
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from operator import truediv
from statistics import median
from typing import Any

import numpy as np

from psbench.bench.recording import cluster_facts
from psbench.cluster.clock import clock
from psbench.cluster.group import Group
from psbench.cluster.simulated.gpus import devices_for
from psbench.cluster.topology import Cluster, Roles
from psbench.cluster.transport import Lane, Parts
from psbench.data.source import LONG_S, time_left
from psbench.errors import InputError, duration
from psbench.ps import Kind
from psbench.ps.client import Reply
from psbench.ps.server import Server
from psbench.record import CommRecord, CommResult, Link
from psbench.runtime.placement import Placement, place, required
from psbench.runtime.settings import Settings
from psbench.strategies import STRATEGIES
from psbench.strategies.ps_sync import SynchronousServer
from psbench.tables.keys import even_slices
from psbench.tables.optimizers import Optimizer
from psbench.tables.spec import Push, TableSpec
from psbench_kernels import Array

_TABLE = "dense"
_WEIGHTS = -1  # the sender of the pattern that servers hold

Ways = dict[str, Callable[[int], None]]
_VALUE_BYTES = 4
_TRIAL_S, _MOST_TIMES = 0.05, 2000  # a trial repeats its operation for about this long
_SIMULATED_TIMES = 2
_LINK_BYTES, _LINK_MESSAGES, _PINGS = 2**22, 4, 32  # of each rank, in a trial
_COPIES = 12  # of the largest size, for each rank: an upper bound on buffers and patterns


def pattern(values: int, sender: int) -> Array:
    """Small whole numbers, whose sums are exact. They differ by sender and by place."""
    return (np.arange(values, dtype=np.uint32) % 251 + (sender + 2)).astype(np.float32)


class _Receiver(Server):
    def update(self, peers: Any) -> None:
        """Leaves the pushes as they came, so that only their transport is timed."""


class _WithoutUpdate(SynchronousServer):
    server_class = _Receiver


class RoundTrip:
    """Every worker pushes a dense table to the servers of ps-sync, pulls it, or both at once."""

    def __init__(self, placement: Placement, values: int, name: str, optimizer: Optimizer) -> None:
        table = TableSpec(name=_TABLE, sparse=False, width=values, optimizer=optimizer)
        job, team = placement.job([table], {_TABLE: pattern(values, _WEIGHTS)}), placement.team
        assert team.members is not None
        self._members, self._backend, self._values = team.members, job.backend, values
        self._pushes, self._pulls = push, pull = "push" in name, "pull" in name
        self._grads = job.backend.to_device(np.ones(values if team.workers else 0, np.float32))
        self._end = _WithoutUpdate(job) if team.workers else _WithoutUpdate.server(job)
        self.ways: Ways = {"psbench": partial(self._through, self._end), "mpi": self._plain}
        if push:
            updating = SynchronousServer(job) if team.workers else SynchronousServer.server(job)
            self.ways["updating"] = partial(self._through, updating)

        # For plain MPI: by peer, what goes to the server and what comes back. A direction that
        # carries no table carries one value, as a request or a receipt.
        workers, parts = len(team.roles.workers), even_slices(values, len(team.roles.servers))
        self._part = parts[team.servers.rank] if team.servers else slice(0, 0)
        shares = enumerate(parts, workers) if team.workers else enumerate([self._part] * workers)
        sizes = {peer: part.stop - part.start for peer, part in shares}
        self._up = {peer: np.ones(n if push else 1, np.float32) for peer, n in sizes.items()}
        self._down = {peer: np.ones(n if pull else 1, np.float32) for peer, n in sizes.items()}
        if team.servers:  # one copy of the weights serves all
            self._down = dict.fromkeys(self._down, self._down[0])

    def wrong_values(self) -> int:
        end, backend = self._end, self._backend
        if isinstance(end, Server):
            end.serve()
            if not self._pushes:
                return 0
            pushed = [(peer.rank, backend.to_host(peer.grads[_TABLE].values)) for peer in end.peers]
            return sum(_differing(got, pattern(self._values, r)[self._part]) for r, got in pushed)
        self._grads = backend.to_device(pattern(self._values, self._members.rank))
        end.dense[_TABLE].fill(0)
        self._through(end, 1)
        pulled = backend.to_host(end.dense[_TABLE])
        return _differing(pulled, pattern(self._values, _WEIGHTS)) if self._pulls else 0

    def _through(self, end: SynchronousServer | Server, times: int) -> None:
        if isinstance(end, Server):
            end.serve()
            return
        push = Push({_TABLE: self._grads}, samples=1, lr_scale=1.0) if self._pushes else None
        for left in reversed(range(times)):
            reply = Reply(dense=end.dense if self._pulls else {})
            end.client.wait(end.client.request(Kind.PULL if left else Kind.STOP, push, reply))

    def _plain(self, times: int) -> None:
        members, comm = self._members, self._members.comm
        for _ in range(times):
            if isinstance(self._end, Server):
                _finish(members, [comm.Irecv(array, peer) for peer, array in self._up.items()])
                _finish(members, [comm.Isend(array, peer) for peer, array in self._down.items()])
            else:
                requests = [comm.Irecv(array, peer) for peer, array in self._down.items()]
                requests += [comm.Isend(array, peer) for peer, array in self._up.items()]
                _finish(members, requests)


class _Collective:
    def __init__(self, placement: Placement, values: int) -> None:
        job = placement.job([], {})
        assert job.team.workers is not None
        self._workers, self._backend = job.team.workers, job.backend
        self._transport = job.transport(self._workers, collective=True)
        # Zeros, so that repeated sums stay finite; written, so that their pages exist.
        self._host = np.full(values, 0, np.float32)
        self._array = job.backend.to_device(self._host.copy())

    def _plain(self, blocking: Any, nonblocking: Any, buffers: tuple[Any, ...], times: int) -> None:
        for _ in range(times):
            if self._workers.waiter.spin:
                blocking(*buffers)
            else:
                _finish(self._workers, [nonblocking(*buffers)])


class DenseSum(_Collective):
    """The sum of a dense gradient over all ranks."""

    def __init__(self, placement: Placement, values: int) -> None:
        super().__init__(placement, values)
        comm, in_place = self._workers.comm, (None, self._host)
        plain = partial(self._plain, comm.Allreduce, comm.Iallreduce, in_place)
        self.ways: Ways = {"psbench": self._through, "mpi": plain}

    def wrong_values(self) -> int:
        values, ranks = len(self._host), self._workers.size
        self._array = self._backend.to_device(pattern(values, self._workers.rank))
        self._through(1)
        expected = ranks * pattern(values, 0) + sum(range(ranks))
        return _differing(self._backend.to_host(self._array), expected)

    def _through(self, times: int) -> None:
        for _ in range(times):
            self._transport.start_allreduce(self._array)()


class Allgather(_Collective):
    """Each rank sends its part of an array to all, as allreduce spreads merged sparse rows."""

    def __init__(self, placement: Placement, values: int) -> None:
        super().__init__(placement, values)
        self._parts = even_slices(values, self._workers.size)
        counts = [part.stop - part.start for part in self._parts]
        host_own = pattern(values, self._workers.rank)[self._parts[self._workers.rank]].copy()
        self._own = self._backend.to_device(host_own.copy())
        comm, buffers = self._workers.comm, (host_own, (self._host, counts))
        plain = partial(self._plain, comm.Allgatherv, comm.Iallgatherv, buffers)
        self.ways: Ways = {"psbench": self._through, "mpi": plain}

    def wrong_values(self) -> int:
        self._array.fill(0)
        self._through(1)
        gathered, first = self._backend.to_host(self._array), pattern(len(self._host), 0)
        return sum(
            _differing(gathered[part], first[part] + rank) for rank, part in enumerate(self._parts)
        )

    def _through(self, times: int) -> None:
        whole = Parts.end_to_end(self._array, np.array([p.stop - p.start for p in self._parts]))
        lane = Lane(Parts.to_all(self._own, self._workers.size), whole)
        for _ in range(times):
            self._transport.exchange(lane)


class AllToAll(_Collective):
    """Each rank sends every rank a part of its array, as sharded sends rows."""

    def __init__(self, placement: Placement, values: int) -> None:
        super().__init__(placement, values)
        rank, size = self._workers.rank, self._workers.size
        parts = even_slices(values, size)
        self._own, self._sizes = parts[rank], np.array([part.stop - part.start for part in parts])
        own = self._sizes[rank]
        host = Parts.end_to_end(np.full(size * own, 0, np.float32), np.full(size, own))
        self._incoming = host._replace(array=self._backend.to_device(host.array.copy()))
        comm = self._workers.comm
        buffers = Parts.end_to_end(self._host, self._sizes).flat(), host.flat()
        plain = partial(self._plain, comm.Alltoallv, comm.Ialltoallv, buffers)
        self.ways: Ways = {"psbench": self._through, "mpi": plain}

    def wrong_values(self) -> int:
        values, size = len(self._host), self._workers.size
        self._array = self._backend.to_device(pattern(values, self._workers.rank))
        self._through(1)
        expected = np.add.outer(np.arange(size), pattern(values, 0)[self._own]).ravel()
        return _differing(self._backend.to_host(self._incoming.array), expected)

    def _through(self, times: int) -> None:
        lane = Lane(Parts.end_to_end(self._array, self._sizes), self._incoming)
        for _ in range(times):
            self._transport.exchange(lane)


def _link(cluster: Cluster, repeats: int) -> Link | None:
    """Collective. Ranks of the first two nodes talk in pairs, by plain MPI."""
    if len(nodes := cluster.nodes + cluster.spare_nodes) == 1:
        return None
    pairs = min(len(nodes[0]), len(nodes[1]))
    group = cluster.team(Roles((*nodes[0][:pairs], *nodes[1][:pairs]))).members

    def round_trip_s(talking: int, size_bytes: int, messages: int, times: int) -> float:
        """So many messages go one way, and a byte comes back."""
        assert group is not None
        comm, peer = group.comm, (group.rank + pairs) % group.size
        first, second = (comm.Isend, comm.Irecv)[:: 1 if group.rank < pairs else -1]
        arrays, trials_s = np.ones((messages, size_bytes), np.uint8), []
        for _ in range(1 + repeats):  # the first connects
            group.barrier()
            started_s = clock.now_s()
            for _ in range(times if group.rank % pairs < talking else 0):
                _finish(group, [first(array, peer) for array in arrays])
                _finish(group, [second(arrays[0, :1], peer)])
            trials_s.append(max(group.allgather(clock.now_s() - started_s)) / times)
        return median(trials_s[1:])

    own = None
    if group:
        ping_s = round_trip_s(1, 1, 1, _PINGS)
        stream_s = round_trip_s(pairs, _LINK_BYTES, _LINK_MESSAGES, 1)
        own = 8 * pairs * _LINK_MESSAGES * _LINK_BYTES / stream_s, ping_s / 2
    bits_per_s, latency_s = cluster.everyone.first_true(own)
    return Link(bits_per_s=bits_per_s, latency_s=latency_s)


def _finish(group: Group, requests: list[Any]) -> None:
    """Plain MPI at its best: it blocks on a core of its own, and polls on a shared one."""
    if group.waiter.spin:
        requests[0].Waitall(requests)
    else:
        group.waiter.until(partial(requests[0].Testall, requests), "plain MPI")


def _differing(found: Array, expected: Array) -> int:
    return int(np.count_nonzero(found != expected))


Timed = RoundTrip | DenseSum | Allgather | AllToAll
_COLLECTIVES: dict[str, Callable[..., Timed]] = {
    "allreduce": DenseSum,
    "allgather": Allgather,
    "alltoall": AllToAll,
}
OPERATIONS = ("push", "pull", "push+pull", *_COLLECTIVES)


def benchmark(
    cluster: Cluster,
    settings: Settings,
    names: Sequence[str],
    sizes: Sequence[int],
    repeats: int,
    progress: Callable[[str, float], None],
) -> CommRecord:
    """Collective."""
    if cluster.size < 2:
        raise InputError("comm needs ranks to talk: start 2 or more (mpirun -n).")
    devices = devices_for(cluster, settings)
    devices.announce(cluster)
    backend, results = devices.backend(cluster.rank), list[CommResult]()
    needed = _COPIES * max(sizes) * len(cluster.host)
    if any(cluster.everyone.allgather(needed > backend.free_bytes())):
        raise InputError(f"buffers of {max(sizes):,} bytes may not fit in memory. Lower --sizes.")
    optimizer = Optimizer(name=settings.optimizer, lr=0.01)
    started, cases = time.monotonic(), len(names) * len(sizes)
    if (least_s := cases * repeats * 2 * _TRIAL_S) >= LONG_S:  # psbench's way, and plain MPI's
        progress(f"this will take about {duration(least_s)}, and longer on a slow link", 0)
    for name in names:
        make = _COLLECTIVES.get(name) or partial(RoundTrip, name=name, optimizer=optimizer)
        kind = STRATEGIES["allreduce" if name in _COLLECTIVES else "ps-sync"]  # for its roles
        with required(name):
            placement = place(cluster, settings, name, kind, devices, backend)
        for size in sizes:
            done = len(results) / cases
            progress(f"{name}, {size:,} bytes{time_left(time.monotonic() - started, done)}", done)
            values, own = math.ceil(size / _VALUE_BYTES), None
            if placement.team.members:
                own = _measured(make(placement, values), placement, repeats)
            seconds, wrong = cluster.everyone.first_true(own)
            ratios = map(truediv, seconds["mpi"], seconds["psbench"])
            results.append(
                CommResult(
                    operation=name,
                    size_bytes=values * _VALUE_BYTES,
                    workers=len(placement.team.roles.workers),
                    servers=len(placement.team.roles.servers),
                    seconds=median(seconds["psbench"]),
                    mpi_seconds=median(seconds["mpi"]),
                    updating_seconds=median(seconds["updating"]) if "updating" in seconds else None,
                    share_of_mpi=median(ratios),
                    wrong_values=wrong,
                    trials_s=seconds,
                )
            )
            gc.collect()  # an operation's ways refer back to it, and so keep its buffers
    facts = cluster_facts(cluster, devices)
    link = _link(cluster, repeats)
    return CommRecord(cluster=facts, optimizer=settings.optimizer, results=results, link=link)


def _measured(
    operation: Timed, placement: Placement, repeats: int
) -> tuple[dict[str, list[float]], int]:
    """By way, each trial's seconds for one operation; and the wrong values on all ranks."""
    members = placement.team.members
    assert members is not None

    def trial(way: Callable[[int], None], times: int) -> float:
        members.barrier()
        started = clock.now_s()
        way(times)
        placement.backend.synchronize()
        return max(members.allgather(clock.now_s() - started)) / times

    for way in operation.ways.values():  # connects, compiles, and touches every buffer
        trial(way, 2)
    most = _SIMULATED_TIMES if placement.cluster.simulated else _MOST_TIMES
    times = min(math.ceil(_TRIAL_S / trial(operation.ways["psbench"], 2)), most)
    seconds: dict[str, list[float]] = {name: [] for name in operation.ways}
    for repeat in range(repeats):
        for name in list(seconds)[:: -1 if repeat % 2 else 1]:  # no way always goes first
            seconds[name].append(trial(operation.ways[name], times))
    return seconds, sum(members.allgather(operation.wrong_values()))
