"""Host buffers for messages that cannot go from where their array lies."""

from collections import defaultdict

import numpy as np

from psbench_kernels import Array


class Staging:
    """Lends buffers and reuses them. Host arrays need one only to be compressed."""

    def __init__(self) -> None:
        self._free: dict[int, list[Array]] = defaultdict(list)

    def take(self, size_bytes: int, loans: list[Array]) -> Array:
        """This many bytes, entered in `loans` until those are given back."""
        whole = 1 << max(size_bytes - 1, 255).bit_length()  # few sizes, so that each is reused
        loans.append(self._free[whole].pop() if self._free[whole] else self._new(whole))
        return loans[-1][:size_bytes]

    def take_like(self, array: Array, loans: list[Array]) -> Array:
        return self.take(array.nbytes, loans).view(array.dtype).reshape(array.shape)

    def give_back(self, loans: list[Array]) -> None:
        for buffer in loans:
            self._free[len(buffer)].append(buffer)
        loans.clear()

    def _new(self, size_bytes: int) -> Array:
        return np.empty(size_bytes, np.uint8)
