"""When workers leave their loop to save: after so much time, or on a scheduler's warning."""

import math
import time

import numpy as np

from psbench.cluster.group import Group
from psbench.cluster.launch import MPI
from psbench.cluster.preemption import warning
from psbench.config import LONG_SECONDS, quantity
from psbench.errors import InputError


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


class Pause:
    """One worker's part in finding the next moment to stop. It makes nobody wait.

    Workers `in_step` must stop after the same step. So after each step they cast a vote, which
    is counted after the next. Other workers stop one by one, each by its own clock.
    """

    def __init__(self, in_step: Group | None, after_s: float) -> None:
        self._group = in_step.for_votes if in_step and in_step.size > 1 else None
        self._deadline = time.monotonic() + after_s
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
