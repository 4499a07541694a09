"""A push to CTR rows, whose columns `ctr_row` names."""

import numpy as np

from psbench_kernels import Array
from psbench_kernels.ctr_row import HAS_X, SEED, SEED_SHIFT, UNSEEN, W_SQUARES, X_SQUARES, W, X
from psbench_kernels.hashing import DRAW_RANGE, GOLDEN, mix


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
    """Update `rows[numbers]` with `scale * grads`: n shows, c clicks, and summed gradients g.

    n and c are rounded to whole numbers. A row with n = 0, or numbered -1, is skipped.

        show += n;  click += c;  unseen = 0

    Then for w, and for x if the row has one, each with an s of its own:

        u = g / n
        weight = clip(weight - lr·u·√(initial_squares / (initial_squares + s)), ±bound)
        s += mean(u²)

    A row without x gets one, uniform in ±`init_range`, once
    `miss_score`·(show - click) + click ≥ `threshold`. The draw is added: x is zero until then,
    unless the row has taken in changes that were trained elsewhere.
    """
    width, real = grads.shape[1], rows.dtype.type
    sums = grads * real(scale)
    counts = np.rint(sums[:, :W])
    pushed = (numbers >= 0) & (counts[:, 0] != 0)
    numbers, counts, u = numbers[pushed], counts[pushed], sums[pushed] / counts[pushed, :1]
    weights, state = np.hsplit(rows[numbers], [width])
    weights[:, :W] += counts
    state[:, UNSEEN] = 0

    def adagrad(chosen: Array, columns: slice, squares: int) -> None:
        rate = lr * np.sqrt(initial_squares / (initial_squares + state[chosen, squares]))
        moved = weights[chosen, columns] - rate[:, None] * u[chosen, columns]
        weights[chosen, columns] = np.clip(moved, -bound, bound)
        state[chosen, squares] += (u[chosen, columns] ** 2).mean(axis=1)

    adagrad(np.arange(len(numbers)), slice(W, X), W_SQUARES)
    if width > X:
        has_x, (show, click) = state[:, HAS_X] != 0, weights[:, :W].T
        adagrad(has_x, slice(X, width), X_SQUARES)
        new = ~has_x & (real(miss_score) * (show - click) + click >= real(threshold))
        weights[new, X:] += _draws(state[new], width - X) * real(init_range / DRAW_RANGE)
        state[new, HAS_X] = 1
    rows[numbers] = np.hstack([weights, state])


def _draws(state: Array, width: int) -> Array:
    first, second = state[:, SEED:].astype(np.int64).T
    seeds = ((first << SEED_SHIFT) + second).astype(np.uint64)
    bits = mix(mix(seeds)[:, None] + GOLDEN * np.arange(1, width + 1, dtype=np.uint64))
    return ((bits >> np.uint64(40)).astype(np.int64) - DRAW_RANGE).astype(state.dtype)
