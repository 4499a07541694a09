"""Launching on a GPU, and sharing its memory between processes.

Numba compiles a kernel, and CuPy loads and launches it. Numba's own launch converts each CuPy
array through DLPack, at tens of microseconds apiece. Here an array travels as its address, shape
and strides, so a new slice costs nothing, and kernels follow CuPy's current device and stream.
"""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import cupy
import numba_cuda
import numpy as np

from psbench_kernels.cpu.jit import cache_folder
from psbench_kernels.cuda import compiler
from psbench_kernels.cuda.grids import Grid

_PAGE_BYTES = 2 * 2**20  # smaller allocations may share a page, and so an IPC handle

device = cupy.cuda.runtime.getDevice
flatten = functools.partial(compiler.flatten, cupy.ndarray)


def launch(function: Callable[..., None], grid: Grid, args: tuple[Any, ...]) -> None:
    table: list[bytes] = []
    kernel = _load(function, flatten(args, table), device())
    # A parameter of under eight bytes takes the first of them, which are the low ones.
    kernel(grid.blocks, grid.threads, tuple(memoryview(b"".join(table)).cast("q")))


class Graph:
    """Launches, each as (function, kinds, grid), and work that is captured as it is."""

    def __init__(self, steps: Sequence[Any]) -> None:
        launches = [step for step in steps if not callable(step)]
        places = list(accumulate((compiler.table_bytes(own[1]) for own in launches), initial=0))
        self._table, self._uploaded = cupy.empty(places[-1], np.uint8), b""
        self._staged = ctypes.create_string_buffer(places[-1])
        self._memory: list[Any] = []  # of the work's temporary arrays
        kernels = iter([_load(*own[:2], device(), compiler.FROM_TABLE) for own in launches])
        # The default stream cannot capture. Other threads may go on using it meanwhile.
        stream = _capturing_stream(device(), threading.get_ident())
        with stream, cupy.cuda.using_allocator(self._allocate):
            stream.begin_capture()
            try:
                for step in steps:
                    if callable(step):
                        step()
                    else:
                        next(kernels)(*step[2], (self._table.data.ptr + places.pop(0),))
            except BaseException:
                with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
                    stream.end_capture()
                raise
            self._graph = stream.end_capture()

    def replay(self, parameters: list[bytes]) -> None:
        if (table := b"".join(parameters)) != self._uploaded:
            self._uploaded = self._staged.raw = table
            # CUDA has taken a copy of pageable memory when this returns, and does not wait.
            self._table.data.copy_from_host_async(ctypes.addressof(self._staged), len(table))
        self._graph.launch()

    def _allocate(self, nbytes: int) -> Any:
        self._memory.append(cupy.get_default_memory_pool().malloc(nbytes))
        return self._memory[-1]


@functools.cache
def _capturing_stream(device: int, thread: int) -> Any:
    return cupy.cuda.Stream(non_blocking=True)


@functools.cache
def _load(function: Callable[..., None], kinds: Any, device: int, suffix: str = "") -> Any:
    cc = divmod(int(cupy.cuda.Device(device).compute_capability), 10)
    module = cupy.RawModule(path=str(_cubin_file(function, kinds, cc)))
    return module.get_function(function.__name__ + suffix).kernel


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
