"""The one way to wait.

MPI's blocking calls spin. That is fastest for a rank with a core of its own, but on a shared
core it takes time from the very rank that is awaited.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from psbench.cluster.rollcall import RollCall
from psbench.errors import PsbenchError

Found = TypeVar("Found")

_TESTS_BETWEEN_NAPS = 8  # each test also moves a piece of a long message
# A nap is this share of the time waited so far, up to so many seconds. Idle ranks back off fast:
# each time one wakes, it stalls the BLAS threads of those that are being timed.
_NAP, _IDLE_NAP = (1 / 8, 0.0005), (1 / 2, 0.05)


@dataclass(frozen=True, kw_only=True)
class Waiter:
    roll_call: RollCall
    timeout_s: float
    spin: bool = False
    # Whether the rank has no part in what is going on, and waits for as long as all answer.
    idle: bool = False

    def until(self, ready: Callable[[], Found | None], what: str) -> Found:
        """The first true result of `ready`. `what` names the awaited thing, should it stall."""
        started = time.perf_counter()
        deadline = started + self.timeout_s
        while True:
            for _ in range(_TESTS_BETWEEN_NAPS):
                if found := ready():
                    return found
            self.roll_call.answer()
            now = time.perf_counter()
            if now > deadline:
                silent = self.roll_call.silent_ranks()
                if found := ready():
                    return found
                if silent or not self.idle:
                    raise PsbenchError(_stall(now - started, what, silent))
                deadline = now + self.timeout_s
            if not self.spin:
                share, longest_s = _IDLE_NAP if self.idle else _NAP
                time.sleep(min((now - started) * share, longest_s))


def _stall(waited_s: float, what: str, silent: list[int]) -> str:
    who = (
        f"rank {', '.join(map(str, silent))} stopped answering" if silent else "every rank answers"
    )
    return f"waited {waited_s:.0f} s for {what}, and {who}. If that is only slow, raise --timeout."
