"""Some ranks, the small things that they agree on off the hot path, and the one way to wait.

MPI's blocking calls spin. That is fastest for a rank with a core of its own, but on a shared
core it takes time from the very rank that is awaited.
"""

from __future__ import annotations

import io
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from psbench import machine
from psbench.cluster.launch import MPI
from psbench.cluster.rollcall import RollCall, stall
from psbench.errors import InputError, PsbenchError
from psbench_kernels import Array

Found = TypeVar("Found")

_TESTS_BETWEEN_NAPS = 8  # each test also moves a piece of a long message
# A nap is this share of the time waited so far, up to so many seconds. Idle ranks back off fast:
# each time one wakes, it stalls the threads of those that are being timed.
_NAP, _IDLE_NAP = (1 / 8, 0.0005), (1 / 2, 0.05)
Value = TypeVar("Value")

PIECE_BYTES = 2**30  # Open MPI refuses counts from 2**31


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
            if self.roll_call.ended:
                self.roll_call.require_no_leaver(what, started)
            now = time.perf_counter()
            if now > deadline:
                silent = self.roll_call.silent_ranks()
                if found := ready():
                    return found
                if silent or not self.idle:
                    raise stall(now - started, what, silent)
                deadline = now + self.timeout_s
            if not self.spin:
                share, longest_s = _IDLE_NAP if self.idle else _NAP
                time.sleep(min((now - started) * share, longest_s))


