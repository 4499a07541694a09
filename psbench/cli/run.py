"""`psbench run`: compare the strategies."""

import typer

from psbench.cli.ranks import on_all_ranks
from psbench.config import Settings


def run(settings: Settings) -> None:
    """Train one model under each strategy, check each, and say which wins. The default command."""
    with on_all_ranks(settings.timeout) as (cluster, progress):
        from psbench.bench import runner

        record = runner.run(cluster, settings, progress)
        if cluster.rank == 0:
            from psbench.report.terminal import print_record

            print_record(record)
        cluster.everyone.barrier()  # a launcher may kill the rest once one rank exits with 1
    failed = any(result.check and not result.check.passed for result in record.results)
    if failed or not any(result.repeats for result in record.results):
        raise typer.Exit(1)
