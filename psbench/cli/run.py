"""`psbench run` and `psbench sweep`: compare the strategies, once or over a grid of settings."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import typer

from psbench.cli.ranks import on_all_ranks
from psbench.cli.report import save
from psbench.config import Settings, setting
from psbench.record import Record


@dataclass(frozen=True, kw_only=True)
class SweepFlags:
    over: list[str] = setting((), "An axis: NAME=VALUE,VALUE. Repeat it for a grid.")  # noqa: RUF009
    scaling: str = setting("strong", "Over ranks: strong keeps the samples, weak those per rank.")
    out: str = setting("results/sweep", "The records' folder. A sweep resumes in it.")
    html: str | None = setting(None, "The report's file, or none. Default: in the folder.")


SWEEP_SETTINGS = [
    *fields(SweepFlags),
    *(s for s in fields(Settings) if s.name not in ("out", "html", "trace", "dry_run")),
]


def run(settings: Settings) -> None:
    """Train one model under each strategy, check each, and say which wins. The default command."""
    with on_all_ranks(settings.timeout) as (cluster, progress):
        from psbench.bench import runner

        if settings.dry_run:
            estimates = runner.dry_run(cluster, settings, progress)
            if cluster.rank == 0:
                from psbench.report.terminal import print_estimates

                print_estimates(estimates)
            return
        record = runner.run(cluster, settings, progress)

        def show() -> None:
            from psbench.report.terminal import print_record

            print_record(record)
            _write_page([record], settings.html or Path(record.config["out"]).with_suffix(".html"))

        # All wait: a launcher may kill the rest once one rank exits with 1.
        cluster.everyone.together(lambda: None if cluster.rank else show())
    if _failed(record):
        raise typer.Exit(1)


def sweep(given: dict[str, Any]) -> None:
    """Run the comparison at each point of a grid: over ranks, or any setting."""
    flags = SweepFlags(**{f.name: given.pop(f.name) for f in fields(SweepFlags) if f.name in given})
    over = flags.over if isinstance(flags.over, str) else ",".join(flags.over)  # a file gives text
    page = flags.html or Path(flags.out, "report.html")
    with on_all_ranks(given.get("timeout", Settings.timeout)) as (cluster, progress):
        from psbench.bench import runner, sweeping

        everyone = cluster.everyone
        if flags.html not in (None, "none"):
            everyone.together(
                lambda: (
                    None if cluster.rank else runner.require_writable("--html", Path(page), ".html")
                )
            )
        paths = sweeping.sweep(cluster, given, over, flags.scaling, Path(flags.out), progress)

        def show() -> bool:
            from psbench.report.study import Study
            from psbench.report.terminal import print_study

            records = [Record.read(path) for path in paths]
            print_study(Study(records))
            _write_page(records, page)
            return any(map(_failed, records))

        failed = everyone.broadcast(everyone.together(lambda: False if cluster.rank else show()))
    if failed:
        raise typer.Exit(1)


def _write_page(records: list[Record], path: Path | str) -> None:
    if path != "none":
        from psbench.report.documents import html
        from psbench.report.study import Study

        save(Path(path), html(Study(records)).encode())


def _failed(record: Record) -> bool:
    wrong = any(result.check and not result.check.passed for result in record.results)
    return wrong or not any(result.repeats for result in record.results)
