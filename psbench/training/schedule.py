"""By position in the run: the factor on the learning rate, where to pause, and the time left."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from psbench.data.source import time_left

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


class TimeLeft:
    """From the speed since the first call, so that starting and compiling do not count."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._first: tuple[int, float] | None = None

    def at(self, position: int) -> str:
        """For the end of a line of progress."""
        now = time.monotonic()
        start, started = self._first = self._first or (position, now)
        return time_left(now - started, (position - start) / max(self._total - start, 1))
