"""Where all workers of a user's program meet, with every push applied."""

from typing import Any

from psbench.errors import InputError
from psbench.library.rank import Rank
from psbench.runtime.placement import Placement
from psbench.runtime.trees import tree_of
from psbench.strategies.base import Strategy

# Why a worker is at a barrier, if not for a call of the user's.
PAUSE, LAST_PAUSE = "paused to save", "left the loop over its batches"
FIRST_BATCH, LAST_BATCH = "trained on its first batch", "ended its share of the batches"
# From these it goes on alone, if others are at a later one or at a call.
_YIELDING = PAUSE, FIRST_BATCH, LAST_BATCH


class Barriers(Rank):
    index: int  # of this worker, from 0
    workers: int
    _placement: Placement
    _thread: int  # that runs the user's program
    _open = _validating = False

    @property
    def _running(self) -> Strategy:
        self._require_open()
        assert self._session.strategy is not None
        return self._session.strategy

    def _require_open(self) -> None:
        if not self._open:
            raise InputError("this training is closed. Do that before close().")

    def _refresh(self, train: bool = True) -> None:
        """Pull the dense weights, and hand them to the framework."""
        raise NotImplementedError

    def _flush(self) -> None:
        self._running.flush()

    def _after_flush(self, by_user: bool) -> None:
        """All workers have flushed, and some `by_user`: for a call in the program."""

    def _barrier(self, call: str) -> bool:
        """Wait until every push is applied, and all workers are here for the same call."""
        return self._barrier_for(call if call in (*_YIELDING, LAST_PAUSE) else f"called {call}()")

    def _barrier_for(self, reason: str) -> bool:
        """False if the others do something else, which this worker has yet to reach."""
        while True:
            self._flush()
            reasons = self._running.workers.allgather(reason)
            self._after_flush(not set(reasons) <= {*_YIELDING, LAST_PAUSE})
            if len(set(reasons)) == 1 or set(reasons) == {PAUSE, LAST_PAUSE}:
                return True
            if not (earliest := next((own for own in _YIELDING if own in reasons), None)):
                break
            if reason == earliest:
                return False
        other = next(index for index, theirs in enumerate(reasons) if theirs != reasons[0])
        uneven = (
            ""
            if self._placement.kind.synchronous
            else (
                " If it goes by steps, of which faster workers make more, give share() evenly=True."
            )
        )
        raise InputError(
            f"worker 0 {reasons[0]} where worker {other} {reasons[other]}. Every worker must do "
            f"these things, in the same order.{uneven}"
        )

    def _from_first(self, tree: Any) -> Any:
        return tree_of(self._running.workers, 0, lambda: tree)
