"""Numba's `cuda`, which only this module imports."""

from collections.abc import Callable
from typing import Any, TypeVar

from numba import cuda

__all__ = ["SIMULATED", "cuda", "device_function"]

Function = TypeVar("Function", bound=Callable[..., Any])

if getattr(cuda, "implementation", None) != "NVIDIA":
    raise ImportError(
        "The CUDA kernels need numba-cuda. Install psbench[cuda12] or psbench[cuda13].",
        name="numba_cuda",
    )

SIMULATED: bool = bool(cuda.config.ENABLE_CUDASIM)


def device_function(function: Function) -> Function:
    """Compile a function into the kernels that call it.

    If it uses `cuda`, it must be in the kernel's module: the simulator replaces that name there.
    """
    return function if SIMULATED else cuda.jit(function, device=True, forceinline=True)
