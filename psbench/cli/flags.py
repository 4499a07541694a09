"""What commands share: a flag for each option, and how one that runs under mpirun begins."""

import gc
import inspect
import signal
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from psbench.cluster.ending import ending_all_ranks
from psbench.cluster.hardware import Hardware
from psbench.cluster.launch import launch, start_mpi
from psbench.cluster.preemption import handling
from psbench.cluster.topology import Cluster, RoleOptions, starting
from psbench.config import COMMON, Option, Options, flag, read_config
from psbench.data.source import Progress, progress_line
from psbench.errors import InputError, InterruptedRunError
from psbench.runtime.settings import overlay

Taken = TypeVar("Taken", bound=Options)
Outcome = TypeVar("Outcome")
Command = Callable[[dict[str, Any]], None]

_GC_THRESHOLD = 100_000  # every rank imports Numba, and collections double what that takes
_CONFIG = typer.Option(
    metavar="FILE.toml", help="Settings from a file; flags override them.", rich_help_panel=COMMON
)


def flags_of(kind: type[Options], but: Collection[str] = ()) -> dict[str, Option]:
    """In the order of their groups, the common ones first."""
    titles = [COMMON, *(vars(base).get("title") for base in kind.__mro__)]
    ordered = sorted(kind.declared().items(), key=lambda named: titles.index(named[1].group))
    return {name: declared for name, declared in ordered if name not in but}


def _annotation(name: str, declared: Option) -> Any:
    metavar = "|".join(declared.choices) if len(declared.choices) < 4 else ""
    choices = "" if metavar or not declared.choices else f" One of {', '.join(declared.choices)}."
    help, group = declared.help + choices, declared.group
    shown = typer.Option(flag(name), help=help, metavar=metavar or None, rich_help_panel=group)
    return Annotated[declared.type or declared.kind, shown]


def parameter(name: str, kind: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=default)


def with_flags(
    options: Mapping[str, Option], *more: inspect.Parameter
) -> Callable[[Command], Callable[..., None]]:
    """The command gets those of these options, and of `more`, that the user gave."""

    def decorated(command: Command) -> Callable[..., None]:
        def parsed(context: typer.Context, config: Path | None, **values: Any) -> None:
            sources = {name: context.get_parameter_source(name) for name in values}
            given = {n: values[n] for n, s in sources.items() if s and s.name == "COMMANDLINE"}
            command(overlay(read_config(config, options) if config else {}, given))

        parameters = [parameter("context", typer.Context), *more]
        for name, declared in options.items():
            parameters.append(parameter(name, _annotation(name, declared), declared.default))
        parameters.append(parameter("config", Annotated[Path | None, _CONFIG], None))
        parsed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        parsed.__annotations__ = {p.name: p.annotation for p in parameters}
        parsed.__name__, parsed.__doc__ = command.__name__, command.__doc__
        return parsed

    return decorated


def taken(kind: type[Taken], given: dict[str, Any]) -> Taken:
    """These options, which leave `given`."""
    return kind(**{name: given.pop(name) for name in kind.declared() if name in given})


@contextmanager
def on_all_ranks(timeout_s: float) -> Iterator[tuple[Cluster, Progress]]:
    """The cluster, and a way to report progress that only its speaker heeds."""
    timeout_s = RoleOptions(timeout=timeout_s).timeout
    with starting(timeout_s):
        cluster = Cluster.of(world := start_mpi(), timeout_s)
    gc.set_threshold(_GC_THRESHOLD)
    with ending_all_ranks(world):
        yield cluster, _progress(cluster)


def on_ranks(
    hardware: Hardware | None, timeout_s: float, work: Callable[[Cluster, Progress], Outcome]
) -> Outcome:
    """On simulated hardware, or else on the launcher's ranks."""
    if hardware is None:
        with on_all_ranks(timeout_s) as (cluster, progress):
            return work(cluster, progress)
    from psbench.cluster.simulated import simulate

    if launch().ranks > 1:
        raise InputError("--simulate runs all its ranks in one process. Start it without mpirun.")
    gc.set_threshold(_GC_THRESHOLD)
    try:
        with handling(signal.default_int_handler, signal.SIGTERM):
            return simulate(hardware, lambda own: work(own, _progress(own)), timeout_s)[0]
    except KeyboardInterrupt:
        raise InterruptedRunError from None


def _progress(cluster: Cluster) -> Progress:
    started = time.monotonic()

    # A line for each step: under mpirun output is a pipe, where redrawing would be noise.
    def show(doing: str, done: float) -> None:
        if cluster.rank == cluster.speaker:
            from psbench.report.terminal import console

            console(stderr=True).print(progress_line(doing, done, started))

    return show
