"""Optimizer steps: the shared rules, run over numbered rows."""

import math
from collections.abc import Callable
from typing import Any

from psbench_kernels import Array, rules
from psbench_kernels.cpu.jit import inlined, kernel
from psbench_kernels.cpu.memory import AHEAD, address, advance, prefetch_row
from psbench_kernels.cpu.rowops import add_row
from psbench_kernels.cpu.simd import across_row, total
from psbench_kernels.cpu.threads import by_rows


@inlined
def _row(rows: Array, numbers: Array, i: int) -> Any:
    prefetch_row(rows, address(numbers, min(i + AHEAD, len(numbers) - 1))[0], rows.shape[1])
    return address(rows, address(numbers, i)[0])


def _over_rows(rule: Callable[..., None]) -> Callable[..., None]:
    update = across_row(rule)

    def step(rows: Array, numbers: Array, grads: Array, *terms: float) -> None:
        width = grads.shape[1]
        for i in range(len(numbers)):
            if numbers[i] >= 0:
                update(width, _row(rows, numbers, i), address(grads, i), width, *terms)

    step.__qualname__ = f"over_rows.{rule.__name__}"  # a symbol of its own, as in `across_row`
    return inlined(step)


_sgd = _over_rows(rules.sgd)
_momentum = _over_rows(rules.momentum)
_adagrad = _over_rows(rules.adagrad)
_adam = _over_rows(rules.adam)
_ftrl = _over_rows(rules.ftrl)


@by_rows("numbers", "grads")
@kernel
def sgd(rows: Array, numbers: Array, grads: Array, scale: float, lr: float) -> None:
    _sgd(rows, numbers, grads, scale, lr)


@by_rows("numbers", "grads")
@kernel
def momentum(
    rows: Array, numbers: Array, grads: Array, scale: float, lr: float, decay: float
) -> None:
    _momentum(rows, numbers, grads, scale, lr, decay)


@by_rows("numbers", "grads")
@kernel
def adagrad(rows: Array, numbers: Array, grads: Array, scale: float, lr: float, eps: float) -> None:
    _adagrad(rows, numbers, grads, scale, lr, eps)


@by_rows("numbers", "grads")
@kernel
def adam(
    rows: Array,
    numbers: Array,
    grads: Array,
    scale: float,
    lr: float,
    eps: float,
    mean_rate: float,
    square_rate: float,
) -> None:
    _adam(rows, numbers, grads, scale, lr, eps, mean_rate, square_rate)


@by_rows("numbers", "grads")
@kernel
def ftrl(
    rows: Array,
    numbers: Array,
    grads: Array,
    scale: float,
    lr: float,
    beta: float,
    l1: float,
    l2: float,
) -> None:
    _ftrl(rows, numbers, grads, scale, lr, beta, l1, l2)


@across_row
def _add_squares(at: Any, squares: Any, grad: Any, weight: float) -> None:
    squares[0] += total(grad[at] * grad[at] * weight)


@by_rows("numbers", "grads")
@kernel
def rowwise_adagrad(
    rows: Array, numbers: Array, grads: Array, scale: float, lr: float, eps: float
) -> None:
    width, real = grads.shape[1], rows.dtype.type
    for i in range(len(numbers)):
        if numbers[i] < 0:
            continue
        row, grad = _row(rows, numbers, i), address(grads, i)
        _add_squares(width, advance(row, width), grad, scale * scale / width)
        add_row(width, row, grad, real(-lr * scale) / (math.sqrt(row[width]) + real(eps)))
