"""By position in the run: the factor on the learning rate, and where to pause."""

import math
from collections.abc import Callable, Iterator, Mapping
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


def stops(
    start: int, total: int, global_batch: int, intervals: Mapping[str, int | None]
) -> Iterator[tuple[int, set[str]]]:
    """Each position to pause at, the last being `total`, and the names of the intervals that end.

    An interval ends with the update that reaches its next multiple. So a pause splits no update,
    and a resumed run pauses where an unbroken one does.
    """
    position = start
    while position < total:
        ends = {name: (position // size + 1) * size for name, size in intervals.items() if size}
        updates = -((position - min([total, *ends.values()])) // global_batch)
        position = min(position + updates * global_batch, total)
        yield position, {name for name, end in ends.items() if end <= position}
