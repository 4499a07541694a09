"""A push to CTR rows."""

import math
from typing import Any

import numpy as np

from psbench_kernels import Array
from psbench_kernels.cpu.jit import inlined, kernel
from psbench_kernels.cpu.keys import mix
from psbench_kernels.cpu.memory import AHEAD, address, advance, prefetch_row
from psbench_kernels.cpu.simd import across_row, total
from psbench_kernels.cpu.threads import by_rows
from psbench_kernels.ctr_row import (
    CLICK,
    HAS_X,
    SEED,
    SEED_SHIFT,
    SHOW,
    UNSEEN,
    W_SQUARES,
    X_SQUARES,
    W,
    X,
)
from psbench_kernels.hashing import DRAW_RANGE, GOLDEN


@across_row
def _descend(
    at: Any, weights: Any, grad: Any, squares: Any, rate: float, square_weight: float, bound: float
) -> None:
    weights[at] = min(max(weights[at] - grad[at] * rate, -bound), bound)
    squares[0] += total(grad[at] * grad[at] * square_weight)


@inlined
def _adagrad(
    width: int, weights: Any, grad: Any, squares: Any, per_show: float, terms: Any
) -> None:
    lr, initial_squares, bound, share = terms
    rate = lr * per_show * math.sqrt(initial_squares / (initial_squares + squares[0]))
    _descend(width, weights, grad, squares, rate, per_show * per_show * share, bound)


@inlined
def _draw(width: int, x: Any, state: Any, unit: float) -> None:
    counter = mix(np.uint64((np.int64(state[SEED]) << SEED_SHIFT) + np.int64(state[SEED + 1])))
    for column in range(width):
        counter += GOLDEN
        x[column] += np.float32(np.int64(mix(counter) >> np.uint64(40)) - DRAW_RANGE) * unit


@by_rows("numbers", "grads")
@kernel
def ctr_push(
    rows: Array,
    numbers: Array,
    grads: Array,
    scale: float,
    lr: float,
    initial_squares: float,
    bound: float,
    miss_score: float,
    threshold: float,
    init_range: float,
) -> None:
    width, real = grads.shape[1], rows.dtype.type
    x_width, unit = width - X, real(init_range / DRAW_RANGE)
    w_terms = real(lr), real(initial_squares), real(bound), real(1)
    x_terms = real(lr), real(initial_squares), real(bound), real(1 / max(x_width, 1))
    for i in range(len(numbers)):
        prefetch_row(rows, address(numbers, min(i + AHEAD, len(numbers) - 1))[0], rows.shape[1])
        grad = address(grads, i)
        shows = np.rint(grad[SHOW] * real(scale))
        if numbers[i] < 0 or shows == 0:
            continue
        row = address(rows, numbers[i])
        x, state, per_show = advance(row, X), advance(row, width), real(scale) / shows
        show, click = row[SHOW] + shows, row[CLICK] + np.rint(grad[CLICK] * real(scale))
        row[SHOW], row[CLICK], state[UNSEEN] = show, click, 0
        _adagrad(1, advance(row, W), advance(grad, W), advance(state, W_SQUARES), per_show, w_terms)
        if state[HAS_X] != 0:
            _adagrad(x_width, x, advance(grad, X), advance(state, X_SQUARES), per_show, x_terms)
        elif x_width and real(miss_score) * (show - click) + click >= real(threshold):
            _draw(x_width, x, state, unit)
            state[HAS_X] = 1
