"""Optimizers: which kernel runs, with what state and arguments.

The kernels' reference has the equations.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from psbench.config import Options, option
from psbench.errors import InputError
from psbench.tables.backend import Backend
from psbench_kernels import Array
from psbench_kernels.buffers import Padded


class Step(NamedTuple):
    """One update of a model's tables."""

    number: int  # from 1
    samples: int = 1  # that its gradients are the mean of
    lr_scale: float = 1.0  # a schedule's factor on the learning rate
    hyperparameters: tuple[float, ...] = ()  # a framework's, as of this step


class FrameworkOptimizer(Protocol):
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
    lr_place: int | None = None  # which of a step's hyperparameters takes the place of `lr`
    eps_before_unbiasing: bool = False  # Adam as PyTorch's SparseAdam has it
    counts_own_steps: bool = False  # whether a step without this table counts for Adam
    weight_decay: float = 0.0  # of the rows that a step touches
    decoupled: bool = False  # whether that shrinks the weights, as in AdamW, or joins the gradient

    def row_width(self, width: int) -> int:
        """A row's weights and state together."""
        return width + RULES[self.name].state_width(width)

    def for_dense(self) -> "Optimizer":
        """A dense weight is a row of its own, so row-wise AdaGrad is AdaGrad there."""
        return replace(self, name="adagrad") if self.name == "rowwise-adagrad" else self

    def apply(
        self,
        backend: Backend,
        rows: Array,
        numbers: Array | Padded,
        grads: Array,
        scale: float,
        step: Step,
    ) -> None:
        """Update the numbered rows with `scale * grads`."""
        lr = step.lr_scale * (
            self.lr if self.lr_place is None else step.hyperparameters[self.lr_place]
        )
        scheduled = self if lr == self.lr else replace(self, lr=lr)
        kernels = backend.kernels
        if self.weight_decay:
            with backend.outside_graph():
                weights = np.zeros_like(grads)
                kernels.gather(rows, numbers, weights)
                if self.decoupled:
                    kernels.sgd(rows, numbers, weights, self.weight_decay, lr)
                else:
                    grads, scale = grads * scale + weights * self.weight_decay, 1.0
        kernel = getattr(kernels, self.name.replace("-", "_"))
        kernel(rows, numbers, grads, scale, *RULES[self.name].arguments(scheduled, step.number))


@dataclass(frozen=True)
class Rule:
    default_lr: float
    state_width: Callable[[int], int]
    arguments: Callable[[Optimizer, int], tuple[float, ...]]  # the kernel's, after `scale`
    # With k batches in an update, the default dense and sparse rates grow by these powers of k.
    # A rare key's mean gradient shrinks by k: SGD must make up for that, and adaptive rules do.
    batch_powers: tuple[float, float] = (0, 0)
    state_names: tuple[str, ...] = ()  # of a dense weight's state, as PyTorch calls it


def _adam_arguments(adam: Optimizer, step: int) -> tuple[float, ...]:
    first, second = adam.betas
    unbias = math.sqrt(1 - second**step)
    eps = adam.eps if adam.eps_before_unbiasing else adam.eps * unbias
    return adam.lr * unbias / (1 - first**step), eps, 1 - first, 1 - second


def _ftrl_arguments(ftrl: Optimizer, step: int) -> tuple[float, ...]:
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
    "adam": Rule(
        0.002, lambda width: 2 * width, _adam_arguments, (0.5, 0), ("exp_avg", "exp_avg_sq")
    ),
    "ftrl": Rule(0.02, lambda width: 2 * width, _ftrl_arguments, (0, 0), ("z", "n")),
}


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(Options):
    title = "Optimizer"
    optimizer: str = option("adagrad", "The update rule.", choices=tuple(RULES))
    sparse_optimizer: str | None = option(None, "Another for sparse rows.", choices=tuple(RULES))
    lr: float | None = option(None, "Learning rate. Default: suits each global batch.", least=0)
    sparse_lr: float | None = option(None, "Another rate for sparse rows; 0 freezes.", least=0)
    l1: float = option(0.0, "FTRL's L1 penalty.", least=0)
    l2: float = option(0.0, "FTRL's L2 penalty.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.l1 or self.l2) and "ftrl" not in (self.optimizer, self.sparse_optimizer):
            raise InputError(
                "--l1 and --l2 are FTRL's penalties: add --optimizer ftrl, or drop them."
            )
