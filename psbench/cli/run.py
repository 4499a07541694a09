"""The commands that run under mpirun.

`run` and `sweep` compare strategies, `train` and `infer` use one, and `doctor` and `comm` look at
the cluster.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from psbench.bench import RunSettings
from psbench.cli.flags import flags_of, on_all_ranks, on_ranks, taken, with_flags
from psbench.cluster.devices import DeviceOptions
from psbench.cluster.hardware import Hardware, hardware_of
from psbench.cluster.preemption import announce_preemption
from psbench.cluster.topology import Cluster, RoleOptions
from psbench.config import BYTES, COMMON, Options, choose, listed, option, quantity
from psbench.data.source import Progress
from psbench.errors import InputError, Preempted
from psbench.files import require_writable
from psbench.record import Record
from psbench.report.study import Study
from psbench.runtime.settings import Settings
from psbench.training import InferSettings, TrainSettings

_SHARED = flags_of(RoleOptions, but=("ranks_per_trainer", "threads")) | flags_of(DeviceOptions)
_SIZE_UNITS = {"": 1, "b": 1, "kib": 2**10, "kb": 1e3} | BYTES


@dataclass(frozen=True, kw_only=True)
class SweepOptions(Options):
    title = COMMON
    over: list[str] = option((), "An axis: NAME=VALUE,VALUE. Repeat it for a grid.")  # noqa: RUF009
    scaling: str = option("strong", "Over ranks: strong keeps the samples, weak those per rank.")
    out: str = option("results/sweep", "The records' folder. A sweep resumes in it.")
    html: str | None = option(None, "The report's file, or none. Default: in the folder.")


@with_flags(flags_of(RunSettings))
def run(given: dict[str, Any]) -> None:
    """Train one model under each strategy, check each, and say which wins. The default command."""
    settings = RunSettings.of(**given)

    def work(cluster: Cluster, progress: Progress) -> bool:
        from psbench.bench import runner

        if settings.dry_run:
            estimates = runner.dry_run(cluster, settings, progress)
            if cluster.rank == 0:
                from psbench.cluster.simulated import measured_error
                from psbench.report.terminal import print_estimates

                print_estimates(estimates, measured_error() if cluster.simulated else None)
            return False
        record = runner.run(cluster, settings, progress)

        def show() -> None:
            from psbench.report import terminal

            terminal.print_record(record)

        def save_page() -> None:
            from psbench.report import documents

            page = settings.html or Path(record.config["out"]).with_suffix(".html")
            documents.save_page(Study([record]), page)

        # All wait: a launcher may kill the rest once one rank exits with 1.
        cluster.everyone.on_first(show)
        runner.require_saved(cluster, record)
        cluster.everyone.on_first(save_page)
        return _failed(record)

    if on_ranks(settings.hardware, settings.timeout, work):
        raise typer.Exit(1)


@with_flags(flags_of(SweepOptions) | flags_of(RunSettings, but=("out", "html", "trace", "dry_run")))
def sweep(given: dict[str, Any]) -> None:
    """Run the comparison at each point of a grid: over ranks, simulated hardware or any setting."""
    flags = taken(SweepOptions, given)
    over = flags.over if isinstance(flags.over, str) else ",".join(flags.over)  # a file gives text
    page = flags.html or Path(flags.out, "report.html")

    def work(cluster: Cluster, progress: Progress) -> bool:
        from psbench.bench import sweeping

        everyone = cluster.everyone
        if flags.html not in (None, "none"):
            everyone.on_first(lambda: require_writable("--html", Path(page), ".html"))
        paths = sweeping.sweep(cluster, given, over, flags.scaling, Path(flags.out), progress)

        def show() -> bool:
            from psbench.report import documents, terminal

            records = [Record.read(path) for path in paths]
            terminal.print_study(study := Study(records))
            documents.save_page(study, page)
            return any(map(_failed, records))

        return bool(everyone.broadcast(everyone.on_first(show)))

    # One simulated rank leads a simulated sweep, and starts each point's cluster.
    leader = Hardware() if hardware_of(given.get("simulate")) else None
    if on_ranks(leader, given.get("timeout", RunSettings.timeout), work):
        raise typer.Exit(1)


def _failed(record: Record) -> bool:
    wrong = any(result.check and not result.check.passed for result in record.results)
    return wrong or not any(result.repeats for result in record.results)


@with_flags(flags_of(TrainSettings, but=["validation_rows"]))
def train(given: dict[str, Any]) -> None:
    """Train one model under one strategy, and save it as a checkpoint."""
    with on_all_ranks(given.get("timeout", TrainSettings.timeout)) as (cluster, progress):
        from psbench.training.resuming import BEST
        from psbench.training.scoring import Score
        from psbench.training.train import Stopped, train

        score = train(cluster, given, progress)
        if any(cluster.everyone.allgather(isinstance(score, Stopped))):
            if score and cluster.rank == cluster.speaker:
                announce_preemption(f"{score.samples:,} samples", given["checkpoint"])
            cluster.everyone.barrier()
            raise Preempted
        if isinstance(score, Score) and cluster.rank == cluster.speaker:
            print(f"{score}.\nCheckpoint: {given['checkpoint']}")
            if score.best:
                print(f"It has the last weights. Earlier ones did better: {score.best}.")
                print(f"Best checkpoint: {Path(given['checkpoint'], BEST)}")


@with_flags(flags_of(InferSettings, but=("ranks_per_trainer", "threads")))
def infer(given: dict[str, Any]) -> None:
    """Predict each row of a file with a checkpoint."""
    settings = InferSettings(**given)
    with on_all_ranks(settings.timeout) as (cluster, progress):
        from psbench.training.infer import infer

        rows = infer(cluster, settings, progress)
        if cluster.rank == 0:
            print(f"Predicted {rows:,} rows: {settings.out}")


@with_flags({name: declared for name, declared in _SHARED.items() if name != "server_device"})
def doctor(given: dict[str, Any]) -> None:
    """Show the MPI library, nodes, cores, GPUs and shared memory, and try every link."""
    settings = Settings.of(**given)
    with on_all_ranks(settings.timeout) as (cluster, _):
        from psbench.bench.doctor import examine

        findings = list(examine(cluster, settings))

        cluster.everyone.on_first(lambda: print(*findings, sep="\n", flush=True))
    if any(finding.fatal for finding in findings):
        raise typer.Exit(1)


@dataclass(frozen=True, kw_only=True)
class CommOptions(Options):
    title = COMMON
    sizes: str = option("64,64KB,1MB,16MB", "Of the whole array, with commas between.")
    operations: str = option(
        "push,pull,push+pull,allreduce,allgather,alltoall", "Which ones to time."
    )
    repeats: int = option(7, "Trials of each, interleaved with plain MPI's.", least=1)
    out: str | None = option(None, "A .json file for the results, and the site's profile.")
    simulate: str | None = option(None, "A cluster to simulate, as for run.")


@with_flags(flags_of(CommOptions) | {"optimizer": Settings.declared()["optimizer"]} | _SHARED)
def comm(given: dict[str, Any]) -> None:
    """Time pushes, pulls and collectives by size, beside plain MPI on the same ranks."""
    flags = taken(CommOptions, given)
    settings = Settings.of(**given)
    sizes = [_size_bytes(size) for size in listed(flags.sizes) or [""]]

    def work(cluster: Cluster, progress: Progress) -> bool:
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
        return any(result.wrong_values for result in record.results)

    if on_ranks(hardware_of(flags.simulate), settings.timeout, work):
        raise typer.Exit(1)


def _size_bytes(text: str) -> int:
    if not 1 <= (size_bytes := quantity("--sizes", text, _SIZE_UNITS)) <= 2**32:
        raise InputError(f"--sizes has {text!r}. Give sizes such as 64, 4KB or 16MiB, up to 4GiB.")
    return int(size_bytes)
