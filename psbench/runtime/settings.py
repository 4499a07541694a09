"""All options of a job together, and values that fit the job wherever the user gave none."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from psbench.cluster.devices import DeviceOptions, Devices
from psbench.cluster.topology import RoleOptions
from psbench.config import COMMON, Options, choose, flag, option
from psbench.data.dataset import Dataset
from psbench.data.generated import WORKLOADS
from psbench.data.objectives import BINARY
from psbench.data.source import DataOptions, FileOptions
from psbench.errors import InputError
from psbench.models import MODELS, ModelOptions
from psbench.models.task import Task, brings_batches
from psbench.strategies import FLAGS, StrategyOptions
from psbench.strategies.base import Interval
from psbench.tables.bounds import BoundsOptions
from psbench.tables.ctr import Ctr, CtrOptions
from psbench.tables.optimizers import RULES, OptimizerOptions

AnySettings = TypeVar("AnySettings", bound="Settings")

_EXCLUSIVE = (
    ("workload", "data"),
    ("batch_size", "global_batch"),
    ("samples", "epochs"),
    ("skew", "data"),
)
_NEED_DATA = (*FileOptions.declared(), "test_data")
_INTERVALS_A_RUN = 12  # at least, so that a short run is like a long one
GPU_FACTOR = 16  # on batches, and on samples
_LARGEST_BATCH, _SMALLEST_BATCH = 1024, 32
_STEPS_PER_EPOCH = 16  # at least, for a synchronous strategy on a small file
_BATCHES_TO_TIME = 2304
_SAMPLES_TO_TIME = 393_216
_SYNCHRONOUS_STEPS_TO_LEARN = 48
_MOST_GENERATED_SAMPLES = 16  # times a workload's default; past that, epochs repeat


@dataclass(frozen=True, kw_only=True)
class SizeOptions(Options):
    title = "Length and batches"
    samples: int | None = option(None, "Samples to train on.", least=1, most=2**53, group=COMMON)
    epochs: int | None = option(None, "Passes over the training rows.", least=1, most=2**20)
    batch_size: int | None = option(None, "Samples per worker and step.", least=1, most=2**22)
    global_batch: int | None = option(
        None, "Samples per update, the same under every strategy.", least=1, most=2**22
    )


@dataclass(frozen=True, kw_only=True)
class Settings(
    DataOptions,
    ModelOptions,
    SizeOptions,
    OptimizerOptions,
    StrategyOptions,
    RoleOptions,
    DeviceOptions,
    BoundsOptions,
    CtrOptions,
):
    @property
    def generated(self) -> bool:
        return self.workload in WORKLOADS

    def fresh_rows(self, samples: int) -> int:
        """How many rows to generate for a job of this length."""
        return samples

    def rows_to_set_aside(self, rows: int, ranks: int) -> int:
        """For validation: a tenth of a file, where we would repeat epochs that may overfit."""
        if self.generated or self.validation_rows is not None:
            return self.validation_rows or 0
        ours_to_choose = self.samples is None and self.epochs is None
        return rows // 10 if ours_to_choose and default_samples(self, rows, ranks) > rows else 0

    def resolved(self, dataset: Dataset, task: Task, devices: Devices, ranks: int) -> Self:
        """With a value for all that was left open, whatever the strategy. `make_plan` calls it."""
        if task.optimizer and task._lr is None and self.lr is not None:
            raise InputError(f"{self.model} has an optimizer with its own rate: drop --lr.")
        if task._lr is not None and self.sparse_lr is not None:
            raise InputError(f"{self.model} has an optimizer for its tables: drop --sparse-lr.")
        if self.table == "ctr" and dataset.objective != BINARY:
            raise InputError("CTR rows count clicks, which need a binary label: drop --table ctr.")
        only_checks = devices.kind == "cuda-sim" and not self.samples  # and is slow
        settings = replace(
            self,
            # That of an own optimizer's first group. The others keep their proportion.
            lr=task._lr if self.lr is None else self.lr,
            epochs=self.epochs or (1 if only_checks else None),
            validation_rows=len(dataset.validation),
        )
        return sized_for(settings, len(dataset.train), ranks)

    def __post_init__(self) -> None:
        super().__post_init__()
        for first, second in _EXCLUSIVE:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise InputError(f"{flag(first)} and {flag(second)} conflict: give only one.")
        for name in _NEED_DATA:
            if getattr(self, name) is not None and self.data is None:
                raise InputError(f"{flag(name)} describes a file: give --data too.")


def overlay(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Flags over a file's settings. A flag also displaces the setting that it conflicts with."""
    displaced = {a for pair in _EXCLUSIVE for a, b in (pair, pair[::-1]) if b in given}
    if "workload" in given:
        displaced.update(_NEED_DATA)
    return {name: value for name, value in stored.items() if name not in displaced} | given


