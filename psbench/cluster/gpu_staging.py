"""Getting device arrays to MPI: directly where the library can take them, or through the host."""

from psbench.cluster.staging import Staging
from psbench_kernels import Array
from psbench_kernels.cuda import device


class GpuStaging(Staging):
    """Its buffers are pinned."""

    def __init__(self) -> None:
        super().__init__()
        self._uploading: list[Array] = []  # given back, but the device may still be reading them

    def direct(self, array: Array) -> Array:
        """For a CUDA-aware MPI, which never waits for the device itself."""
        device.synchronize()
        return device.mpi_buffer(array)

    def download(self, array: Array, loans: list[Array]) -> Array:
        host = self.take_like(array, loans)
        device.copy_to_host(array, host)
        super().give_back(self._uploading)  # the copy waited for the device
        return host

    def upload(self, host: Array, array: Array) -> None:
        device.copy_to_device(host, array)

    def give_back(self, loans: list[Array]) -> None:
        self._uploading += loans
        loans.clear()

    def _new(self, size_bytes: int) -> Array:
        if self._uploading:  # waiting is cheaper than pinning more
            device.synchronize()
            super().give_back(self._uploading)
        return (
            self._free[size_bytes].pop()
            if self._free[size_bytes]
            else device.empty_pinned(size_bytes)
        )
