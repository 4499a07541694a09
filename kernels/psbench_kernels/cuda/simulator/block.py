"""A block's threads. Numba's simulator would start new ones each time, and spin while they work."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np
from numba.cuda.simulator.kernelapi import Dim3

_idle: list["_Thread"] = []


class Block:
    """It stands in for Numba's BlockManager. As there, a barrier waits for no ended thread."""

    def __init__(self, work: Callable[[], None], _: object, shape: Any, debug: bool) -> None:
        self.work, self._shape = work, shape
        self.any_voted = False  # at the last barrier
        # Each running thread next tells that it is at a barrier, has ended (None), or has failed.
        self.reports: SimpleQueue[_Thread | Exception | None] = SimpleQueue()

    def run(self, place: tuple[int, ...]) -> None:
        running = []
        for own_place in np.ndindex(*self._shape):
            thread = _idle.pop() if _idle else _Thread()
            thread.block, thread.blockIdx, thread.threadIdx = self, Dim3(*place), Dim3(*own_place)
            running.append(thread)
        threads = running
        while running:
            for thread in running:
                thread.turn.release()
            running = [thread for _ in running if (thread := self._report())]
            self.any_voted = any(thread.vote for thread in running)
        _idle.extend(threads)

    def _report(self) -> Any:
        if isinstance(report := self.reports.get(), Exception):
            raise report
        return report


class _Thread(threading.Thread):
    """The simulator's `cuda` reads a place from the current thread, and calls its barriers."""

    block: Block
    blockIdx: Any
    threadIdx: Any

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.vote, self.turn = False, threading.Lock()
        self.turn.acquire()
        self.start()

    def run(self) -> None:
        while self.turn.acquire():
            reports = self.block.reports
            try:
                self.block.work()
            except Exception as error:
                error.add_note(f"In thread {self.threadIdx} of block {self.blockIdx}.")
                reports.put(error)
                return
            del self.block  # and with it, the kernel's arrays
            reports.put(None)

    def syncthreads_or(self, vote: object = False) -> int:
        self.vote = bool(vote)
        self.block.reports.put(self)
        self.turn.acquire()
        return int(self.block.any_voted)

    syncthreads = syncthreads_or
