"""Device memory that several simulated processes use at once."""

import fcntl
import mmap
import os
import threading
from typing import Any

import numpy as np
from numba.cuda.simulator import kernelapi

from psbench_kernels.cuda.simulator.xp import DeviceArray


class SharedBlock:
    """As the GPU's, in a file without a name, whose pages take memory only once touched."""

    def __init__(self, nbytes: int, handle: str | None = None) -> None:
        if handle is None:
            self._file = os.memfd_create("psbench")
            os.ftruncate(self._file, nbytes)
        else:
            self._file = os.open(handle, os.O_RDWR)
        self.handle = handle or f"/proc/{os.getpid()}/fd/{self._file}"
        self._memory = mmap.mmap(self._file, nbytes)
        _atomics.files.append(self._file)

    def array(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        return DeviceArray(np.ndarray(shape, dtype, self._memory))

    def close(self) -> None:
        _atomics.files.remove(self._file)
        os.close(self._file)


class _AtomicsLock:
    """Numba's atomics exclude only threads. While a block is shared, this excludes processes too.

    Their kernels still interleave between atomics, as those of processes on one GPU may.
    """

    def __init__(self) -> None:
        self.files: list[int] = []  # processes open their blocks in the same order
        self._threads = threading.Lock()

    def __enter__(self) -> None:
        self._threads.acquire()
        if self.files:
            fcntl.flock(self.files[0], fcntl.LOCK_EX)

    def __exit__(self, *error: object) -> None:
        if self.files:
            fcntl.flock(self.files[0], fcntl.LOCK_UN)
        self._threads.release()


_atomics = kernelapi.addlock = kernelapi.caslock = kernelapi.exchlock = _AtomicsLock()
