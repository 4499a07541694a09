"""Comparing strategies: checks, the clock, repeats, tuning and sweeps."""

from dataclasses import dataclass, replace
from typing import Any, Self

from psbench.cluster.devices import Devices
from psbench.cluster.hardware import Hardware, hardware_of
from psbench.config import COMMON, Options, choose, listed, option
from psbench.data.dataset import Dataset
from psbench.data.generated import WORKLOADS
from psbench.errors import InputError
from psbench.models.task import Task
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
CAP_FACTOR = 3
MOST_HELD_OUT_ROWS = 65_536  # for validation and, under a budget, for the test


@dataclass(frozen=True, kw_only=True)
class MeasuringOptions(Options):
    title = "Measuring"
    strategies: str = option(
        "single,allreduce,sharded,hogwild,ps-sync,ps-async",
        "Names or module:Class, with commas between; or all.",
        group=COMMON,
    )
    budget: str | None = option(
        None, "Time to spend on a sure verdict, such as 10m. Default: a quick look.", group=COMMON
    )
    simulate: str | None = option(
        None,
        "A cluster to simulate, without mpirun: nodes=16,ranks-per-node=4,bandwidth=25gbit,"
        "latency=20us. Further keys: spare-nodes, gpus-per-node, gpu, step, profile, jitter, "
        "switch, protocol, speed, shared-cores and schedule. none: do not even simulate a core "
        "for each rank.",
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
        None, "The record's file. Default: results/psbench-TIME-ID.json.", group=COMMON
    )
    target: float | None = option(
        None, "The score to reach, in the job's metric. Default: near single's best.", group=COMMON
    )
    dry_run: bool = option(False, "Only estimate memory and duration.")
    straggler: str | None = option(None, "Slow ranks: RANKS:FACTOR, or RANKS:FACTOR:CHANCE.")
    trace: str | None = option(None, "A file for every rank's timeline, which Perfetto opens.")
    html: str | None = option(None, "The report's file, or none. Default: beside the record.")


@dataclass(frozen=True, kw_only=True)
class RunSettings(MeasuringOptions, Settings):
    """Of `psbench run`."""

    @classmethod
    def of(cls, strategy_options: str | None = None, **values: Any) -> Self:
        """Only here is it known what the user gave, which tuning must leave as it is."""
        settings = super().of(strategy_options, **values)
        if settings.search is not None or not (settings.tune or settings.budget):
            return settings
        given = {name for name, value in values.items() if value is not None} - {"lr"}
        given |= settings.options.keys()
        if "global_batch" in given:
            given.add("batch_size")
        return replace(settings, search=",".join(n for n in _SEARCHABLE if n not in given))

    def __post_init__(self) -> None:
        super().__post_init__()
        if "batch_size" in self.searched and self.global_batch:
            raise InputError("--global-batch fixes the batch: take batch_size out of --search.")
        if self.hardware and self.needs_gpus and not self.hardware.gpus_per_node:
            raise InputError("--simulate has no GPUs: add its key gpus-per-node.")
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
    def _races(self) -> bool:
        """Unless the user fixed the length, a run ends at the target, and has a cap."""
        return not (self.samples or self.epochs or self.cap)

    def fresh_rows(self, samples: int) -> int:
        return CAP_FACTOR * samples if self._races else max(samples, self.cap or 0)

    def rows_to_set_aside(self, rows: int, ranks: int) -> int:
        """Tuning always needs some."""
        if (usual := super().rows_to_set_aside(rows, ranks)) or not self.searched:
            return usual
        if self.generated:
            return WORKLOADS[self.workload or ""].test_rows
        if rows < 10:
            raise InputError(f"tuning cannot spare validation rows from {rows}. Use more rows.")
        return min(rows // 10, MOST_HELD_OUT_ROWS)

    def resolved(self, dataset: Dataset, task: Task, devices: Devices, ranks: int) -> Self:
        settings = super().resolved(dataset, task, devices, ranks)
        if "lr" in self.searched and task.optimizer and task._lr is None:
            others = [name for name in self.searched if name != "lr"]
            if self.tune and not others:
                raise InputError(
                    f"--tune cannot change the rate of {self.model}'s optimizer: drop it."
                )
            settings = replace(settings, search=",".join(others) or "none")
        if self._races and devices.kind != "cuda-sim":  # which is slow, and there to check
            settings = replace(settings, cap=CAP_FACTOR * (settings.samples or 0))
        return settings


RunPlan = Plan[RunSettings]
