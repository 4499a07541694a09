"""Arrays for kernels to write into, batch after batch."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from psbench_kernels import Array

_LINE_BYTES = 64


class HasArrays(Protocol):
    xp: Any  # NumPy or CuPy


class Buffer:
    """Scratch space that is reused, and grows only when asked for more than ever before."""

    def __init__(self, backend: HasArrays, dtype: DTypeLike) -> None:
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
        on_host = isinstance(array, np.ndarray)
        (self._flat[: array.size].view(np.uint8) if on_host else array).fill(0)
        return array
