"""The command line: flags in, exit codes out."""

import gc
import sys

import typer

from psbench import events
from psbench.cli.learning import learn
from psbench.cli.predicting import predict
from psbench.cli.reading import compare, data, report
from psbench.cli.run import comm, doctor, infer, run, sweep, train
from psbench.cli.supervising import supervise
from psbench.cluster.launch import launch, wait_for_first_rank
from psbench.errors import PsbenchError

_COMMANDS = (
    run,
    sweep,
    report,
    compare,
    learn,
    predict,
    comm,
    train,
    infer,
    supervise,
    data,
    doctor,
)
_WITHOUT_MPI = ("data", "report", "compare", "predict", "supervise")

app = typer.Typer(
    help="Parameter server, allreduce or Hogwild? Start with: mpirun -n 8 python -m psbench. "
    "For its flags: psbench run --help.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in _COMMANDS:
    # All that follows a launcher's name is the launcher's, with or without -- before it.
    app.command(context_settings={"allow_interspersed_args": command is not supervise})(command)


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-h", "--help")):
        arguments = ["run", *arguments]
    first_rank = launch().rank == 0
    if not first_rank and (arguments[0] in _WITHOUT_MPI or {"-h", "--help"} & set(arguments)):
        return
    try:
        if exit_code := app(arguments, prog_name="psbench", standalone_mode=False):
            events.tell(events.FINAL)  # such as a failed check
        gc.freeze()  # or the interpreter would walk all of Numba's objects as it ends
        sys.exit(exit_code)
    except PsbenchError as error:
        events.tell_of(error)
        message, exit_code = str(error), error.exit_code
    except typer.TyperException as error:
        events.tell(events.FINAL)
        name = next((c.__name__ for c in _COMMANDS if c.__name__ == arguments[0]), "run")
        message, exit_code = f"{error.format_message()} See psbench {name} --help.", 2
    if first_rank:
        print(f"psbench: {message}", file=sys.stderr, flush=True)
    if arguments[0] not in _WITHOUT_MPI:
        wait_for_first_rank()
    sys.exit(exit_code)
