"""The simulated device's queue of work."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from psbench_kernels import Array
from psbench_kernels.cuda.graphs import this_thread


class UnsynchronisedError(RuntimeError):
    """Memory was used while the device might still have been working on it."""


@dataclass
class Stream:
    """What has been asked of the simulated device. Tests read the counts."""

    launches: int = 0  # of kernels, by the host
    replays: int = 0  # of graphs
    kernels: int = 0  # that ran, in a graph or not
    products: int = 0
    operations: int = 0  # on arrays, matrix products aside, and copies to the device
    synchronisations: int = 0  # times that the host waited, blocking copies included
    busy: bool = False  # whether work was issued since the last `device.synchronize()`
    uploads: list[tuple[Array, bytes]] = field(default_factory=list)  # sources, and what they held
    downloads: list[tuple[Array, Array]] = field(default_factory=list)  # targets, and their bytes
    _captures: dict[int, list[Callable[[], object]]] = field(default_factory=dict)  # by thread

    def now_s(self) -> float:
        """The device's clock. Work is in fact done as it is issued."""
        return time.perf_counter()

    @property
    def capture(self) -> list[Callable[[], object]] | None:
        return self._captures.get(threading.get_ident())

    @contextmanager
    def capturing(self, nodes: list[Callable[[], object]]) -> Iterator[None]:
        self._captures[threading.get_ident()] = nodes
        try:
            yield
        finally:
            del self._captures[threading.get_ident()]

    def submit(self, work: Callable[[], object]) -> bool:
        """Do the work, or add it to the graph that is being captured. True if it is done."""
        if this_thread.queue.held:
            raise UnsynchronisedError("An array operation would overtake launches that are held.")
        if self.capture is not None:
            self.capture.append(work)
            return False
        work()
        self.busy = True
        return True

    def download(self, source: Array, target: Array) -> None:
        """Between arrays of bytes. Until the next wait, the target reads as NaN or -1."""
        self.downloads.append((target, source.copy()))
        target.fill(0xFF)
        self.busy = True

    def wait(self) -> None:
        if self.capture is not None:
            raise UnsynchronisedError("The host waited for the device during a capture.")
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
