"""When a long training pauses, saves and stops. `train` and `resumable` are both this loop:

with claim(ranks, folder) as token, Checkpointer(ranks, ...) as checkpointer:
    while True:
        pause = checkpointer.next_pause(in_step)
        ...  # train until pause.is_due(), flush, and call pause.settle()
        decision = checkpointer.decide(position, finished, due)
        if decision.finished or decision.preempted:
            break
"""

import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from psbench.checkpoint import lock
from psbench.checkpoint.folder import Training, refuse_lost_manifest
from psbench.cluster.group import Group
from psbench.cluster.launch import MPI
from psbench.cluster.preemption import heeded, warning
from psbench.config import LONG_SECONDS, quantity
from psbench.errors import DivergedError, InputError, SaveError, StalledError


def interval(what: str, given: int | str | None) -> tuple[int | None, float]:
    """A count, or else seconds, from such as 100000 or 10m."""
    text = str(given).strip().replace("_", "")
    if given is None:
        return None, math.inf
    if text.isdecimal() and 0 < int(text[:20]) <= 2**53:
        return int(text), math.inf
    if text[-1:].isalpha() and (seconds := quantity(what, text, LONG_SECONDS)):
        return None, seconds
    raise InputError(f"{what} is {given}. Give a whole number from 1, or a time such as 10m.")


class Position(NamedTuple):
    """The samples or batches that have been trained on, whichever workers took them."""

    done: int = 0  # all before this one
    beyond: Sequence[Sequence[int]] = ()  # and these ranges, as asynchronous workers are not level

    def merged(self, workers: Group, bounds: Sequence[int]) -> "Position":
        """Collective. With each worker's further ranges, given as first, end, first, end..."""
        runs = None
        if parts := workers.gather(np.array(bounds, np.int64)):
            ranges = np.concatenate([np.array(self.beyond, np.int64).ravel(), *parts])
            ranges = ranges.reshape(-1, 2)
            ranges = np.vstack([(0, self.done), ranges[ranges[:, 0] < ranges[:, 1]]])
            firsts, ends = np.sort(ranges, axis=0).T
            apart = firsts[1:] > ends[:-1]
            runs = np.c_[firsts[np.r_[True, apart]], ends[np.r_[apart, True]]].tolist()
        (_, done), *beyond = workers.broadcast(runs or [])
        return Position(done, beyond)

    @property
    def end(self) -> int:
        return self.beyond[-1][1] if self.beyond else self.done

    @property
    def total(self) -> int:
        return self.done + sum(end - first for first, end in self.beyond)

    def gaps(self, stop: int) -> list[range]:
        """What is missing before `stop`."""
        firsts = [self.done, *(end for _, end in self.beyond)]
        ends = [*(first for first, _ in self.beyond), stop]
        return [range(first, end) for first, end in zip(firsts, ends, strict=True) if first < end]


class Pause:
    """One worker's part in finding the next moment to stop. It makes nobody wait.

    Workers `in_step` must stop after the same step. So after each step they cast a vote, which
    is counted after the next. Other workers stop one by one, each by its own clock.
    """

    def __init__(self, in_step: Group | None, deadline: float) -> None:
        self._group = in_step.for_votes if in_step and in_step.size > 1 else None
        self._deadline = deadline
        self._votes = np.zeros(1, np.int64)
        self._counting: MPI.Request | None = None

    def is_due(self) -> bool:
        """Ask after each step."""
        return self._vote(warning.anywhere or time.monotonic() >= self._deadline)

    def leave(self) -> None:
        """For a worker that stops sooner. Those in step with it then stop too."""
        self._vote(True)

    def _vote(self, wanted: bool) -> bool:
        if self._group is None:
            return wanted
        self.settle()
        if self._votes[0]:
            return True
        self._votes[0] = wanted
        self._counting = self._group.comm.Iallreduce(MPI.IN_PLACE, self._votes)
        return False

    def settle(self) -> None:
        """Complete the last vote. Call it once this worker has flushed."""
        if self._group and self._counting:
            self._group.waiter.until(self._counting.Test, "the other workers' step")
        self._counting = None


class Decision(NamedTuple):
    """The same on all ranks. If either of the first two holds, the checkpoint is on the disk."""

    finished: bool
    preempted: bool
    saving: bool


class Checkpointer:
    """Within its `with` block, SIGTERM and SIGUSR1 ask for a last save, and end nothing."""

    def __init__(
        self,
        ranks: Group,
        start: Training,
        every_s: float,
        start_saving: Callable[[Training], Future[None]],
    ) -> None:
        self._ranks, self._every_s, self._start_saving = ranks, every_s, start_saving
        self.saved = self._newest = start  # what is on the disk, and what may be on its way
        self._saving: Future[None] | None = None
        self._deadline = time.monotonic() + every_s
        self._handlers = ExitStack()

    def __enter__(self) -> Self:
        self._handlers.enter_context(heeded())
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        with self._handlers, suppress(DivergedError, SaveError):
            if not isinstance(error, StalledError | KeyboardInterrupt):  # it might never end
                self._finish_saving()

    def release_signals(self) -> None:
        """Before the block ends, since no pause will come for a while."""
        self._handlers.close()

    def next_pause(self, in_step: Group | None, at_latest: float = math.inf) -> Pause:
        """`at_latest` is a time of `time.monotonic`."""
        return Pause(in_step, min(self._deadline, at_latest))

    def decide(self, position: Position, finished: bool, due: bool) -> Decision:
        """Collective, in a pause. It saves if any rank wants that, or once all have finished."""
        due = due or time.monotonic() >= self._deadline
        finishes, warnings, dues = zip(
            *self._ranks.allgather([finished, warning.anywhere, due]), strict=True
        )
        warning.anywhere |= any(warnings)
        is_last = all(finishes) or any(warnings)
        if saving := is_last or any(dues):
            self._save(position, wait=is_last)
        return Decision(all(finishes), any(warnings), saving)

    def _save(self, position: Position, wait: bool) -> None:
        """One failure in the background is only reported. Then the next save must succeed."""
        try:
            self._finish_saving()
        except SaveError:
            wait = True
        self._newest = replace(self._newest, samples=position.done, beyond=position.beyond)
        self._saving = self._start_saving(self._newest)
        if wait:
            self._finish_saving()
        elif self._ranks.rank == 0:
            self._saving.add_done_callback(_report_failure)
        self._deadline = time.monotonic() + self._every_s

    def _finish_saving(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()
            self.saved = self._newest


def _report_failure(saving: Future[None]) -> None:
    if isinstance(error := saving.exception(), SaveError):
        with suppress(OSError):  # the log may be on the same disk
            print(f"Warning: {error} Training goes on to the next save.", file=sys.stderr)


@contextmanager
def claim(ranks: Group, folder: Path) -> Iterator[str]:
    """Collective. Makes the folder and keeps other jobs out of it. It gives the lock's token.

    Only the first rank may look for the folder before this: NFS remembers what it did not find.
    """

    def take() -> str:
        token = stack.enter_context(lock.held(folder))
        refuse_lost_manifest(folder)
        return token

    def try_writing() -> None:
        """Now, and not at the first save."""
        for parent in reversed(folder.absolute().parents):
            with suppress(OSError):  # opening a folder makes NFS forget what it lacked
                os.scandir(parent).close()
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(
                f"rank {ranks.rank} cannot write in {folder}: {error.strerror}. Give "
                "--checkpoint a folder that every rank can write in."
            ) from error

    with ExitStack() as stack:
        token = ranks.broadcast(ranks.on_first(take) or "")
        ranks.together(try_writing)
        yield token
