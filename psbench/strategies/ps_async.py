"""Asynchronous parameter servers (Dean et al., NeurIPS 2012), and those with a bound on staleness.

A server applies each push as it arrives, and replies at once. The first server also deals out the
batches, so a slow worker simply gets fewer. A worker may read the weights of a later step while it
computes.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any, ClassVar

from psbench.ps import Kind
from psbench.ps.client import Reply
from psbench.strategies.base import Job, Pull, Stage, Steps, Turn
from psbench.strategies.parameter_server import ParameterServer

# Pulling ahead doubles the staleness. With many workers, that costs more than the time it saves.
_FEW_WORKERS = 4
MOST_AHEAD = 3  # one hides the wait, unless a round trip takes longer than a step


class AsynchronousServer(ParameterServer):
    synchronous = False
    defaults: ClassVar = {
        "pull_ahead": Steps(
            None,
            "Steps that an asynchronous worker computes while a pull travels. Default: 1 for up "
            f"to {_FEW_WORKERS} workers, and else 0.",
            type=int | None,
            least=0,
            most=MOST_AHEAD,
        )
    }

    @classmethod
    def options_for(cls, options: Mapping[str, Any], workers: int) -> Mapping[str, Any]:
        if options.get("pull_ahead") is not None:
            return options
        return {**options, "pull_ahead": int(workers <= _FEW_WORKERS)}

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        steps, bound = self.options["pull_ahead"], self.lead_bound(self.options)
        # A pull from further ahead could never meet the bound.
        self._steps_ahead = steps if bound is None else min(steps, bound)
        self.lookahead, self.ahead = 1 + self._steps_ahead, Stage.READ
        self._coming_turns = self._first_turns()

    def next_turn(self) -> Turn:
        # Each pull fetches a later turn, which therefore costs no message.
        if not self._coming_turns:
            self._coming_turns.append(self.client.request(Kind.PEEK, None, Reply(), 0, True))
        turn = self._coming_turns.popleft()
        if isinstance(turn, Reply):
            turn = self.client.wait(turn).turn + self._steps_ahead * self.workers.size
        return Turn(turn)

    def read(self, pull: Pull) -> None:
        earlier = self._unused(pull)
        if pull.joins and earlier and self.in_flight:
            pull.state = earlier[0].state
            return
        wants_turn = len(self._coming_turns) <= self._steps_ahead
        self.request(pull, len(earlier), wants_turn)
        if wants_turn:
            self._coming_turns.append(pull.state)

    def finish(self, kind: Kind) -> None:
        super().finish(kind)
        self._coming_turns = self._first_turns()

    def _unused(self, pull: Pull) -> list[Pull]:
        """The pulls of the steps that come before this one's, as far as it may be ahead."""
        return [other for other in pull.others() if other.stage is Stage.READ][: self._steps_ahead]

    def _first_turns(self) -> deque[int | Reply]:
        rank, size = self.workers.rank, self.workers.size
        return deque(rank + n * size for n in range(1 + self._steps_ahead))


class BoundedServer(AsynchronousServer):
    """Stale synchronous parallel (Ho et al., NeurIPS 2013): a worker that is too far ahead of the
    slowest waits for its reply."""

    defaults: ClassVar = {
        "staleness": Steps(3, "Steps by which a ps-ssp worker may lead the slowest.", least=0)
    }

    @classmethod
    def lead_bound(cls, options: Mapping[str, Any]) -> int | None:
        return options["staleness"]
