"""Launching in Numba's simulator, on stand-in arrays."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numba.cuda.simulator import kernel
from numba.cuda.simulator.kernelapi import FakeCUDAShared

from psbench_kernels import Array
from psbench_kernels.cuda.grids import Grid
from psbench_kernels.cuda.jit import cuda
from psbench_kernels.cuda.simulator.block import Block
from psbench_kernels.cuda.simulator.stream import stream
from psbench_kernels.cuda.simulator.xp import DeviceArray

# So short that the threads of a block interleave, and their races show.
_SWITCH_INTERVAL_S = 5e-5


def device() -> int:
    return 0


def flatten(args: tuple[Any, ...], parameters: list[Any]) -> tuple[Any, ...]:
    parameters.append(plain := _plain(args))
    return tuple(getattr(arg, "dtype", type(arg)) for arg in plain)


def launch(function: Callable[..., None], grid: Grid, args: tuple[Any, ...]) -> None:
    stream.launches += stream.submit(partial(_run, function, grid, _plain(args)))


class Graph:
    """As on a GPU, it keeps the arrays and scalars that captured work had, and runs no Python."""

    def __init__(self, steps: Sequence[Any]) -> None:
        self._nodes: list[Callable[[], object]] = []
        with stream.capturing(self._nodes):
            for step in steps:
                if callable(step):
                    step()
                else:
                    self._nodes.append(partial(self._launch, step[0], step[2]))

    def replay(self, parameters: list[Any]) -> None:
        self._table = iter(parameters)
        stream.replays += stream.submit(lambda: [node() for node in self._nodes])

    def _launch(self, function: Callable[..., None], grid: Grid) -> None:
        _run(function, grid, next(self._table))


def _run(function: Callable[..., None], grid: Grid, plain: tuple[Any, ...]) -> None:
    stream.kernels += 1
    body = cuda.jit(function, device=True)

    def thread() -> None:
        with np.errstate(all="ignore"):  # hashes overflow, and a GPU warns of nothing
            body(*plain)

    usual_s = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    try:
        cuda.jit(thread)[grid.blocks, grid.threads]()
    finally:
        sys.setswitchinterval(usual_s)


def _plain(arg: Any) -> Any:
    if isinstance(arg, DeviceArray):
        return arg.memory  # the simulator's own array type is slow
    if type(arg) is tuple:
        return tuple(map(_plain, arg))
    if arg is None or type(arg) is int or isinstance(arg, np.number):
        return arg
    raise TypeError(f"A CUDA kernel takes device arrays, not {type(arg)}.")


def _shared_array(self: Any, shape: Any, dtype: Any) -> Array:
    """Numba's version can give two threads of a block different arrays, if they ask at once."""
    caller = sys._getframe(1)
    leftovers = np.full(shape, 77, dtype)  # shared memory does not start at zero
    return self._allocations.setdefault((caller.f_code, caller.f_lineno), leftovers)


FakeCUDAShared.array = _shared_array
kernel.BlockManager = Block
