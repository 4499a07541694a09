"""Timing a GPU's work without waiting for it."""

import time
from collections import defaultdict, deque
from typing import Any, Generic, TypeVar

from psbench_kernels.cuda import device, graphs

if device.SIMULATED:
    from psbench_kernels.cuda.simulator.stream import Event

Label = TypeVar("Label")

_APART_FIRST, _APART_EVERY, _REMEMBERED = 3, 61, 4  # a prime falls on each graph of a step


class Clock(Generic[Label]):
    """Finds out, by CUDA events, when the device passed points of its queue.

    Times are on the scale of `time.perf_counter`, if the device was idle at the first point.

    An event would cut a graph in two. So the points within one get events only the first few
    times, and then now and then. Otherwise they share the graph's time as they did when last timed
    apart.
    """

    def __init__(self) -> None:
        self._pending: deque[tuple[tuple[Label, ...], Any, bool]] = deque()
        self._joined: list[Label] = []
        self._apart_s: dict[Label, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._shares: dict[tuple[Label, ...], list[float]] = {}
        self._last_event: Any = None
        self._last_s = 0.0
        self._graphs = 0  # that had points within them
        self._within = self._apart = False  # of the graph that is being put together, if any
        self._flushes = 0  # of the queue, at the last event

    def joins(self, label: Label) -> bool:
        """Put a point within a graph, if it can do without an event. If not, `mark` it."""
        queue = graphs.this_thread.queue
        if not queue.depth:
            return False
        if not self._within:
            self._within, self._graphs = True, self._graphs + 1
            self._apart = self._graphs <= _APART_FIRST or self._graphs % _APART_EVERY == 0
        if self._apart or queue.flushes != self._flushes or queue.failure:
            return False
        self._joined.append(label)
        return True

    def mark(self, label: Label) -> list[tuple[Label, float]]:
        """Put a point behind all that was issued. Returns the points newly passed, and when."""
        queue = graphs.this_thread.queue
        queue.flush()
        event = Event() if device.SIMULATED else device.xp.cuda.get_current_stream().record()
        if self._last_event is None:
            self._last_event, self._last_s = event, time.perf_counter()
        self._pending.append(((*self._joined, label), event, self._apart))
        self._joined, self._flushes = [], queue.flushes
        if not queue.depth:
            self._within = self._apart = False
        return self._passed()

    def finish(self) -> list[tuple[Label, float]]:
        """Wait for the device, and return the remaining points."""
        device.synchronize()
        return self._passed()

    def _passed(self) -> list[tuple[Label, float]]:
        points = []
        while self._pending and self._pending[0][1].done:
            labels, event, apart = self._pending.popleft()
            if device.SIMULATED:
                elapsed_s = event.at_s - self._last_event.at_s
            else:
                elapsed_s = device.xp.cuda.get_elapsed_time(self._last_event, event) / 1000
            self._last_event = event
            if apart:
                self._apart_s[labels[0]].append(elapsed_s)
                self._shares.clear()
            for label, share in zip(labels, self._shares_of(labels), strict=True):
                self._last_s += share * elapsed_s
                points.append((label, self._last_s))
        return points

    def _shares_of(self, labels: tuple[Label, ...]) -> list[float]:
        if labels not in self._shares:
            # The least times, since the others include waits for the host.
            times_s = [min(self._apart_s[label] or [0]) + 1e-12 for label in labels]
            self._shares[labels] = [own_s / sum(times_s) for own_s in times_s]
        return self._shares[labels]
