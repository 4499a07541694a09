"""Memory that the ranks of one node share: its own, or that of its GPU."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from psbench import machine
from psbench.cluster.group import Group
from psbench.errors import CannotRunError
from psbench_kernels import Array

_ALIGNMENT = 64
_ADDRESS_SHARE = 6  # under `ulimit -v`, a reservation takes one part in so many of what is left
_AHEAD_BYTES = 2 * 2**20
_SPARE_BYTES = 8 * 2**20  # for pages taken ahead, and for MPI's own message queues


class Windows:
    """Allocating and freeing are collective.

    The system grants shared memory that it cannot back, and touching it then kills the process. So
    reserved rows must go through `touch` before they are used.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._frees: list[Callable[[], None]] = []
        free_bytes = min(machine.free_shared_bytes(), machine.memory_bytes())
        self._free_at_start = min(group.allgather(free_bytes))
        self._reserved_bytes = self._free_at_start * 9 // 10  # MPI's queues grow there too
        self._zeros_bytes = 0
        self.leases: list[ExitStack] = []

    def counters(self, count: int) -> Array:
        return Windows.zeros(self, (count,), np.int64)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        self._zeros_bytes += size_bytes
        self._require(self._zeros_bytes)
        array = self._allocate(shape, dtype)
        if self._group.rank == 0:
            array.fill(0)
        self._group.barrier()
        return array

    def reserve_rows(self, columns: int, dtype: DTypeLike) -> Array:
        free_bytes, size_bytes = machine.free_address_bytes(), self._reserved_bytes
        if free_bytes is not None:
            size_bytes = min(size_bytes, free_bytes // _ADDRESS_SHARE)
        rows = min(self._group.allgather(size_bytes)) // (columns * np.dtype(dtype).itemsize)
        return self._allocate((rows, columns), dtype)

    def touch(self, reserved: Array, start: int, stop: int) -> None:
        row_bytes = reserved.strides[0]
        used_bytes = self._free_at_start - machine.free_shared_bytes()
        self._require(max(used_bytes + (stop - start) * row_bytes, stop * row_bytes))
        if stop > len(reserved):
            raise CannotRunError(
                f"a table needs more than the {reserved.nbytes / 1e6:,.0f} MB of address space "
                "that it can have. Raise ulimit -v"
            )
        # The first rank runs ahead, or all would queue for the same new page.
        ahead_bytes = _AHEAD_BYTES if self._group.rank == 0 else 0
        machine.populate(reserved, start * row_bytes, stop * row_bytes + ahead_bytes)

    def end_leases(self) -> None:
        for lease in self.leases:
            lease.close()

    def wait_until(self, ready: Callable[[], bool], what: str) -> None:
        self.end_leases()
        self._group.waiter.until(ready, what)

    def free(self) -> None:
        self.end_leases()
        self._group.barrier()
        while self._frees:
            self._frees.pop()()

    def _require(self, size_bytes: int) -> None:
        if size_bytes + _SPARE_BYTES > self._reserved_bytes:
            raise CannotRunError(
                f"its tables need more than {(size_bytes + _SPARE_BYTES) / 1e6:,.0f} MB of shared "
                f"memory, and {self._reserved_bytes / 1e6:,.0f} MB can be had. Enlarge /dev/shm "
                "(with Docker: --shm-size)"
            )

    def _allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT
        shared, free = self._group.shared_memory(size_bytes)
        self._frees.append(free)
        return np.ndarray(shape, dtype, shared, offset=-shared.ctypes.data % _ALIGNMENT)


class GpuWindows(Windows):
    """Its arrays lie on the one GPU of all the ranks: the first's, which the others open by IPC."""

    def __init__(self, group: Group) -> None:
        from psbench_kernels.cuda import device

        super().__init__(group)
        self._device, self._blocks = device, list[Any]()
        device.release_unused()
        if (gpus := len(set(group.allgather(device.bus_id())))) > 1:
            raise CannotRunError(
                f"its workers must share one GPU, and they have {gpus}. Name one in "
                "CUDA_VISIBLE_DEVICES to include it"
            )

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        size_bytes, first = math.prod(shape) * np.dtype(dtype).itemsize, self._group.rank == 0
        self._open(first, size_bytes, None)
        handle = self._group.broadcast(self._blocks[-1].handle if first else None)
        self._open(not first, size_bytes, handle)
        return self._blocks[-1].array(shape, dtype)

    def reserve_rows(self, columns: int, dtype: DTypeLike) -> Array:
        """A GPU backs all that it grants, so these take a third of what is still free."""
        size_bytes = self._group.broadcast(self._device.free_bytes() // 3)
        return self.zeros((size_bytes // (columns * np.dtype(dtype).itemsize), columns), dtype)

    def touch(self, reserved: Array, start: int, stop: int) -> None:
        if stop > len(reserved):
            raise CannotRunError(
                f"a table needs more than the {reserved.nbytes / 1e6:,.0f} MB of the GPU that it "
                "can have. Use a smaller --width or --batch-size"
            )

    def free(self) -> None:
        self._device.synchronize()
        for turn in (self._group.rank > 0, self._group.rank == 0):  # a block's maker goes last
            while turn and self._blocks:
                self._blocks.pop().close()
            self._group.barrier()
        super().free()

    def _open(self, here: bool, size_bytes: int, handle: str | None) -> None:
        problem = None
        try:
            if here:
                self._blocks.append(self._device.shared_block(size_bytes, handle))
        except OSError as error:
            problem = f"its workers cannot share GPU memory here ({error}). Try --device cpu"
        if problem := self._group.first_true(problem):
            raise CannotRunError(problem)
