"""Optimizer steps: the shared rules, run with a thread to each weight."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from psbench_kernels import Array, rules
from psbench_kernels.buffers import Padded, unpacked
from psbench_kernels.cuda.grids import THREADS, over_cells
from psbench_kernels.cuda.jit import cuda, device_function
from psbench_kernels.cuda.kernel import Kernel
from psbench_kernels.cuda.padding import clear, real_length

Numbers = Array | Padded


def _over_weights(rule: Callable[..., None], parts: int) -> Kernel:
    """A kernel for a rule whose rows have this many parts: the weights, and then its state."""
    update = device_function(rule)

    def step(
        rows: Array, numbers: Array, count: Array | None, grads: Array, terms: tuple[float, ...]
    ) -> None:
        width = grads.shape[1]
        (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
        # The rule sees a row of width 1 in registers, so that no load waits behind a store.
        row, grad = cuda.local.array(parts, rows.dtype), cuda.local.array(1, rows.dtype)
        for column in range(x, width, x_step):
            for i in range(y, real_length(numbers, count), y_step):
                number, grad[0] = numbers[i], grads[i, column]
                if number < 0:
                    continue
                for part in range(parts):
                    row[part] = rows[number, part * width + column]
                update(0, row, grad, 1, *terms)
                for part in range(parts):
                    rows[number, part * width + column] = row[part]

    step.__name__ = step.__qualname__ = f"_{rule.__name__}"  # names its symbol and its cache file
    return Kernel(step)


_sgd = _over_weights(rules.sgd, parts=1)
_momentum = _over_weights(rules.momentum, parts=2)
_adagrad = _over_weights(rules.adagrad, parts=2)
_adam = _over_weights(rules.adam, parts=3)
_ftrl = _over_weights(rules.ftrl, parts=3)


def _step(kernel: Kernel, rows: Array, numbers: Numbers, grads: Array, *terms: float) -> None:
    kernel(
        over_cells(*grads.shape),
        rows,
        *unpacked(numbers),
        grads,
        tuple(map(rows.dtype.type, terms)),
    )


def sgd(rows: Array, numbers: Numbers, grads: Array, scale: float, lr: float) -> None:
    _step(_sgd, rows, numbers, grads, scale, lr)


def momentum(
    rows: Array, numbers: Numbers, grads: Array, scale: float, lr: float, decay: float
) -> None:
    _step(_momentum, rows, numbers, grads, scale, lr, decay)


def adagrad(
    rows: Array, numbers: Numbers, grads: Array, scale: float, lr: float, eps: float
) -> None:
    _step(_adagrad, rows, numbers, grads, scale, lr, eps)


def adam(
    rows: Array,
    numbers: Numbers,
    grads: Array,
    scale: float,
    lr: float,
    eps: float,
    mean_rate: float,
    square_rate: float,
) -> None:
    _step(_adam, rows, numbers, grads, scale, lr, eps, mean_rate, square_rate)


def ftrl(
    rows: Array,
    numbers: Numbers,
    grads: Array,
    scale: float,
    lr: float,
    beta: float,
    l1: float,
    l2: float,
) -> None:
    _step(_ftrl, rows, numbers, grads, scale, lr, beta, l1, l2)


def rowwise_adagrad(
    rows: Array, numbers: Numbers, grads: Array, scale: float, lr: float, eps: float
) -> None:
    width, real = grads.shape[1], rows.dtype.type
    grid, given = over_cells(*grads.shape), (rows, *unpacked(numbers), grads)
    square_weight, rate = real(scale * scale / width), real(lr * scale)
    if width <= THREADS:
        _rowwise_narrow(grid, *given, square_weight, rate, real(eps))
        return
    # Many blocks share a wide row, and only the end of a launch tells that all have summed.
    totals = np.empty_like(grads, shape=(len(grads), 2))  # NumPy hands this call to CuPy
    clear(totals)
    _rowwise_wide_sum(grid, *given, totals)
    _rowwise_wide_step(grid, *given, totals, square_weight, rate, real(eps))


@device_function
def _sum_over_lanes(shared: Array, value: Any) -> Any:
    """The sum over a row's lanes, for its first lane. The block must meet before the next call."""
    first = cuda.threadIdx.y * cuda.blockDim.x
    shared[first + cuda.threadIdx.x] = value
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        for lane in range(1, cuda.blockDim.x):
            value += shared[first + lane]
    return value


@Kernel
def _rowwise_narrow(
    rows: Array,
    numbers: Array,
    count: Array | None,
    grads: Array,
    square_weight: float,
    rate: float,
    eps: float,
) -> None:
    squares = cuda.shared.array(THREADS, rows.dtype)
    rates = cuda.shared.array(THREADS, rows.dtype)
    width, column, group = grads.shape[1], cuda.threadIdx.x, cuda.threadIdx.y
    # Threads past the last row stay in the loop, because all must reach its barriers.
    real = real_length(numbers, count)
    for start in range(cuda.blockIdx.y * cuda.blockDim.y, real, cuda.gridsize(2)[1]):
        i = start + group
        number = numbers[i] if i < real else -1
        grad = grads[i, column] if number >= 0 else np.float32(0)
        total = _sum_over_lanes(squares, grad * grad)
        if number >= 0 and column == 0:
            rows[number, width] += total * square_weight
            rates[group] = rate / (math.sqrt(rows[number, width]) + eps)
        cuda.syncthreads()
        if number >= 0:
            rows[number, column] -= grad * rates[group]


@Kernel
def _rowwise_wide_sum(
    rows: Array, numbers: Array, count: Array | None, grads: Array, totals: Array
) -> None:
    """`totals[i]` receives the row's state so far, and the sum of its squared gradients."""
    squares = cuda.shared.array(THREADS, rows.dtype)
    width = grads.shape[1]
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    for i in range(y, real_length(numbers, count), y_step):  # a block is one row high
        if numbers[i] < 0:
            continue
        own = np.float32(0)
        for column in range(x, width, x_step):
            own += grads[i, column] * grads[i, column]
        total = _sum_over_lanes(squares, own)
        if cuda.threadIdx.x == 0:
            cuda.atomic.add(totals, (i, 1), total)
        if x == 0:
            totals[i, 0] = rows[numbers[i], width]
        cuda.syncthreads()


@Kernel
def _rowwise_wide_step(
    rows: Array,
    numbers: Array,
    count: Array | None,
    grads: Array,
    totals: Array,
    square_weight: float,
    rate: float,
    eps: float,
) -> None:
    width = grads.shape[1]
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    for i in range(y, real_length(numbers, count), y_step):
        number = numbers[i]
        if number < 0:
            continue
        state = totals[i, 0] + totals[i, 1] * square_weight
        if x == 0:
            rows[number, width] = state
        row_rate = rate / (math.sqrt(state) + eps)
        for column in range(x, width, x_step):
            rows[number, column] -= grads[i, column] * row_rate
