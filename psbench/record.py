"""The result of a run: one versioned JSON file, from which every report is made."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from psbench.errors import InputError, SaveError
from psbench.files import replacing
from psbench.metric import AUC, Metric

SCHEMA = 3  # 2 also had each score under its first name
# Settings that say where results go or how long to wait, and change no result.
INCIDENTAL = ("out", "html", "trace", "dry_run", "timeout", "cache_dir")
# What schema 1 called these keys.
_FIRST_NAMES = {
    "score": "auc",
    "loss": "log_loss",
    "validation_loss": "validation_log_loss",
    "validation_score": "validation_auc",
    "target": "target_auc",
}
_NESTED = ("results", "repeats", "curve", "tuning")

# A stored number outside these bounds, or NaN, is damage.
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Score = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


class _Shown(msgspec.Struct):
    """The settings that reports compute with."""

    samples: Count
    repeats: Count
    simulate: str | None = None
    batch_size: Count | None = None
    global_batch: Count | None = None
    cap: Count | None = None


@dataclass(frozen=True, kw_only=True)
class Point:
    """The metric and the loss on held-out rows after so much training. None where undefined."""

    samples: Count
    seconds: Amount
    score: Score | None
    loss: Score | None
    validation_score: Score | None = None
    validation_loss: Score | None = None


def crossing(
    curve: list[Point], target: float | None, metric: Metric
) -> tuple[float, float] | None:
    """The seconds and samples at which the score first reaches the target, between two points."""
    for before, after in pairwise(curve):
        if target is None or before.score is None or after.score is None:
            continue
        if metric.reaches(after.score, target):
            if metric.reaches(before.score, target):  # untrained weights are good enough
                return None
            share = (target - before.score) / (after.score - before.score)
            return (
                before.seconds + share * (after.seconds - before.seconds),
                before.samples + share * (after.samples - before.samples),
            )
    return None


@dataclass(frozen=True, kw_only=True)
class Census:
    """What a bounded table holds at the end of a training, and what it has dropped."""

    rows: Count = 0
    most_rows: Count = 0  # the sum of each shard's peak
    waiting: Count = 0  # keys that are counted, and have no row yet
    size_bytes: Count = 0  # of one copy, at its peak
    gradients: Count = 0  # of waiting keys, one for each key and update
    forgotten: Count = 0  # waiting keys
    expired: Count = 0
    evicted: Count = 0  # to keep to the capacity

    def __str__(self) -> str:
        dropped = {
            "expired rows": self.expired,
            "rows beyond the capacity": self.evicted,
            "gradients of waiting keys": self.gradients,
            "counts of waiting keys": self.forgotten,
        }
        losses = ", ".join(f"{count:,} {what}" for what, count in dropped.items() if count)
        waiting = f" and {self.waiting:,} waiting keys" * bool(self.waiting)
        size = f"{self.size_bytes / 1e6:,.1f} MB at most"
        return f"{self.rows:,} rows{waiting}, {size}; dropped {losses or 'nothing'}"


@dataclass(frozen=True, kw_only=True)
class Repeat:
    seed: Annotated[int, Meta(ge=0)]
    seconds: Amount
    samples_per_s: Amount  # from empty tables, so with the making of rows
    steady_samples_per_s: Amount | None = None  # on samples whose rows all exist
    score: Score | None
    loss: Score | None
    time_to_target_s: Amount | None
    curve: list[Point]
    bounded_tables: dict[str, Census] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if 0 in (self.seconds, self.samples_per_s, self.time_to_target_s):
            raise ValueError("a repeat has a time or a speed of 0")

    def timed_to(self, target: float | None, metric: Metric) -> "Repeat":
        reached = crossing(self.curve, target, metric)
        return replace(self, time_to_target_s=reached and reached[0])


@dataclass(frozen=True, kw_only=True)
class Load:
    """What one rank did in a run: medians over the repeats."""

    rank: Count
    samples: Count  # 0 on a server
    sent_bytes: Count
    compute_s: Amount
    wait_s: Amount
    busy_s: Amount  # on the clock and not waiting


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One training of a search, scored on validation rows."""

    lr: Amount
    sparse_lr: Amount
    servers: Count
    batch_size: Count | None = None
    options: dict[str, Count] = field(default_factory=dict)  # the strategy's own
    samples: Count | None = None  # that it trained on before it arrived or was dropped
    validation_score: Score | None  # the best of its curve; None if it diverged
    samples_to_goal: Amount | None
    seconds_to_goal: Amount | None
    chosen: bool = False


