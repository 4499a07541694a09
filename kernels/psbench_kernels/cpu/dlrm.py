"""The dot products among a sample's vectors. `Dlrm` has them in NumPy's operations.

Pair (first, second), with second < first, is number first × (first - 1) / 2 + second.
"""

from typing import Any

from psbench_kernels import Array
from psbench_kernels.cpu.jit import kernel
from psbench_kernels.cpu.memory import address, advance
from psbench_kernels.cpu.rowops import clear_row
from psbench_kernels.cpu.simd import across_row, multiply_add, total, zeros
from psbench_kernels.cpu.threads import by_rows


@across_row
def _add_products(at: Any, vectors: Any, count: int, width: int, out: Any) -> None:
    pair = 0
    for first in range(1, count):
        own = vectors[at + first * width]
        for second in range(first):
            out[pair + second] += total(own * vectors[at + second * width])
        pair += first


@by_rows("out", "vectors")
@kernel
def dot_products(vectors: Array, out: Array) -> None:
    samples, count, width = vectors.shape
    for i in range(samples):
        clear_row(out.shape[1], address(out, i))
        _add_products(width, address(vectors, i), count, width, address(out, i))


@across_row
def _sum_others(at: Any, vectors: Any, count: int, width: int, grads: Any, out: Any) -> None:
    for first in range(count):
        own, summed = vectors[at + first * width], zeros(vectors, at)
        weights = advance(grads, (first * (first - 1)) >> 1)
        for second in range(first):
            other = at + second * width
            summed = multiply_add(vectors[other], weights[second], summed)
            out[other] = multiply_add(own, weights[second], out[other])
        out[at + first * width] = summed


@by_rows("grads", "out", "vectors")
@kernel
def dot_products_backward(vectors: Array, grads: Array, out: Array) -> None:
    samples, count, width = vectors.shape
    for i in range(samples):
        _sum_others(width, address(vectors, i), count, width, address(grads, i), address(out, i))
