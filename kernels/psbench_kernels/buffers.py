"""Arrays for kernels to write into, batch after batch."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from psbench_kernels import Array

_LINE_BYTES = 64


class HasArrays(Protocol):
    xp: Any  # NumPy or CuPy


class Padded:
    """An array of which only the first `count[0]` rows are real. The others may hold anything.

    A GPU knows that count long before the host does. CUDA kernels take this in place of an array of
    row numbers, and do nothing for the padding.
    """

    __slots__ = ("array", "count")

    def __init__(self, array: Array, count: Array) -> None:
        self.array, self.count = array, count


def unpacked(array: Array | Padded) -> tuple[Array, Array | None]:
    return (array.array, array.count) if isinstance(array, Padded) else (array, None)


class Buffer:
    """Scratch space that is reused, and grows only when asked for more than ever before."""

    growths = 0  # of all buffers, for those who keep addresses

    def __init__(self, backend: HasArrays, dtype: DTypeLike) -> None:
        self._xp = backend.xp
        self._flat = self._xp.empty(0, dtype)
        self._last = self._flat

    def empty(self, *shape: int) -> Array:
        if shape == self._last.shape:
            return self._last
        size = 1
        for extent in shape:
            size *= extent
        if size > len(self._flat):
            # The headroom absorbs the next batches, which are about as large.
            flat = self._xp.empty(size + size // 4 + _LINE_BYTES, self._flat.dtype)
            # A vector that straddles two cache lines takes two loads. CuPy's arrays are aligned.
            skipped = -flat.ctypes.data % _LINE_BYTES if isinstance(flat, np.ndarray) else 0
            self._flat = flat[skipped // flat.itemsize :]
            Buffer.growths += 1
        self._last = self._flat[:size].reshape(shape)
        return self._last

    def zeros(self, *shape: int) -> Array:
        array = self.empty(*shape)
        # NumPy fills bytes by memset, and wider values one at a time.
        on_host = isinstance(array, np.ndarray)
        (self._flat[: array.size].view(np.uint8) if on_host else array).fill(0)
        return array
