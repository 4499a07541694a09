"""The part of mpi4py's communicator that strategies use, over the simulated network.

A collective is worked out once, when its last rank joins, and takes the time of MPICH's algorithm.
"""

import copy
import math
import operator
import pickle
import time
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NoReturn

import numpy as np

from psbench.cluster.hardware import SHARED_MEMORY
from psbench.cluster.simulated.network import ENVELOPE_BYTES, Load, Network, Post, Request
from psbench.cluster.simulated.scheduler import local
from psbench.errors import CannotRunError, PsbenchError
from psbench_kernels import Array

_SHORT_BYTES = 2048  # up to here, MPICH's allreduce sends the whole array in every hop
_BRUCK_BYTES = 256  # up to here, its all-to-all passes blocks on, in few hops
# Of a link, when all send to all: acknowledgements queue behind data. From plain MPI on netlab.
_TCP_SHARE = 0.9
_REDUCTIONS: dict[str, Any] = {"SUM": operator.add, "MAX": np.maximum, "MIN": np.minimum}

# From what each rank gave: what each gets, and what moving that takes.
Combine = Callable[[list[Any]], tuple[Sequence[Any] | None, Load]]


class Members:
    """What the ranks of one communicator share."""

    def __init__(self, network: Network, ranks: Sequence[int]) -> None:
        self.network, self.ranks = network, ranks
        _, self._node, on_node = np.unique(
            list(map(network.node_of, ranks)), return_inverse=True, return_counts=True
        )
        self.nodes, self.per_node = len(on_node), int(on_node.max())
        self.meetings: dict[int, dict[int, tuple[str, Any, Request]]] = {}

    def passing(
        self, hops: int = 1, size_bytes: float = 0, link_bytes: float | None = None
    ) -> Load:
        """So many hops for each doubling of the ranks, in which each rank sends so much in all."""
        far_hops, all_hops = (hops * (n - 1).bit_length() for n in (self.nodes, len(self.ranks)))
        cpu_s = SHARED_MEMORY.of(size_bytes * (all_hops > far_hops), all_hops - far_hops)
        cpu_s += self.network.far.of(size_bytes * (far_hops > 0), far_hops)
        return Load(2 * cpu_s, far_hops, size_bytes if link_bytes is None else link_bytes)

    def summing(self, size_bytes: int) -> Load:
        if size_bytes <= _SHORT_BYTES:
            return self.passing(1, size_bytes * math.log2(len(self.ranks)))
        # Those beyond a power of two first send their whole array, and get the whole sum last.
        senders = self.nodes if self.nodes > 1 else len(self.ranks)
        whole = 1 << (senders.bit_length() - 1)
        return self.passing(2, (2 * (whole - 1) / whole + 2 * (whole < senders)) * size_bytes)

    def gathering(self, total_bytes: int) -> Load:
        own_bytes = total_bytes * (1 - 1 / len(self.ranks))
        return self.passing(1, own_bytes, total_bytes * (1 - 1 / self.nodes))

    def swapping(self, own_bytes: int) -> Load:
        ranks = len(self.ranks)
        if own_bytes > _BRUCK_BYTES * ranks:
            return self.exchanging(np.full((ranks, ranks), own_bytes / ranks))
        passed = own_bytes / 2 * math.log2(ranks)
        return self.passing(1, passed, passed * self.per_node)

    def exchanging(self, pair_bytes: Array) -> Load:
        """From each rank to each, all at once."""
        far = self._node[:, None] != self._node
        cpu_s = np.where(
            far, *(own.of(pair_bytes, pair_bytes > 0) for own in (self.network.far, SHARED_MEMORY))
        )
        np.fill_diagonal(cpu_s, SHARED_MEMORY.of(pair_bytes.diagonal(), 0) / 2)
        on_wire = far * (pair_bytes + ENVELOPE_BYTES * (pair_bytes > 0))
        busiest = max(np.bincount(self._node, on_wire.sum(axis)).max() for axis in (0, 1))
        if self.nodes > 2 and self.network.hardware.protocol == "tcp":
            busiest /= _TCP_SHARE
        return Load(float((cpu_s.sum(0) + cpu_s.sum(1)).max()), int(far.any()), float(busiest))


def _blocking(start: Callable[..., Request]) -> Callable[..., None]:
    def call(*arguments: Any, **keywords: Any) -> None:
        start(*arguments, **keywords).Wait()

    return call


