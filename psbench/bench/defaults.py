"""Settings that fit the job, wherever the user gave none."""

import math
from dataclasses import replace
from typing import Any, TypeVar

from psbench.config import Settings, choose, compression, flag, listed
from psbench.data.generated import WORKLOADS
from psbench.errors import InputError
from psbench.models import MODELS
from psbench.models.task import brings_batches
from psbench.strategies import STRATEGIES
from psbench.strategies.downpour import USUAL_MERGE_STEPS
from psbench.strategies.geo import USUAL_GEO_STEPS
from psbench.strategies.heter import USUAL_PASS_STEPS
from psbench.strategies.registry import require_known_options
from psbench.tables.ctr import Ctr
from psbench.tables.optimizers import RULES

AnySettings = TypeVar("AnySettings", bound=Settings)

_CHOICES = {
    "device": ("auto", "cpu", "cuda"),
    "server_device": ("auto", "cpu", "cuda"),
    "share_gpus": ("on", "off"),
    "cuda_aware": ("auto", "on", "off"),
    "collectives": ("auto", "nccl", "mpi"),
}
_USUAL_INTERVALS = {
    "merge_steps": USUAL_MERGE_STEPS,
    "geo_steps": USUAL_GEO_STEPS,
    "pass_steps": USUAL_PASS_STEPS,
}
_INTERVALS_A_RUN = 12  # at least, so that a short run is like a long one
_GPU_FACTOR = 16  # on batches, and on samples
_LARGEST_BATCH, _SMALLEST_BATCH = 1024, 32
_STEPS_PER_EPOCH = 16  # at least, for a synchronous strategy on a small file
_BATCHES_TO_TIME = 2304
_SAMPLES_TO_TIME = 393_216
_SYNCHRONOUS_STEPS_TO_LEARN = 48
_MOST_GENERATED_SAMPLES = 16  # times a workload's default; past that, epochs repeat


def with_known_names(settings: AnySettings) -> AnySettings:
    """Every name checked and spelled as its registry has it. This needs no data."""
    names = listed(settings.strategies) or [""]
    names = [STRATEGIES.spelled(name, "all") for name in names]
    workload = None
    if settings.model and ":" in settings.model and brings_batches(settings.model):
        if settings.data or settings.workload:
            raise InputError(
                f"{settings.model} brings its own batches: drop --data and --workload."
            )
    elif settings.data is None:
        workload = choose("workload", settings.workload or "ctr", WORKLOADS)
    model = settings.model or (WORKLOADS[workload].model if workload else "deepfm")
    settings = replace(
        settings,
        strategies=",".join(",".join(STRATEGIES) if name == "all" else name for name in names),
        workload=workload,
        model=model if ":" in model else choose("model", model, MODELS),
        table=choose("table", settings.table, ["plain", "ctr"]),
        cvm=choose("--cvm value", settings.cvm, ["on", "off"]),
        optimizer=choose("optimizer", settings.optimizer, RULES),
        sparse_optimizer=choose(
            "optimizer", settings.sparse_optimizer or settings.optimizer, RULES
        ),
    )
    chosen: dict[str, Any] = {
        name: choose(flag(name), getattr(settings, name), known) for name, known in _CHOICES.items()
    }
    settings = replace(settings, **chosen)
    if ":" not in model and settings.target_auc is not None and not 0.5 <= settings.target_auc <= 1:
        raise InputError(
            f"--target-auc is {settings.target_auc}, but must be a number from 0.5 to 1."
        )
    compression(settings.compress)
    require_known_options(
        settings.strategy_options, (STRATEGIES[n] for n in listed(settings.strategies))
    )
    if (settings.l1 or settings.l2) and "ftrl" not in (
        settings.optimizer,
        settings.sparse_optimizer,
    ):
        raise InputError("--l1 and --l2 are FTRL's penalties: add --optimizer ftrl, or drop them.")
    _refuse_unused_table_settings(settings)
    return settings


def _refuse_unused_table_settings(settings: Settings) -> None:
    if settings.table == "ctr":
        if settings.sparse_optimizer != settings.optimizer:
            raise InputError("CTR rows have a rule of their own: drop --sparse-optimizer.")
        return
    for name in ("cvm", "embedx_threshold", "show_decay", "delete_threshold"):
        if getattr(settings, name) != getattr(Settings, name):
            raise InputError(f"{flag(name)} describes CTR rows: add --table ctr, or drop it.")


def ctr_rule(settings: Settings, lr: float = Ctr.lr) -> Ctr | None:
    """None for plain tables."""
    if settings.table != "ctr":
        return None
    return Ctr(
        cvm=settings.cvm == "on",
        lr=lr,
        embedx_threshold=settings.embedx_threshold,
        show_decay=settings.show_decay,
        delete_threshold=settings.delete_threshold,
    )


def generated_rows(settings: Settings, ranks: int) -> int:
    """Enough for one epoch of the run, within a bound on memory."""
    assert settings.workload is not None
    usual = WORKLOADS[settings.workload].samples
    return min(
        settings.samples or _default_samples(settings, 0, ranks), _MOST_GENERATED_SAMPLES * usual
    )


def validation_rows(settings: Settings, rows: int, ranks: int) -> int:
    """A tenth of a file's training rows, where we would repeat epochs that may overfit."""
    if settings.validation_rows is not None:
        return settings.validation_rows
    ours_to_choose = settings.samples is None and settings.epochs is None
    return rows // 10 if ours_to_choose and _default_samples(settings, rows, ranks) > rows else 0


def sized_for(settings: Settings, rows: int, ranks: int) -> Settings:
    """With the batch and the number of samples settled, for this many training rows."""
    if settings.epochs:
        samples = settings.epochs * rows
    else:
        samples = settings.samples or _default_samples(settings, rows, ranks)
    batch_size = None if settings.global_batch else _batch_size(settings, rows, ranks)
    steps = samples // (ranks * (batch_size or settings.global_batch or 1))
    intervals: dict[str, Any] = {
        name: getattr(settings, name) or max(1, min(usual, steps // _INTERVALS_A_RUN))
        for name, usual in _USUAL_INTERVALS.items()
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


def _scale(settings: Settings) -> int:
    return _GPU_FACTOR if settings.device == "cuda" else 1


def _batch_size(settings: Settings, rows: int, ranks: int) -> int:
    if settings.batch_size:
        return settings.batch_size
    if settings.global_batch:
        return max(1, settings.global_batch // ranks)
    if settings.workload:
        return WORKLOADS[settings.workload].batch_size * _scale(settings)
    fitting = max(
        _SMALLEST_BATCH, min(rows // (ranks * _STEPS_PER_EPOCH), _LARGEST_BATCH * _scale(settings))
    )
    return 1 << (fitting.bit_length() - 1)


def _default_samples(settings: Settings, rows: int, ranks: int) -> int:
    if settings.workload:
        return WORKLOADS[settings.workload].samples * math.ceil(ranks / 8) * _scale(settings)
    batch_size = _batch_size(settings, rows, ranks)
    to_time = min(_BATCHES_TO_TIME * batch_size, _SAMPLES_TO_TIME)
    return max(rows, to_time, _SYNCHRONOUS_STEPS_TO_LEARN * ranks * batch_size)
