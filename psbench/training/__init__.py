"""Training one model to keep, and predicting with it."""

from dataclasses import dataclass

from psbench.cluster.devices import DeviceOptions
from psbench.cluster.topology import RoleOptions
from psbench.config import COMMON, Options, option
from psbench.data.source import DataOptions
from psbench.runtime.settings import Settings
from psbench.training.schedule import DECAYS


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Options):
    title = "Training"
    strategy: str | None = option(None, "The strategy to train under.", group=COMMON)
    checkpoint: str | None = option(None, "The folder to save the model in.", group=COMMON)
    resume: bool = option(
        False, "Go on from the checkpoint, with its settings unless given.", group=COMMON
    )
    init_from: str | None = option(
        None, "Train this earlier checkpoint on new --data, with its settings unless given."
    )
    save_every: str | None = option(
        None, "Samples between checkpoints, or a time such as 10m. Default: save only at the end."
    )
    lr_schedule: str = option("constant", "How the rate decays.", choices=tuple(DECAYS))
    warmup_samples: int = option(0, "Samples over which the rate first rises from 0.", least=0)


@dataclass(frozen=True, kw_only=True)
class TrainSettings(TrainingOptions, Settings):
    """Of `psbench train`."""


@dataclass(frozen=True, kw_only=True)
class InferOptions(Options):
    title = COMMON
    checkpoint: str | None = option(None, "The folder that train wrote.")
    data: str | None = option(None, "The rows to predict, with or without the label column.")
    out: str | None = option(None, "The CSV file to write.")
    strategy: str | None = option(None, "Default: the checkpoint's, where that can run.")
    model: str | None = option(None, "For your own model: its module:function.")
    cache_dir: str | None = option(None, DataOptions.declared()["cache_dir"].help)


@dataclass(frozen=True, kw_only=True)
class InferSettings(InferOptions, RoleOptions, DeviceOptions):
    """Of `psbench infer`."""
