"""A push to CTR rows, with a thread to each row: a row's steps depend on each other."""

import math
from typing import Any

import numpy as np

from psbench_kernels import Array
from psbench_kernels.buffers import Padded, unpacked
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
from psbench_kernels.cuda.grids import over_items
from psbench_kernels.cuda.jit import cuda, device_function
from psbench_kernels.cuda.kernel import Kernel
from psbench_kernels.cuda.keys import mix
from psbench_kernels.cuda.padding import real_length
from psbench_kernels.hashing import DRAW_RANGE, GOLDEN

_ZERO = np.float32(0)  # takes the precision of what it meets


def ctr_push(
    rows: Array,
    numbers: Array | Padded,
    grads: Array,
    scale: float,
    lr: float,
    initial_squares: float,
    bound: float,
    miss_score: float,
    threshold: float,
    init_range: float,
) -> None:
    real = rows.dtype.type
    terms = tuple(map(real, (lr, initial_squares, bound)))
    making = tuple(map(real, (miss_score, threshold, init_range / DRAW_RANGE)))
    _ctr_push(over_items(len(grads)), rows, *unpacked(numbers), grads, real(scale), terms, making)


@Kernel
def _ctr_push(
    rows: Array,
    numbers: Array,
    count: Array | None,
    grads: Array,
    scale: float,
    terms: Any,
    making: Any,
) -> None:
    width, (miss_score, threshold, unit) = grads.shape[1], making
    for i in range(cuda.grid(1), real_length(numbers, count), cuda.gridsize(1)):
        shows = _whole(grads[i, SHOW] * scale)
        if numbers[i] < 0 or shows == _ZERO:
            continue
        row, grad, per_show = rows[numbers[i]], grads[i], scale / shows
        show, click = row[SHOW] + shows, row[CLICK] + _whole(grad[CLICK] * scale)
        row[SHOW], row[CLICK], row[width + UNSEEN] = show, click, _ZERO
        _adagrad(row, grad, W, X, width + W_SQUARES, per_show, terms)
        if row[width + HAS_X] != _ZERO:
            _adagrad(row, grad, X, width, width + X_SQUARES, per_show, terms)
        elif width > X and miss_score * (show - click) + click >= threshold:
            _draw(row, width, unit)
            row[width + HAS_X] = np.float32(1)


@device_function
def _whole(count: Any) -> Any:
    return (count + np.float32(0.5)) // np.float32(1)  # `round` would leave the precision


@device_function
def _adagrad(
    row: Array, grad: Array, start: int, stop: int, squares: int, per_show: float, terms: Any
) -> None:
    lr, initial_squares, bound = terms
    rate, total = lr * math.sqrt(initial_squares / (initial_squares + row[squares])), _ZERO
    for column in range(start, stop):
        u = grad[column] * per_show
        weight = row[column] - rate * u
        row[column] = -bound if weight < -bound else bound if weight > bound else weight
        total += u * u
    row[squares] += total / np.float32(stop - start)


@device_function
def _draw(row: Array, width: int, unit: float) -> None:
    seed = (np.int64(row[width + SEED]) << SEED_SHIFT) + np.int64(row[width + SEED + 1])
    counter = mix(np.uint64(seed))
    for column in range(X, width):
        counter += GOLDEN
        row[column] += np.float32(np.int64(mix(counter) >> np.uint64(40)) - DRAW_RANGE) * unit
