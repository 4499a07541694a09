"""Memory that the ranks of one node share."""

import math
from collections.abc import Callable

import numpy as np
from mpi4py import MPI
from numpy.typing import DTypeLike

from psbench import machine
from psbench.cluster.group import Group
from psbench.errors import CannotRunError
from psbench_kernels import Array

_ALIGNMENT = 64
_AHEAD_BYTES = 2 * 2**20
_SPARE_BYTES = 8 * 2**20  # for pages taken ahead, and for MPI's own message queues


class Windows:
    """Allocating and freeing are collective.

    MPI grants a window that the system cannot back, and touching it then kills the process. So
    reserved rows must go through `touch` before they are used.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._windows: list[MPI.Win] = []
        free_bytes = min(machine.free_shared_bytes(), machine.memory_bytes())
        self._free_at_start = min(group.allgather(free_bytes))
        self._reserved_bytes = self._free_at_start * 9 // 10  # Open MPI refuses all of it
        self._zeros_bytes = 0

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
        rows = self._reserved_bytes // (columns * np.dtype(dtype).itemsize)
        return self._allocate((rows, columns), dtype)

    def touch(self, reserved: Array, start: int, stop: int) -> None:
        row_bytes = reserved.strides[0]
        used_bytes = self._free_at_start - machine.free_shared_bytes()
        self._require(max(used_bytes + (stop - start) * row_bytes, stop * row_bytes))
        # The first rank runs ahead, or all would queue for the same new page.
        ahead_bytes = _AHEAD_BYTES if self._group.rank == 0 else 0
        machine.populate(reserved, start * row_bytes, stop * row_bytes + ahead_bytes)

    def wait_until(self, ready: Callable[[], bool], what: str) -> None:
        self._group.waiter.until(ready, what)

    def free(self) -> None:
        self._group.barrier()
        while self._windows:
            self._windows.pop().Free()

    def _require(self, size_bytes: int) -> None:
        if size_bytes + _SPARE_BYTES > self._reserved_bytes:
            raise CannotRunError(
                f"its tables need more than {(size_bytes + _SPARE_BYTES) / 1e6:,.0f} MB of shared "
                f"memory, and {self._reserved_bytes / 1e6:,.0f} MB can be had. Enlarge /dev/shm "
                "(with Docker: --shm-size)"
            )

    def _allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT
        own_bytes = size_bytes if self._group.rank == 0 else 0
        self._windows.append(MPI.Win.Allocate_shared(own_bytes, comm=self._group.comm))
        memory, _ = self._windows[-1].Shared_query(0)
        return np.ndarray(
            shape,
            dtype,
            machine.aligned_alias(np.asarray(memory)),
            offset=-memory.address % _ALIGNMENT,
        )
