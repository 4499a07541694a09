"""Collectives between GPUs by NCCL, which keeps them off the host. It needs a GPU for each rank.

Calls are queued on CuPy's current stream like kernels. Each is then awaited by polling: if a peer
had stopped, the next plain wait for the device would never return, whatever --timeout says.
"""

import functools
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from psbench.cluster.group import Group
from psbench.cluster.meter import Meter
from psbench.cluster.transport import GpuStaging, Lane, Transport
from psbench.errors import gist
from psbench.tables.backend import Task
from psbench_kernels import Array
from psbench_kernels.cuda import device

_MOST_TRIAL_S = 60.0
_TRIAL_VALUES = 2**16


def library() -> Any:
    """CuPy's binding, or None where NCCL is not installed."""
    if device.SIMULATED:
        return None
    with warnings.catch_warnings(action="ignore"):  # CuPy's, that it is missing
        from cupy.cuda import nccl

    return nccl if nccl.available else None


@functools.cache
def obstacle(group: Group, gpu: int) -> str | None:
    """Collective. Tries a small allreduce, and returns the cause and the remedy if that fails."""
    if not all(group.allgather(library() is not None)):
        return "NCCL is not installed beside CuPy. Install psbench's extra cuda12 or cuda13"
    limit_s = min(group.waiter.timeout_s, _MOST_TRIAL_S)
    shared_id, failure = "", None
    try:
        shared_id = library().get_unique_id().hex() if group.rank == 0 else ""
    except Exception as error:
        failure = gist(error)
    if shared_id := group.broadcast(shared_id):
        failure = _try_sum(group, gpu, bytes.fromhex(shared_id), limit_s)
    failures = group.allgather(failure)
    if failures == [None] * group.size:
        return None
    # One rank's error leaves the others waiting, so it says more than their silence.
    cause = next(filter(None, failures), f"no answer in {limit_s:.0f} s")
    if group.size > 1 and max(group.allgather(device.device_count())) == 1:
        return (
            f"NCCL failed ({cause}), and each rank sees only its own GPU. Let ranks see all GPUs "
            "of their node (srun --gpus-per-node, not --gpus-per-task), or see NCCL_DEBUG=WARN"
        )
    return f"NCCL failed ({cause}). Set NCCL_DEBUG=WARN to see where"


def _try_sum(group: Group, gpu: int, shared_id: bytes, limit_s: float) -> str | None:
    """What went wrong, which is empty if time ran out. Connecting blocks, so a thread does it."""
    deadline, outcomes = time.monotonic() + limit_s, list[str | None]()

    def attempt() -> None:
        nccl, gpus = library(), None
        try:
            device.use_device(gpu)
            ones = device.to_device(np.ones(_TRIAL_VALUES, np.float32))
            gpus = nccl.NcclCommunicator(group.size, shared_id, group.rank)
            at, stream = device.address(ones), device.stream_handle()
            gpus.allReduce(at, at, ones.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream)
            while not device.is_idle() and time.monotonic() < deadline:
                time.sleep(0.001)
            if device.is_idle():
                right = (device.to_host(ones) == group.size).all()
                gpus.destroy()
                outcomes.append(None if right else "its sum was wrong")
                return
        except Exception as error:
            outcomes.append(gist(error))
        if gpus:
            gpus.abort()  # or its kernel would hold the GPU for ever

    threading.Thread(target=attempt, daemon=True).start()
    group.waiter.until(lambda: outcomes or time.monotonic() > deadline, "a trial of NCCL")
    return outcomes[0] if outcomes else ""


@functools.cache
def _communicator(group: Group) -> Any:
    shared_id = group.broadcast(library().get_unique_id().hex() if group.rank == 0 else "")
    return library().NcclCommunicator(group.size, bytes.fromhex(shared_id), group.rank)


class NcclTransport(Transport):
    """Making one is collective. Compressed gradients still go by MPI."""

    def __init__(self, group: Group, meter: Meter, gpu: GpuStaging, direct: bool) -> None:
        super().__init__(group, meter, gpu, direct)
        self._nccl, self._gpus = library(), _communicator(group)

    def exchange(self, *lanes: Lane, meanwhile: Task = lambda: None) -> None:
        if any(lane.codec for lane in lanes):
            super().exchange(*lanes, meanwhile=meanwhile)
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
        meanwhile()  # one stream does one thing at a time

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
