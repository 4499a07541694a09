"""Clipping a step's gradient by its norm over all tables."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from psbench.tables.optimizers import Held, Step
from psbench_kernels import Array

_EPSILON = 1e-6  # as in PyTorch's clip_grad_norm_


def squares(grads: Array) -> float:
    return float(np.vdot(grads, grads))


def clip_factor(sum_of_squares: float, limit: float) -> float:
    return min(1.0, limit / (math.sqrt(sum_of_squares) + _EPSILON))


@contextmanager
def clipping(
    step: Step, limit: float | None, total: Callable[[float, float], float]
) -> Iterator[Step]:
    """A step whose updates wait for the end of the block, when their norm is known.

    `total` gets the sums of squares of this rank's dense and sparse gradients, and returns that of
    the whole model.
    """
    if limit is None:
        yield step
        return
    held: list[Held] = []
    yield step._replace(held=held)
    dense, sparse = (
        sum(squares(u.grads) * u.scale**2 for u in held if u.grads.ndim == axes) for axes in (1, 2)
    )
    factor = clip_factor(total(dense, sparse), limit)
    for update in held:
        update.apply(update.scale * factor, step)