def with_known_names(settings: AnySettings) -> AnySettings:
    """With the workload and the model named, and spelled as their registries have them."""
    workload = None
    if settings.model and ":" in settings.model and brings_batches(settings.model):
        if settings.data or settings.workload:
            raise InputError(
                f"{settings.model} brings its own batches: drop --data and --workload."
            )
    elif settings.data is None:
        workload = choose("workload", settings.workload or "ctr", [*WORKLOADS, "purchases"])
        if settings.skew is not None and workload not in WORKLOADS:
            raise InputError(f"the keys of {workload} are not generated: drop --skew.")
    model = settings.model or (WORKLOADS[workload].model if workload in WORKLOADS else "deepfm")
    sparse_optimizer = settings.sparse_optimizer or settings.optimizer
    if settings.table == "ctr" and sparse_optimizer != settings.optimizer:
        raise InputError("CTR rows have a rule of their own: drop --sparse-optimizer.")
    for name, declared in CtrOptions.declared().items():
        if settings.table != "ctr" and getattr(settings, name) != declared.default:
            raise InputError(f"{flag(name)} describes CTR rows: add --table ctr, or drop it.")
    if settings.table != "ctr" and settings.shrink_every and not settings.bounds.any:
        raise InputError("--shrink-every evicts rows: add --table ctr or --capacity, or drop it.")
    ranks_rows = settings.table == "ctr" or settings.capacity
    if settings.show_decay != Settings.show_decay and not ranks_rows:
        raise InputError("--show-decay ranks rows: add --table ctr or --capacity, or drop it.")
    model = model if ":" in model else choose("model", model, MODELS)
    return replace(settings, workload=workload, model=model, sparse_optimizer=sparse_optimizer)


def generated_rows(settings: Settings, ranks: int) -> int:
    """Enough for one epoch of the run, within a bound on memory."""
    assert settings.workload is not None
    usual = WORKLOADS[settings.workload].samples
    samples = settings.samples or default_samples(settings, 0, ranks)
    return min(settings.fresh_rows(samples), _MOST_GENERATED_SAMPLES * usual)


def sized_for(settings: AnySettings, rows: int, ranks: int) -> AnySettings:
    """With the batch, the samples and the intervals settled, for this many training rows."""
    if settings.epochs:
        samples = settings.epochs * rows
    else:
        samples = settings.samples or default_samples(settings, rows, ranks)
    batch_size = None if settings.global_batch else _batch_size(settings, rows, ranks)
    steps = samples // (ranks * (batch_size or settings.global_batch or 1))
    intervals: dict[str, Any] = {
        name: max(1, min(declared.usual, steps // _INTERVALS_A_RUN))
        for name, declared in FLAGS.items()
        if isinstance(declared, Interval) and vars(settings)[name] is None
    }
    return replace(settings, batch_size=batch_size, samples=samples, epochs=None, **intervals)


def learning_rates(settings: Settings, global_batch: int) -> tuple[float, float]:
    """Dense and sparse. By default each suits its rule and the batches in an update."""
    workload = WORKLOADS.get(settings.workload or "")
    factor = workload.lr_factor if workload else 1
    batches = global_batch / (settings.batch_size or global_batch)
    dense_rule, sparse_rule = (
        RULES[settings.optimizer],
        RULES[settings.sparse_optimizer or settings.optimizer],
    )
    dense = factor * dense_rule.default_lr * batches ** dense_rule.batch_powers[0]
    sparse = factor * sparse_rule.default_lr * batches ** sparse_rule.batch_powers[1]
    if settings.table == "ctr":
        sparse = factor * Ctr.lr * math.sqrt(batches)
    if settings.lr is not None:
        dense = sparse = settings.lr
    return dense, sparse if settings.sparse_lr is None else settings.sparse_lr


def _scale(settings: DeviceOptions) -> int:
    return GPU_FACTOR if settings.device == "cuda" else 1


def _batch_size(settings: Settings, rows: int, ranks: int) -> int:
    if settings.batch_size:
        return settings.batch_size
    if settings.global_batch:
        return max(1, settings.global_batch // ranks)
    if settings.workload in WORKLOADS:
        return WORKLOADS[settings.workload].batch_size * _scale(settings)
    fitting = max(
        _SMALLEST_BATCH, min(rows // (ranks * _STEPS_PER_EPOCH), _LARGEST_BATCH * _scale(settings))
    )
    return 1 << (fitting.bit_length() - 1)


def default_samples(settings: Settings, rows: int, ranks: int) -> int:
    if settings.workload in WORKLOADS:
        return WORKLOADS[settings.workload].samples * math.ceil(ranks / 8) * _scale(settings)
    batch_size = _batch_size(settings, rows, ranks)
    to_time = min(_BATCHES_TO_TIME * batch_size, _SAMPLES_TO_TIME)
    return max(rows, to_time, _SYNCHRONOUS_STEPS_TO_LEARN * ranks * batch_size)
