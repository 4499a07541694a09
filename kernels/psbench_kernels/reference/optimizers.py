"""Optimizer steps. Each updates `rows[numbers]` in place with g = `scale * grads`.

`numbers` are distinct, but for -1, which is skipped. A row holds its weights w, as many as `grads`
has columns, and then the rule's state, which starts at zero.
"""

import numpy as np

from psbench_kernels import Array


def sgd(rows: Array, numbers: Array, grads: Array, scale: float, lr: float) -> None:
    """w -= lr·g"""
    numbers, g = _touched(numbers, grads, scale)
    rows[numbers] -= lr * g


def momentum(
    rows: Array, numbers: Array, grads: Array, scale: float, lr: float, decay: float
) -> None:
    """v = decay·v + g;  w -= lr·v"""
    numbers, g = _touched(numbers, grads, scale)
    w, v = np.hsplit(rows[numbers], 2)
    v = decay * v + g
    rows[numbers] = np.hstack([w - lr * v, v])


def adagrad(rows: Array, numbers: Array, grads: Array, scale: float, lr: float, eps: float) -> None:
    """s += g²;  w -= lr·g / (√s + eps)"""
    numbers, g = _touched(numbers, grads, scale)
    w, s = np.hsplit(rows[numbers], 2)
    s = s + g * g
    rows[numbers] = np.hstack([w - lr * g / (np.sqrt(s) + eps), s])


def rowwise_adagrad(
    rows: Array, numbers: Array, grads: Array, scale: float, lr: float, eps: float
) -> None:
    """As `adagrad`, with one s for the row: s += mean(g²)"""
    numbers, g = _touched(numbers, grads, scale)
    w, s = np.hsplit(rows[numbers], [grads.shape[1]])
    s = s + (g * g).mean(axis=1, keepdims=True)
    rows[numbers] = np.hstack([w - lr * g / (np.sqrt(s) + eps), s])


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
    """m += mean_rate·(g - m);  v += square_rate·(g² - v);  w -= lr·m / (√v + eps)

    The caller folds the step's bias corrections into `lr` and `eps`.
    """
    numbers, g = _touched(numbers, grads, scale)
    w, m, v = np.hsplit(rows[numbers], 3)
    m, v = m + mean_rate * (g - m), v + square_rate * (g * g - v)
    rows[numbers] = np.hstack([w - lr * m / (np.sqrt(v) + eps), m, v])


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
    """z += lr·g - (√(n + g²) - √n)·w;  n += g²;  w = -sign(z)·max(|z| - l1, 0) / (beta + √n + l2)

    This is McMahan's FTRL-Proximal with z, l1 and l2 multiplied by the learning rate. z starts
    at -beta·w, not 0: the first step would otherwise wipe out a random initial weight.
    """
    numbers, g = _touched(numbers, grads, scale)
    w, z, n = np.hsplit(rows[numbers], 3)
    z = np.where(n == 0, -beta * w, z) + lr * g - (np.sqrt(n + g * g) - np.sqrt(n)) * w
    n = n + g * g
    w = -np.sign(z) * np.maximum(np.abs(z) - l1, 0) / (beta + np.sqrt(n) + l2)
    rows[numbers] = np.hstack([w, z, n])


def _touched(numbers: Array, grads: Array, scale: float) -> tuple[Array, Array]:
    return numbers[numbers >= 0], scale * grads[numbers >= 0]
