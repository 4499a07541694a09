"""Moving arrays between ranks in a training step, and counting the bytes."""

from collections.abc import Iterable

import numpy as np
from mpi4py import MPI

from psbench.cluster.group import Group
from psbench.cluster.meter import Meter
from psbench_kernels import Array

_PIECE_BYTES = 2**30  # Open MPI refuses counts from 2**31
_DATA_TAG, _HEADER_TAG = 1, 2


class Transfers:
    """Sends and receives in flight. Their arrays must be left alone until they are done."""

    def __init__(self) -> None:
        self.requests: list[MPI.Request] = []
        self.peers: list[int] = []

    def done(self) -> bool:
        if not MPI.Request.Testall(self.requests):
            return False
        self.requests.clear()
        self.peers.clear()
        return True


class Listener:
    """Awaits a header from each of several ranks.

    A receive from any source would be simpler, but MPICH 5.0 can hang on one when some
    senders share the node and others do not.
    """

    def __init__(self, group: Group) -> None:
        self._comm = group.comm
        self._requests = [MPI.Request() for _ in range(group.size)]

    def listen(self, header: Array, peer: int) -> None:
        self._requests[peer] = self._comm.Irecv(header, peer, _HEADER_TAG)

    def heard(self) -> list[int]:
        """The ranks whose header has come since the last call."""
        return MPI.Request.Testsome(self._requests) or []


class Transport:
    """Arrays are contiguous and go without a copy. Between two ranks they keep their order."""

    def __init__(self, group: Group, meter: Meter) -> None:
        self.rank, self.size = group.rank, group.size
        self._comm, self._waiter, self._meter = group.comm, group.waiter, meter

    def send(self, array: Array, peer: int, transfers: Transfers, header: bool = False) -> None:
        self._meter.sent(array.nbytes)
        for piece in _pieces(array):
            transfers.requests.append(self._comm.Isend(piece, peer, _tag(header)))
            transfers.peers.append(peer)

    def receive(self, array: Array, peer: int, transfers: Transfers, header: bool = False) -> None:
        for piece in _pieces(array):
            transfers.requests.append(self._comm.Irecv(piece, peer, _tag(header)))
            transfers.peers.append(peer)

    def wait(self, transfers: Transfers, what: str) -> None:
        self._waiter.until(transfers.done, what)

    def exchange(
        self, sends: Iterable[tuple[Array, int]], receives: Iterable[tuple[Array, int]]
    ) -> None:
        """Send and receive these arrays, each with the rank beside it, all at once."""
        transfers = Transfers()
        for array, peer in receives:
            self.receive(array, peer, transfers)
        for array, peer in sends:
            self.send(array, peer, transfers)
        self.wait(transfers, "rows from the other workers")

    def swap_counts(self, counts: Array) -> Array:
        """Row `r` of `counts` (int64, on the host) goes to rank `r`; returns a row from each."""
        received = np.empty_like(counts)
        self._meter.sent(counts[1:].nbytes)
        self._waiter.until(self._comm.Ialltoall(counts, received).Test, "the other workers' step")
        return received

    def allreduce(self, array: Array) -> None:
        """Replace a flat array by its sum over the ranks."""
        self._meter.sent(2 * (self.size - 1) * array.nbytes // self.size)  # as in a ring
        for piece in _pieces(array):
            if self._waiter.spin:  # libraries tune their blocking collectives best
                self._comm.Allreduce(MPI.IN_PLACE, piece)
            else:
                self._waiter.until(self._comm.Iallreduce(MPI.IN_PLACE, piece).Test, "an allreduce")

    def broadcast(self, array: Array) -> None:
        """Replace an array by the first rank's."""
        for piece in _pieces(array):
            self._waiter.until(self._comm.Ibcast(piece).Test, "the first worker's weights")


def _tag(header: bool) -> int:
    return _HEADER_TAG if header else _DATA_TAG


def _pieces(array: Array) -> list[Array]:
    if array.nbytes <= _PIECE_BYTES:
        return [array] if array.size else []
    flat, step = array.reshape(-1), _PIECE_BYTES // array.itemsize
    return [flat[start : start + step] for start in range(0, len(flat), step)]
