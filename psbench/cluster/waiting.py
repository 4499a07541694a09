"""The one way to wait.

MPI's blocking calls spin. That is fastest for a rank with a core of its own, but on a shared
core it takes time from the very rank that is awaited.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from psbench.errors import PsbenchError

Found = TypeVar("Found")

_TESTS_BETWEEN_NAPS = 8  # each test also moves a piece of a long message
_NAP_SHARE = 1 / 8  # of the time waited so far, so that naps add little to any wait


@dataclass(frozen=True, kw_only=True)
class Waiter:
    spin: bool
    timeout_s: float
    longest_nap_s: float = 0.0005

    def until(self, ready: Callable[[], Found | None], what: str | Callable[[], str]) -> Found:
        """The first true result of `ready`. `what` names the awaited thing, should it stall."""
        started = time.perf_counter()
        while True:
            for _ in range(_TESTS_BETWEEN_NAPS):
                if found := ready():
                    return found
            waited_s = time.perf_counter() - started
            if waited_s > self.timeout_s:
                raise PsbenchError(
                    f"waited {waited_s:.0f} s for {what() if callable(what) else what}. If that "
                    "is only slow, raise --timeout."
                )
            if not self.spin:
                time.sleep(min(waited_s * _NAP_SHARE, self.longest_nap_s))


# For ranks that have no part in what is going on, however long that takes.
IDLE = Waiter(spin=False, timeout_s=float("inf"), longest_nap_s=0.02)
