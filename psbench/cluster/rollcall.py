"""Knowing which ranks are still there, so that nobody waits for ever and a stall names its cause.

A rank answers a roll call whenever it waits, and at each pull, so only one that is stuck stays
silent. A thread of each rank also sends a beat to the next rank. That finds a frozen process
whatever the others are doing, and watches over blocking calls, which cannot give up by themselves.
"""

from __future__ import annotations

import atexit
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from psbench import events
from psbench.cluster.ending import fail, notices_of
from psbench.cluster.launch import MPI
from psbench.cluster.preemption import warning
from psbench.errors import PsbenchError, StalledError

_CALL, _HERE, _BEAT, _LAST_BEAT, _WARNING, _GOODBYE = range(1, 7)
_LISTEN_EVERY_S, _BEAT_S, _ALIVE_EVERY_S = 0.1, 0.5, 2.0
_PATIENCE_S = 3.0


class RollCall:
    def __init__(self, comm: MPI.Intracomm, timeout_s: float) -> None:
        """Collective."""
        self._comm, self._notices, self._timeout_s = comm.Dup(), notices_of(comm), timeout_s
        self._others = set(range(comm.size)) - {comm.rank}
        self._next, self._previous = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        self.ended: dict[int, float] = {}  # ranks whose program has ended, and since when
        self._callers, self._here = set[int](), set[int]()
        self._blocked: dict[int, tuple[str, float]] = {}  # by thread: in what, and since when
        self._next_listen = self._next_alive = 0.0
        self._missed_beats = 0
        self._warned = self._said_goodbye = self._heard_last_beat = False
        self._lock, self._stopped = threading.RLock(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        _all().append(self)
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._watcher.start()

    def answer(self) -> None:
        if (now := time.perf_counter()) >= self._next_listen:
            self._next_listen = now + _LISTEN_EVERY_S
            self._listen(answering=True)

    @contextmanager
    def blocking(self, what: str) -> Iterator[None]:
        """Around a blocking call of MPI, which waits for `what`."""
        self._blocked[thread := threading.get_ident()] = what, time.perf_counter()
        try:
            yield
        finally:
            del self._blocked[thread]

    def require_no_leaver(self, what: str, since: float) -> None:
        """A rank may end a moment before the others have finished their last collective."""
        for rank, ended in self.ended.copy().items():
            if time.perf_counter() - max(since, ended) > _PATIENCE_S:
                raise PsbenchError(
                    f"rank {rank} ended its program while others waited for {what}. Every rank "
                    "must make the same calls of psbench: look for an early exit or return."
                )

    def silent_ranks(self) -> list[int]:
        self._here = set()
        for rank in self._others:
            self._send(rank, _CALL)
        deadline = time.perf_counter() + _PATIENCE_S
        while self._others - self._here and time.perf_counter() < deadline:
            self._listen(answering=True)
            time.sleep(0.005)
        return sorted(self._others - self._here)

    def _send(self, rank: int, tag: int) -> None:
        # MPI complains at its end of messages that nobody took.
        if not self._said_goodbye or tag in (_BEAT, _LAST_BEAT):
            self._comm.Isend(b"", rank, tag).Free()

    def _listen(self, answering: bool) -> None:
        with self._lock:
            status = MPI.Status()
            while message := self._comm.Improbe(status=status):
                message.Recv(bytearray())
                self._heard(status.source, status.tag)
            while answering and self._callers:
                self._send(self._callers.pop(), _HERE)
            if warning.here and not self._warned:
                self._warned = True
                for rank in self._others:
                    self._send(rank, _WARNING)
            if self._comm.rank == 0 and time.perf_counter() > self._next_alive:
                self._next_alive = time.perf_counter() + _ALIVE_EVERY_S
                events.tell(events.ALIVE)

    def _heard(self, rank: int, tag: int) -> None:
        if tag == _CALL:
            self._callers.add(rank)
        elif tag == _HERE:
            self._here.add(rank)
        elif tag == _WARNING:
            warning.anywhere = True
        elif tag == _GOODBYE:
            self.ended[rank] = time.perf_counter()
        else:
            self._missed_beats, self._heard_last_beat = 0, tag == _LAST_BEAT

    def _watch(self) -> None:
        while not self._stopped.wait(_BEAT_S):
            self._listen(answering=bool(self._blocked))
            try:
                if self._others:
                    self._beat()
                    self._check_blocked()
            except PsbenchError as error:
                fail(self._notices, error, str(error), error.exit_code)

    def _beat(self) -> None:
        """It counts beats and not time, since a scheduler may suspend the whole job."""
        self._send(self._next, _BEAT)
        self._missed_beats += not self._heard_last_beat
        if (silent_s := self._missed_beats * _BEAT_S) > self._timeout_s + 2 * _PATIENCE_S:
            raise stall(silent_s, "a sign of life", [self._previous])

    def _check_blocked(self) -> None:
        for thread, (what, since) in self._blocked.copy().items():
            self.require_no_leaver(what, since)
            if (waited_s := time.perf_counter() - since) > self._timeout_s:
                silent = self.silent_ranks()
                if self._blocked.get(thread) == (what, since):
                    raise stall(waited_s, what, silent)

    def say_goodbye(self) -> None:
        with self._lock:
            for rank in self._others:
                self._send(rank, _GOODBYE)
            self._said_goodbye = True

    def stop(self, deadline: float) -> None:
        """Once all ranks have ended. MPI's own end would spin, and could not be watched."""
        self._await(lambda: len(self.ended) == len(self._others), deadline)
        self._stopped.set()
        if self._watcher.is_alive():
            self._watcher.join()
        if self._others:
            self._send(self._next, _LAST_BEAT)
            self._await(lambda: self._heard_last_beat, time.perf_counter() + _PATIENCE_S)

    def _await(self, ready: Callable[[], bool], deadline: float) -> None:
        started = time.perf_counter()
        while not ready() and (now := time.perf_counter()) < deadline:
            time.sleep(min((now - started) / 8, _LISTEN_EVERY_S / 2))
            self._listen(answering=False)


def stall(waited_s: float, what: str, silent: list[int]) -> StalledError:
    who = (
        f"rank {', '.join(map(str, silent))} stopped answering" if silent else "every rank answers"
    )
    return StalledError(
        f"waited {waited_s:.0f} s for {what}, and {who}. If that is only slow, raise --timeout."
    )


@cache
def _all() -> list[RollCall]:
    """This process's. They stop when it ends, or as soon as the program finalises MPI."""
    roll_calls, process = list[RollCall](), os.getpid()

    def stop(*_: object) -> None:
        if os.getpid() != process:
            return
        # `python -m mpi4py` aborts the job after a failure, but only once this has returned.
        deadline = time.perf_counter() + (_PATIENCE_S if "mpi4py.run" in sys.modules else math.inf)
        for roll_call in roll_calls:
            roll_call.say_goodbye()
        while roll_calls:
            roll_calls.pop().stop(deadline)

    atexit.register(stop)
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=stop), True)
    return roll_calls
