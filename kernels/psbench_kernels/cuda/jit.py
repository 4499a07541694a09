"""Declaring kernels. This is the only module that imports Numba's `cuda`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from numba import cuda

if TYPE_CHECKING:
    from psbench_kernels.cuda.grids import Grid

__all__ = ["SIMULATED", "Kernel", "cuda", "device_function"]

Function = TypeVar("Function", bound=Callable[..., Any])

if getattr(cuda, "implementation", None) != "NVIDIA":
    raise ImportError(
        "The CUDA kernels need numba-cuda. Install psbench[cuda12] or psbench[cuda13].",
        name="numba_cuda",
    )

SIMULATED: bool = bool(cuda.config.ENABLE_CUDASIM)


class Kernel:
    """Decorates a kernel, which is then launched as `kernel(grid, *args)`.

    Arguments are device arrays, None, ints, NumPy scalars and tuples of those. A Python float is
    refused, because it would turn float32 arithmetic into float64.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._launch: Callable[..., None] | None = None

    def __call__(self, grid: "Grid", *args: Any) -> None:
        if self._launch is None:
            self._launch = _launcher()
        self._launch(self.function, grid, args)


def _launcher() -> Callable[..., None]:
    # Imported late, so that kernels can be compiled where there is no CuPy.
    if SIMULATED:
        from psbench_kernels.cuda import simulator

        return simulator.launch
    from psbench_kernels.cuda import gpu

    return gpu.launch


def device_function(function: Function) -> Function:
    """Compile a function into the kernels that call it.

    If it uses `cuda`, it must be in the kernel's module: the simulator replaces that name there.
    """
    return function if SIMULATED else cuda.jit(function, device=True, forceinline=True)
