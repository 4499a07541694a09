"""The kinds of label: for each, what a model puts out, its loss, and its metric."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from psbench.data import metrics
from psbench.metric import AUC, Metric
from psbench_kernels import Array


class Objective(ABC):
    """Only `gradient` works on a GPU's arrays."""

    kind: ClassVar[str]
    metric: ClassVar[Metric]
    loss_name: ClassVar[str] = "log loss"

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one row's output."""
        return ()

    @abstractmethod
    def loss(self, labels: Array, outputs: Array, weights: Array | None = None) -> float | None:
        """The mean over the rows."""

    @abstractmethod
    def gradient(self, xp: Any, labels: Array, outputs: Array, out: Array) -> None:
        """Of each row's loss, by its output."""

    @abstractmethod
    def score(
        self, labels: Array, outputs: Array, weights: Array | None = None
    ) -> float | None: ...

    @abstractmethod
    def chance(self, labels: Array, weights: Array | None = None) -> float:
        """The best score of a model that says the same for every row."""

    def constant_loss(self, labels: Array, weights: Array | None = None) -> float:
        """The least loss of such a model."""
        shares = np.bincount(labels.astype(int), weights)
        shares = shares[shares > 0] / (shares.sum() or 1)
        return float(-shares @ np.log(shares))

    @abstractmethod
    def expected(self, outputs: Array) -> Array:
        """What the outputs say of the label."""

    @abstractmethod
    def predictions(self, outputs: Array) -> dict[str, Array]:
        """The columns that `infer` writes."""


@dataclass(frozen=True)
class Binary(Objective):
    """A label is 0 or 1, and an output is a logit."""

    kind, metric = "binary", AUC

    def loss(self, labels: Array, outputs: Array, weights: Array | None = None) -> float | None:
        return metrics.log_loss(labels, outputs, weights)

    def gradient(self, xp: Any, labels: Array, outputs: Array, out: Array) -> None:
        xp.logaddexp(outputs, 0, out=out)
        xp.exp(xp.subtract(outputs, out, out=out), out=out)  # the sigmoid, without overflow
        out -= labels

    def score(self, labels: Array, outputs: Array, weights: Array | None = None) -> float | None:
        return metrics.auc(labels, outputs, weights)

    def chance(self, labels: Array, weights: Array | None = None) -> float:
        return 0.5

    def expected(self, outputs: Array) -> Array:
        return np.exp(-np.logaddexp(0, -outputs))

    def predictions(self, outputs: Array) -> dict[str, Array]:
        return {"probability": self.expected(outputs)}


@dataclass(frozen=True)
class Number(Objective):
    """An output counts deviations from the mean, so that one learning rate suits any unit."""

    kind, metric, loss_name = "number", Metric("RMSE", higher_is_better=False), "squared loss"
    mean: float = 0.0
    deviation: float = 1.0

    def loss(self, labels: Array, outputs: Array, weights: Array | None = None) -> float:
        return metrics.mean(self._errors(labels, outputs) ** 2, weights) / self.deviation**2 / 2

    def gradient(self, xp: Any, labels: Array, outputs: Array, out: Array) -> None:
        out[:] = labels
        out -= self.mean
        out *= -1 / self.deviation
        out += outputs

    def score(self, labels: Array, outputs: Array, weights: Array | None = None) -> float:
        return metrics.mean(self._errors(labels, outputs) ** 2, weights) ** 0.5

    def chance(self, labels: Array, weights: Array | None = None) -> float:
        errors = labels.astype(np.float64) - metrics.mean(labels, weights)
        return metrics.mean(errors**2, weights) ** 0.5

    def constant_loss(self, labels: Array, weights: Array | None = None) -> float:
        return (self.chance(labels, weights) / self.deviation) ** 2 / 2

    def expected(self, outputs: Array) -> Array:
        return self.mean + self.deviation * outputs.astype(np.float64)

    def predictions(self, outputs: Array) -> dict[str, Array]:
        return {"prediction": self.expected(outputs)}

    def _errors(self, labels: Array, outputs: Array) -> Array:
        return self.expected(outputs) - labels


@dataclass(frozen=True)
class Classes(Objective):
    """A label is its class's place among the names, and a row has a logit for each."""

    kind, metric = "classes", Metric("accuracy")
    names: tuple[str, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.names),)

    def loss(self, labels: Array, outputs: Array, weights: Array | None = None) -> float:
        own = _log_chances(outputs)[np.arange(len(labels)), labels.astype(int)]
        return -metrics.mean(own, weights)

    def gradient(self, xp: Any, labels: Array, outputs: Array, out: Array) -> None:
        xp.exp(xp.subtract(outputs, outputs.max(axis=1, keepdims=True), out=out), out=out)
        out /= out.sum(axis=1, keepdims=True)
        out -= labels.reshape(len(labels), 1) == xp.arange(len(self.names))

    def score(self, labels: Array, outputs: Array, weights: Array | None = None) -> float:
        return metrics.mean(outputs.argmax(axis=1) == labels, weights)

    def chance(self, labels: Array, weights: Array | None = None) -> float:
        counts = np.bincount(labels.astype(int), weights)
        return float(counts.max() / (counts.sum() or 1))

    def expected(self, outputs: Array) -> Array:
        return np.exp(_log_chances(outputs))

    def predictions(self, outputs: Array) -> dict[str, Array]:
        columns = zip(self.names, self.expected(outputs).T, strict=True)
        likeliest = np.array(self.names, object)[outputs.argmax(axis=1)]
        return {"class": likeliest} | {f"probability_{name}": own for name, own in columns}


BINARY = Binary()
LABEL_KINDS = Binary.kind, Number.kind, Classes.kind


def _log_chances(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
