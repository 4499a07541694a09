"""By position in the run: the factor on the learning rate, and where to pause."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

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


def next_stop(
    position: int, total: int, global_batch: int, intervals: Mapping[str, int | None]
) -> tuple[int, set[str]]:
    """The next position to pause at, at most `total`, and the names of the intervals that end.

    An interval ends with the update that reaches its next multiple. So a pause splits no update,
    and a resumed run pauses where an unbroken one does.
    """
    ends = {name: (position // size + 1) * size for name, size in intervals.items() if size}
    updates = -((position - min([total, *ends.values()])) // global_batch)
    stop = min(position + updates * global_batch, total)
    return stop, {name for name, end in ends.items() if end <= stop}


def left_out(
    batches: Array, start: int, stop: int, global_batch: int
) -> tuple[int, list[tuple[int, int]]]:
    """The end of the last update that these batches began, and the batches missing before it."""
    firsts, ends = np.sort(batches, axis=0).T  # they do not overlap
    reached = min(stop, start - (start - int(ends[-1])) // global_batch * global_batch)
    size, gaps = int((ends - firsts).max()), []
    lows, highs = np.append(start, ends), np.append(firsts, reached)
    for low, high in zip(lows[lows < highs].tolist(), highs[lows < highs].tolist(), strict=True):
        gaps += [(first, min(first + size, high)) for first in range(low, high, size)]
    return reached, gaps
