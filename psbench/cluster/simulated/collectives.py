"""What a collective takes: under MPICH's algorithms, under NCCL's, and on a measured site."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from psbench.cluster.cards import CARDS, LAUNCH_S
from psbench.cluster.hardware import PROTOCOLS, SHARED_MEMORY, Hardware
from psbench.record import CommRecord
from psbench_kernels import Array

ENVELOPE_BYTES = 100  # the headers of MPI, TCP, IP and Ethernet
NODE_LATENCY_S = 0.5e-6
_SHORT_BYTES = 2048  # up to here, MPICH's allreduce sends the whole array in every hop
_BRUCK_BYTES = 256  # up to here, its all-to-all passes blocks on, in few hops
# Of a link, when all send to all: acknowledgements queue behind data. From plain MPI on netlab.
_TCP_SHARE = 0.9
# A node's ranks share the memory of two sockets. A byte between two of them is copied twice, so
# it is read and written twice. An allreduce sends its array twice, and adds it once.
_NODE_BYTES_PER_S, _PASSES_TO_SEND, _PASSES_TO_SUM = 200e9, 4, 11

# By operation, sizes in bytes and their seconds. An all-to-all's size is that of each pair.
Timings = Mapping[str, Sequence[tuple[float, float]]]


class Load(NamedTuple):
    """What a collective takes."""

    cpu_s: float  # of the busiest rank
    hops: float  # between nodes, one after another
    link_bytes: float  # through the busiest link, each way
    by_algorithm: bool = True  # whether MPIs differ widely in it, or else the links decide

    def alone_s(self, hardware: Hardware) -> float:
        """On links that carry nothing else."""
        if not self.hops:
            return self.cpu_s + NODE_LATENCY_S
        wire_s = 8 * (self.link_bytes + self.hops * ENVELOPE_BYTES) / hardware.bandwidth
        return max(self.cpu_s, wire_s) + self.hops * hardware.latency


class Mpi:
    """The collectives of some ranks."""

    def __init__(
        self, hardware: Hardware, ranks: Sequence[int], profile: "Profile | None" = None
    ) -> None:
        _, self._node, on_node = np.unique(
            np.floor_divide(ranks, hardware.ranks_per_node), return_inverse=True, return_counts=True
        )
        self.size, self.nodes, self.per_node = len(ranks), len(on_node), int(on_node.max())
        self._hardware, self._far = hardware, PROTOCOLS[hardware.protocol]
        self._profile = (
            profile if self.nodes > 1 and profile and profile.kind is type(self) else None
        )

    def passing(
        self, hops: int = 1, size_bytes: float = 0, link_bytes: float | None = None
    ) -> Load:
        """So many hops for each doubling of the ranks, in which each rank sends so much in all."""
        far_hops, all_hops = (hops * (n - 1).bit_length() for n in (self.nodes, self.size))
        cpu_s = SHARED_MEMORY.of(size_bytes * (all_hops > far_hops), all_hops - far_hops)
        cpu_s += self._far.of(size_bytes * (far_hops > 0), far_hops)
        return Load(2 * cpu_s, far_hops, size_bytes if link_bytes is None else link_bytes)

    def broadcasting(self, size_bytes: float) -> Load:
        return self.passing(1, size_bytes)

    def gathering(self, total_bytes: float) -> Load:
        return self.passing(
            1, total_bytes * (1 - 1 / self.size), total_bytes * (1 - 1 / self.nodes)
        )

    def swapping(self, own_bytes: float) -> Load:
        """Equal blocks on the host, from each rank to each."""
        if own_bytes > _BRUCK_BYTES * self.size:
            return Mpi._exchanging(self, np.full((self.size, self.size), own_bytes / self.size))
        passed = own_bytes / 2 * math.log2(self.size)
        return self.passing(1, passed, passed * self.per_node)

    def summing(self, size_bytes: float) -> Load:
        return self._as_measured("allreduce", size_bytes, self._summing(size_bytes))

    def exchanging(self, pair_bytes: Array) -> Load:
        """From each rank to each, all at once."""
        return self._as_measured("alltoall", pair_bytes.mean(), self._exchanging(pair_bytes))

    def load_of(self, operation: str, size_bytes: float) -> Load:
        """An operation of `Timings`."""
        if operation == "allreduce":
            return self.summing(size_bytes)
        return self.exchanging(np.full((self.size, self.size), size_bytes))

    def alone_s(self, operation: str, size_bytes: float) -> float:
        return self.load_of(operation, size_bytes).alone_s(self._hardware)

    def _as_measured(self, operation: str, size_bytes: float, load: Load) -> Load:
        factor = self._profile.factor(operation, size_bytes) if self._profile else 1
        return Load(
            factor * load.cpu_s, factor * load.hops, factor * load.link_bytes, load.by_algorithm
        )

    def _summing(self, size_bytes: float) -> Load:
        if size_bytes <= _SHORT_BYTES:
            return self.passing(1, size_bytes * math.log2(self.size))
        # Those beyond a power of two first send their whole array, and get the whole sum last.
        senders = self.nodes if self.nodes > 1 else self.size
        whole = 1 << (senders.bit_length() - 1)
        load = self.passing(2, (2 * (whole - 1) / whole + 2 * (whole < senders)) * size_bytes)
        memory_s = (self.per_node - 1) * _PASSES_TO_SUM * size_bytes / _NODE_BYTES_PER_S
        return load._replace(cpu_s=max(load.cpu_s, memory_s))

    def _exchanging(self, pair_bytes: Array) -> Load:
        far = self._node[:, None] != self._node
        cpu_s = np.where(
            far, *(own.of(pair_bytes, pair_bytes > 0) for own in (self._far, SHARED_MEMORY))
        )
        np.fill_diagonal(cpu_s, SHARED_MEMORY.of(pair_bytes.diagonal(), 0) / 2)
        memory_s = _PASSES_TO_SEND * (pair_bytes * ~far).sum() / self.nodes / _NODE_BYTES_PER_S
        busiest_s = max((cpu_s.sum(0) + cpu_s.sum(1)).max(), memory_s)
        link_bytes, short = self._busiest_link(far * pair_bytes), pair_bytes.mean() <= _SHORT_BYTES
        return Load(float(busiest_s), int(far.any()), link_bytes, bool(short))

    def _busiest_link(self, far_bytes: Array) -> float:
        on_wire = far_bytes + ENVELOPE_BYTES * (far_bytes > 0)
        busiest = max(np.bincount(self._node, on_wire.sum(axis)).max() for axis in (0, 1))
        crowded = self.nodes > 2 and self._hardware.protocol == "tcp"
        return float(busiest / (_TCP_SHARE if crowded else 1))


class Nccl(Mpi):
    """Arrays go from GPU to GPU. Over TCP, a host thread copies all that crosses a link."""

    def broadcasting(self, size_bytes: float) -> Load:
        return self._ring(size_bytes)

    def _summing(self, size_bytes: float) -> Load:
        return self._ring(2 * (self.size - 1) / self.size * size_bytes)

    def _ring(self, size_bytes: float) -> Load:
        """So much passes through each GPU and each link. A short array takes a tree's hops."""
        hops = 2 * (self.nodes - 1).bit_length()
        share = _TCP_SHARE if self._hardware.protocol == "tcp" else 1
        return Load(
            self._moving_s(size_bytes, size_bytes * bool(hops)), hops, size_bytes / share, False
        )

    def _exchanging(self, pair_bytes: Array) -> Load:
        far = self._node[:, None] != self._node
        near_bytes = (pair_bytes * ~far).sum(1) - pair_bytes.diagonal()
        own_s = self._moving_s(near_bytes.max(), (pair_bytes * far).sum(1).max())
        return Load(own_s, int(far.any()), self._busiest_link(far * pair_bytes), False)

    def _moving_s(self, near_bytes: float, far_bytes: float) -> float:
        card = CARDS[self._hardware.gpu]
        byte_s = 1 / card.host_bytes_per_s
        if self._hardware.protocol == "tcp":
            byte_s = max(byte_s, self._far.byte_s)
        return 2 * LAUNCH_S + float(max(near_bytes / card.peer_bytes_per_s, far_bytes * byte_s))


