"""Holding launches back, to replay them as one CUDA graph.

A graph freezes the arguments of its kernels. A held launch escapes that: its kernel reads them
from a table in device memory, which each replay fills anew. So an address, a length or a learning
rate is never out of date, and the Python that computes it runs as it does without graphs.

A `Recording` spares that Python too. All that it does is frozen, so whoever keeps one must take a
new one when any address or scalar in it changes.
"""

import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from psbench_kernels.cuda.grids import Grid, rounded
from psbench_kernels.cuda.jit import SIMULATED

Work = Callable[[], object]

_MOST_KEPT = 256


@functools.cache
def _driver() -> Any:
    # Imported late, so that kernels can be compiled where there is no CuPy.
    name = "simulator.launch" if SIMULATED else "gpu"
    return importlib.import_module(f"psbench_kernels.cuda.{name}")


class Recording:
    """Names work that is the same whenever it is held. Graphs that contain it end with it."""

    def __init__(self) -> None:
        self.graphs: dict[Any, Any] = {}


class Queue:
    """One thread's launches. Inside `with queue:`, they are held until the outermost block ends.

    CuPy's own operations are not held, and would overtake them: they belong in a `Recording`, or
    inside `suspended`. Whatever waits for the device, or copies to or from it, calls `flush`.
    """

    def __init__(self) -> None:
        self.depth = 0
        self.flushes = 0
        self.failure: str | None = None  # why a capture failed; launches are then direct
        self.held: list[Any] = []  # each (function, grid, arguments), or None for `_work`
        self._work: Work | None = None
        self._graphs = self._home = dict[Any, Any]()

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        if not self.depth:
            self.flush()

    def launch(self, function: Callable[..., None], grid: Grid, args: tuple[Any, ...]) -> None:
        if 0 in grid.blocks:
            return
        if self.depth:
            self.held.append((function, grid, args))
        else:
            _driver().launch(function, grid, args)

    def replay(self, recording: Recording, work: Work) -> None:
        """Hold `work`, which has run before. It is called again only to be captured."""
        if self._work:
            self.flush()
        self.held.append(None)
        self._work, self._home = work, recording.graphs
        if not self.depth:
            self.flush()

    def flush(self) -> None:
        """Hand all that is held to the device."""
        self.flushes += 1
        if not self.held:
            return
        held, work, graphs, depth = self.held, self._work, self._home, self.depth
        self.held, self._work, self._home, self.depth = [], None, self._graphs, 0
        try:
            if (work or len(held) > 1) and not self.failure and self._replayed(held, work, graphs):
                return
            for launch in held:
                if launch:
                    _driver().launch(*launch)
                elif work:
                    work()
        finally:
            self.depth = depth

    def _replayed(self, held: list[Any], work: Work | None, graphs: dict[Any, Any]) -> bool:
        driver, table = _driver(), list[Any]()
        steps = [own and (own[0], driver.flatten(own[2], table), rounded(own[1])) for own in held]
        name = driver.device(), *steps
        if (graph := graphs.get(name)) is None:
            try:
                graph = driver.Graph([step or work for step in steps])
            except Exception as error:  # if the work is at fault, it fails again when launched
                self.failure = f"{type(error).__name__}: {error}"
                return False
            if len(graphs) == _MOST_KEPT:
                del graphs[next(iter(graphs))]
            graphs[name] = graph
        graph.replay(table)
        return True


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.queue = Queue()


this_thread = _PerThread()


def flush() -> None:
    this_thread.queue.flush()


@contextmanager
def suspended() -> Iterator[None]:
    """Inside, nothing is held."""
    queue = this_thread.queue
    queue.flush()
    depth, queue.depth = queue.depth, 0
    try:
        yield
    finally:
        queue.depth = depth
