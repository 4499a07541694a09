"""Where arrays live, and which kernels work on them."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from psbench import machine
from psbench_kernels import Array, reference

_LINE_BYTES = 64


class Backend:
    """Arrays in host memory."""

    name = "cpu"
    xp: Any = np
    on_host = True

    def __init__(self, kernels: ModuleType, fuses: bool = False) -> None:
        """If it `fuses`, models may use the kernels that only the CPU has."""
        self.kernels, self.fuses = kernels, fuses

    def to_device(self, array: Array) -> Array:
        return array

    def to_host(self, array: Array) -> Array:
        return array

    def synchronize(self) -> None:
        """Return once all work issued so far is done."""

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


class Buffer:
    """Scratch space that is reused, and grows only when asked for more than ever before."""

    def __init__(self, backend: Backend, dtype: DTypeLike) -> None:
        self._xp = backend.xp
        self._flat = self._xp.empty(0, dtype)

    def empty(self, *shape: int) -> Array:
        size = 1
        for extent in shape:
            size *= extent
        if size > len(self._flat):
            # The headroom absorbs the next batches, which are about as large.
            flat = self._xp.empty(size + size // 4 + _LINE_BYTES, self._flat.dtype)
            # A vector that straddles two cache lines takes two loads. CuPy's arrays are aligned.
            skipped = -flat.ctypes.data % _LINE_BYTES if isinstance(flat, np.ndarray) else 0
            self._flat = flat[skipped // flat.itemsize :]
        return self._flat[:size].reshape(shape)

    def zeros(self, *shape: int) -> Array:
        array = self.empty(*shape)
        # NumPy fills bytes by memset, and wider values one at a time.
        (self._flat[: array.size].view(np.uint8) if isinstance(array, np.ndarray) else array).fill(
            0
        )
        return array
