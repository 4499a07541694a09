"""The command that goes around a launcher."""

from typing import Annotated

import typer

from psbench.config import LONG_SECONDS, listed, quantity, whole_number
from psbench.errors import InputError
from psbench.supervisor import Supervisor


def supervise(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: mpirun -n 8 python ...")
    ],
    restarts: Annotated[int, typer.Option(min=0, help="At most, over the whole job.")] = 10,
    ranks: Annotated[
        str,
        typer.Option(
            metavar="N,N...",
            help="Counts for {ranks} in the command. After two failures with no save between "
            "them, the next is used.",
        ),
    ] = "",
    silence: Annotated[
        str, typer.Option(metavar="TIME", help="Restart a job that gives no sign of life so long.")
    ] = "1h",
) -> None:
    """Run a job, and start it again from its last checkpoint whenever a rank dies or stalls."""
    counts = [whole_number("--ranks", count, 1, 10**7) for count in listed(ranks)]
    if (silence_s := quantity("--silence", silence, LONG_SECONDS)) < 5:
        raise InputError(f"--silence is {silence}, but must be at least 5s.")
    raise typer.Exit(Supervisor(command, restarts, counts, silence_s).run())
