"""Refusing a table that would pass the memory limit, before the system kills its process."""

import math

import numpy as np
from numpy.typing import DTypeLike

from psbench.errors import PsbenchError
from psbench.tables.backend import Backend
from psbench.tables.spec import TableSpec
from psbench_kernels import Array

STEP_BYTES = 16 * 2**20  # what a table may take between two looks at the free memory
_SPARE_BYTES = 8 * STEP_BYTES  # for batches, and for the steps of the node's other ranks
_UNCHECKED_BYTES = 2**20  # a look costs more than allocating this


def require(spec: TableSpec, backend: Backend, held_bytes: int, more_bytes: int) -> None:
    """Raise unless a table that takes `held_bytes` can have `more_bytes` too."""
    if more_bytes > backend.free_bytes() - _SPARE_BYTES:
        raise refusal(spec, backend, held_bytes, more_bytes)


def refusal(spec: TableSpec, backend: Backend, held_bytes: int, more_bytes: int) -> PsbenchError:
    limit_bytes = held_bytes + max(backend.free_bytes() - _SPARE_BYTES, 0)
    return PsbenchError(
        f"table {spec.name!r} needs {(held_bytes + more_bytes) / 1e6:,.0f} MB, and the "
        f"{backend.name} memory limit leaves it {limit_bytes / 1e6:,.0f} MB. Use a smaller "
        "--width or an optimizer with less state, shard it over more nodes, or raise the limit."
    )


def zeros(
    spec: TableSpec, backend: Backend, held_bytes: int, shape: tuple[int, int], dtype: DTypeLike
) -> Array:
    """A new array of a table that already takes `held_bytes`."""
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    if size_bytes > _UNCHECKED_BYTES:
        require(spec, backend, held_bytes, size_bytes)
    array = backend.xp.zeros(shape, dtype)
    if size_bytes > STEP_BYTES and backend.on_host:
        # Host memory is taken only once touched. Taking it in steps lets ranks that grow at the
        # same moment see each other, where each alone would fit.
        flat = array.reshape(-1).view(np.uint8)
        for start in range(0, size_bytes, STEP_BYTES):
            require(spec, backend, held_bytes + start, size_bytes - start)
            flat[start : start + STEP_BYTES : 4096] = 0
    return array
