"""The simulated device's queue of work."""

import time
from dataclasses import dataclass, field

from psbench_kernels import Array


class UnsynchronisedError(RuntimeError):
    """Memory was used while the device might still have been working on it."""


@dataclass
class Stream:
    """What has been asked of the simulated device. Tests read the counts."""

    launches: int = 0  # of kernels
    operations: int = 0  # on arrays, matrix products aside, and copies to the device
    synchronisations: int = 0  # times that the host waited, blocking copies included
    busy: bool = False  # whether work was issued since the last `device.synchronize()`
    uploads: list[tuple[Array, bytes]] = field(default_factory=list)  # sources, and what they held
    downloads: list[tuple[Array, Array]] = field(default_factory=list)  # targets, and their bytes

    def now_s(self) -> float:
        """The device's clock. Work is in fact done as it is issued."""
        return time.perf_counter()

    def issue(self) -> None:
        self.operations += 1
        self.busy = True

    def download(self, source: Array, target: Array) -> None:
        """Between arrays of bytes. Until the next wait, the target reads as NaN or -1."""
        self.downloads.append((target, source.copy()))
        target.fill(0xFF)
        self.busy = True

    def wait(self) -> None:
        self.synchronisations += 1
        downloads, self.downloads = self.downloads, []
        for target, held in downloads:
            target[:] = held
        uploads, self.uploads = self.uploads, []
        if any(source.tobytes() != held for source, held in uploads):
            raise UnsynchronisedError(
                "A host array changed while it was being copied to the device. "
                "Call synchronize() before reusing it."
            )


stream = Stream()


class Event:
    """Like a recorded CUDA event on the slowest device: done only once the host has waited."""

    def __init__(self) -> None:
        self.at_s, self._waits = stream.now_s(), stream.synchronisations

    @property
    def done(self) -> bool:
        return stream.synchronisations > self._waits