class Group:
    """Every method is collective. Values travel as JSON or as plain arrays, never pickled.

    Beside `comm` and `waiter`, it has all that a simulated cluster must do in another way.
    """

    def __init__(self, comm: MPI.Intracomm, waiter: Waiter) -> None:
        self.comm, self.waiter = comm, waiter
        self.rank, self.size = comm.rank, comm.size
        self._copies: dict[str, Group] = {}

    @property
    def request_class(self) -> type[MPI.Request]:
        return MPI.Request

    @property
    def allows_threads(self) -> bool:
        return MPI.Query_thread() == MPI.THREAD_MULTIPLE

    @property
    def aside(self) -> Group:
        """The same ranks, for a second thread that may wait long, and must not spin."""
        return self._copy("aside", replace(self.waiter, spin=False, idle=True))

    @property
    def for_votes(self) -> Group:
        """The same ranks, for collectives that are in no fixed order with this group's."""
        return self._copy("votes", self.waiter)

    def helper(self) -> Executor:
        """A second thread of this rank, which may use MPI if that `allows_threads`."""
        return ThreadPoolExecutor(1)

    def shared_memory(self, size_bytes: int) -> tuple[Array, Callable[[], None]]:
        """Bytes that all its ranks see while they keep them, and what to call once done.

        They are a file's. A network driver may pin all of an MPI window, though little is used.
        """
        path = Path(self.broadcast("" if self.rank else machine.new_shared_file(size_bytes)))
        try:
            shared = np.memmap(path, np.uint8, "r+")
            self.barrier()
        finally:
            path.unlink(missing_ok=True)
        return machine.aligned_alias(np.asarray(shared)), lambda: None

    def separate_generators(self) -> None:
        """Give each rank its own global random generators. A process has them already."""

    def subgroup(self, ranks: Sequence[int], waiter: Waiter) -> Group | None:
        """The group of these ranks, in this order, or None on a rank outside them.

        Ranks may name different subgroups, as long as those are disjoint.
        """
        inside = self.rank in ranks
        place = (ranks[0], ranks.index(self.rank)) if inside else (self.size, 0)
        self.barrier()  # the patient way to wait for a late rank
        with self.waiter.roll_call.blocking("the other ranks to form a group"):
            comm = self.comm.Split(*place)
        if inside:
            return type(self)(cast("MPI.Intracomm", comm), waiter)
        comm.Free()
        return None

    def barrier(self) -> None:
        self._wait(self.comm.Ibarrier())

    def allgather(self, value: Any) -> list[Any]:
        payload = json.dumps(value).encode()
        sizes = self._sizes(len(payload))
        received = np.empty(sizes.sum(), np.uint8)
        self._wait(self.comm.Iallgatherv(payload, (received, sizes)))
        return [json.loads(part.tobytes()) for part in np.split(received, sizes.cumsum()[:-1])]

    def broadcast(self, value: Value) -> Value:
        """The first rank's value."""
        return self.allgather(value if self.rank == 0 else None)[0]

    def first_true(self, value: Any) -> Any:
        """The value of the lowest rank that has a true one, such as a problem; or else None."""
        return next(filter(None, self.allgather(value)), None)

    def broadcast_bytes(self, payload: bytes) -> bytes:
        """The first rank's."""
        received = self.broadcast_array(np.frombuffer(payload, np.uint8), 0)
        return payload if self.rank == 0 else np.asarray(received).tobytes()

    def broadcast_array(self, array: Array | None, root: int) -> Array | None:
        """That rank's contiguous host array, if it has one."""
        facts = self.allgather(None if array is None else [array.shape, array.dtype.name])[root]
        if facts is None:
            return None
        array = array if array is not None and self.rank == root else np.empty(*facts)
        content = array.reshape(-1).view(np.uint8)
        for start in range(0, len(content), PIECE_BYTES):
            self._wait(self.comm.Ibcast(content[start : start + PIECE_BYTES], root))
        return array

    def gather(self, array: Array) -> list[Array]:
        """Every rank's host array on the first rank; nothing on the others."""
        stream = io.BytesIO()
        np.save(stream, array, allow_pickle=False)
        payload, first = stream.getbuffer(), self.rank == 0
        sizes, most = self._sizes(len(payload)), PIECE_BYTES // self.size
        streams = [io.BytesIO() for _ in range(self.size if first else 0)]
        for start in range(0, sizes.max(), most):
            counts = np.clip(sizes - start, 0, most)
            received = np.empty(counts.sum() if first else 0, np.uint8)
            own = payload[start : start + most]
            self._wait(self.comm.Igatherv(own, (received, counts) if first else None))
            for theirs, part in zip(streams, np.split(received, counts.cumsum()), strict=False):
                theirs.write(part.data)
        for theirs in streams:
            theirs.seek(0)
        return [np.load(theirs, allow_pickle=False) for theirs in streams]

    def agree(self, action: Callable[[], Value], failure: type[PsbenchError]) -> Value:
        """Run `action` on each rank. Such a failure on any of them is raised on all."""
        problem = None
        try:
            value = action()
        except failure as error:
            problem = str(error)
        if problem := self.first_true(problem):
            raise failure(problem)
        return value

    def together(self, action: Callable[[], Value]) -> Value:
        """Run `action` on each rank. Bad input on any of them is raised on all.

        It may take any time: a rank that reads a large file cannot answer a roll call.
        """
        patient = type(self)(self.comm, replace(self.waiter, timeout_s=math.inf))
        return patient.agree(action, InputError)

    def on_first(self, action: Callable[[], Value]) -> Value | None:
        """As `together`, but only the first rank runs it, while the others wait."""
        return self.together(lambda: None if self.rank else action())

    def require_same(self, facts: Mapping[str, object]) -> None:
        """Raises on all ranks unless all have the same facts, in the same order."""
        first, *others = self.allgather({k: str(v) for k, v in facts.items()})
        for rank, theirs in enumerate(others, start=1):
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    raise InputError(
                        f"{name} is {first.get(name, 'absent')} on rank 0, but "
                        f"{theirs.get(name, 'absent')} on rank {rank}. Make it the same on all."
                    )
            for ours, other in zip(first, theirs, strict=True):
                if ours != other:
                    raise InputError(
                        f"rank 0 has {ours} where rank {rank} has {other}. Give all the same order."
                    )

    def _copy(self, name: str, waiter: Waiter) -> Group:
        """Made once. In Python 3.11, cached_property would block other groups' threads."""
        if name not in self._copies:
            self._copies[name] = type(self)(self._duplicate(), waiter)
        return self._copies[name]

    def _duplicate(self) -> MPI.Intracomm:
        comm, request = self.comm.Idup()
        self._wait(request)
        return comm

    def _sizes(self, own: int) -> Array:
        sizes, mine = np.empty(self.size, np.int64), np.array([own], np.int64)
        self._wait(self.comm.Iallgather(mine, sizes))
        return sizes

    def _wait(self, request: MPI.Request) -> None:
        self.waiter.until(request.Test, "the other ranks to meet")
