"""Small kernels in place of CuPy's operations, which know no padding and cannot be held."""

from typing import Any

import numpy as np

from psbench_kernels import Array
from psbench_kernels.buffers import Padded, unpacked
from psbench_kernels.cuda.grids import over_cells, over_items
from psbench_kernels.cuda.jit import cuda, device_function
from psbench_kernels.cuda.kernel import Kernel


@device_function
def real_length(array: Array, count: Array | None) -> Any:
    if count is None:
        return len(array)
    return count[0]


def clear(rows: Array | Padded) -> None:
    rows, count = unpacked(rows)
    _clear(over_cells(*rows.shape), rows, count)


@Kernel
def _clear(rows: Array, count: Array | None) -> None:
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    for column in range(x, rows.shape[1], x_step):
        for i in range(y, real_length(rows, count), y_step):
            rows[i, column] = np.float32(0)


def mark(marks: Array, numbers: Array | Padded) -> None:
    """Set the numbered marks. The last stands for all numbers that have none of their own."""
    numbers, count = unpacked(numbers)
    _mark(over_items(len(numbers)), marks, numbers, count)


@Kernel
def _mark(marks: Array, numbers: Array, count: Array | None) -> None:
    for i in range(cuda.grid(1), real_length(numbers, count), cuda.gridsize(1)):
        marks[min(numbers[i], len(marks) - 1)] = 1


def copy(source: Array, out: Array) -> None:
    """To the start of another vector."""
    _copy(over_items(len(source)), source, out)


@Kernel
def _copy(source: Array, out: Array) -> None:
    for i in range(cuda.grid(1), len(source), cuda.gridsize(1)):
        out[i] = source[i]


def stage(labels: Array, dense: Array, rows: int, out: tuple[Array, Array, Array]) -> None:
    """Copy a batch's labels and features, and a count of rows, in one launch."""
    _stage(over_items(max(dense.size, len(labels))), labels, dense, rows, out)


@Kernel
def _stage(labels: Array, dense: Array, rows: int, out: tuple[Array, Array, Array]) -> None:
    if cuda.grid(1) == 0:
        out[2][0] = rows
    for i in range(cuda.grid(1), len(labels), cuda.gridsize(1)):
        out[0][i] = labels[i]
    for i in range(cuda.grid(1), dense.size, cuda.gridsize(1)):
        sample = i // dense.shape[1]
        feature = i - sample * dense.shape[1]
        out[1][sample, feature] = dense[sample, feature]
