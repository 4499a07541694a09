"""Where arrays live, which kernels work on them, and whether there is room for them.

A table that would pass the memory limit is refused, before the system kills its process.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from psbench import machine
from psbench.errors import PsbenchError
from psbench_kernels import Array, reference
from psbench_kernels.buffers import Buffer as Buffer
from psbench_kernels.buffers import Padded

Task = Callable[[], object]

STEP_BYTES = 16 * 2**20  # what a table may take between two looks at the free memory
_SPARE_BYTES = 8 * STEP_BYTES  # for batches, and for the steps of the node's other ranks
_UNCHECKED_BYTES = 2**20  # a look costs more than allocating this
_NOTHING = nullcontext()


class Backend:
    """Arrays in host memory."""

    name = "cpu"
    xp: Any = np
    on_host = True
    is_gpu = False  # a simulated one is on the host too

    def __init__(self, kernels: ModuleType, fuses: bool = False) -> None:
        """If it `fuses`, a model that has kernels of its own runs on those."""
        self.kernels, self.fuses = kernels, fuses
        self.matmul: Callable[..., Array] = np.matmul

    def to_device(self, array: Array) -> Array:
        return array

    def to_host(self, array: Array) -> Array:
        return array

    def borrow(self, tensor: Any) -> Array:
        """The memory of another library's tensor, as an array."""
        return tensor.numpy()

    def lend(self, array: Array) -> Any:
        """An array's memory, for another library's `from_dlpack`."""
        return array

    def synchronize(self) -> None:
        """Return once all work issued so far is done."""

    def clock(self) -> Any:
        """For a meter, if work is queued and done later."""
        return None

    def graph(self) -> AbstractContextManager[None]:
        """Inside, a GPU's kernels are held back, and then replayed as one graph. Blocks may nest.

        An operation of `xp` would overtake them, so it needs `outside_graph`.
        """
        return _NOTHING

    def outside_graph(self) -> AbstractContextManager[None]:
        return _NOTHING

    def in_graph(self) -> bool:
        return False

    def graph_failure(self) -> str | None:
        """Why this thread's kernels are launched one by one, if a capture has failed."""
        return None

    def clear(self, rows: Array | Padded) -> None:
        """Set contiguous rows to zero."""
        assert not isinstance(rows, Padded)
        rows.reshape(-1).view(np.uint8).fill(0)  # NumPy fills only bytes by memset

    def mark(self, marks: Array, numbers: Array | Padded) -> None:
        """Set the numbered marks. The last stands for all numbers that have none of their own."""
        assert not isinstance(numbers, Padded)
        marks[np.minimum(numbers, len(marks) - 1)] = 1

    def free_bytes(self) -> int:
        """The memory that new arrays can still take."""
        return machine.free_memory_bytes()

    def extended(self, rows: Array, count: int) -> Array:
        """`rows` followed by rows of zeros, at least `count` in all."""
        # One reservation as large as memory itself, so that rows never have to move. Under
        # `ulimit -v` that would starve all else, so there the table doubles.
        row_bytes, size_bytes = rows.shape[1] * rows.itemsize, machine.memory_bytes()
        if (free_bytes := machine.free_address_bytes()) is not None:
            size_bytes = max(count * row_bytes, min(2 * count * row_bytes, free_bytes // 2), 1)
        region = machine.reserve(size_bytes)
        capacity = len(region) // row_bytes
        if capacity < count:
            raise MemoryError(f"a table needs {count * row_bytes:,} bytes")
        longer: Array = np.ndarray((capacity, rows.shape[1]), rows.dtype, region)
        longer[: len(rows)] = rows
        return longer


class ThreadedBackend(Backend):
    """The CPU's kernels, on as many threads as the session allows."""

    def __init__(self, kernels: ModuleType) -> None:
        super().__init__(kernels, fuses=True)
        self.matmul = kernels.threads.matmul


def cpu_backend() -> Backend:
    from psbench_kernels import cpu  # Numba takes a while to import

    return ThreadedBackend(cpu)


def reference_backend() -> Backend:
    return Backend(reference)


def require_room(table: str, backend: Backend, held_bytes: int, more_bytes: int) -> None:
    """Raise unless a table that takes `held_bytes` can have `more_bytes` too."""
    if more_bytes > backend.free_bytes() - _SPARE_BYTES:
        raise refusal(table, backend, held_bytes, more_bytes)


def refusal(table: str, backend: Backend, held_bytes: int, more_bytes: int) -> PsbenchError:
    limit_bytes = held_bytes + max(backend.free_bytes() - _SPARE_BYTES, 0)
    return PsbenchError(
        f"table {table!r} needs {(held_bytes + more_bytes) / 1e6:,.0f} MB, and the "
        f"{backend.name} memory limit leaves it {limit_bytes / 1e6:,.0f} MB. Use a smaller "
        "--width or an optimizer with less state, shard it over more nodes, or raise the limit"
        f"{'' if machine.free_address_bytes() is None else ' and ulimit -v'}."
    )


def table_zeros(
    table: str, backend: Backend, held_bytes: int, shape: tuple[int, int], dtype: DTypeLike
) -> Array:
    """A new array of a table that already takes `held_bytes`."""
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    if size_bytes > _UNCHECKED_BYTES:
        require_room(table, backend, held_bytes, size_bytes)
    array = backend.xp.zeros(shape, dtype)
    if size_bytes > STEP_BYTES and backend.on_host:
        # Host memory is taken only once touched. Taking it in steps lets ranks that grow at the
        # same moment see each other, where each alone would fit.
        flat = array.reshape(-1).view(np.uint8)
        for start in range(0, size_bytes, STEP_BYTES):
            require_room(table, backend, held_bytes + start, size_bytes - start)
            flat[start : start + STEP_BYTES : 4096] = 0
    return array
