"""Timing a GPU's work without waiting for it."""

import time
from collections import defaultdict, deque
from typing import Any, Generic, TypeVar

from psbench_kernels.cuda import device, graphs

if device.SIMULATED:
    from psbench_kernels.cuda.simulator.stream import Event

Label = TypeVar("Label")

_APART_FIRST, _APART_EVERY, _REMEMBERED = 3, 32, 4


class Clock(Generic[Label]):
    """Finds out, by CUDA events, when the device passed points of its queue.

    Times are on the scale of `time.perf_counter`, if the device was idle at the first point.

    An event would cut a graph in two. So the points within one get events only the first few
    times, now and then, and after the host has had to wait. Otherwise they share the graph's time
    as they did when last timed apart.
    """

    def __init__(self) -> None:
        self._pending: deque[tuple[list[Label], Any, bool]] = deque()
        self._joined: list[Label] = []
        self._apart_s: dict[Label, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._last_event: Any = None
        self._last_s = 0.0
        self._within = False  # whether the last point lay within a graph
        self._rounds = 0  # of points outside any graph
        self._flushes = -1  # of the queue at the last of those, if the next may be joined

    def mark(self, label: Label) -> list[tuple[Label, float]]:
        """Put a point behind all that was issued. Returns the points newly passed, and when."""
        queue = graphs.this_thread.queue
        self._joined.append(label)
        touches_graph, self._within = self._within or queue.depth > 0, queue.depth > 0
        if queue.depth and queue.flushes == self._flushes and not queue.failure:
            return []
        queue.flush()
        if not queue.depth:
            self._rounds += 1
            if self._rounds > _APART_FIRST and self._rounds % _APART_EVERY:
                self._flushes = queue.flushes
        event = Event() if device.SIMULATED else device.xp.cuda.get_current_stream().record()
        if self._last_event is None:
            self._last_event, self._last_s = event, time.perf_counter()
        self._pending.append((self._joined, event, touches_graph))
        self._joined = []
        return self._passed()

    def finish(self) -> list[tuple[Label, float]]:
        """Wait for the device, and return the remaining points."""
        device.synchronize()
        return self._passed()

    def _passed(self) -> list[tuple[Label, float]]:
        points = []
        while self._pending and self._pending[0][1].done:
            labels, event, touches_graph = self._pending.popleft()
            if device.SIMULATED:
                elapsed_s = event.at_s - self._last_event.at_s
            else:
                elapsed_s = device.xp.cuda.get_elapsed_time(self._last_event, event) / 1000
            self._last_event = event
            if len(labels) == 1 and touches_graph:
                self._apart_s[labels[0]].append(elapsed_s)
            # The least times, since the others include waits for the host.
            shares = [min(self._apart_s[label] or [0]) + 1e-12 for label in labels]
            unit_s = elapsed_s / sum(shares)
            for label, share in zip(labels, shares, strict=True):
                self._last_s += share * unit_s
                points.append((label, self._last_s))
        return points
