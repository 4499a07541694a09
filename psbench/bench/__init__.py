"""Comparing strategies: checks, the clock, repeats, tuning and sweeps."""

from dataclasses import dataclass

from psbench.config import COMMON, Options, option
from psbench.runtime.plan import Plan
from psbench.runtime.settings import Settings


@dataclass(frozen=True, kw_only=True)
class MeasuringOptions(Options):
    title = "Measuring"
    strategies: str = option(
        "single,allreduce,hogwild,ps-sync,ps-async",
        "Names or module:Class, with commas between; or all.",
        group=COMMON,
    )
    repeats: int = option(3, "Measurements of each strategy.", least=1, group=COMMON)
    tune: bool = option(
        False, "Search each strategy's learning rate and server count first.", group=COMMON
    )
    out: str | None = option(
        None, "The record's file. Default: results/psbench-TIME.json.", group=COMMON
    )
    target_auc: float | None = option(
        None, "The accuracy to reach. Default: near single's best.", least=-1e30
    )
    dry_run: bool = option(False, "Only estimate memory and duration.")
    straggler: str | None = option(None, "Slow ranks: RANKS:FACTOR, or RANKS:FACTOR:CHANCE.")
    trace: str | None = option(None, "A file for every rank's timeline, which Perfetto opens.")
    html: str | None = option(None, "The report's file, or none. Default: beside the record.")


@dataclass(frozen=True, kw_only=True)
class RunSettings(MeasuringOptions, Settings):
    """Of `psbench run`."""


RunPlan = Plan[RunSettings]
