"""Some ranks, and the small things they agree on off the hot path."""

from __future__ import annotations

import io
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from psbench.cluster.launch import MPI
from psbench.cluster.waiting import Waiter
from psbench.errors import InputError, PsbenchError
from psbench_kernels import Array

Value = TypeVar("Value")

PIECE_BYTES = 2**30  # Open MPI refuses counts from 2**31


class Group:
    """Every method is collective. Values travel as JSON or as plain arrays, never pickled."""

    def __init__(self, comm: MPI.Intracomm, waiter: Waiter) -> None:
        self.comm, self.waiter = comm, waiter
        self.rank, self.size = comm.rank, comm.size

    def subgroup(self, ranks: Sequence[int], waiter: Waiter) -> Group | None:
        """The group of these ranks, in this order, or None on a rank outside them.

        Ranks may name different subgroups, as long as those are disjoint.
        """
        inside = self.rank in ranks
        comm = self.comm.Split(
            *((ranks[0], ranks.index(self.rank)) if inside else (MPI.UNDEFINED, 0))
        )
        return Group(MPI.Intracomm(comm), waiter) if inside else None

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

    def broadcast_bytes(self, payload: bytes) -> bytes:
        """The first rank's."""
        size = self.broadcast(len(payload))
        received = payload if self.rank == 0 else bytearray(size)
        for start in range(0, size, PIECE_BYTES):
            self._wait(self.comm.Ibcast(memoryview(received)[start : start + PIECE_BYTES]))
        return bytes(received)

    def gather(self, array: Array) -> list[Array]:
        """Every rank's host array on the first rank; nothing on the others."""
        stream = io.BytesIO()
        np.save(stream, array, allow_pickle=False)
        payload = stream.getbuffer()
        sizes = self._sizes(len(payload))
        received = np.empty(sizes.sum() if self.rank == 0 else 0, np.uint8)
        self._wait(self.comm.Igatherv(payload, (received, sizes) if self.rank == 0 else None))
        parts = np.split(received, sizes.cumsum()[:-1]) if self.rank == 0 else []
        return [np.load(io.BytesIO(part.data), allow_pickle=False) for part in parts]

    def agree(self, action: Callable[[], Value], failure: type[PsbenchError]) -> Value:
        """Run `action` on each rank. Such a failure on any of them is raised on all."""
        try:
            value = action()
        except failure as error:
            problems = self.allgather(str(error))
        else:
            problems = self.allgather(None)
        if any(problems):
            raise failure(next(filter(None, problems)))
        return value

    def together(self, action: Callable[[], Value]) -> Value:
        """Run `action` on each rank. Bad input on any of them is raised on all.

        It may take any time: a rank that reads a large file cannot answer a roll call.
        """
        return Group(self.comm, replace(self.waiter, timeout_s=math.inf)).agree(action, InputError)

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

    def _sizes(self, own: int) -> Array:
        sizes, mine = np.empty(self.size, np.int64), np.array([own], np.int64)
        self._wait(self.comm.Iallgather(mine, sizes))
        return sizes

    def _wait(self, request: MPI.Request) -> None:
        self.waiter.until(request.Test, "the other ranks to meet")
