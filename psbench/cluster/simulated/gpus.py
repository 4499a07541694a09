"""Simulated GPUs: which ranks have one, and what moving their arrays takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

from psbench.cluster.cards import CARDS, LAUNCH_S
from psbench.cluster.devices import DeviceOptions, Devices, choose_devices
from psbench.cluster.group import Group
from psbench.cluster.hardware import Hardware
from psbench.cluster.meter import Meter
from psbench.cluster.simulated.counting import CountingBackend
from psbench.cluster.simulated.scheduler import local
from psbench.cluster.topology import Cluster
from psbench.cluster.transport import Cut, Lane, Transfers, Transport
from psbench.tables.backend import Backend, Task
from psbench_kernels import Array

# Between two kernels or messages, Python takes no longer. The rest is NumPy doing a card's work.
MOST_HOST_S = 200e-6


@dataclass(frozen=True, kw_only=True)
class SimulatedDevices(Devices):
    """One rank's. Each node's first ranks have its GPUs, and spare nodes have none."""

    hardware: Hardware

    @classmethod
    def of(cls, hardware: Hardware, options: DeviceOptions) -> "SimulatedDevices":
        gpus = range(hardware.gpus_per_node if options.device != "cpu" else 0)
        ranks = [n * hardware.ranks_per_node + gpu for n in range(hardware.nodes) for gpu in gpus]
        return cls(
            hardware=hardware,
            kind="simulated-gpu" if ranks else "cpu",
            model=hardware.gpu if ranks else None,
            gpu_of={rank: str(rank) for rank in ranks},
            direct=options.cuda_aware == "on",
            nccl=len(ranks) > 1 and options.collectives != "mpi",
        )

    def backend(self, rank: int) -> Backend:
        return self._gpu if rank in self.gpu_of else self.host

    @cached_property
    def host(self) -> CountingBackend:
        return CountingBackend(None, self.hardware.scale)

    @cached_property
    def _gpu(self) -> CountingBackend:
        return CountingBackend(CARDS[self.hardware.gpu], self.hardware.scale)

    def room_for_data_bytes(self, rank: int) -> int:
        return CARDS[self.hardware.gpu].memory_bytes // 4 if rank in self.gpu_of else -1

    def transport(
        self, group: Group, meter: Meter, backend: Backend, collective: bool
    ) -> Transport:
        local.actor.most_work_s = MOST_HOST_S if backend.is_gpu else math.inf
        if not backend.is_gpu:
            return Transport(group, meter)
        return _GpuTransport(group, meter, self._gpu, self.direct, collective and self.nccl)


def devices_for(cluster: Cluster, options: DeviceOptions) -> Devices:
    """Collective. As `choose_devices`, on a cluster that may be simulated."""
    if not cluster.simulated:
        return choose_devices(cluster, options)
    devices = SimulatedDevices.of(cluster.simulated, options)
    return devices if devices.gpu_of else Devices()


class _GpuTransport(Transport):
    """Unless MPI is CUDA-aware, a rank waits while each message crosses PCIe."""

    def __init__(
        self, group: Group, meter: Meter, gpu: CountingBackend, direct: bool, nccl: bool
    ) -> None:
        super().__init__(group, meter)
        self._card, self._staged, self._nccl = gpu, not direct, nccl
        self._on_host = False
        if nccl:
            self._comm = cast(Any, group.comm).over_nccl()

    def exchange(self, *lanes: Lane, meanwhile: Task = lambda: None) -> None:
        """One stream does one thing at a time."""
        super().exchange(*lanes)
        meanwhile()

    def _stage(self, array: Array) -> None:
        if self._staged:
            local.actor.charge(LAUNCH_S + self._card.crossing_s(array))

    def _is_staged(self, array: Array) -> bool:
        return self._staged

    def _post_sends(
        self, piece: Array, parts: Cut, peers: Sequence[int], transfers: Transfers
    ) -> None:
        self._stage(piece)
        super()._post_sends(piece, parts, peers, transfers)

    def _post_receives(
        self, piece: Array, parts: Cut, peers: Sequence[int], transfers: Transfers
    ) -> None:
        transfers.afterwards.append(partial(self._stage, piece))
        super()._post_receives(piece, parts, peers, transfers)

    def _exchange_whole(self, lane: Lane, transfers: Transfers) -> None:
        (super()._exchange_whole if self._nccl else self._exchange_each)(lane, transfers)

    def _start_sum(self, array: Array) -> Callable[[], object]:
        """On a GPU, nothing overlaps a sum."""
        if self.size > 1 and not self._nccl:
            self._stage(array)
            self._stage(array)
        super()._start_sum(array)()
        return lambda: None
