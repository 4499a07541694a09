"""How workers meet between two steps, and what they can then have all ranks do."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from psbench.errors import InputError
from psbench.library.member import Member
from psbench.runtime.state import State
from psbench.runtime.trees import decoded, encoded
from psbench.strategies.base import Strategy
from psbench_kernels import Array

PAUSE, LAST_PAUSE = "paused to save", "ran out of batches"


class Attendee(Member):
    """A worker's side of the commands that `Member` obeys."""

    index: int  # of this worker, from 0
    workers: int
    _open = False

    def _refresh(self, train: bool = True) -> None:
        """Pull the dense weights, and hand them to the framework."""
        raise NotImplementedError

    def _command(self, command: str, argument: object = "") -> None:
        assert self._job.team.members is not None
        self._running.pause()
        self._job.team.members.broadcast((command, argument))

    @property
    def _pushes(self) -> int:
        return self._running.meter.tally.pushes_sent

    @property
    def _running(self) -> Strategy:
        if not self._open:
            raise InputError("this training is closed. Do that before close().")
        assert self._session.strategy is not None
        return self._session.strategy

    def _meet(self, call: str) -> bool:
        return self._meet_for(call if call in (PAUSE, LAST_PAUSE) else f"called {call}()")

    def _meet_for(self, deed: str) -> bool:
        """False for a pause while others do something else, which this worker has yet to reach."""
        while True:
            self._running.flush()
            deeds = self._running.workers.allgather(deed)
            if set(deeds) <= {PAUSE, LAST_PAUSE}:
                return True
            if PAUSE not in deeds:
                break
            if deed == PAUSE:
                return False
        if other := next((i for i, theirs in enumerate(deeds) if theirs != deeds[0]), 0):
            raise InputError(
                f"worker 0 {deeds[0]} where worker {other} {deeds[other]}. Every worker must do "
                "these things, in the same order."
            )
        return True

    def _get(self, call: str | None) -> State:
        """All but the sparse rows. Without a `call`, the workers have just met."""
        if call:
            self._meet(call)
        self._command("get")
        state = self._from_first(self._state.get())
        self._refresh()
        return state

    def _rows(self, names: Collection[str]) -> Iterator[tuple[str, Array, Array]]:
        """After a meeting: these embeddings' ids and whole rows, a few at a time."""
        self._command("rows", list(names))
        yield from self._state.rows(list(names))
        self._refresh()

    def _whole_rows(self, names: Collection[str]) -> dict[str, tuple[Array, Array]]:
        """As `_rows`, but whole and by rising key."""
        tables = self._state.sparse
        blank = {n: np.empty((0, tables[n].row_width), tables[n].dtype) for n in names}
        chunks = {name: [(np.empty(0, np.uint64), blank[name])] for name in names}
        for name, keys, rows in self._rows(names):
            chunks[name].append((keys, rows))
        whole = {}
        for name, parts in chunks.items():
            keys, rows = map(np.concatenate, zip(*parts, strict=True))
            order = np.argsort(keys)
            whole[name] = keys[order], rows[order]
        return whole

    def _put(self, states: Iterable[State]) -> None:
        """After a meeting: replace parts of the state with the first worker's.

        All workers have as many parts.
        """
        for state in states:
            self._command("put")
            self._state.put(state if self.index == 0 else {})
        self._refresh()

    def _from_first(self, tree: Any) -> Any:
        workers = self._running.workers
        content = workers.together(lambda: encoded(tree) if self.index == 0 else b"")
        return decoded(workers.broadcast_bytes(content))
