"""What one rank did during a measurement."""

import copy
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from psbench.cluster.clock import clock as rank_clock

if TYPE_CHECKING:
    from psbench_kernels.cuda.clock import Clock

PHASES = ("compute", "pull", "push", "wait", "update")
_TIMED_STEPS = 4096  # so many steps' compute times are kept


@dataclass
class Tally:
    wall_s: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    cpu_s: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    sent_bytes: int = 0
    samples: int = 0
    pushes_sent: int = 0
    pushes_applied: int = 0
    updates: int = 0
    staleness_sum: int = 0
    staleness_max: int = 0
    # Pushes by the bit length of their staleness: 0, 1, 2 to 3, 4 to 7 and so on.
    staleness_histogram: list[int] = field(default_factory=lambda: [0] * 32)
    sends_in: dict[str, bool] = field(default_factory=lambda: dict.fromkeys(PHASES, False))


class Meter:
    """Charges time and bytes to the current phase. With none, the rank is off the clock."""

    def __init__(self, most_spans: int = 0, clock: "Clock[str | None] | None" = None) -> None:
        """The timeline keeps the first `most_spans` phases.

        By a GPU's `clock`, a phase lasts until the work that it queued is done. Wall times then
        come in late, and are complete after `settle`.
        """
        self._clock = clock
        self.tally = Tally()
        self.compute_s = array("d")  # of each of the first steps
        self.timeline = array("d")  # for each span: its place in PHASES, its start and its end
        self._spans_left = most_spans
        self.phase: str | None = None
        self._wall_s = self._cpu_s = 0.0

    def enter(self, phase: str | None) -> None:
        if self._clock and self._clock.joins(self.phase):
            self.phase = phase  # the host's own time goes to the phase that launches the graph
            return
        # In this order: a rank often loses its core in the first call, for the work just done.
        cpu_s, wall_s = rank_clock.cpu_s(), rank_clock.now_s()
        if self.phase is not None:
            self.tally.cpu_s[self.phase] += cpu_s - self._cpu_s
        if self._clock is None:
            self._end(self.phase, wall_s)
        elif self.phase or phase:
            for ended, at_s in self._clock.mark(self.phase):
                self._end(ended, at_s)
        self.phase, self._cpu_s = phase, cpu_s

    def settle(self) -> None:
        if self._clock:
            for ended, at_s in self._clock.finish():
                self._end(ended, at_s)

    def so_far(self) -> "Meter":
        """A settled copy, which later work does not change."""
        self.settle()
        kept = Meter()
        kept.tally, kept.compute_s = copy.deepcopy(self.tally), self.compute_s[:]
        kept.timeline = self.timeline[:]
        return kept

    def _end(self, phase: str | None, wall_s: float) -> None:
        if phase is not None:
            self.tally.wall_s[phase] += wall_s - self._wall_s
            if phase == "compute" and len(self.compute_s) < _TIMED_STEPS:
                self.compute_s.append(wall_s - self._wall_s)
            if self._spans_left:
                self._spans_left -= 1
                self.timeline.extend((PHASES.index(phase), self._wall_s, wall_s))
        self._wall_s = wall_s

    def switch(self, phase: str) -> None:
        """As `enter`, but a rank that is off the clock stays off."""
        if self.phase is not None:
            self.enter(phase)

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """As `switch`, and then back to the current phase, whichever the block ended in."""
        before = self.phase
        self.switch(phase)
        yield
        if before is not None:
            self.enter(before)

    @contextmanager
    def paused(self) -> Iterator[None]:
        phase = self.phase
        self.enter(None)
        yield
        self.enter(phase)

    def sent(self, size_bytes: int) -> None:
        if self.phase is not None and size_bytes:
            self.tally.sent_bytes += size_bytes
            self.tally.sends_in[self.phase] = True

    def applied(self, pushes: int, staleness: int = 0, updates: int = 1) -> None:
        """The updates took in these pushes, whose weights were `staleness` updates old."""
        tally = self.tally
        tally.updates += updates
        tally.pushes_applied += pushes
        tally.staleness_sum += staleness * pushes
        tally.staleness_histogram[min(int(staleness).bit_length(), 31)] += pushes
        tally.staleness_max = max(tally.staleness_max, staleness)
