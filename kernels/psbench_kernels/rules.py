"""Each optimizer rule, written once for all compiled backends.

A rule updates position `at` of one row, which holds `width` weights and then its state, `width`
values to a part. On the CPU `at` stands for several neighbouring positions at a time, so a rule
has no branches. `reference.optimizers` gives the equations.
"""

import math
from typing import Any


def sgd(at: Any, row: Any, grad: Any, width: int, scale: float, lr: float) -> None:
    row[at] -= grad[at] * scale * lr


def momentum(
    at: Any, row: Any, grad: Any, width: int, scale: float, lr: float, decay: float
) -> None:
    velocity = row[at + width] * decay + grad[at] * scale
    row[at + width] = velocity
    row[at] -= velocity * lr


def adagrad(at: Any, row: Any, grad: Any, width: int, scale: float, lr: float, eps: float) -> None:
    g = grad[at] * scale
    squares = row[at + width] + g * g
    row[at + width] = squares
    row[at] -= g * lr / (math.sqrt(squares) + eps)


def adam(
    at: Any,
    row: Any,
    grad: Any,
    width: int,
    scale: float,
    lr: float,
    eps: float,
    mean_rate: float,
    square_rate: float,
) -> None:
    g = grad[at] * scale
    mean, square = row[at + width], row[at + 2 * width]
    mean += (g - mean) * mean_rate
    square += (g * g - square) * square_rate
    row[at + width], row[at + 2 * width] = mean, square
    row[at] -= mean * lr / (math.sqrt(square) + eps)


def ftrl(
    at: Any,
    row: Any,
    grad: Any,
    width: int,
    scale: float,
    lr: float,
    beta: float,
    l1: float,
    l2: float,
) -> None:
    g = grad[at] * scale
    weight, z, squares = row[at], row[at + width], row[at + 2 * width]
    z -= (z + weight * beta) * (squares == 0)
    new_squares = squares + g * g
    root = math.sqrt(new_squares)
    z += g * lr - (root - math.sqrt(squares)) * weight
    row[at + width], row[at + 2 * width] = z, new_squares
    row[at] = (min(max(z, -l1), l1) - z) / (root + beta + l2)
