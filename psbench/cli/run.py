"""`psbench run`: compare the strategies."""

import gc

import typer

from psbench.cluster.launch import start_mpi
from psbench.config import Settings


def run(settings: Settings) -> None:
    """Train one model under each strategy, check each, and say which wins. The default command."""
    world = start_mpi()
    gc.set_threshold(100_000)  # every rank imports Numba, and collections double what that takes
    # Imported only now, so that other commands and --help work without MPI.
    from psbench.bench import runner
    from psbench.cluster.failing import ending_all_ranks
    from psbench.cluster.topology import Cluster

    with ending_all_ranks(world):
        cluster = Cluster(world, settings.timeout)
        if cluster.rank == 0:
            from psbench.report.progress import ProgressLines
            from psbench.report.terminal import print_record

            record = runner.run(cluster, settings, ProgressLines())
            print_record(record)
        else:
            record = runner.run(cluster, settings, lambda doing, done: None)
        cluster.everyone.barrier()  # a launcher may kill the rest once one rank exits with 1
    ran = [result.check for result in record.results if result.repeats]
    if not ran or not all(check and check.passed for check in ran):
        raise typer.Exit(1)
