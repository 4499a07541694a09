"""How a command that runs under mpirun begins."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from psbench.cluster.launch import start_mpi

if TYPE_CHECKING:
    from psbench.cluster.topology import Cluster


@contextmanager
def on_all_ranks(timeout_s: float) -> Iterator[tuple["Cluster", Callable[[str, float], None]]]:
    """The cluster, and a way to report progress that only the first rank heeds."""
    world = start_mpi()
    gc.set_threshold(100_000)  # every rank imports Numba, and collections double what that takes
    # Imported only now, so that other commands and --help work without MPI.
    from psbench.cluster.failing import ending_all_ranks
    from psbench.cluster.topology import Cluster

    with ending_all_ranks(world):
        cluster = Cluster(world, timeout_s)
        if cluster.rank == 0:
            from psbench.report.progress import ProgressLines

            yield cluster, ProgressLines()
        else:
            yield cluster, lambda doing, done: None
