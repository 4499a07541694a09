"""The progress of a conversion, on standard error."""

import sys
import time

_BAR_WIDTH = 20
_INTERVAL_S = 2.0


class Bar:
    """A line now and then, and none for a small file. Under mpirun, output cannot be redrawn."""

    def __init__(self) -> None:
        self._started = self._shown = time.monotonic()
        self._last = ("", "")

    def __call__(self, doing: str, done: float) -> None:
        now, state = time.monotonic(), (doing, f"{done:.0%}")
        if now - self._shown >= _INTERVAL_S and state != self._last:
            self._shown, self._last = now, state
            bar = ("#" * round(done * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
            line = f"[{bar}] {now - self._started:4.0f} s  {doing}: {done:.0%}"
            print(line, file=sys.stderr, flush=True)
