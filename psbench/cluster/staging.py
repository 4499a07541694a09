"""Host buffers for messages that cannot go from where their array lies: compressed, or on a GPU."""

from collections import defaultdict

import numpy as np

from psbench_kernels import Array

_MOST_UPLOADING_BYTES = 2**28  # beyond this, waiting is cheaper than pinning more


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


class GpuStaging(Staging):
    """Its buffers are pinned."""

    def __init__(self) -> None:
        from psbench_kernels.cuda import device  # it needs CuPy

        super().__init__()
        self._device = device
        self._uploading: list[Array] = []  # given back, but the device may still be reading them

    def wait(self) -> None:
        """For the device. MPI never does: it would send what is not yet computed or copied."""
        self._device.synchronize()
        super().give_back(self._uploading)

    def direct(self, array: Array) -> Array:
        """What a CUDA-aware MPI takes, after a `wait`."""
        return self._device.mpi_buffer(array)

    def download(self, array: Array, loans: list[Array]) -> Array:
        """A copy on the host, which is whole after the next `wait`."""
        host = self.take_like(array, loans)
        self._device.start_copy_to_host(array, host)
        return host

    def upload(self, host: Array, array: Array) -> None:
        self._device.copy_to_device(host, array)

    def give_back(self, loans: list[Array]) -> None:
        self._uploading += loans
        loans.clear()

    def _new(self, size_bytes: int) -> Array:
        if sum(map(len, self._uploading)) > _MOST_UPLOADING_BYTES:
            self.wait()
        free = self._free[size_bytes]
        return free.pop() if free else self._device.empty_pinned(size_bytes)
