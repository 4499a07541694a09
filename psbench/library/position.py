"""Which of a training's batches have been trained on, whichever workers took them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from psbench.cluster.group import Group

Item = TypeVar("Item")
Batches = Iterable[Item] | Callable[[int], Iterable[Item]]


class Position:
    """All batches before `first`, and those in `beyond`: asynchronous workers are not level."""

    def __init__(self) -> None:
        self.first, self.beyond = 0, list[int]()
        self.taken = list[int]()  # by this worker, since the last `merge`

    def share(self, batches: Batches[Item], index: int, workers: int) -> Iterator[tuple[int, Item]]:
        """This worker's share of the others, with their numbers."""
        first, done = self.first, set(self.beyond)
        rest = batches(first) if callable(batches) else islice(batches, first, None)
        undone = (pair for pair in enumerate(rest, first) if pair[0] not in done)
        return islice(undone, index, None, workers)

    def merge(self, workers: Group) -> None:
        """Collective. Afterwards the first worker knows the position."""
        if parts := workers.gather(np.array(self.taken, np.int64)):
            done = np.sort(np.concatenate([np.array(self.beyond, np.int64), *parts]))
            unbroken = int(np.count_nonzero(done == self.first + np.arange(len(done))))
            self.first, self.beyond = self.first + unbroken, done[unbroken:].tolist()
        self.taken.clear()

    def __len__(self) -> int:
        return self.first + len(self.beyond)

    def state_dict(self) -> dict[str, Any]:
        return {"first": self.first, "beyond": np.array(self.beyond, np.int64)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.first, self.beyond = state["first"], state["beyond"].tolist()
