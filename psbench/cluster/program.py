"""The ranks of a user's program, which may hold several trainings, in turn or at once.

A server leaves the program at its first wrapper: it serves inside that call, and then exits. The
ranks that are still in the program therefore invite it to each later training by a message.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Collection, Iterable
from functools import cache
from itertools import count
from typing import Any

import numpy as np

from psbench.cluster.ending import end_all_ranks_when_uncaught
from psbench.cluster.launch import MPI, start_mpi
from psbench.cluster.topology import Cluster, starting
from psbench.errors import InputError

# An invitation is for a rank that is inside an open wrapper, or for one that has left its last.
BESIDE, AFTER = 1, 2
_LONGEST_NAP_S = 0.05


class Program:
    """Trainings that are open at once have a channel each, so that their messages cannot mix."""

    def __init__(self, comm: MPI.Intracomm, timeout_s: float) -> None:
        self._comm, self._invitations = comm, comm.Dup()
        self._clusters = {(timeout_s, 0): Cluster.of(comm, timeout_s)}
        self._first = self._clusters[timeout_s, 0]
        self.rank, self.threads = comm.rank, self._first.everyone.allows_threads
        self._open: dict[int, set[int]] = {}  # by channel, the ranks that are no workers
        self._away = set[int]()  # and those of the latest training

    @classmethod
    def of(cls, comm: object, timeout_s: float) -> Program:
        """Collective the first time. The communicator keeps it, as MPI has only so many."""
        if _key.cache_info().currsize:
            program = _checked(comm).Get_attr(_key())
            if isinstance(program, Program):
                return program
        with starting(timeout_s):
            own = _checked(comm)
            own.Set_attr(_key(), program := cls(own, timeout_s))
            end_all_ranks_when_uncaught(own)
        return program

    def cluster(self, timeout_s: float, channel: int) -> Cluster:
        """Collective."""
        if (timeout_s, channel) not in self._clusters:
            with self._first.everyone.waiter.roll_call.blocking("the other ranks to wrap"):
                self._clusters[timeout_s, channel] = Cluster.of(self._comm, timeout_s)
        return self._clusters[timeout_s, channel]

    def free_channel(self) -> int:
        return next(channel for channel in count() if channel not in self._open)

    def opened(self, channel: int, workers: Collection[int]) -> None:
        self._open[channel] = self._away = set(range(self._comm.size)) - set(workers)

    def closed(self, channel: int) -> None:
        del self._open[channel]

    @property
    def is_away(self) -> bool:
        return self.rank in self._away

    @property
    def is_over(self) -> bool:
        """Whether the program has ended on some rank, so that no training can follow."""
        if MPI.Is_finalized():
            return True
        roll_call = self._first.everyone.waiter.roll_call
        roll_call.answer()
        return bool(roll_call.ended)

    def invite(self, invitation: Any) -> None:
        """On the ranks that are in the program, among them any that has come back by itself."""
        busy = set[int]().union(*self._open.values())
        if busy and not self.threads:
            raise InputError(
                "a second wrapper beside one with servers needs an MPI that allows threads. Give "
                "one wrapper a list of optimizers, or close the first."
            )
        if self.is_away:
            self._first.everyone.waiter.until(lambda: self._received([AFTER]), "the workers")
        else:
            self.send(json.dumps(invitation, default=_plain).encode(), self._away)

    def send(self, content: bytes, ranks: Iterable[int]) -> None:
        """From the first rank that has not been away."""
        if self.rank == min(set(range(self._comm.size)) - self._away):
            for rank in ranks:
                tag = BESIDE if any(rank in own for own in self._open.values()) else AFTER
                request = self._invitations.Isend(content, rank, tag)
                self._first.everyone.waiter.until(request.Test, f"rank {rank} to be free")

    def message(self, tags: Collection[int], until: Callable[[], bool]) -> bytes | None:
        """The next one that comes in time."""
        started = time.monotonic()
        while not (content := self._received(tags)) and not until():
            time.sleep(min((time.monotonic() - started) / 4, _LONGEST_NAP_S))
        return content

    def _received(self, tags: Collection[int]) -> bytes | None:
        status = MPI.Status()
        for tag in tags:
            if message := self._invitations.Improbe(tag=tag, status=status):
                message.Recv(content := bytearray(status.count))
                return bytes(content)
        return None


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else str(value)


def _checked(comm: object) -> MPI.Intracomm:
    world = start_mpi()
    comm = world if comm is None else comm
    if not isinstance(comm, MPI.Intracomm):
        raise InputError(f"comm must be an mpi4py communicator, not a {type(comm).__name__}.")
    return comm


@cache
def _key() -> int:
    return MPI.Comm.Create_keyval()
