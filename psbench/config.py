"""The settings of a run. Each is a flag, and a key of a config file. None means "choose for me"."""

import difflib
import math
import re
import tomllib
from collections.abc import Iterable
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

from psbench.errors import InputError

SCHEMA = 1

_EXCLUSIVE = (
    ("workload", "data"),
    ("batch_size", "global_batch"),
    ("samples", "epochs"),
    ("skew", "data"),
)
_NEED_DATA = ("format", "label", "test_data", "dense", "categorical", "ignore", "slots", "max_rows")


def setting(default: Any, help: str, least: float | None = None, most: float = math.inf) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "most": most})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    strategies: str = setting(
        "single,allreduce,hogwild,ps-sync,ps-async",
        "Names or module:Class, with commas between; or all.",
    )
    workload: str | None = setting(None, "Generated data: ctr (the default), sparse or dense.")
    skew: float | None = setting(None, "A workload's Zipf exponent. Default: 1.1.", least=0, most=4)
    data: str | None = setting(None, "Your own file, folder or pattern, in place of a workload.")
    format: str | None = setting(None, "csv, parquet, libsvm and more. Recognised if left out.")
    label: str | None = setting(None, "The label column, by name or by number from 1.")
    test_data: str | None = setting(None, "Rows to score on. Default: the last 20% of --data.")
    dense: str | None = setting(None, "Columns to read as numbers, with commas between.")
    categorical: str | None = setting(None, "Columns to read as ids.")
    ignore: str | None = setting(None, "Columns to leave out.")
    slots: str | None = setting(None, "MultiSlot text's schema: label,dense:float,C1..C26.")
    max_rows: int | None = setting(None, "Read only the first rows of --data.", least=1)
    eval_rows: int | None = setting(None, "Score on at most this many held-out rows.", least=1)
    cache_dir: str | None = setting(None, "For converted data. Default: ~/.cache/psbench/data.")
    validation_rows: int | None = setting(
        None, "Training rows set aside to pick the best point of a run.", least=0
    )
    model: str | None = setting(None, "logistic, fm, deepfm, dlrm, mlp, or your module:function.")
    width: int = setting(16, "Embedding width.", least=1, most=4096)
    table: str = setting("plain", "Sparse rows: plain, or ctr, which count shows and clicks.")
    cvm: str = setting("on", "Whether the model sees a CTR table's counts: on or off.")
    embedx_threshold: float = setting(10.0, "The score that earns a CTR row its vector.", least=0)
    show_decay: float = setting(0.98, "A shrink's factor on CTR counts.", least=0, most=1)
    delete_threshold: float = setting(0.8, "A shrink evicts CTR rows that score less.", least=0)
    optimizer: str = setting("adagrad", "sgd, momentum, adagrad, rowwise-adagrad, adam or ftrl.")
    sparse_optimizer: str | None = setting(None, "Another optimizer for sparse rows.")
    lr: float | None = setting(None, "Learning rate. Default: suits each global batch.", least=0)
    sparse_lr: float | None = setting(None, "Another rate for sparse rows; 0 freezes.", least=0)
    l1: float = setting(0.0, "FTRL's L1 penalty.", least=0)
    l2: float = setting(0.0, "FTRL's L2 penalty.", least=0)
    batch_size: int | None = setting(None, "Samples per worker and step.", least=1, most=2**22)
    global_batch: int | None = setting(
        None, "Samples per update, the same under every strategy.", least=1, most=2**22
    )
    samples: int | None = setting(None, "Samples to train on.", least=1, most=2**53)
    epochs: int | None = setting(None, "Passes over the training rows.", least=1, most=2**20)
    target_auc: float | None = setting(
        None, "The accuracy to reach. Default: near single's best.", least=-1e30
    )
    seed: int = setting(0, "Seeds the data and the initial weights.", least=0)
    servers: int | None = setting(None, "Server ranks. Default: a quarter of the ranks.", least=1)
    server_nodes: int | None = setting(None, "Give servers the last N nodes.", least=1)
    staleness: int = setting(3, "Steps by which a ps-ssp worker may lead the slowest.", least=0)
    ranks_per_trainer: int = setting(1, "Workers of a node that servers see as one.", least=1)
    merge_steps: int | None = setting(None, "downpour: steps summed into a dense push.", least=1)
    pull_every: int = setting(1, "downpour: dense pushes between dense pulls.", least=1)
    pull_tables: str | None = setting(None, "downpour: the tables that are pulled. Default: all.")
    push_tables: str | None = setting(None, "downpour: the tables that are pushed. Default: all.")
    geo_steps: int | None = setting(None, "geo: local steps between exchanges.", least=1)
    pass_steps: int | None = setting(None, "heter: steps in a pass.", least=1)
    compress: str | None = setting(None, "fp16, bf16, or topk:R to send the largest share R.")
    strategy_options: str | None = setting(None, "NAME=VALUE,... for a strategy of your own.")
    threads: int | None = setting(
        None, "A worker's BLAS threads. Default: what is fastest.", least=1
    )
    device: str = setting("auto", "auto, cpu or cuda.")
    server_device: str = setting("auto", "auto, cpu or cuda. auto: a server's GPU, if it has one.")
    share_gpus: str = setting("off", "on: ranks take turns on GPUs where there are too few.")
    cuda_aware: str = setting("auto", "Hand GPU memory straight to MPI: auto, on or off.")
    collectives: str = setting("auto", "Between GPUs: auto, nccl or mpi.")
    repeats: int = setting(3, "Measurements of each strategy.", least=1)
    tune: bool = setting(False, "Search each strategy's learning rate and server count first.")
    dry_run: bool = setting(False, "Only estimate memory and duration.")
    straggler: str | None = setting(None, "Slow ranks: RANKS:FACTOR, or RANKS:FACTOR:CHANCE.")
    trace: str | None = setting(None, "A file for every rank's timeline, which Perfetto opens.")
    html: str | None = setting(None, "The report's file, or none. Default: beside the record.")
    timeout: float = setting(300.0, "Seconds to wait for a rank before giving up.", least=1)
    out: str | None = setting(None, "The record's file. Default: results/psbench-TIME.json.")

    def __post_init__(self) -> None:
        _require_in_range(self)
        for first, second in _EXCLUSIVE:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise InputError(f"{flag(first)} and {flag(second)} conflict: give only one.")
        for name in _NEED_DATA:
            if getattr(self, name) is not None and self.data is None:
                raise InputError(f"{flag(name)} describes a file: give --data too.")


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Settings):
    strategy: str | None = setting(None, "The strategy to train under.")
    checkpoint: str | None = setting(None, "The folder to save the model in.")
    resume: bool = setting(False, "Go on from the checkpoint, with its settings unless given.")
    save_every: int | None = setting(
        None, "Samples between checkpoints. Default: save only at the end.", least=1, most=2**53
    )
    shrink_every: int | None = setting(
        None, "Samples between decaying and evicting CTR rows. Default: never.", least=1, most=2**53
    )
    lr_schedule: str = setting("constant", "constant, linear or cosine.")
    warmup_samples: int = setting(0, "Samples over which the rate first rises from 0.", least=0)


