"""Moving arrays between ranks in a training step, and counting the bytes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from psbench.cluster.codecs import Codec
from psbench.cluster.group import PIECE_BYTES, Group
from psbench.cluster.launch import MPI
from psbench.cluster.meter import Meter
from psbench.tables.backend import Task
from psbench_kernels import Array

_MOST_UPLOADING_BYTES = 2**28  # beyond this, waiting is cheaper than pinning more
_LONG_BYTES = 2**16
_DATA_TAG, HEADER_TAG = 1, 2
_IN_PLACE = None  # to mpi4py, the same as its constant
_NBYTES = attrgetter("nbytes")

Cut = Sequence[slice] | None  # each peer's part of an array, unless all have the whole


class Staging:
    """Lends and reuses host buffers, for messages that are compressed or lie on a GPU."""

    def __init__(self) -> None:
        self._free: dict[int, list[Array]] = defaultdict(list)

    def take(self, size_bytes: int, loans: list[Array]) -> Array:
        """This many bytes, entered in `loans` until those are given back."""
        whole = 1 << max(size_bytes - 1, 255).bit_length()  # few sizes, so that each is reused
        loans.append(self._free[whole].pop() if self._free[whole] else self._new(whole))
        return loans[-1][:size_bytes]

    def take_like(self, array: Array, loans: list[Array]) -> Array:
        return self.take(array.nbytes, loans).view(array.dtype).reshape(array.shape)

    def give_back(self, loans: list[Array]) -> None:
        for buffer in loans:
            self._free[len(buffer)].append(buffer)
        loans.clear()

    def _new(self, size_bytes: int) -> Array:
        return np.empty(size_bytes, np.uint8)


class GpuStaging(Staging):
    """Its buffers are pinned."""

    def __init__(self) -> None:
        from psbench_kernels.cuda import device  # it needs CuPy

        super().__init__()
        self._device = device
        self._uploading: list[Array] = []  # given back, but the device may still be reading them

    def wait(self) -> None:
        """For the device. MPI never does: it would send what is not yet computed or copied."""
        self._device.synchronize()
        super().give_back(self._uploading)

    def empty(self, size_bytes: int) -> Array:
        """Bytes on the device, which reuses them as soon as its queue is done with them."""
        return self._device.xp.empty(size_bytes, np.uint8)

    def direct(self, array: Array) -> Array:
        """What a CUDA-aware MPI takes, after a `wait`."""
        return self._device.mpi_buffer(array)

    def download(self, array: Array, loans: list[Array]) -> Array:
        """A copy on the host, which is whole after the next `wait`."""
        host = self.take_like(array, loans)
        self._device.start_copy_to_host(array, host)
        return host

    def upload(self, host: Array, array: Array) -> None:
        self._device.copy_to_device(host, array)

    def give_back(self, loans: list[Array]) -> None:
        self._uploading += loans
        loans.clear()

    def _new(self, size_bytes: int) -> Array:
        if sum(map(len, self._uploading)) > _MOST_UPLOADING_BYTES:
            self.wait()
        free = self._free[size_bytes]
        return free.pop() if free else self._device.empty_pinned(size_bytes)


class Transfers:
    """Sends and receives in flight. Their arrays must be left alone until they are done."""

    def __init__(self) -> None:
        self.requests: list[MPI.Request] = []
        self.afterwards: list[Callable[[], object]] = []
        self.loans: list[Array] = []


class Parts(NamedTuple):
    """A contiguous array, and for each rank some of its rows. Those that leave may overlap."""

    array: Array
    sizes: Array  # by rank, on the host
    starts: Array

    @classmethod
    def end_to_end(cls, array: Array, sizes: Array) -> Parts:
        return cls(array, sizes, sizes.cumsum() - sizes)

    @classmethod
    def to_all(cls, array: Array, ranks: int) -> Parts:
        return cls(array, np.full(ranks, len(array)), np.zeros(ranks, int))

    def of(self, rank: int) -> Array:
        start = self.starts.item(rank)
        return self.array[start : start + self.sizes.item(rank)]

    def slices(self) -> list[slice]:
        return list(map(slice, self.starts.tolist(), (self.starts + self.sizes).tolist()))

    def flat(self) -> tuple[Array, tuple[list[int], list[int]]]:
        """As MPI takes them: the values, and each part's count and start."""
        row = math.prod(self.array.shape[1:])
        return self.array, ((row * self.sizes).tolist(), (row * self.starts).tolist())


