"""Comparing strategies: checks, the clock, repeats, tuning and sweeps."""

from dataclasses import dataclass, replace
from typing import Any, Self

from psbench.cluster.hardware import Hardware, hardware_of
from psbench.config import COMMON, Options, choose, listed, option
from psbench.errors import InputError
from psbench.runtime.plan import Plan
from psbench.runtime.settings import Settings
from psbench.strategies import FLAGS
from psbench.strategies.base import Steps

# In the order of the search.
_SEARCHABLE = (
    "lr",
    "batch_size",
    *(n for n, o in FLAGS.items() if isinstance(o, Steps)),
    "servers",
)


@dataclass(frozen=True, kw_only=True)
class MeasuringOptions(Options):
    title = "Measuring"
    strategies: str = option(
        "single,allreduce,hogwild,ps-sync,ps-async",
        "Names or module:Class, with commas between; or all.",
        group=COMMON,
    )
    budget: str | None = option(
        None, "Time to spend on a sure verdict, such as 10m. Default: a quick look.", group=COMMON
    )
    simulate: str | None = option(
        None,
        "A cluster to simulate, without mpirun: nodes=16,ranks-per-node=4,bandwidth=25gbit,"
        "latency=20us. Further keys: spare-nodes, jitter, switch, protocol, speed, shared-cores "
        "and schedule. none: do not even simulate a core for each rank.",
        group=COMMON,
    )
    repeats: int = option(3, "Measurements of each strategy. A budget adds more.", least=1)
    tune: bool = option(False, "Search each strategy's best settings first. A budget does too.")
    search: str | None = option(
        None, "What tuning may change, or none. Default: lr, and what you did not give."
    )
    cap: int | None = option(
        None, "Samples after which a race is given up. Default: 3 × --samples.", least=1, most=2**53
    )
    out: str | None = option(
        None, "The record's file. Default: results/psbench-TIME.json.", group=COMMON
    )
    target: float | None = option(
        None, "The score to reach, in the job's metric. Default: near single's best.", group=COMMON
    )
    target_auc: float | None = option(None, "The same as --target, for AUC.")
    dry_run: bool = option(False, "Only estimate memory and duration.")
    straggler: str | None = option(None, "Slow ranks: RANKS:FACTOR, or RANKS:FACTOR:CHANCE.")
    trace: str | None = option(None, "A file for every rank's timeline, which Perfetto opens.")
    html: str | None = option(None, "The report's file, or none. Default: beside the record.")


@dataclass(frozen=True, kw_only=True)
class RunSettings(MeasuringOptions, Settings):
    """Of `psbench run`."""

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Only here is it known what the user gave, which tuning must leave as it is."""
        settings = super().of(**values)
        if settings.search is not None or not (settings.tune or settings.budget):
            return settings
        given = {name for name, value in values.items() if value is not None} - {"lr"}
        given |= {
            item.partition("=")[0].strip() for item in listed(settings.strategy_options or "")
        }
        if "global_batch" in given:
            given.add("batch_size")
        return replace(settings, search=",".join(n for n in _SEARCHABLE if n not in given))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target is not None and self.target_auc is not None:
            raise InputError("--target and --target-auc conflict: give only one.")
        if "batch_size" in self.searched and self.global_batch:
            raise InputError("--global-batch fixes the batch: take batch_size out of --search.")
        if self.hardware and "cuda" in (self.device, self.server_device):
            raise InputError("--simulate has no GPUs: use --device cpu, and its key speed.")
        if self.hardware and (self.threads or 1) > 1:
            raise InputError("--simulate gives each rank one core: drop --threads.")

    @property
    def hardware(self) -> Hardware | None:
        """What is simulated in place of real ranks."""
        return hardware_of(self.simulate)

    @property
    def searched(self) -> list[str]:
        names = [name.replace("-", "_") for name in listed(self.search or "")]
        names = [choose("--search value", name, [*_SEARCHABLE, "none"]) for name in names]
        return [name for name in _SEARCHABLE if name in names]

    @property
    def asked_target(self) -> float | None:
        return self.target_auc if self.target is None else self.target

    def fresh_rows(self, samples: int) -> int:
        return max(samples, self.cap or 0)


RunPlan = Plan[RunSettings]
