"""Keeping messages moving while a rank computes. MPI itself moves them only inside its calls."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

_NAP_S = 0.001  # each test takes the interpreter from the rank for a moment


class Progress:
    """A thread that tests some requests now and then, until they are done."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._done: Callable[[], bool] | None = None
        self._alarms: SimpleQueue[bool] = SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def watch(self, done: Callable[[], bool]) -> None:
        self._done = done
        self._alarms.put(True)

    def rest(self) -> None:
        """Only one thread may test a request. After this, that can be the caller."""
        with self._lock:
            self._done = None

    def close(self) -> None:
        self.rest()
        self._alarms.put(False)

    def _run(self) -> None:
        while self._alarms.get():
            while self._pending():
                time.sleep(_NAP_S)

    def _pending(self) -> bool:
        with self._lock:
            return self._done is not None and not self._done()
