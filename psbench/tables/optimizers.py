"""Optimizers: which kernel runs, with what state and terms. The kernels' reference has the
equations."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import NamedTuple

from psbench_kernels import Array


class Step(NamedTuple):
    """One update of a model's tables."""

    number: int  # from 1
    samples: int = 1  # that its gradients are the mean of
    lr_scale: float = 1.0  # a schedule's factor on the learning rate


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    name: str
    lr: float
    momentum: float = 0.9
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    ftrl_beta: float = 1e-4  # small, because gradients are means and not sums
    l1: float = 0.0
    l2: float = 0.0

    def row_width(self, width: int) -> int:
        """A row's weights and state together."""
        return width + RULES[self.name].state_width(width)

    def for_dense(self) -> "Optimizer":
        """A dense weight is a row of its own, so row-wise AdaGrad is AdaGrad there."""
        return replace(self, name="adagrad") if self.name == "rowwise-adagrad" else self

    def apply(
        self,
        kernels: ModuleType,
        rows: Array,
        numbers: Array,
        grads: Array,
        scale: float,
        step: Step,
    ) -> None:
        """Update the numbered rows with `scale * grads`."""
        scheduled = self if step.lr_scale == 1 else replace(self, lr=self.lr * step.lr_scale)
        kernel = getattr(kernels, self.name.replace("-", "_"))
        kernel(rows, numbers, grads, scale, *RULES[self.name].terms(scheduled, step.number))


@dataclass(frozen=True)
class Rule:
    default_lr: float
    state_width: Callable[[int], int]
    terms: Callable[[Optimizer, int], tuple[float, ...]]  # the kernel's arguments after `scale`
    # With k batches in an update, the default dense and sparse rates grow by these powers of k.
    # A rare key's mean gradient shrinks by k: SGD must make up for that, and adaptive rules do.
    batch_powers: tuple[float, float] = (0, 0)


def _adam_terms(adam: Optimizer, step: int) -> tuple[float, ...]:
    first, second = adam.betas
    unbias = math.sqrt(1 - second**step)
    return adam.lr * unbias / (1 - first**step), adam.eps * unbias, 1 - first, 1 - second


def _ftrl_terms(ftrl: Optimizer, step: int) -> tuple[float, ...]:
    return ftrl.lr, ftrl.ftrl_beta, ftrl.lr * ftrl.l1, ftrl.lr * ftrl.l2


RULES = {
    "sgd": Rule(0.2, lambda width: 0, lambda sgd, step: (sgd.lr,), (0.5, 1)),
    "momentum": Rule(0.05, lambda width: width, lambda sgd, step: (sgd.lr, sgd.momentum), (0.5, 1)),
    "adagrad": Rule(0.01, lambda width: width, lambda ada, step: (ada.lr, ada.eps)),
    "rowwise-adagrad": Rule(0.01, lambda width: 1, lambda ada, step: (ada.lr, ada.eps)),
    "adam": Rule(0.002, lambda width: 2 * width, _adam_terms, (0.5, 0)),
    "ftrl": Rule(0.02, lambda width: 2 * width, _ftrl_terms),
}