@dataclass(frozen=True, kw_only=True)
class Check:
    passed: bool
    detail: str


@dataclass(frozen=True, kw_only=True)
class Result:
    """One strategy. Figures are medians over its repeats, and None until it has one."""

    strategy: str
    workers: Count = 0
    servers: Count = 0
    threads: Count | None = None  # a worker's
    device: str | None = None  # the workers'
    compress: str | None = None
    crosses_nodes: bool = False
    uses_collectives: bool = False
    skipped: str | None = None
    diverged: bool = False
    lr: Amount | None = None
    sparse_lr: Amount | None = None
    global_batch: Count | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the strategy's own
    updates: Count | None = None
    samples: Count | None = None
    samples_per_s: Amount | None = None
    steady_samples_per_s: Amount | None = None
    repeats: list[Repeat] = field(default_factory=list)
    score: Score | None = None
    loss: Score | None = None
    time_to_target_s: Amount | None = None
    bytes_per_sample: Amount | None = None
    phases_s: dict[str, Amount] | None = None
    phases_cpu_s: dict[str, Amount] | None = None
    server_phases_s: dict[str, Amount] | None = None
    server_phases_cpu_s: dict[str, Amount] | None = None
    staleness: dict[str, Count | Amount] | None = None
    peak_rss_bytes: dict[str, Count | None] | None = None
    check: Check | None = None
    worker_loads: list[Load] = field(default_factory=list)
    server_loads: list[Load] = field(default_factory=list)
    # The mean worker's seconds in phases that send or wait; and of those, the seconds by which
    # the slowest worker's compute held it up.
    exchange_s: Amount | None = None
    straggling_s: Amount | None = None
    # Pushes over all repeats that were 0, 1, 2 to 3, 4 to 7, ... updates stale.
    staleness_histogram: list[Count] = field(default_factory=list)
    tuning: list[Trial] = field(default_factory=list)
    recipe: list[str] = field(default_factory=list)  # the lines that train under it
    core_each: Repeat | None = None  # a simulated round, where the real ranks shared cores

    def timed_to(self, target: float | None, metric: Metric) -> "Result":
        """With the times at which its curves reach this target."""
        repeats = [repeat.timed_to(target, metric) for repeat in self.repeats]
        middle = median([repeat.time_to_target_s or math.inf for repeat in repeats] or [math.inf])
        return replace(
            self,
            repeats=repeats,
            time_to_target_s=middle if middle < math.inf else None,
            core_each=self.core_each and self.core_each.timed_to(target, metric),
        )

    @property
    def was_stale(self) -> bool:
        return any(self.staleness_histogram[1:])

    @property
    def spread(self) -> float:
        """Half the range of the repeats' speeds, as a share of their median."""
        speeds = [repeat.samples_per_s for repeat in self.repeats]
        return (max(speeds) - min(speeds)) / 2 / self.samples_per_s if self.samples_per_s else 0.0


@dataclass(frozen=True, kw_only=True)
class ClusterFacts:
    ranks: Count
    nodes: Count
    machines: Count
    cores: Count
    oversubscribed: bool
    processor: str
    device: str
    gpu: str | None = None
    gpus: Count = 0
    collectives: str = "mpi"
    mpi: str
    cuda_aware: bool
    versions: dict[str, str]
    network: str | None = None  # the user's own words, from PSBENCH_NETWORK, or a simulation's
    simulated: bool = False


@dataclass(frozen=True, kw_only=True)
class SimulationError:
    """How far simulations were from real runs, each as a share of the real figure."""

    runs: Count
    most_ranks: Count
    median: Amount  # in speed
    worst: Amount
    time_median: Amount  # in time to target

    def __str__(self) -> str:
        return (
            f"Against {self.runs} real runs on up to {self.most_ranks} ranks, simulated speeds "
            f"were off by {self.median:.0%} (median) and {self.worst:.0%} (worst), and times to "
            f"target by {self.time_median:.0%} (median). Larger clusters were not compared."
        )