class Profile:
    """By how much a site's collectives differ from these models of them, at each size."""

    def __init__(self, measured_on: Hardware, timings: Timings, kind: type[Mpi] = Mpi) -> None:
        self.measured_on, self.kind = measured_on, kind
        model = kind(measured_on, range(measured_on.ranks))
        self._logs = {
            operation: np.log([(n, s / model.alone_s(operation, n)) for n, s in sorted(own)]).T
            for operation, own in timings.items()
            if own
        }

    @classmethod
    def of(cls, hardware: Hardware) -> "Profile | None":
        """From its file of `psbench comm`, if it names one."""
        if hardware.profile is None:
            return None
        record = CommRecord.read_profile(Path(hardware.profile))
        link, cluster = record.link, record.cluster
        assert link is not None
        nccl, timings = cluster.collectives == "nccl", dict[str, list[tuple[float, float]]]()
        workers = cluster.ranks
        for own in record.results:
            if own.operation in ("allreduce", "alltoall"):
                size = own.size_bytes / (own.workers if own.operation == "alltoall" else 1)
                seconds, workers = own.seconds if nccl else own.mpi_seconds, own.workers
                timings.setdefault(own.operation, []).append((size, seconds))
        # What was timed includes the handling at both ends, and TCP's alone takes longer than RDMA.
        quick = link.latency_s < PROTOCOLS["tcp"].message_s
        protocol = "rdma" if quick else hardware.protocol
        measured_on = replace(
            hardware,
            nodes=cluster.nodes,
            spare_nodes=0,
            ranks_per_node=max(workers // cluster.nodes, 1),
            gpus_per_node=0,
            protocol=protocol,
            bandwidth=link.bits_per_s,
            latency=max(link.latency_s - 2 * PROTOCOLS[protocol].message_s, NODE_LATENCY_S),
        )
        return cls(measured_on, timings, Nccl if nccl else Mpi)

    def applied_to(self, hardware: Hardware) -> Hardware:
        """With the links that were measured."""
        site = self.measured_on
        return replace(
            hardware, bandwidth=site.bandwidth, latency=site.latency, protocol=site.protocol
        )

    def factor(self, operation: str, size_bytes: float) -> float:
        if operation not in self._logs:
            return 1.0
        return math.exp(np.interp(math.log(max(size_bytes, 1)), *self._logs[operation]))
