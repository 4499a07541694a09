"""What one rank did during a measurement."""

import time
from dataclasses import dataclass, field

PHASES = ("compute", "pull", "push", "wait", "update")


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
    staleness_count: int = 0
    staleness_max: int = 0


class Meter:
    """Charges time and bytes to the current phase. With none, the rank is off the clock."""

    def __init__(self) -> None:
        self.tally = Tally()
        self.phase: str | None = None
        self._wall_s = self._cpu_s = 0.0

    def enter(self, phase: str | None) -> None:
        # In this order: a rank often loses its core in the first call, for the work just done.
        cpu_s, wall_s = time.process_time(), time.perf_counter()
        if self.phase is not None:
            self.tally.wall_s[self.phase] += wall_s - self._wall_s
            self.tally.cpu_s[self.phase] += cpu_s - self._cpu_s
        self.phase, self._wall_s, self._cpu_s = phase, wall_s, cpu_s

    def switch(self, phase: str) -> None:
        """As `enter`, but a rank that is off the clock stays off."""
        if self.phase is not None:
            self.enter(phase)

    def sent(self, size_bytes: int) -> None:
        if self.phase is not None:
            self.tally.sent_bytes += size_bytes

    def applied(self, pushes: int, staleness: int = 0) -> None:
        """One update took in these pushes, whose weights were `staleness` updates old."""
        tally = self.tally
        tally.updates += 1
        tally.pushes_applied += pushes
        tally.staleness_sum += staleness * pushes
        tally.staleness_count += pushes
        tally.staleness_max = max(tally.staleness_max, staleness)
