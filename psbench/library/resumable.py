"""A user's loop over `resumable`: which batches it has trained on, and when it pauses to save."""

import weakref
from array import array
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from psbench.cluster.group import Group
from psbench.cluster.preemption import announce_preemption
from psbench.library.barriers import LAST_PAUSE, PAUSE
from psbench.library.dealing import Part
from psbench.runtime.checkpointer import Checkpointer, Position


@dataclass(kw_only=True)
class Loop:
    """One worker's part. It is open until its last save, which may come after a `break`."""

    folder: Path
    token: str
    position: Position
    every_steps: float
    checkpointer: Checkpointer
    resources: ExitStack  # the folder's claim and the checkpointer
    workers: Group
    in_step: Group | None
    order: list[Any]  # the states of the generators that the batches were first drawn with
    # What it needs of the worker.
    steps: Callable[[], int]
    barrier: Callable[[str], bool]
    refresh: Callable[[], None]
    end_preempted: Callable[[], None]

    def __post_init__(self) -> None:
        self.is_open, self.is_left = True, False
        self.iterator: Callable[[], Generator[Any, None, None] | None] = lambda: None
        self._pause = self.checkpointer.next_pause(self.in_step)
        self._steps, self._seen = 0, self.steps()  # the first are those since a save
        self._pending = list[int]()  # batches whose gradients may still be accumulating
        self._trained = array("q")  # the bounds of those that the position lacks

    def over(self, batches: Iterator[Part]) -> Iterator[Any]:
        iterator = self._pausing_between(batches)
        self.iterator = weakref.ref(iterator)  # so that a `break` closes it
        return iterator

    def merge_position(self) -> None:
        """After a barrier."""
        self._count_step()
        self.position = self.position.merged(self.workers, self._trained)
        del self._trained[:]

    def finish(self) -> None:
        """Make the last save of a loop that was left early."""
        if self.is_open and (iterator := self.iterator()):
            iterator.close()
        self._pause_until_all_finish()

    def release(self, error: BaseException | None = None) -> None:
        self.is_open = False
        self.resources.__exit__(type(error) if error else None, error, None)

    def _pausing_between(self, batches: Iterator[Part]) -> Generator[Any, None, None]:
        try:
            for number, batch, *_ in batches:
                self._pending.append(number)
                steps = self._steps
                yield batch
                self._count_step()
                if self._steps == steps:
                    continue
                if self._pause.is_due() or self._steps >= self.every_steps:
                    if self.barrier(PAUSE):
                        self._decide(finished=False)
                    else:
                        self.refresh()
            self._count_pending()
            self._pause_until_all_finish()
        finally:
            # A generator cannot tell a `break` from an exception, after which it must not save.
            self._count_step()
            self._pending.clear()
            self.is_left = True
            self.checkpointer.release_signals()

    def _pause_until_all_finish(self) -> None:
        while self.is_open:
            self._pause.leave()
            self.barrier(LAST_PAUSE)
            self._decide(finished=True)

    def _decide(self, finished: bool) -> None:
        self._pause.settle()
        self.merge_position()
        due = self._steps >= self.every_steps
        try:
            decision = self.checkpointer.decide(self.position, finished, due)
        except Exception as error:
            self.release(error)
            raise
        self.refresh()
        self._pause = self.checkpointer.next_pause(self.in_step)
        if decision.saving:
            self._steps = 0
        if decision.finished or decision.preempted:
            self.release()
        if decision.preempted:
            if self.workers.rank == 0:
                announce_preemption(f"{self.position.total:,} batches", self.folder)
            self.end_preempted()

    def _count_step(self) -> None:
        if self.is_open and (steps := self.steps()) != self._seen:
            self._steps, self._seen = self._steps + 1, steps
            self._count_pending()

    def _count_pending(self) -> None:
        for number in self._pending:
            self._trained.extend((number, number + 1))
        self._pending.clear()
