"""Whole-row moves between pointers. Each is called as `name(width, ...)`, without `at`."""

from typing import Any

from psbench_kernels.cpu.simd import across_row


@across_row
def clear_row(at: Any, out: Any) -> None:
    out[at] = 0


@across_row
def copy_row(at: Any, out: Any, row: Any) -> None:
    out[at] = row[at]


@across_row
def add_row(at: Any, out: Any, row: Any, weight: float) -> None:
    out[at] += row[at] * weight
