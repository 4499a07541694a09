"""The result of a run: one versioned JSON file, from which every report is made."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from psbench.files import replacing

SCHEMA = 1


@dataclass(frozen=True, kw_only=True)
class Point:
    """Accuracy on held-out rows after so much training. None where it is undefined."""

    samples: int
    seconds: float
    auc: float | None
    log_loss: float | None
    validation_log_loss: float | None


@dataclass(frozen=True, kw_only=True)
class Repeat:
    seed: int
    seconds: float
    samples_per_s: float
    auc: float | None
    log_loss: float | None
    time_to_target_s: float | None
    curve: list[Point]


@dataclass(frozen=True, kw_only=True)
class Check:
    passed: bool
    detail: str


@dataclass(frozen=True, kw_only=True)
class Result:
    """One strategy. Figures are medians over its repeats, and None until it has one."""

    strategy: str
    workers: int = 0
    servers: int = 0
    threads: int | None = None  # a worker's, for BLAS
    device: str | None = None  # the workers'
    compress: str | None = None
    crosses_nodes: bool = False
    uses_collectives: bool = False
    skipped: str | None = None
    diverged: bool = False
    lr: float | None = None
    sparse_lr: float | None = None
    global_batch: int | None = None
    updates: int | None = None
    samples: int | None = None
    samples_per_s: float | None = None
    repeats: list[Repeat] = field(default_factory=list)
    auc: float | None = None
    log_loss: float | None = None
    time_to_target_s: float | None = None
    bytes_per_sample: float | None = None
    phases_s: dict[str, float] | None = None
    phases_cpu_s: dict[str, float] | None = None
    server_phases_s: dict[str, float] | None = None
    server_phases_cpu_s: dict[str, float] | None = None
    staleness: dict[str, float] | None = None
    peak_rss_bytes: dict[str, int | None] | None = None
    check: Check | None = None

    @property
    def spread(self) -> float:
        """Half the range of the repeats' speeds, as a share of their median."""
        speeds = [repeat.samples_per_s for repeat in self.repeats]
        return (max(speeds) - min(speeds)) / 2 / self.samples_per_s if self.samples_per_s else 0.0


@dataclass(frozen=True, kw_only=True)
class ClusterFacts:
    ranks: int
    nodes: int
    machines: int
    cores: int
    oversubscribed: bool
    processor: str
    device: str
    gpu: str | None = None
    gpus: int = 0
    collectives: str = "mpi"
    mpi: str
    cuda_aware: bool
    versions: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class DataFacts:
    name: str
    train_rows: int
    validation_rows: int
    test_rows: int
    dense_features: int
    slots: int
    positive_label: str | None = None
    best_auc: float | None  # of the hidden model, where the labels were generated


@dataclass(frozen=True, kw_only=True)
class Record:
    schema: int = SCHEMA
    started: str
    complete: bool
    config: dict[str, Any]
    cluster: ClusterFacts
    data: DataFacts
    target_auc: float | None
    warnings: list[str]
    results: list[Result]

    def write(self, path: Path) -> None:
        """Atomically, so that a run that is killed leaves its last whole record."""
        with replacing(path) as file:
            file.write(json.dumps(asdict(self), indent=1, allow_nan=False) + "\n")
