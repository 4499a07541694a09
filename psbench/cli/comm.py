"""`psbench comm`: how fast psbench moves bytes, beside plain MPI."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import typer

from psbench.cli.ranks import on_all_ranks
from psbench.config import Settings, choose, listed, setting
from psbench.errors import InputError

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}
_SHARED = (
    *("servers", "server_nodes", "optimizer", "timeout"),
    *("device", "server_device", "share_gpus", "cuda_aware", "collectives"),
)


@dataclass(frozen=True, kw_only=True)
class CommFlags:
    sizes: str = setting("64,64KB,1MB,16MB", "Of the whole array, with commas between.")
    operations: str = setting("push,pull,push+pull,allreduce,allgather", "Which ones to time.")
    repeats: int = setting(7, "Trials of each, interleaved with plain MPI's.")
    out: str | None = setting(None, "A .json file for the results.")


COMM_SETTINGS = [*fields(CommFlags), *(s for s in fields(Settings) if s.name in _SHARED)]


def comm(given: dict[str, Any]) -> None:
    """Time push, pull, allreduce and allgather by size, beside plain MPI on the same ranks."""
    flags = CommFlags(**{f.name: given.pop(f.name) for f in fields(CommFlags) if f.name in given})
    settings = Settings(**given, repeats=flags.repeats)
    sizes = [_size_bytes(size) for size in listed(flags.sizes) or [""]]
    with on_all_ranks(settings.timeout) as (cluster, progress):
        from psbench.bench.comm import OPERATIONS, benchmark
        from psbench.bench.defaults import with_known_names
        from psbench.bench.runner import require_writable

        names = [choose("operation", name, OPERATIONS) for name in listed(flags.operations) or [""]]
        out = Path(flags.out) if flags.out is not None and cluster.rank == 0 else None
        cluster.everyone.together(lambda: require_writable("--out", out, ".json") if out else None)
        record = benchmark(cluster, with_known_names(settings), names, sizes, progress)

        def show() -> None:
            from psbench.report.comm import print_comm

            print_comm(record)
            if out:
                record.write(out)

        # All wait: a launcher may kill the rest once one rank exits with 1.
        cluster.everyone.together(lambda: None if cluster.rank else show())
    if any(result.wrong_values for result in record.results):
        raise typer.Exit(1)


def _size_bytes(text: str) -> int:
    found = re.fullmatch(r"([1-9]\d{0,11}) *([a-z]*)", text.lower())
    if not found or found[2] not in _UNITS or int(found[1]) * _UNITS[found[2]] > 2**32:
        raise InputError(f"--sizes has {text!r}. Give sizes such as 64, 4KB or 16MiB, up to 4GiB.")
    return int(found[1]) * _UNITS[found[2]]