@dataclass(frozen=True, kw_only=True)
class DataFacts:
    name: str
    train_rows: Count
    validation_rows: Count
    test_rows: Count
    dense_features: Count
    slots: Count
    positive_label: str | None = None
    best_auc: Amount | None  # of the hidden model, where the labels were generated


@dataclass(frozen=True, kw_only=True)
class TableFacts:
    """A table's size, and how far the samples' keys overlap. A dense table is one row."""

    name: str
    sparse: bool
    row_bytes: Count  # the weights, as they travel
    held_row_bytes: Count  # with optimizer state and the row's share of the index
    keys_per_sample: Amount = 0.0
    rows: Count | None = None  # if the model fixes their number
    # The first `samples[i]` training rows hold `distinct_keys[i]` keys.
    samples: list[Count] = field(default_factory=list)
    distinct_keys: list[Count] = field(default_factory=list)

    def __post_init__(self) -> None:
        rising = all(a < b for a, b in pairwise([0, *self.samples]))
        if not rising or len(self.samples) != len(self.distinct_keys):
            raise ValueError("a table's samples must rise, and each have a count of keys")


@dataclass(frozen=True, kw_only=True)
class Work:
    """What the model's forward and backward passes take, as counted."""

    flops: Amount  # for each sample
    touched_bytes: Amount  # likewise
    launches: Count = 12  # of kernels in a step; those of a built-in model are fused
    keeps_dense: bool = False  # whether synchronous workers hold and update its dense weights

    @classmethod
    def of(cls, tables: Sequence[TableFacts]) -> "Work":
        """If each dense weight multiplies once for each sample, as in a perceptron.

        A key's row is read and pooled, and then read by the next layer; likewise backwards.
        """
        weights = sum(table.row_bytes for table in tables if not table.sparse) / 4
        keyed_bytes = sum(table.keys_per_sample * table.row_bytes for table in tables)
        return cls(flops=6 * weights, touched_bytes=8 * keyed_bytes)


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """Where a run stands in a sweep."""

    point: dict[str, Any]  # the value on each axis
    scaling: str | None  # strong or weak, if ranks are an axis
    shared: dict[str, Any]  # what all its points were asked for


class Estimate(NamedTuple):
    """What a dry run expects of one strategy. It is printed, and never part of a record."""

    strategy: str
    skipped: str | None
    table_bytes: int = 0  # in the fullest machine or GPU
    samples_per_s: float = 0.0
    trainings: int = 0
    seconds: float = 0.0  # of all its trainings


class CutShortError(InputError):
    """A file is no whole JSON."""


@dataclass(frozen=True)
class _JsonFile:
    def write(self, path: Path) -> None:
        """Atomically, so that a run that is killed leaves its last whole record."""
        try:
            with replacing(path) as file:
                file.write(json.dumps(asdict(self), indent=1, allow_nan=False) + "\n")
        except OSError as error:
            raise SaveError(
                f"cannot write {path}: {error.strerror}. Make room there, or give another --out."
            ) from error


