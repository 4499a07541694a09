"""Matrix products by cuBLAS. CuPy refuses its own during a capture, and copies views with gaps."""

import ctypes
import functools
import threading
from typing import Any

import cupy
import numpy as np

from psbench_kernels import Array

_WORKSPACE_BYTES = 32 * 2**20  # as NVIDIA advises for Hopper. Without it, a capture would allocate.
_TYPES = {"f": (0, 68, ctypes.c_float), "d": (1, 70, ctypes.c_double)}  # for data, and for sums
_DEFAULT_ALGORITHM = -1


def matmul(first: Array, second: Array, out: Array) -> Array:
    """As NumPy's, for vectors, matrices, or two equally high stacks of matrices."""
    if not (out.size and first.shape[-1]):
        out.fill(0)
        return out
    result = out
    if second.ndim == 1:
        second, result = second[:, None], result[..., None]
    if first.ndim == 1:
        first, result = first[None], result[None]
    (rows, columns), depth = result.shape[-2:], first.shape[-1]
    kind, sum_kind, real = _TYPES[out.dtype.char]
    # cuBLAS stores by columns, so it computes the transposed product, from swapped factors.
    (turn_a, *a), (turn_b, *b), (turn_c, *c) = (_operand(x, kind) for x in (second, first, result))
    if turn_c:
        raise ValueError("The rows of a product must be contiguous.")
    handle, workspace = _context(cupy.cuda.runtime.getDevice(), threading.get_ident())
    _call("SetStream_v2", handle, ctypes.c_void_p(cupy.cuda.get_current_stream().ptr))
    _call("SetWorkspace_v2", handle, _pointer(workspace), ctypes.c_size_t(workspace.size))
    name, stack = "GemmStridedBatchedEx", [len(out)]
    if out.ndim < 3:
        name, stack, a, b, c = "GemmEx", [], a[:-1], b[:-1], c[:-1]
    terms = ctypes.byref(real(1)), *a, *b, ctypes.byref(real(0)), *c, *stack
    _call(name, handle, turn_a, turn_b, columns, rows, depth, *terms, sum_kind, _DEFAULT_ALGORITHM)
    return out


def _operand(array: Any, kind: int) -> list[Any]:
    """Whether it is stored by columns, its address, type, leading dimension and stack's stride."""
    (rows, columns), steps = array.shape[-2:], [step // array.itemsize for step in array.strides]
    if columns == 1 or steps[-1] == 1:
        turned, leading = 0, steps[-2] if rows > 1 else columns
    elif rows == 1 or steps[-2] == 1:
        turned, leading = 1, steps[-1]
    else:
        raise ValueError("The rows or the columns of a factor must be contiguous.")
    return [turned, _pointer(array), kind, leading, ctypes.c_longlong(steps[0])]


def _pointer(array: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.data.ptr)


@functools.cache
def _library() -> ctypes.CDLL:
    """The one that CuPy has found, and loaded to make a handle."""
    return ctypes.CDLL(f"libcublas.so.{cupy.cuda.runtime.runtimeGetVersion() // 1000}")


@functools.cache
def _context(device: int, thread: int) -> tuple[ctypes.c_void_p, Any]:
    return ctypes.c_void_p(cupy.cuda.cublas.create()), cupy.empty(_WORKSPACE_BYTES, np.uint8)


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), f"cublas{name}")(*args):
        raise RuntimeError(f"cublas{name} failed with status {status}.")