class Communicator:
    def __init__(self, members: Members, rank: int) -> None:
        self.members, self.rank, self.size = members, rank, len(members.ranks)
        self._calls = 0

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise CannotRunError(f"it calls comm.{name}, which is not simulated. Run it under mpirun")

    def Get_rank(self) -> int:
        return self.rank

    def Get_size(self) -> int:
        return self.size

    def meet(self, name: str, given: Any, combine: Combine) -> Request:
        """Collective. The request's outcome is this rank's part of what `combine` returns."""
        actor, members, request = local.actor, self.members, Request(math.inf)
        scheduler, self._calls = actor.scheduler, self._calls + 1

        def join(at_s: float, call: int) -> None:
            present = members.meetings.setdefault(call, {})
            present[self.rank] = name, given, request
            if len(present) < self.size:
                return
            del members.meetings[call]
            names, givens, requests = zip(*map(present.get, range(self.size)), strict=True)
            if len(set(names)) > 1:
                raise PsbenchError(
                    f"ranks met in different collectives: {' and '.join(sorted(set(names)))}. "
                    "Make all of them call the same ones, in the same order."
                )
            outcomes, load = combine(list(givens))
            end_s = members.network.collective_s(at_s, members.ranks, load)
            for place, own in enumerate(requests):
                own.outcome = outcomes and outcomes[place]
                own.finish(end_s + scheduler.drawn_s() if scheduler.schedule else end_s)

        actor.tick()
        scheduler.at(actor.at_s, join, self._calls)
        actor.mark()
        return request

    def Split(self, color: int = 0, key: int = 0) -> "Communicator":
        def combine(given: list[tuple[int, int]]) -> tuple[list[Communicator], Load]:
            groups: dict[int, list[int]] = {}
            for rank in sorted(range(self.size), key=lambda rank: given[rank][1]):
                groups.setdefault(given[rank][0], []).append(rank)
            made: dict[int, Communicator] = {}
            for ranks in groups.values():
                members = Members(self.members.network, [self.members.ranks[r] for r in ranks])
                made |= {rank: Communicator(members, place) for place, rank in enumerate(ranks)}
            return [made[rank] for rank in range(self.size)], self.members.passing()

        return self.meet("Split", (color, key), combine).Wait()

    def Dup(self) -> "Communicator":
        return self.Split()

    def Free(self) -> None:
        """Python collects it."""

    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Post:
        began_s, members = time.perf_counter(), self.members
        route = members.ranks[self.rank], members.ranks[dest]
        return Post(began_s, _bytes(buf), (members, self.rank, dest, tag), route)

    def Irecv(self, buf: Any, source: int = -1, tag: int = 0) -> Post:
        began_s = time.perf_counter()
        if source < 0 or tag < 0:
            self.__getattr__("Recv from any source or with any tag")
        data = None if buf is None else _bytes(buf)
        return Post(began_s, data, (self.members, source, self.rank, tag), None)

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = -1,
        recvtag: int = 0,
    ) -> None:
        for post in self.Irecv(recvbuf, source, recvtag), self.Isend(sendbuf, dest, sendtag):
            post.Wait()

    def Ibarrier(self) -> Request:
        return self.meet("Barrier", None, lambda _: (None, self.members.passing()))

    def Ibcast(self, buf: Any, root: int = 0) -> Request:
        def combine(given: list[memoryview]) -> tuple[None, Load]:
            for data in given[:root] + given[root + 1 :]:
                data[:] = given[root]
            return None, self.members.passing(1, len(given[root]))

        return self.meet("Bcast", _bytes(buf), combine)

    def Iallreduce(self, sendbuf: Any, recvbuf: Array, op: Any = None) -> Request:
        operation = self._reduction(op)

        def combine(given: list[tuple[Array, Array]]) -> tuple[None, Load]:
            total = reduce(operation, (sent for sent, _ in given))
            for _, received in given:
                received[...] = total
            return None, self.members.summing(total.nbytes)

        sent = sendbuf if isinstance(sendbuf, np.ndarray) else recvbuf  # or it is in place
        return self.meet("Allreduce", (sent, recvbuf), combine)

    def Iallgather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        """It serves the gathers too, where other ranks give no buffer. Parts lie end to end."""

        def combine(given: list[tuple[memoryview, Any]]) -> tuple[None, Load]:
            whole = b"".join(sent for sent, _ in given)
            for _, received in given:
                if received is not None:
                    _bytes(received)[: len(whole)] = whole
            return None, self.members.gathering(len(whole))

        if isinstance(recvbuf, tuple | list) and len(recvbuf) > 2:
            self.__getattr__("Allgatherv with displacements or a datatype")
        return self.meet("Allgather", (_bytes(sendbuf), recvbuf), combine)

    def Ialltoall(self, sendbuf: Array, recvbuf: Array) -> Request:
        def combine(given: list[tuple[Array, Array]]) -> tuple[None, Load]:
            blocks = np.stack([sent.reshape(self.size, -1) for sent, _ in given], axis=1)
            for own, (_, received) in zip(blocks, given, strict=True):
                received.reshape(own.shape)[...] = own
            return None, self.members.swapping(sendbuf.nbytes)

        return self.meet("Alltoall", (sendbuf, recvbuf), combine)

    def Ialltoallv(self, sendbuf: Sequence[Any], recvbuf: Sequence[Any]) -> Request:
        """Each is an array and its counts and displacements."""

        def combine(given: list[tuple[Any, ...]]) -> tuple[None, Load]:
            sent, sizes, starts, received, room, places = zip(
                *(_laid_out(own[0]) + _laid_out(own[1]) for own in given), strict=True
            )
            pair_bytes = np.array(sizes)
            if (pair_bytes != np.transpose(room)).any():
                raise PsbenchError("the counts of an Alltoallv differ between its two ends.")
            by_receiver = zip(pair_bytes.T.tolist(), np.transpose(starts).tolist(), strict=True)
            for into, ats, column in zip(received, places, by_receiver, strict=True):
                for data, at, size, start in zip(sent, ats.tolist(), *column, strict=True):
                    into[at : at + size] = data[start : start + size]
            return None, self.members.exchanging(pair_bytes)

        return self.meet("Alltoallv", (sendbuf, recvbuf), combine)

    Iallgatherv = Igatherv = Igather = Iallgather
    Allgather = Allgatherv = Gather = Gatherv = _blocking(Iallgather)
    Send, Recv, Bcast = _blocking(Isend), _blocking(Irecv), _blocking(Ibcast)
    Allreduce = _blocking(Iallreduce)
    Alltoall, Alltoallv = _blocking(Ialltoall), _blocking(Ialltoallv)
    Barrier = barrier = _blocking(Ibarrier)

    # Python objects, for strategies from outside. They are copied, and pickled only for their size.

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Post:
        post = self.Isend(b"", dest, tag)
        post.data, post.outcome, post.size_bytes = None, copy.deepcopy(obj), _size_bytes(obj)
        return post

    def irecv(self, buf: object = None, source: int = -1, tag: int = 0) -> Post:
        return self.Irecv(None, source, tag)

    def recv(self, buf: object = None, source: int = -1, tag: int = 0) -> Any:
        return self.irecv(buf, source, tag).Wait()

    send = _blocking(isend)

    def allgather(self, sendobj: Any) -> list[Any]:
        return self._objects("allgather", sendobj, self.members.gathering, lambda given: given)

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        part = (lambda given: given) if self.rank == root else (lambda _: None)
        return self._objects("gather", sendobj, self.members.gathering, part)

    def bcast(self, obj: Any = None, root: int = 0) -> Any:
        own = obj if self.rank == root else None
        return self._objects("bcast", own, self.members.gathering, operator.itemgetter(root))

    def scatter(self, sendobj: Any = None, root: int = 0) -> Any:
        own = sendobj if self.rank == root else None
        return self._objects("scatter", own, self.members.gathering, lambda g: g[root][self.rank])

    def alltoall(self, sendobj: Sequence[Any]) -> list[Any]:
        def load(total_bytes: int) -> Load:
            return self.members.swapping(total_bytes // self.size)

        return self._objects("alltoall", sendobj, load, lambda g: [own[self.rank] for own in g])

    def allreduce(self, sendobj: Any, op: Any = None) -> Any:
        def load(total_bytes: int) -> Load:
            return self.members.summing(total_bytes // self.size)

        operation = self._reduction(op)
        return self._objects("allreduce", sendobj, load, lambda given: reduce(operation, given))

    def _objects(
        self, name: str, value: Any, load: Callable[[int], Load], part: Callable[[list[Any]], Any]
    ) -> Any:
        def combine(given: list[tuple[Any, int]]) -> tuple[list[Any], Load]:
            values, sizes = zip(*given, strict=True)
            return [copy.deepcopy(list(values))] * self.size, load(sum(sizes))

        return copy.deepcopy(part(self.meet(name, (value, _size_bytes(value)), combine).Wait()))

    def _reduction(self, op: Any) -> Callable[[Any, Any], Any]:
        # mpi4py tells an operation's name only in what it pickles.
        name = "SUM" if op is None else str(op.__reduce__())
        return _REDUCTIONS.get(name) or self.__getattr__(f"Allreduce with {name}")


def _bytes(buffer: Any) -> memoryview:
    view = memoryview(buffer[0] if type(buffer) in (tuple, list) else buffer)
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def _laid_out(buffer: Sequence[Any]) -> tuple[memoryview, Array, Array]:
    array, (counts, starts) = buffer[:2]
    return _bytes(array), np.multiply(counts, array.itemsize), np.multiply(starts, array.itemsize)


def _size_bytes(value: Any) -> int:
    return len(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
