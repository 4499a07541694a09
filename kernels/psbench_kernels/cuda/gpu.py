"""Launching on a GPU, and sharing its memory between processes.

Numba compiles a kernel, and CuPy loads and launches it. Numba's own launch converts each CuPy
array through DLPack, at tens of microseconds apiece. Here an array travels as its address, shape
and strides, so a new slice costs nothing, and kernels follow CuPy's current device and stream.
"""

import fcntl
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import numba_cuda

from psbench_kernels.cpu.jit import cache_folder
from psbench_kernels.cuda import compiler
from psbench_kernels.cuda.grids import Grid

_PAGE_BYTES = 2 * 2**20  # smaller allocations may share a page, and so an IPC handle


def launch(function: Callable[..., None], grid: Grid, args: tuple[Any, ...]) -> None:
    parameters: list[Any] = []
    kinds = compiler.flatten(args, cupy.ndarray, parameters)
    if 0 not in grid.blocks:
        kernel = _load(function, kinds, cupy.cuda.runtime.getDevice())
        kernel(grid.blocks, grid.threads, tuple(parameters))


@functools.cache
def _load(function: Callable[..., None], kinds: tuple[Any, ...], device: int) -> Any:
    cc = divmod(int(cupy.cuda.Device(device).compute_capability), 10)
    module = cupy.RawModule(path=str(_cubin_file(function, kinds, cc)))
    return module.get_function(function.__name__)


def _cubin_file(function: Callable[..., None], kinds: tuple[Any, ...], cc: tuple[int, int]) -> Path:
    """The first process on a machine compiles, while the others wait and then load."""
    versions = numba_cuda.__version__, cupy.cuda.runtime.runtimeGetVersion()
    digest = hashlib.sha256(repr((function.__module__, kinds, cc, versions)).encode()).hexdigest()
    path = cache_folder() / f"{function.__name__}-{digest[:16]}.cubin"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            cubin, _ = compiler.to_cubin(compiler.to_ptx(function, kinds, cc), cc)
            partial = path.with_suffix(".partial")  # a killed process must leave no half file
            partial.write_bytes(cubin)
            partial.replace(path)
    return path


class SharedBlock:
    """Memory for CUDA IPC. A handle names a whole allocation, so it is not from CuPy's pool."""

    def __init__(self, nbytes: int, handle: str | None = None) -> None:
        runtime, self._ours = cupy.cuda.runtime, handle is None
        self._nbytes = nbytes + _PAGE_BYTES - nbytes % _PAGE_BYTES
        self._address = 0
        try:
            if handle is None:
                self._address = runtime.malloc(self._nbytes)
                runtime.memset(self._address, 0, self._nbytes)
                runtime.deviceSynchronize()
                handle = runtime.ipcGetMemHandle(self._address).hex()
            else:
                self._address = runtime.ipcOpenMemHandle(bytes.fromhex(handle))
        except runtime.CUDARuntimeError as error:
            if self._address:
                self.close()
            raise OSError(str(error)) from error
        self.handle = handle

    def array(self, shape: tuple[int, ...], dtype: Any) -> Any:
        device = cupy.cuda.runtime.getDevice()
        memory = cupy.cuda.UnownedMemory(self._address, self._nbytes, self, device)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    def close(self) -> None:
        runtime = cupy.cuda.runtime
        (runtime.free if self._ours else runtime.ipcCloseMemHandle)(self._address)
