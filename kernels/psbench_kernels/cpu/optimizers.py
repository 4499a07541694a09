"""Optimizer steps: the shared rules, run over numbered rows."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from psbench_kernels import Array, rules
from psbench_kernels.cpu.jit import inlined, kernel
from psbench_kernels.cpu.memory import AHEAD, address, advance, prefetch_row
from psbench_kernels.cpu.rowops import add_row
from psbench_kernels.cpu.simd import across_row, total
from psbench_kernels.cpu.threads import LOOKUP_VALUES, by_rows, cuts, parts_for, together


@inlined
def _row(rows: Array, numbers: Array, i: int) -> Any:
    prefetch_row(rows, address(numbers, min(i + AHEAD, len(numbers) - 1))[0], rows.shape[1])
    return address(rows, address(numbers, i)[0])


def _over_rows(rule: Callable[..., None]) -> Callable[..., None]:
    update = across_row(rule)

    def over(rows: Array, numbers: Array, grads: Array, start: int, count: int, terms: Any) -> None:
        for i in range(len(numbers)):
            if numbers[i] >= 0:
                row, grad = (
                    advance(_row(rows, numbers, i), start),
                    advance(address(grads, i), start),
                )
                update(count, row, grad, grads.shape[1], *terms)

    over.__qualname__ = f"over.{rule.__name__}"
    each = inlined(over)

    def step(
        rows: Array, numbers: Array, grads: Array, start: int, stop: int, terms: tuple[float, ...]
    ) -> None:
        if stop - start == 1:  # a constant width leaves no branches in the loop
            each(rows, numbers, grads, start, 1, terms)
        else:
            each(rows, numbers, grads, start, stop - start, terms)

    step.__qualname__ = f"over_rows.{rule.__name__}"  # a symbol of its own, as in `across_row`
    return inlined(step)


def _apply(
    run: Callable[..., None], rows: Array, numbers: Array, grads: Array, *terms: float
) -> None:
    """Threads share many rows by rows, and the one long row of a dense table by columns."""
    width, parts = grads.shape[1], parts_for(grads.size + LOOKUP_VALUES * len(grads))
    if parts == 1:
        return run(rows, numbers, grads, 0, width, terms)
    if len(grads) < 2 * parts:
        shares = [(numbers, grads, cut.start, cut.stop) for cut in cuts(width, parts)]
    else:
        shares = [(numbers[cut], grads[cut], 0, width) for cut in cuts(len(grads), parts)]
    return together([partial(run, rows, *share, terms) for share in shares])


_sgd_rows = _over_rows(rules.sgd)
_momentum_rows = _over_rows(rules.momentum)
_adagrad_rows = _over_rows(rules.adagrad)
_adam_rows = _over_rows(rules.adam)
_ftrl_rows = _over_rows(rules.ftrl)


@kernel
def _sgd(*args: Any) -> None:
    _sgd_rows(*args)


@kernel
def _momentum(*args: Any) -> None:
    _momentum_rows(*args)


@kernel
def _adagrad(*args: Any) -> None:
    _adagrad_rows(*args)


@kernel
def _adam(*args: Any) -> None:
    _adam_rows(*args)


@kernel
def _ftrl(*args: Any) -> None:
    _ftrl_rows(*args)


def sgd(rows: Array, numbers: Array, grads: Array, scale: float, lr: float) -> None:
    _apply(_sgd, rows, numbers, grads, scale, lr)


def momentum(
    rows: Array, numbers: Array, grads: Array, scale: float, lr: float, decay: float
) -> None:
    _apply(_momentum, rows, numbers, grads, scale, lr, decay)


def adagrad(rows: Array, numbers: Array, grads: Array, scale: float, lr: float, eps: float) -> None:
    _apply(_adagrad, rows, numbers, grads, scale, lr, eps)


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
    _apply(_adam, rows, numbers, grads, scale, lr, eps, mean_rate, square_rate)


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
    _apply(_ftrl, rows, numbers, grads, scale, lr, beta, l1, l2)


@across_row
def _add_squares(at: Any, squares: Any, grad: Any, weight: float) -> None:
    squares[0] += total(grad[at] * grad[at] * weight)


@by_rows("numbers", "grads", each=LOOKUP_VALUES)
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
