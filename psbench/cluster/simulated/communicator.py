"""The part of mpi4py's communicator that strategies use, over the simulated network.

A collective is worked out once, when its last rank joins, and takes what `collectives` says.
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

from psbench.cluster.simulated.collectives import Load, Mpi, Nccl
from psbench.cluster.simulated.network import Network, Post, Request
from psbench.cluster.simulated.scheduler import local
from psbench.cluster.transport import HEADER_TAG
from psbench.errors import CannotRunError, PsbenchError
from psbench_kernels import Array

_REDUCTIONS: dict[str, Any] = {"SUM": operator.add, "MAX": np.maximum, "MIN": np.minimum}

# From what each rank gave: what each gets, and what moving that takes.
Combine = Callable[[list[Any]], tuple[Sequence[Any] | None, Load]]


class Members:
    """What the ranks of one communicator share."""

    def __init__(self, network: Network, ranks: Sequence[int], library: type[Mpi] = Mpi) -> None:
        self.network, self.ranks = network, ranks
        self.costs = library(network.hardware, ranks, network.profile)
        self.meetings: dict[int, dict[int, tuple[str, Any, Request]]] = {}


def _blocking(start: Callable[..., Request]) -> Callable[..., None]:
    def call(*arguments: Any, **keywords: Any) -> None:
        start(*arguments, **keywords).Wait()

    return call


class Communicator:
    def __init__(self, members: Members, rank: int) -> None:
        self.members, self.rank, self.size = members, rank, len(members.ranks)
        self.costs, self._calls = members.costs, 0
        self._scale = members.network.hardware.scale  # of all but headers and counts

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

    def Split(self, color: int = 0, key: int = 0, library: type[Mpi] = Mpi) -> "Communicator":
        def combine(given: list[tuple[int, int]]) -> tuple[list[Communicator], Load]:
            groups: dict[int, list[int]] = {}
            for rank in sorted(range(self.size), key=lambda rank: given[rank][1]):
                groups.setdefault(given[rank][0], []).append(rank)
            made: dict[int, Communicator] = {}
            for ranks in groups.values():
                in_world = [self.members.ranks[rank] for rank in ranks]
                members = Members(self.members.network, in_world, library)
                made |= {rank: Communicator(members, place) for place, rank in enumerate(ranks)}
            return [made[rank] for rank in range(self.size)], self.costs.passing()

        return self.meet("Split", (color, key), combine).Wait()

    def Dup(self) -> "Communicator":
        return self.Split()

    def over_nccl(self) -> "Communicator":
        return self.Split(library=Nccl)

    def Free(self) -> None:
        """Python collects it."""

    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Post:
        began_s, members = time.perf_counter(), self.members
        route = members.ranks[self.rank], members.ranks[dest]
        scale = 1 if tag == HEADER_TAG else self._scale
        return Post(began_s, _bytes(buf), (members, self.rank, dest, tag), route, scale)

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
        return self.meet("Barrier", None, lambda _: (None, self.costs.passing()))

    def Ibcast(self, buf: Any, root: int = 0) -> Request:
        def combine(given: list[memoryview]) -> tuple[None, Load]:
            for data in given[:root] + given[root + 1 :]:
                data[:] = given[root]
            return None, self.costs.broadcasting(self._scale * len(given[root]))

        return self.meet("Bcast", _bytes(buf), combine)

    def Iallreduce(self, sendbuf: Any, recvbuf: Array, op: Any = None) -> Request:
        operation = self._reduction(op)

        def combine(given: list[tuple[Array, Array]]) -> tuple[None, Load]:
            total = reduce(operation, (sent for sent, _ in given))
            for _, received in given:
                received[...] = total
            return None, self.costs.summing(self._scale * total.nbytes)

        sent = sendbuf if isinstance(sendbuf, np.ndarray) else recvbuf  # or it is in place
        return self.meet("Allreduce", (sent, recvbuf), combine)

    def Iallgather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        """It serves the gathers too, where other ranks give no buffer. Parts lie end to end."""

        def combine(given: list[tuple[memoryview, Any]]) -> tuple[None, Load]:
            whole = b"".join(sent for sent, _ in given)
            for _, received in given:
                if received is not None:
                    _bytes(received)[: len(whole)] = whole
            return None, self.costs.gathering(len(whole))

        if isinstance(recvbuf, tuple | list) and len(recvbuf) > 2:
            self.__getattr__("Allgatherv with displacements or a datatype")
        return self.meet("Allgather", (_bytes(sendbuf), recvbuf), combine)

    def Ialltoall(self, sendbuf: Array, recvbuf: Array) -> Request:
        def combine(given: list[tuple[Array, Array]]) -> tuple[None, Load]:
            blocks = np.stack([sent.reshape(self.size, -1) for sent, _ in given], axis=1)
            for own, (_, received) in zip(blocks, given, strict=True):
                received.reshape(own.shape)[...] = own
            return None, self.costs.swapping(sendbuf.nbytes)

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
            return None, self.costs.exchanging(self._scale * pair_bytes)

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
        return self._objects("allgather", sendobj, self.costs.gathering, lambda given: given)

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        part = (lambda given: given) if self.rank == root else (lambda _: None)
        return self._objects("gather", sendobj, self.costs.gathering, part)

    def bcast(self, obj: Any = None, root: int = 0) -> Any:
        own = obj if self.rank == root else None
        return self._objects("bcast", own, self.costs.gathering, operator.itemgetter(root))

    def scatter(self, sendobj: Any = None, root: int = 0) -> Any:
        own = sendobj if self.rank == root else None
        return self._objects("scatter", own, self.costs.gathering, lambda g: g[root][self.rank])

    def alltoall(self, sendobj: Sequence[Any]) -> list[Any]:
        def load(total_bytes: int) -> Load:
            return self.costs.swapping(total_bytes // self.size)

        return self._objects("alltoall", sendobj, load, lambda g: [own[self.rank] for own in g])

    def allreduce(self, sendobj: Any, op: Any = None) -> Any:
        def load(total_bytes: int) -> Load:
            return self.costs.summing(total_bytes // self.size)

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
