"""Moving arrays between ranks in a training step, and counting the bytes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from mpi4py import MPI

from psbench.cluster.codecs import Codec
from psbench.cluster.group import PIECE_BYTES, Group
from psbench.cluster.meter import Meter
from psbench.cluster.staging import Staging
from psbench.tables.keys import even_slices
from psbench_kernels import Array

if TYPE_CHECKING:
    from psbench.cluster.gpu_staging import GpuStaging

_LONG_BYTES = 2**16
_DATA_TAG, _HEADER_TAG = 1, 2


class Transfers:
    """Sends and receives in flight. Their arrays must be left alone until they are done."""

    def __init__(self) -> None:
        self.requests: list[MPI.Request] = []
        self.afterwards: list[Callable[[], None]] = []
        self.loans: list[Array] = []


class Lane(NamedTuple):
    """`outgoing[r]` goes to rank `r`, and `incoming[r]` comes from it."""

    outgoing: Sequence[Array]
    incoming: Sequence[Array]
    codec: Codec | None = None


class Listener:
    """Awaits a header from each of several ranks.

    A receive from any source would be simpler, but MPICH 5.0 can hang on one when some senders
    share the node and others do not.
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
    """Arrays are contiguous, and between two ranks they keep their order.

    They go without a copy, unless they are compressed, or lie on a GPU and MPI is not `direct`.
    """

    def __init__(
        self, group: Group, meter: Meter, gpu: "GpuStaging | None" = None, direct: bool = False
    ) -> None:
        self.rank, self.size = group.rank, group.size
        self._comm, self._waiter, self.meter = group.comm, group.waiter, meter
        self._gpu, self._direct, self._staging = gpu, direct, gpu or Staging()
        self.one_rank_a_node = False

    def send(
        self, array: Array, peer: int, transfers: Transfers, codec: Codec | None = None
    ) -> None:
        self._post(self._payload(array, transfers, codec), peer, transfers)

    def receive(
        self, array: Array, peer: int, transfers: Transfers, codec: Codec | None = None
    ) -> None:
        for piece in _pieces(array):
            steps = []
            if gpu := self._gpu_of(piece):
                if self._direct and not codec:
                    piece = gpu.direct(piece)
                else:
                    piece, on_device = gpu.take_like(piece, transfers.loans), piece
                    steps.append(partial(gpu.upload, piece, on_device))
            if codec:
                piece, decoded = self._staging.take(codec.most_bytes(piece), transfers.loans), piece
                steps.insert(0, partial(codec.decode, piece, decoded))
            transfers.requests.append(self._comm.Irecv(piece, peer, _DATA_TAG))
            transfers.afterwards += steps

    def send_header(self, header: Array, peer: int, transfers: Transfers) -> None:
        self.meter.sent(header.nbytes)
        transfers.requests.append(self._comm.Isend(header, peer, _HEADER_TAG))

    def receive_header(self, header: Array, peer: int, transfers: Transfers) -> None:
        transfers.requests.append(self._comm.Irecv(header, peer, _HEADER_TAG))

    def done(self, transfers: Transfers) -> bool:
        if not MPI.Request.Testall(transfers.requests):
            return False
        for step in transfers.afterwards:
            step()
        transfers.requests.clear()
        transfers.afterwards.clear()
        self._staging.give_back(transfers.loans)
        return True

    def wait(self, transfers: Transfers, what: str) -> None:
        self._waiter.until(partial(self.done, transfers), what)

    def exchange(self, *lanes: Lane) -> None:
        """Every rank sends to every rank, all at once."""
        transfers = Transfers()
        # Each starts with its neighbour, so that no rank is everyone's first target.
        peers = [(self.rank + distance) % self.size for distance in range(1, self.size + 1)]
        for outgoing, incoming, codec in lanes:
            if not codec:  # with one, a rank's own part is rounded like everyone's copy of it
                incoming[self.rank][:] = outgoing[self.rank]
            for peer in peers if codec else peers[:-1]:
                self.receive(incoming[peer], peer, transfers, codec)
        for outgoing, _, codec in lanes:
            payloads: dict[int, list[Array]] = {}  # one array for many is staged once
            for peer in peers if codec else peers[:-1]:
                if id(outgoing[peer]) not in payloads:
                    payloads[id(outgoing[peer])] = self._payload(outgoing[peer], transfers, codec)
                self._post(payloads[id(outgoing[peer])], peer, transfers)
        self.wait(transfers, "rows from the other workers")

    def swap_counts(self, counts: Array) -> Array:
        """Row `r` of a small host array goes to rank `r`; returns a row from each."""
        received = np.empty_like(counts)
        self.meter.sent(counts[1:].nbytes)
        self._waiter.until(self._comm.Ialltoall(counts, received).Test, "the other workers' step")
        return received

    def allreduce(self, array: Array, codec: Codec | None = None) -> None:
        """Replace a flat array by its sum over the ranks."""
        # On a rank count that is no power of two, MPICH has some ranks send their whole array,
        # which takes a link twice as long or more.
        uneven = self.size & (self.size - 1) and array.nbytes >= _LONG_BYTES
        if codec or (uneven and self.one_rank_a_node and isinstance(array, np.ndarray)):
            self._in_place(array, partial(self._allreduce_by_parts, codec), None)
            return
        self.meter.sent(2 * (self.size - 1) * array.nbytes // self.size)  # as in a ring
        self._sum(array)

    def broadcast(self, array: Array) -> None:
        """Replace an array by the first rank's."""
        self.meter.sent(array.nbytes if self.rank else 0)
        self._copy_first(array)

    def free(self) -> None:
        """Give back the communicator: MPI has only a few thousand."""
        self._comm.Free()

    def _sum(self, array: Array) -> None:
        self._in_place(
            array,
            lambda piece: self._waiter.until(
                self._comm.Iallreduce(MPI.IN_PLACE, piece).Test, "an allreduce"
            ),
            partial(self._comm.Allreduce, MPI.IN_PLACE),
        )

    def _copy_first(self, array: Array) -> None:
        self._in_place(
            array,
            lambda piece: self._waiter.until(self._comm.Ibcast(piece).Test, "a broadcast"),
            self._comm.Bcast,
        )

    def _in_place(
        self,
        array: Array,
        polling: Callable[[Array], object],
        blocking: Callable[[Array], None] | None,
    ) -> None:
        """Run a collective. Libraries tune the blocking ones best, and on device memory only
        those are safe; but they spin, so ranks that share cores poll."""
        on_host = blocking if blocking and (self._waiter.spin or self._direct) else polling
        for piece in _pieces(array) if self.size > 1 else ():
            gpu = self._gpu_of(piece)
            if gpu is None:
                on_host(piece)
            elif self._direct and blocking:
                blocking(gpu.direct(piece))
            else:
                loans: list[Array] = []
                host = gpu.download(piece, loans)
                on_host(host)
                gpu.upload(host, piece)
                gpu.give_back(loans)

    def _allreduce_by_parts(self, codec: Codec | None, array: Array) -> None:
        """Each rank sums one part, and sends the sum to all."""
        parts, loans = [array[part] for part in even_slices(len(array), self.size)], list[Array]()
        terms = [self._staging.take_like(parts[self.rank], loans) for _ in parts]
        self.exchange(Lane(parts, terms, codec))
        for term in terms[1:]:
            terms[0] += term
        self.exchange(Lane([terms[0]] * self.size, parts, codec))
        self._staging.give_back(loans)

    def _gpu_of(self, array: Array) -> "GpuStaging | None":
        return None if isinstance(array, np.ndarray) else self._gpu

    def _payload(self, array: Array, transfers: Transfers, codec: Codec | None) -> list[Array]:
        pieces = []
        for piece in _pieces(array):
            if gpu := self._gpu_of(piece):
                direct = self._direct and not codec
                piece = gpu.direct(piece) if direct else gpu.download(piece, transfers.loans)
            if codec:
                piece = codec.encode(
                    piece, self._staging.take(codec.most_bytes(piece), transfers.loans)
                )
            pieces.append(piece)
        return pieces

    def _post(self, payload: list[Array], peer: int, transfers: Transfers) -> None:
        for piece in payload:
            self.meter.sent(piece.nbytes if peer != self.rank else 0)
            transfers.requests.append(self._comm.Isend(piece, peer, _DATA_TAG))


def _pieces(array: Array) -> list[Array]:
    """Whole rows, few enough for one message; nothing of an empty array."""
    if array.nbytes <= PIECE_BYTES:
        return [array] if array.size else []
    rows = max(1, PIECE_BYTES * len(array) // array.nbytes)
    return [array[start : start + rows] for start in range(0, len(array), rows)]
