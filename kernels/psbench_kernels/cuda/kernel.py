"""Declaring a kernel, which is launched on a GPU or in the simulator."""

from collections.abc import Callable
from typing import Any

from psbench_kernels.cuda.graphs import this_thread
from psbench_kernels.cuda.grids import Grid


class Kernel:
    """Decorates a kernel, which is then launched as `kernel(grid, *args)`.

    Arguments are device arrays, None, ints, NumPy scalars and tuples of those. A Python float is
    refused, because it would turn float32 arithmetic into float64. A kernel must do the same on
    more blocks than it asks for: a graph serves many sizes.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def __call__(self, grid: Grid, *args: Any) -> None:
        this_thread.queue.launch(self.function, grid, args)
