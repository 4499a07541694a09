"""The commands that look before a run: `data` at a file, `doctor` and `comm` at the cluster."""

import re
import textwrap
from dataclasses import dataclass
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import typer

from psbench.cli.flags import flags_of, on_all_ranks, taken, with_flags
from psbench.cluster.devices import DeviceOptions
from psbench.cluster.topology import RoleOptions
from psbench.config import COMMON, Options, choose, listed, option
from psbench.data.options import DataOptions, FileOptions
from psbench.data.source import Bar, Source
from psbench.errors import InputError
from psbench.files import require_writable
from psbench.runtime.settings import Settings

_SHARED = flags_of(RoleOptions, but=("ranks_per_trainer", "threads")) | flags_of(DeviceOptions)
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}


def _as_in_run(name: str, metavar: str, **limits: Any) -> Any:
    help = DataOptions.declared()[name].help
    return typer.Option(metavar=metavar, help=help, **limits)


def data(
    context: typer.Context,
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, a folder or a pattern.")],
    format: Annotated[str | None, _as_in_run("format", "NAME")] = None,
    label: Annotated[str | None, _as_in_run("label", "NAME|NUMBER")] = None,
    dense: Annotated[str | None, _as_in_run("dense", "COLUMNS")] = None,
    categorical: Annotated[str | None, _as_in_run("categorical", "COLUMNS")] = None,
    ignore: Annotated[str | None, _as_in_run("ignore", "COLUMNS")] = None,
    slots: Annotated[str | None, _as_in_run("slots", "SCHEMA")] = None,
    max_rows: Annotated[int | None, _as_in_run("max_rows", "N", min=1)] = None,
    cache_dir: Annotated[str | None, _as_in_run("cache_dir", "DIR")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show how data is read: its rows, its label and the role of each column."""
    # Imported here, so that --help starts without Numba.
    from psbench.data.conversion import converted
    from psbench.report.data import print_summary, summarise

    source = Source.at(path, taken(FileOptions, dict(context.params)), Bar())
    with converted(source, cache_dir) as (table, rows):
        summary = summarise(source, table, rows)
    if json:
        print(dumps(summary, indent=2))
    else:
        print_summary(summary)


@with_flags({name: declared for name, declared in _SHARED.items() if name != "server_device"})
def doctor(given: dict[str, Any]) -> None:
    """Show the MPI library, nodes, cores, GPUs and shared memory, and try every link."""
    settings = Settings.of(**given)
    with on_all_ranks(settings.timeout) as (cluster, _):
        from psbench.bench.doctor import examine

        findings = list(examine(cluster, settings))

        def show() -> None:
            for topic, fact, remedy, _fatal in findings:
                print(f"{topic:16}{fact}", flush=True)
                if remedy:
                    indents = " " * 16 + "-> ", " " * 19
                    print(textwrap.TextWrapper(100, *indents).fill(remedy), flush=True)

        cluster.everyone.on_first(show)
    if any(finding.fatal for finding in findings):
        raise typer.Exit(1)


@dataclass(frozen=True, kw_only=True)
class CommOptions(Options):
    title = COMMON
    sizes: str = option("64,64KB,1MB,16MB", "Of the whole array, with commas between.")
    operations: str = option("push,pull,push+pull,allreduce,allgather", "Which ones to time.")
    repeats: int = option(7, "Trials of each, interleaved with plain MPI's.", least=1)
    out: str | None = option(None, "A .json file for the results.")


@with_flags(flags_of(CommOptions) | {"optimizer": Settings.declared()["optimizer"]} | _SHARED)
def comm(given: dict[str, Any]) -> None:
    """Time push, pull, allreduce and allgather by size, beside plain MPI on the same ranks."""
    flags = taken(CommOptions, given)
    settings = Settings.of(**given)
    sizes = [_size_bytes(size) for size in listed(flags.sizes) or [""]]
    with on_all_ranks(settings.timeout) as (cluster, progress):
        from psbench.bench.comm import OPERATIONS, benchmark

        names = [choose("operation", name, OPERATIONS) for name in listed(flags.operations) or [""]]
        out = Path(flags.out) if flags.out is not None and cluster.rank == 0 else None
        cluster.everyone.together(lambda: require_writable("--out", out, ".json") if out else None)
        record = benchmark(cluster, settings, names, sizes, flags.repeats, progress)

        def show() -> None:
            from psbench.report.terminal import print_comm

            print_comm(record)
            if out:
                record.write(out)

        # All wait: a launcher may kill the rest once one rank exits with 1.
        cluster.everyone.on_first(show)
    if any(result.wrong_values for result in record.results):
        raise typer.Exit(1)


def _size_bytes(text: str) -> int:
    found = re.fullmatch(r"([1-9]\d{0,11}) *([a-z]*)", text.lower())
    if not found or found[2] not in _UNITS or int(found[1]) * _UNITS[found[2]] > 2**32:
        raise InputError(f"--sizes has {text!r}. Give sizes such as 64, 4KB or 16MiB, up to 4GiB.")
    return int(found[1]) * _UNITS[found[2]]
