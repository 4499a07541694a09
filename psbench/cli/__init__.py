"""The command line: flags in, exit codes out."""

import sys

import typer

from psbench.cli.data import data
from psbench.cli.doctor import doctor
from psbench.cli.flags import with_settings
from psbench.cli.run import run
from psbench.cluster.launch import launch, wait_for_first_rank
from psbench.errors import PsbenchError

COMMANDS = {"run": with_settings(run), "data": data, "doctor": with_settings(doctor)}

app = typer.Typer(
    help="Parameter server, allreduce or Hogwild? Start with: mpirun -n 8 python -m psbench. "
    "For its flags: psbench run --help.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, command in COMMANDS.items():
    app.command(name)(command)


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-h", "--help")):
        arguments = ["run", *arguments]
    first_rank = launch().rank == 0
    if not first_rank and (arguments[0] == "data" or {"-h", "--help"} & set(arguments)):
        return
    try:
        sys.exit(app(arguments, prog_name="psbench", standalone_mode=False))
    except PsbenchError as error:
        message, exit_code = str(error), error.exit_code
    except typer.TyperException as error:
        message, exit_code = f"{error.format_message()} See psbench run --help.", 2
    if first_rank:
        print(f"psbench: {message}", file=sys.stderr, flush=True)
    if arguments[0] != "data":
        wait_for_first_rank()
    sys.exit(exit_code)
