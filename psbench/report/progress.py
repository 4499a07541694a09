"""What the run is doing, on standard error."""

import time

from psbench.report.terminal import console

_BAR_WIDTH = 20


class ProgressLines:
    """A line for each step. Under mpirun output is a pipe, where redrawing would be noise."""

    def __init__(self) -> None:
        self._console, self._started = console(stderr=True), time.monotonic()

    def __call__(self, doing: str, done: float) -> None:
        bar = ("#" * round(done * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
        self._console.print(f"[{bar}] {time.monotonic() - self._started:4.0f} s  {doing}")
