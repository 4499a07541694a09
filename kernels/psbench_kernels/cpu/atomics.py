"""Atomic int64 counters, for processes that share memory."""

from psbench_kernels import Array
from psbench_kernels.cpu.jit import kernel
from psbench_kernels.cpu.memory import address, fetch_add, swap_if


@kernel
def add(counters: Array, which: int, amount: int) -> int:
    """Returns the value before. Adding 0 is an atomic read."""
    return fetch_add(address(counters, which), amount)


@kernel
def compare_and_swap(counters: Array, which: int, expected: int, new: int) -> bool:
    return swap_if(address(counters, which), expected, new)