# The settings that only a comparison of strategies has a use for.
COMPARING = (
    *("strategies", "validation_rows", "target_auc", "repeats", "out"),
    *("tune", "dry_run", "straggler", "trace", "html"),
)


def _as_in_run(name: str) -> Any:
    entry = Settings.__dataclass_fields__[name]
    return field(default=entry.default, metadata=entry.metadata)


@dataclass(frozen=True, kw_only=True)
class InferSettings:
    checkpoint: str | None = setting(None, "The folder that train wrote.")
    data: str | None = setting(None, "The rows to predict, with or without the label column.")
    out: str | None = setting(None, "The CSV file to write.")
    cache_dir: str | None = _as_in_run("cache_dir")
    strategy: str | None = setting(None, "Default: the checkpoint's, where that can run.")
    servers: int | None = _as_in_run("servers")
    server_nodes: int | None = _as_in_run("server_nodes")
    device: str = _as_in_run("device")
    server_device: str = _as_in_run("server_device")
    share_gpus: str = _as_in_run("share_gpus")
    cuda_aware: str = _as_in_run("cuda_aware")
    collectives: str = _as_in_run("collectives")
    timeout: float = _as_in_run("timeout")

    def __post_init__(self) -> None:
        _require_in_range(self)


def _require_in_range(settings: Settings | InferSettings) -> None:
    for entry in fields(settings):
        value, least, most = (
            getattr(settings, entry.name),
            *map(entry.metadata.get, ("least", "most")),
        )
        if None not in (value, least) and not (least <= value <= most and value != math.inf):
            limit = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise InputError(f"{flag(entry.name)} is {value}, but must be a number {limit}.")


def choose(what: str, name: str, known: Iterable[str]) -> str:
    """`name` as it is spelled among `known`."""
    known, spelled = list(known), name.strip().lower()
    if spelled in known:
        return spelled
    close = difflib.get_close_matches(spelled, known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(known)}."
    raise InputError(f"unknown {what} {name!r}. {hint}")


def listed(names: str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()]


def compression(text: str | None) -> tuple[str | None, float | None]:
    """The method, and for top-k the share that is sent."""
    if text is None:
        return None, None
    method, colon, share = text.partition(":")
    method = choose("compression", method, ["fp16", "bf16", "topk"])
    if method != "topk" and not colon:
        return method, None
    if (
        method != "topk"
        or not re.fullmatch(r"\d*\.?\d+(e-\d+)?", share)
        or not 0 < float(share) <= 1
    ):
        raise InputError(
            f"--compress {text} must be fp16, bf16, or topk:R with R above 0 and up to 1."
        )
    return method, float(share)


def read_config(path: Path, known: Iterable[Field[Any]] = fields(Settings)) -> dict[str, Any]:
    """The settings in a TOML file. Each value is read as its flag would read it."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as TOML in UTF-8: {error}") from error
    if (schema := table.pop("schema", SCHEMA)) != SCHEMA:
        raise InputError(f"{path} has schema {schema!r}; this psbench reads {SCHEMA}. Upgrade it.")
    kinds: dict[str, Any] = {entry.name: (*get_args(entry.type), entry.type)[0] for entry in known}
    settings = {}
    for key, value in table.items():
        if isinstance(value, dict):
            raise InputError(f"{path} has a section [{key}]. Put settings at the top level.")
        name = choose(f"setting in {path}:", key.replace("-", "_"), kinds)
        if name in settings:
            raise InputError(f"{path} sets {name} twice. Remove one.")
        if kinds[name] is bool:
            if not isinstance(value, bool):
                raise InputError(f"{path} sets {key} to {value!r}, but it must be true or false.")
            settings[name] = value
            continue
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        try:
            settings[name] = kinds[name](text)
        except ValueError:
            needed = "a whole number" if kinds[name] is int else "a number"
            raise InputError(f"{path} sets {key} to {text}, but it must be {needed}.") from None
    return settings


def overlay(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Flags over a file's settings. A flag also displaces the setting that it conflicts with."""
    displaced = {a for pair in _EXCLUSIVE for a, b in (pair, pair[::-1]) if b in given}
    if "workload" in given:
        displaced.update(_NEED_DATA)
    return {name: value for name, value in stored.items() if name not in displaced} | given
