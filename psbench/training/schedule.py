"""The factor on the learning rate, by position in the run."""

import math
from collections.abc import Callable
from dataclasses import dataclass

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
