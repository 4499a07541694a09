"""Optimizers: which kernel runs, with what state and terms. The kernels' reference has the
equations."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import NamedTuple, Protocol

from psbench_kernels import Array


class Held(NamedTuple):
    """An update of one table that waits to be clipped."""

    apply: Callable[[float, "Step"], None]  # takes the final scale
    grads: Array
    scale: float


class Step(NamedTuple):
    """One update of a model's tables."""

    number: int  # from 1
    samples: int = 1  # that its gradients are the mean of
    lr_scale: float = 1.0  # a schedule's factor on the learning rate
    terms: tuple[float, ...] = ()  # a framework's hyperparameters, as of this step
    held: list[Held] | None = None  # if given, tables add their updates to it, and wait


class ForeignRule(Protocol):
    """A framework's optimizer, bound to one dense table's weights."""

    def update(self, grads: Array, scale: float, step: Step) -> None:
        """Apply `scale * grads`. It may overwrite `grads`."""

    def state(self) -> dict[str, Array]: ...

    def load(self, state: Mapping[str, Array]) -> None:
        """Take its own part of the state of all tables."""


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
    lr_term: int | None = None  # which of a step's terms takes the place of `lr`
    eps_before_unbiasing: bool = False  # Adam as PyTorch's SparseAdam has it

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
        lr = step.lr_scale * (self.lr if self.lr_term is None else step.terms[self.lr_term])
        scheduled = self if lr == self.lr else replace(self, lr=lr)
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
    state_names: tuple[str, ...] = ()  # of a dense weight's state, as PyTorch calls it


def _adam_terms(adam: Optimizer, step: int) -> tuple[float, ...]:
    first, second = adam.betas
    unbias = math.sqrt(1 - second**step)
    eps = adam.eps if adam.eps_before_unbiasing else adam.eps * unbias
    return adam.lr * unbias / (1 - first**step), eps, 1 - first, 1 - second


def _ftrl_terms(ftrl: Optimizer, step: int) -> tuple[float, ...]:
    return ftrl.lr, ftrl.ftrl_beta, ftrl.lr * ftrl.l1, ftrl.lr * ftrl.l2


RULES = {
    "sgd": Rule(0.2, lambda width: 0, lambda sgd, step: (sgd.lr,), (0.5, 1)),
    "momentum": Rule(
        0.05,
        lambda width: width,
        lambda sgd, step: (sgd.lr, sgd.momentum),
        (0.5, 1),
        ("momentum_buffer",),
    ),
    "adagrad": Rule(
        0.01, lambda width: width, lambda ada, step: (ada.lr, ada.eps), (0, 0), ("sum",)
    ),
    "rowwise-adagrad": Rule(0.01, lambda width: 1, lambda ada, step: (ada.lr, ada.eps)),
    "adam": Rule(0.002, lambda width: 2 * width, _adam_terms, (0.5, 0), ("exp_avg", "exp_avg_sq")),
    "ftrl": Rule(0.02, lambda width: 2 * width, _ftrl_terms, (0, 0), ("z", "n")),
}
