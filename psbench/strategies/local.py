"""Pulls from tables that a worker can read directly."""

from collections.abc import Callable

from psbench.strategies.base import Job, Pull
from psbench.tables.backend import Task
from psbench.tables.spec import Params
from psbench.tables.store import Store


class LocalPulls:
    """While a step computes, a spare thread finds the rows of the next.

    Their weights are read only when they are awaited, so results are the same without it.
    """

    def __init__(self, job: Job, store: Store) -> None:
        self._store = store
        self.lookahead = 2 if job.team.threads > 1 and job.backend.on_host else 1
        self._waiting: list[Pull] = []
        self._located: dict[Pull, Callable[[], Params]] = {}
        self._locating: Task | None = None

    def start(self, pull: Pull) -> None:
        if self.lookahead > 1 and pull.train:
            self._waiting.append(pull)

    def finish(self, pull: Pull) -> Params:
        self._join()
        self._waiting = [other for other in self._waiting if other.open and other is not pull]
        read = self._located.pop(pull, None) or self._store.locate(pull.keys, pull.train, pull.id)
        params = read()
        if self._waiting:
            self._start_locating(self._waiting.pop(0))
        return params

    def forget(self) -> None:
        """Before the tables may be renumbered."""
        self._join()
        self._located.clear()

    def _start_locating(self, pull: Pull) -> None:
        own_id = pull.id

        def locate() -> None:
            self._located[pull] = self._store.locate(pull.keys, True, own_id)

        self._locating = self._store.backend.aside(locate)

    def _join(self) -> None:
        locating, self._locating = self._locating, None
        if locating:
            locating()
