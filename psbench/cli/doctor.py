"""`psbench doctor`: is this cluster fit for a run?"""

import textwrap

import typer

from psbench.cli.ranks import on_all_ranks
from psbench.config import Settings

DOCTOR_SETTINGS = (
    "servers",
    "server_nodes",
    "device",
    "share_gpus",
    "cuda_aware",
    "collectives",
    "timeout",
)


def doctor(settings: Settings) -> None:
    """Show the MPI library, nodes, cores, GPUs and shared memory, and try every link."""
    with on_all_ranks(settings.timeout) as (cluster, _):
        from psbench.bench.defaults import with_known_names
        from psbench.bench.doctor import examine

        findings = examine(cluster, with_known_names(settings))
        for topic, fact, remedy, _fatal in findings if cluster.rank == 0 else ():
            print(f"{topic:16}{fact}", flush=True)
            if remedy:
                print(
                    textwrap.fill(
                        remedy, 100, initial_indent=" " * 16 + "-> ", subsequent_indent=" " * 19
                    ),
                    flush=True,
                )
        cluster.everyone.barrier()
    if any(finding.fatal for finding in findings):
        raise typer.Exit(1)
