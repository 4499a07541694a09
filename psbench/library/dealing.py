"""Which worker takes which of a loop's batches."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple

from psbench.cluster.group import Group
from psbench.strategies.base import Turn

_MOST_AHEAD = 2**16  # batches that a loader may have asked for before the first is trained on


class Part(NamedTuple):
    """A batch, or the rows that will make one."""

    number: int
    batch: Any
    weight: int = 1  # in its step's mean; 0 for one that is repeated only to keep in step
    reweighs: bool = False  # whether any worker's weight differs from that of the step before


class Deal:
    """Workers take places among the batches: one after the other, or as the strategy has turns."""

    def __init__(self, workers: Group) -> None:
        self._workers, self.is_left = workers, False
        self.total: int | None = None  # once this worker has come to the end
        self._next_turn: Callable[[], Turn] | None = None
        self._first = self._turns = self._reached = 0
        self._taken, self._missed = list[int](), deque[int]()

    def own(
        self, parts: Iterator[Part], drawing: Callable[[], AbstractContextManager[None]]
    ) -> Iterator[Part]:
        """If the last step has none for this worker, it ends with one of weight 0."""
        read, last = 0, None
        while True:
            place = self._take()
            with drawing():
                for last in islice(parts, place + 1 - read):  # noqa: B007
                    read += 1
            if last is None or read <= place:
                break
            yield last
        self.total = read
        if last and not self._next_turn and place - self._workers.rank < read:
            yield last._replace(weight=0)

    def go_on(self, next_turn: Callable[[], Turn] | None) -> None:
        """Collective, after a flush, which starts turns anew. Without any, they go by rank."""
        reached = self._workers.allgather([self._reached, self.is_left])
        present = {rank: own for rank, (own, is_left) in enumerate(reached) if not is_left}
        least = min(present.values(), default=math.inf)
        self._taken = [place for place in self._taken if place >= least]
        taken = set().union(*self._workers.allgather(self._taken))
        self._first, self._turns = max(own for own, _ in reached), 0
        self._next_turn, self._missed = next_turn, deque()
        # Turns that were on their way to a worker go to one that has not read past them.
        for place in range(int(least), self._first) if present else ():
            able = [rank for rank, own in present.items() if own <= place]
            if place not in taken and able[place % len(able)] == self._workers.rank:
                self._missed.append(place)

    def _take(self) -> int:
        if self._missed:
            place = self._missed.popleft()
        else:
            by_rank = Turn(self._turns, self._workers.rank, self._workers.size)
            update, part, parts = self._next_turn() if self._next_turn else by_rank
            place, self._turns = self._first + update * parts + part, self._turns + 1
        if self._next_turn or self._turns <= _MOST_AHEAD:
            self._taken.append(place)
        self._reached = place + 1
        return place
