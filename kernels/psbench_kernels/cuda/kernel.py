"""Declaring a kernel, which is launched on a GPU or in the simulator."""

import functools
from collections.abc import Callable
from typing import Any

from psbench_kernels.cuda.grids import Grid
from psbench_kernels.cuda.jit import SIMULATED


class Kernel:
    """Decorates a kernel, which is then launched as `kernel(grid, *args)`.

    Arguments are device arrays, None, ints, NumPy scalars and tuples of those. A Python float is
    refused, because it would turn float32 arithmetic into float64.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def __call__(self, grid: Grid, *args: Any) -> None:
        _launcher()(self.function, grid, args)


@functools.cache
def _launcher() -> Callable[..., None]:
    # Imported late, so that kernels can be compiled where there is no CuPy.
    if SIMULATED:
        from psbench_kernels.cuda.simulator.launch import launch
    else:
        from psbench_kernels.cuda.gpu import launch
    return launch