class Lane(NamedTuple):
    """A rank's part of `outgoing` goes to it, and its part of `incoming` comes from it."""

    outgoing: Parts
    incoming: Parts
    codec: Codec | None = None


class Listener:
    """Awaits a header from each of several ranks.

    A receive from any source would be simpler, but MPICH 5.0 can hang on one when some senders
    share the node and others do not.
    """

    def __init__(self, group: Group) -> None:
        self._comm, self._test_some = group.comm, group.request_class.Testsome
        self._requests = [group.request_class() for _ in range(group.size)]

    def listen(self, header: Array, peer: int) -> None:
        self._requests[peer] = self._comm.Irecv(header, peer, HEADER_TAG)

    def heard(self) -> list[int]:
        """The ranks whose header has come since the last call."""
        return self._test_some(self._requests) or []


class Transport:
    """Arrays are contiguous, and between two ranks they keep their order.

    They go without a copy, unless they are compressed, or lie on a GPU and MPI is not `direct`.
    With a GPU, messages queue until `post`, `done` or `wait`, so that the host waits for the
    device once for all of them, and once more if it must first learn the sizes of payloads. An
    array is compressed where it lies, so only its payload is staged.

    Python's time must not grow with the cluster, so one call serves many peers.
    """

    def __init__(
        self, group: Group, meter: Meter, gpu: GpuStaging | None = None, direct: bool = False
    ) -> None:
        self.rank, self.size = group.rank, group.size
        self._comm, self._waiter, self.meter = group.comm, group.waiter, meter
        self._test_all = group.request_class.Testall
        self._gpu, self._direct, self._staging = gpu, direct, gpu or Staging()
        self.one_rank_a_node, self._on_host = False, gpu is None
        self._queued: list[Callable[[], object]] = []
        self._unsized: list[Callable[[], object]] = []  # sends that await a size, and all later
        self._awaits_device = False

    def send(
        self, array: Array, peer: int, transfers: Transfers, codec: Codec | None = None
    ) -> None:
        self._send(array, [peer], transfers, codec)

    def receive(
        self, array: Array, peer: int, transfers: Transfers, codec: Codec | None = None
    ) -> None:
        if self._on_host and not codec and 0 < array.nbytes <= PIECE_BYTES:  # for each request
            transfers.requests.append(self._comm.Irecv(array, peer, _DATA_TAG))
            return
        for piece in _pieces(array):
            if codec:
                size_bytes = codec.most_bytes(piece)
                if (gpu := self._gpu_of(piece)) and self._direct:
                    landing = gpu.empty(size_bytes)
                else:
                    landing = self._staging.take(size_bytes, transfers.loans)
                transfers.afterwards.append(partial(self._decode, codec, landing, piece))
            else:
                landing = self._landing(piece, transfers)
            self._when_ready(landing, self._post_receives, None, [peer], transfers)

    def scatter(
        self,
        array: Array,
        parts: Sequence[slice],
        peers: Sequence[int],
        transfers: Transfers,
        codec: Codec | None = None,
    ) -> None:
        """As `send`, of a part to each peer. Parts may overlap."""
        if turn := self.rank % len(peers):  # so that no peer is everyone's first
            parts, peers = [*parts[turn:], *parts[:turn]], [*peers[turn:], *peers[:turn]]
        if not codec and self._goes_whole(array, parts):
            self._send_piece(array, parts, peers, transfers)
            return
        receivers: dict[tuple[int, int], list[int]] = {}  # one part for many is staged once
        for part, peer in zip(parts, peers, strict=True):
            receivers.setdefault((part.start, part.stop), []).append(peer)
        for (start, stop), alike in receivers.items():
            self._send(array[start:stop], alike, transfers, codec)

    def gather(
        self,
        array: Array,
        parts: Sequence[slice],
        peers: Sequence[int],
        transfers: Transfers,
        codec: Codec | None = None,
    ) -> None:
        """As `receive`, of a part from each peer."""
        if not codec and self._goes_whole(array, parts):
            landing = self._landing(array, transfers)
            self._when_ready(landing, self._post_receives, parts, peers, transfers)
            return
        for part, peer in zip(parts, peers, strict=True):
            self.receive(array[part], peer, transfers, codec)

    def send_headers(self, headers: Array, peers: Sequence[int], transfers: Transfers) -> None:
        """A row to each peer."""
        self.meter.sent(headers.nbytes)
        transfers.requests += map(self._comm.Isend, headers, peers, repeat(HEADER_TAG))

    def receive_headers(self, headers: Array, peers: Sequence[int], transfers: Transfers) -> None:
        transfers.requests += map(self._comm.Irecv, headers, peers, repeat(HEADER_TAG))

    def post(self) -> None:
        """Hand MPI what has queued."""
        if self._gpu and self._unsized:
            self._gpu.wait()
            sized, self._unsized = self._unsized, []
            for send in sized:
                send()
        if self._gpu and self._awaits_device:
            self._gpu.wait()
        queued, self._queued, self._awaits_device = self._queued, [], False
        for action in queued:
            action()

    def done(self, transfers: Transfers) -> bool:
        if self._queued or self._unsized:
            self.post()
        if transfers.requests and not self._test_all(transfers.requests):
            return False
        for step in transfers.afterwards:
            step()
        transfers.requests.clear()
        transfers.afterwards.clear()
        self._staging.give_back(transfers.loans)
        return True

    def wait(self, transfers: Transfers, what: str) -> None:
        if transfers.requests or self._queued or self._unsized:  # servers often ask again
            self._waiter.until(partial(self.done, transfers), what)

    def exchange(self, *lanes: Lane, meanwhile: Task = lambda: None) -> None:
        """Every rank sends to every rank, all at once, and does something else `meanwhile`.

        It is one call of MPI for each lane, unless parts must be staged or compressed.
        """
        transfers = Transfers()
        for lane in lanes:
            if lane.codec or self._gpu:
                self._exchange_each(lane, transfers)
            else:
                self._exchange_whole(lane, transfers)
        self.post()
        meanwhile()
        self.wait(transfers, "rows from the other workers")

    def swap_counts(self, counts: Array) -> Array:
        """Row `r` of a small host array goes to rank `r`; returns a row from each."""
        received = np.empty_like(counts)
        self.meter.sent(counts[1:].nbytes)
        self._waiter.until(self._comm.Ialltoall(counts, received).Test, "the other workers' step")
        return received

    def start_allreduce(self, array: Array, codec: Codec | None = None) -> Callable[[], object]:
        """Calling the result replaces a flat array by its sum over the ranks.

        Messages in between spare it a wait of its own for the device.
        """
        # On a rank count that is no power of two, MPICH has some ranks send their whole array,
        # which takes a link twice as long or more.
        uneven = self.size & (self.size - 1) and array.nbytes >= _LONG_BYTES
        if codec or (uneven and self.one_rank_a_node and isinstance(array, np.ndarray)):
            return partial(self._allreduce_by_parts, array, codec)
        self.meter.sent(2 * (self.size - 1) * array.nbytes // self.size)  # as in a ring
        return self._start_sum(array)

    def broadcast(self, array: Array) -> None:
        """Replace an array by the first rank's."""
        self.meter.sent(array.nbytes if self.rank else 0)
        self._copy_first(array)

    def free(self) -> None:
        """Give back the communicator: MPI has only a few thousand."""
        self._comm.Free()

    def _exchange_whole(self, lane: Lane, transfers: Transfers) -> None:
        array, (counts, _) = outgoing = lane.outgoing.flat()
        self.meter.sent((sum(counts) - counts[self.rank]) * array.itemsize)
        transfers.requests.append(self._comm.Ialltoallv(outgoing, lane.incoming.flat()))

    def _exchange_each(self, lane: Lane, transfers: Transfers) -> None:
        outgoing, incoming, codec = lane
        sent, received, peers = outgoing.slices(), incoming.slices(), range(self.size)
        if not codec:  # with one, a rank's own part is rounded like everyone's copy of it
            incoming.of(self.rank)[:] = outgoing.of(self.rank)
            sent[self.rank] = received[self.rank] = slice(0, 0)
        self.gather(incoming.array, received, peers, transfers, codec)
        self.scatter(outgoing.array, sent, peers, transfers, codec)

    def _start_sum(self, array: Array) -> Callable[[], object]:
        start = partial(self._comm.Iallreduce, _IN_PLACE)
        call = partial(self._comm.Allreduce, _IN_PLACE)
        return self._start_in_place(array, start, call, "an allreduce")

    def _copy_first(self, array: Array) -> None:
        self._start_in_place(array, self._comm.Ibcast, self._comm.Bcast, "a broadcast")()

    def _start_in_place(
        self, array: Array, start: Callable[[Array], Any], call: Callable[[Array], None], what: str
    ) -> Callable[[], object]:
        """Prepare a collective. Libraries tune the blocking ones best, and on device memory only
        those are safe; but they spin, so ranks that share cores poll."""
        if self.size == 1:
            return lambda: None
        loans, ready = list[Array](), list[Array]()
        staged = None if self._direct else self._gpu_of(array)
        buffer = self._download(array, loans) if staged else array
        for piece in _pieces(buffer):
            self._when_ready(piece, ready.append)

        def finish() -> None:
            self.post()
            for piece in ready:
                if self._waiter.spin or self._direct:
                    with self._waiter.roll_call.blocking(what):
                        call(piece)
                else:
                    self._waiter.until(start(piece).Test, what)
            if staged:
                staged.upload(buffer, array)
                staged.give_back(loans)

        return finish

    def _allreduce_by_parts(self, array: Array, codec: Codec | None) -> None:
        """Each rank sums one part, and sends the sum to all."""
        if self.size == 1:
            return
        for piece in _pieces(array):
            sizes = np.diff(len(piece) * np.arange(self.size + 1) // self.size)
            parts, loans = Parts.end_to_end(piece, sizes), list[Array]()
            own = parts.of(self.rank)
            room = self._room_beside(own, self.size * own.nbytes, loans).view(array.dtype)
            summands = Parts.end_to_end(room, np.full(self.size, len(own)))
            self.exchange(Lane(parts, summands, codec))
            total = summands.of(0)
            for rank in range(1, self.size):
                total += summands.of(rank)
            self.exchange(Lane(Parts.to_all(total, self.size), parts, codec))
            self._staging.give_back(loans)

    def _room_beside(self, array: Array, size_bytes: int, loans: list[Array]) -> Array:
        """Bytes where the array lies."""
        gpu = self._gpu_of(array)
        return gpu.empty(size_bytes) if gpu else self._staging.take(size_bytes, loans)

    def _gpu_of(self, array: Array) -> GpuStaging | None:
        return None if isinstance(array, np.ndarray) else self._gpu

    def _goes_whole(self, array: Array, parts: Sequence[slice]) -> bool:
        """Whether MPI can take its parts as they lie, or from one copy on the host."""
        if not 0 < array.nbytes <= PIECE_BYTES or (self._direct and self._gpu_of(array)):
            return False
        return not self._is_staged(array) or sum(p.stop - p.start for p in parts) >= len(array)

    def _is_staged(self, array: Array) -> bool:
        return not (self._direct or isinstance(array, np.ndarray))

    def _landing(self, array: Array, transfers: Transfers) -> Array:
        """Where MPI puts what is meant for this array."""
        if self._direct or not (gpu := self._gpu_of(array)):
            return array
        landing = gpu.take_like(array, transfers.loans)
        transfers.afterwards.append(partial(gpu.upload, landing, array))
        return landing

    def _download(self, array: Array, loans: list[Array]) -> Array:
        assert self._gpu is not None
        self._awaits_device = True
        return self._gpu.download(array, loans)

    def _when_ready(self, array: Array, action: Callable[..., object], *more: Any) -> None:
        """Call `action` with the array as MPI takes it: at once, or with a GPU at `post`."""
        if (gpu := self._gpu) is None:
            action(array, *more)
        elif isinstance(array, np.ndarray):
            self._queued.append(partial(action, array, *more))
        else:
            self._awaits_device = True
            self._queued.append(lambda: action(gpu.direct(array), *more))

    def _send(
        self, array: Array, peers: Sequence[int], transfers: Transfers, codec: Codec | None
    ) -> None:
        for piece in _pieces(array):
            if codec:
                self._send_encoded(piece, peers, transfers, codec)
            else:
                self._send_piece(piece, None, peers, transfers)

    def _send_encoded(
        self, piece: Array, peers: Sequence[int], transfers: Transfers, codec: Codec
    ) -> None:
        payload = self._room_beside(piece, codec.most_bytes(piece), transfers.loans)
        codec.encode(piece, payload)
        field = codec.size_field(piece, payload)

        def send() -> None:
            self._send_piece(payload[: codec.filled_bytes(piece, field)], None, peers, transfers)

        if len(field) and self._gpu_of(field):
            field = self._download(field, transfers.loans)
            self._unsized.append(send)
        else:
            send()

    def _send_piece(
        self, piece: Array, parts: Cut, peers: Sequence[int], transfers: Transfers
    ) -> None:
        if self._unsized:  # it must not overtake them
            self._unsized.append(partial(self._send_piece, piece, parts, peers, transfers))
            return
        if self._gpu_of(piece) and not self._direct:
            piece = self._download(piece, transfers.loans)
        self._when_ready(piece, self._post_sends, parts, peers, transfers)

    def _decode(self, codec: Codec, payload: Array, out: Array) -> None:
        if (gpu := self._gpu_of(out)) and not self._direct:
            staged = payload[: codec.filled_bytes(out, codec.size_field(out, payload))]
            payload = gpu.empty(len(staged))
            gpu.upload(staged, payload)
        codec.decode(payload, out)

    def _post_sends(
        self, piece: Array, parts: Cut, peers: Sequence[int], transfers: Transfers
    ) -> None:
        messages, peers = _messages(piece, parts, peers)
        own_bytes = messages[peers.index(self.rank)].nbytes if self.rank in peers else 0
        self.meter.sent(sum(map(_NBYTES, messages)) - own_bytes)
        transfers.requests += map(self._comm.Isend, messages, peers, repeat(_DATA_TAG))

    def _post_receives(
        self, piece: Array, parts: Cut, peers: Sequence[int], transfers: Transfers
    ) -> None:
        transfers.requests += map(
            self._comm.Irecv, *_messages(piece, parts, peers), repeat(_DATA_TAG)
        )


def _messages(piece: Array, parts: Cut, peers: Sequence[int]) -> tuple[list[Array], Sequence[int]]:
    """Those that are not empty, and their peers."""
    if parts is None:
        return [piece] * len(peers), peers
    views = list(map(piece.__getitem__, parts))
    sizes = list(map(len, views))
    return list(compress(views, sizes)), list(compress(peers, sizes))


def _pieces(array: Array) -> list[Array]:
    """Whole rows, few enough for one message; nothing of an empty array."""
    if array.nbytes <= PIECE_BYTES:
        return [array] if array.size else []
    rows = max(1, PIECE_BYTES * len(array) // array.nbytes)
    return [array[start : start + rows] for start in range(0, len(array), rows)]
