"""Where arrays live, and which kernels work on them."""

from types import ModuleType
from typing import Any

import numpy as np

from psbench import machine
from psbench_kernels import Array, reference
from psbench_kernels.buffers import Buffer as Buffer


class Backend:
    """Arrays in host memory."""

    name = "cpu"
    xp: Any = np
    on_host = True

    def __init__(self, kernels: ModuleType, fuses: bool = False) -> None:
        """If it `fuses`, DeepFM runs on `kernels.deepfm`, and otherwise on the general kernels."""
        self.kernels, self.fuses = kernels, fuses

    def to_device(self, array: Array) -> Array:
        return array

    def to_host(self, array: Array) -> Array:
        return array

    def synchronize(self) -> None:
        """Return once all work issued so far is done."""

    def clock(self) -> Any:
        """For a meter, if work is queued and done later."""
        return None

    def free_bytes(self) -> int:
        """The memory that new arrays can still take."""
        return machine.free_memory_bytes()

    def extended(self, rows: Array, count: int) -> Array:
        """`rows` followed by rows of zeros, at least `count` in all."""
        # One reservation as large as memory itself, so that rows never have to move.
        row_bytes = rows.shape[1] * rows.itemsize
        region = machine.reserve(machine.memory_bytes())
        capacity = len(region) // row_bytes
        if capacity < count:
            raise MemoryError(f"a table needs {count * row_bytes:,} bytes")
        longer: Array = np.ndarray((capacity, rows.shape[1]), rows.dtype, region)
        longer[: len(rows)] = rows
        return longer


def cpu_backend() -> Backend:
    from psbench_kernels import cpu  # Numba takes a while to import

    return Backend(cpu, fuses=True)


def reference_backend() -> Backend:
    return Backend(reference)