@dataclass(frozen=True, kw_only=True)
class Record(_JsonFile):
    schema: Count = SCHEMA
    started: str
    complete: bool
    config: dict[str, Any]
    cluster: ClusterFacts
    data: DataFacts
    metric: Metric = AUC
    target: Score | None
    chance: Score | None = None  # the score of a model that learns nothing
    elapsed_s: Amount | None = None
    warnings: list[str]
    results: list[Result]
    sweep: Sweep | None = None
    own_optimizer: bool = False  # whether the model brought one, in place of the config's
    tables: list[TableFacts] = field(default_factory=list)  # once complete
    work: Work | None = None  # likewise
    simulation_error: SimulationError | None = None  # if any of its figures is simulated
    graph_failure: str | None = None  # why some rank could not capture a CUDA graph

    @property
    def raced(self) -> bool:
        """Whether each run ended at the target."""
        return bool(self.config.get("cap")) and self.target is not None

    def with_target(self, target: float) -> "Record":
        """Decided again from the curves."""
        self.metric.require_target(target, self.chance)
        results = [result.timed_to(target, self.metric) for result in self.results]
        for result in results if self.raced else []:
            for repeat in result.repeats:
                cut_short = repeat.curve[-1].samples < self.config["cap"] and not result.diverged
                if cut_short and not repeat.time_to_target_s:
                    raise InputError(
                        f"{result.strategy} stopped at {self.metric.at(self.target)}, so the "
                        f"record cannot say when it would reach {target:g}. Give an easier target, "
                        "or run again with this one."
                    )
        return replace(self, target=target, results=results)

    @classmethod
    def read(cls, path: Path) -> "Record":
        """Fields that a later release added within this schema are ignored."""
        remedy = "Give a .json file that psbench run or psbench sweep wrote."
        try:
            stored = json.loads(path.read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}. {remedy}") from error
        except (ValueError, RecursionError) as error:
            raise CutShortError(
                f"{path} is not JSON, or is cut short: {error}. {remedy}"
            ) from error
        schema = stored.get("schema") if isinstance(stored, dict) else None
        if type(schema) is int and schema > SCHEMA:
            raise InputError(
                f"{path} has schema {schema}; this psbench reads {SCHEMA}. Upgrade it."
            )
        if schema not in (1, 2, SCHEMA) or "results" not in stored:
            raise InputError(f"{path} is not the record of a run. {remedy}")
        try:
            stored = _from_schema_1(stored) if schema == 1 else stored
            record = msgspec.convert(stored | {"schema": SCHEMA}, cls)
            msgspec.convert(record.config, _Shown)
        except (msgspec.ValidationError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}. Restore it, or run again.") from error
        for settings in (record.config, record.sweep.shared if record.sweep else {}):
            if (target := settings.pop("target_auc", None)) is not None:  # an earlier flag
                settings["target"] = target
        return record


@dataclass(frozen=True, kw_only=True)
class CommResult:
    """One operation at one size. Times are medians over the trials."""

    operation: str
    size_bytes: int
    workers: int
    servers: int
    seconds: float  # through psbench, without the optimizer
    mpi_seconds: float
    updating_seconds: float | None  # with the optimizer
    share_of_mpi: float  # of its speed: the median over pairs of trials
    wrong_values: int
    trials_s: dict[str, list[float]]


@dataclass(frozen=True, kw_only=True)
class Link:
    """Between the first two nodes."""

    bits_per_s: Annotated[float, Meta(gt=0, le=1e15)]  # while all ranks of one send
    latency_s: Amount  # half a round trip


@dataclass(frozen=True, kw_only=True)
class CommRecord(_JsonFile):
    comm_schema: int = 1
    cluster: ClusterFacts
    optimizer: str
    results: list[CommResult]
    link: Link | None = None

    @classmethod
    def read_profile(cls, path: Path) -> "CommRecord":
        """One that has timed a link."""
        remedy = "Make one on two nodes or more, with: psbench comm --out FILE.json"
        try:
            record = msgspec.json.decode(path.read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError) as error:
            raise InputError(f"cannot read the profile {path}: {error}. {remedy}") from error
        if record.comm_schema > cls.comm_schema:
            raise InputError(f"{path} has comm_schema {record.comm_schema}. Upgrade psbench.")
        timed = (min(r.size_bytes, r.workers, r.seconds, r.mpi_seconds) > 0 for r in record.results)
        if not (record.link and 1 < record.cluster.nodes <= record.cluster.ranks and all(timed)):
            raise InputError(f"the profile {path} has timed no link between nodes. {remedy}")
        return record


def _parts(stored: Any) -> Iterator[dict[str, Any]]:
    """A stored record, and its results, repeats, points and trials."""
    if isinstance(stored, dict):
        yield stored
        for parts in map(stored.get, _NESTED):
            for part in parts if isinstance(parts, list) else []:
                yield from _parts(part)


def _from_schema_1(stored: dict[str, Any]) -> dict[str, Any]:
    """It called every metric AUC, and named a user's own only in a warning."""
    for part in _parts(stored):
        part |= {name: part[first] for name, first in _FIRST_NAMES.items() if first in part}
    if "What is shown as AUC is the metric of" in str(stored.get("warnings")):
        return stored | {"metric": asdict(Metric("metric", own=True))}
    return stored | {"chance": 0.5}
