"""The factor on the learning rate, by position in the run."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from psbench.data.batch import Batch
from psbench.models.base import Model
from psbench.strategies.base import Strategy
from psbench.tables.spec import Params
from psbench_kernels import Array

# Each maps the share of the run that is done, after the warm-up, to the factor.
DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


@dataclass(frozen=True, kw_only=True)
class Schedule:
    decay: str
    warmup_samples: int
    samples: int

    def lr_scale(self, start: int, stop: int) -> float:
        """For the update on these samples. Neither the first update nor the last gets 0."""
        if start < self.warmup_samples:
            return min(1.0, stop / self.warmup_samples)
        done = (start - self.warmup_samples) / (self.samples - self.warmup_samples)
        return DECAYS[self.decay](done)


class Scheduled:
    """A model that gives the strategy each batch's factor as that batch is computed.

    Setting it when the batch is drawn would be too early: a strategy may draw many ahead.
    """

    def __init__(self, model: Model, strategy: Strategy) -> None:
        self._model, self._strategy = model, strategy
        self.lr_scales: deque[float] = deque()  # of the batches drawn and not yet computed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def gradients(self, params: Params, batch: Batch) -> tuple[Array, dict[str, Array]]:
        self._strategy.lr_scale = self.lr_scales.popleft()
        return self._model.gradients(params, batch)
