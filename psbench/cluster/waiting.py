"""The one way to wait, and finding out which rank has stopped answering.

MPI's blocking calls spin. That is fastest for a rank with a core of its own, but on a shared
core it takes time from the very rank that is awaited.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from psbench.cluster.launch import MPI
from psbench.errors import PsbenchError

_CALL, _HERE = 1, 2
_LISTEN_EVERY_S = 0.1
_PATIENCE_S = 3.0
Found = TypeVar("Found")

_TESTS_BETWEEN_NAPS = 8  # each test also moves a piece of a long message
# A nap is this share of the time waited so far, up to so many seconds. Idle ranks back off fast:
# each time one wakes, it stalls the BLAS threads of those that are being timed.
_NAP, _IDLE_NAP = (1 / 8, 0.0005), (1 / 2, 0.05)


class RollCall:
    """Ranks answer whenever they wait, and at each pull, so only one that is stuck stays silent."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm.Dup()
        self._next_listen = 0.0

    def answer(self) -> None:
        if (now := time.perf_counter()) >= self._next_listen:
            self._next_listen = now + _LISTEN_EVERY_S
            for caller in self._senders(_CALL):
                self._comm.Isend(b"", caller, _HERE).Free()

    def silent_ranks(self) -> list[int]:
        silent = set(range(self._comm.size)) - {self._comm.rank}
        for rank in silent:
            self._comm.Isend(b"", rank, _CALL).Free()
        deadline = time.perf_counter() + _PATIENCE_S
        while silent and time.perf_counter() < deadline:
            self.answer()
            silent -= set(self._senders(_HERE))
            time.sleep(0.005)
        return sorted(silent)

    def _senders(self, tag: int) -> list[int]:
        senders, status = [], MPI.Status()
        while message := self._comm.Improbe(tag=tag, status=status):  # two threads may listen
            message.Recv(bytearray())
            senders.append(status.source)
        return senders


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
