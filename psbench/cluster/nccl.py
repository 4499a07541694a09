"""Collectives between GPUs by NCCL, which keeps them off the host. It needs a GPU for each rank.

Calls are queued on CuPy's current stream like kernels. Each is then awaited by polling: if a peer
had stopped, the next plain wait for the device would never return, whatever --timeout says.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from psbench.cluster.group import Group
from psbench.cluster.meter import Meter
from psbench.cluster.transport import GpuStaging, Lane, Transport
from psbench_kernels import Array
from psbench_kernels.cuda import device


def library() -> Any:
    """CuPy's binding, or None where NCCL is not installed."""
    if device.SIMULATED:
        return None
    with warnings.catch_warnings(action="ignore"):  # CuPy's, that it is missing
        from cupy.cuda import nccl

    return nccl if nccl.available else None


@functools.cache
def _communicator(group: Group) -> Any:
    shared_id = group.broadcast(library().get_unique_id().hex() if group.rank == 0 else "")
    return library().NcclCommunicator(group.size, bytes.fromhex(shared_id), group.rank)


class NcclTransport(Transport):
    """Making one is collective. Compressed gradients still go by MPI."""

    def __init__(self, group: Group, meter: Meter, gpu: GpuStaging, direct: bool) -> None:
        super().__init__(group, meter, gpu, direct)
        self._nccl, self._gpus = library(), _communicator(group)

    def exchange(self, *lanes: Lane) -> None:
        if any(lane.codec for lane in lanes):
            super().exchange(*lanes)
            return
        as_bytes, stream = self._nccl.NCCL_UINT8, device.stream_handle()
        for lane in lanes:
            lane.incoming.of(self.rank)[:] = lane.outgoing.of(self.rank)
        self._nccl.groupStart()
        for lane in lanes:
            for peer in range(self.size):
                sent, received = lane.outgoing.of(peer), lane.incoming.of(peer)
                if peer != self.rank and sent.size:
                    self.meter.sent(sent.nbytes)
                    self._gpus.send(device.address(sent), sent.nbytes, as_bytes, peer, stream)
                if peer != self.rank and received.size:
                    at = device.address(received)
                    self._gpus.recv(at, received.nbytes, as_bytes, peer, stream)
        self._nccl.groupEnd()
        self._waiter.until(device.is_idle, "rows from the other workers")

    def _start_sum(self, array: Array) -> Callable[[], object]:
        kind = self._nccl.NCCL_FLOAT32 if array.itemsize == 4 else self._nccl.NCCL_FLOAT64
        at, stream = device.address(array), device.stream_handle()
        self._gpus.allReduce(at, at, array.size, kind, self._nccl.NCCL_SUM, stream)
        self._waiter.until(device.is_idle, "an allreduce")  # now, before any plain wait
        return lambda: None

    def _copy_first(self, array: Array) -> None:
        at, stream = device.address(array), device.stream_handle()
        self._gpus.broadcast(at, at, array.nbytes, self._nccl.NCCL_UINT8, 0, stream)
        self._waiter.until(device.is_idle, "a broadcast")
