"""Which rows to use: the options that say so, the files that they name, and a bar for reading.

It imports no reader, so that --help is quick.
"""

import glob
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote

from psbench.config import COMMON, Options, listed, option
from psbench.data.objectives import LABEL_KINDS
from psbench.errors import InputError, duration

# Told what is being done, and what share of it is done.
Progress = Callable[[str, float], None]

KEY_VERSION = 3  # Raise it with any change to how a value becomes a key, a feature or a class.

_RANGE = re.compile(r"(\D*)(\d{1,5})\.\.\1(\d{1,5})(:\w+)?")
_NULLS = "__HIVE_DEFAULT_PARTITION__", "NULL"
_BAR_WIDTH = 20
_INTERVAL_S = 2.0
LONG_S = 10.0  # a shorter wait needs no estimate


@dataclass(frozen=True, kw_only=True)
class FileOptions(Options):
    title = "How --data is read"
    format: str | None = option(None, "csv, parquet, libsvm and more. Recognised if left out.")
    label: str | None = option(None, "The label column, by name or by number from 1.", group=COMMON)
    label_kind: str | None = option(
        None, "What the label is. Default: binary, but a rating is a number.", choices=LABEL_KINDS
    )
    positive: str | None = option(None, "The value of a binary label that counts as yes.")
    weight: str | None = option(None, "The column that says how much each row counts.")
    group: str | None = option(None, "Score by AUC within each value of this column.")
    dense: str | None = option(None, "Columns to read as numbers, with commas between.")
    time: str | None = option(None, "Columns to read as dates or Unix times.")
    categorical: str | None = option(None, "Columns to read as ids.")
    ignore: str | None = option(None, "Columns to leave out.")
    slots: str | None = option(None, "MultiSlot text's schema: label,dense:float,C1..C26.")
    split: str | None = option(None, "Columns whose cells hold many ids: genres,tags:space.")
    share: str | None = option(None, "Columns that hold the same ids: item+history,user+friend.")
    key_version: int | None = option(
        None, "1 or 2 reads values as older releases did.", least=1, most=KEY_VERSION
    )
    max_rows: int | None = option(None, "Read only the first rows of --data.", least=1)

    @property
    def version(self) -> int:
        return self.key_version or KEY_VERSION


# The options that shape an encoding. The others hold for one source.
FITTING = [
    name for name in FileOptions.declared() if name not in ("format", "weight", "group", "max_rows")
]


class TestOptions(FileOptions):
    """Of --test-data. It need not have weights, since it is often the rows before sampling."""


@dataclass(frozen=True, kw_only=True)
class DataOptions(FileOptions):
    title = "Data"
    data: str | None = option(
        None, "Your own file, folder or pattern, in place of a workload.", group=COMMON
    )
    workload: str | None = option(
        None, "ctr (the default), sparse or dense, which are generated; or purchases.", group=COMMON
    )
    skew: float | None = option(None, "A workload's Zipf exponent. Default: 1.1.", least=0, most=4)
    test_data: str | None = option(None, "Rows to score on. Default: the last 20% of --data.")
    eval_rows: int | None = option(None, "Score on at most this many held-out rows.", least=1)
    validation_rows: int | None = option(
        None, "Training rows set aside to pick the best point of a run.", least=0
    )
    cache_dir: str | None = option(None, "For converted data. Default: ~/.cache/psbench/data.")
    seed: int = option(0, "Seeds the data and the initial weights.", least=0)


def quiet(doing: str, done: float) -> None:
    pass


class Bar:
    """A line now and then, and none for a small file. Under mpirun, output cannot be redrawn."""

    def __init__(self) -> None:
        self._started = self._shown = time.monotonic()
        self._last, self._stage, self._stage_started = "", "", self._started
        self._reported = self._started

    def __call__(self, doing: str, done: float) -> None:
        now, state = time.monotonic(), f"{doing}: {done:.0%}"
        if doing != self._stage:
            self._stage, self._stage_started = doing, self._reported
        self._reported = now
        if now - self._shown >= _INTERVAL_S and state != self._last:
            self._shown, self._last = now, state
            state += time_left(now - self._stage_started, done)
            print(progress_line(state, done, self._started), file=sys.stderr, flush=True)


def time_left(spent_s: float, done: float) -> str:
    """To end a line of progress with, if the rest goes as fast as this share did."""
    left_s = spent_s * (1 - done) / done if done else 0
    return f", about {duration(left_s)} left" if left_s >= LONG_S else ""


def progress_line(doing: str, done: float, started: float) -> str:
    elapsed_s = time.monotonic() - started
    return f"[{'#' * round(done * _BAR_WIDTH):.<{_BAR_WIDTH}}] {elapsed_s:4.0f} s  {doing}"


class Source(NamedTuple):
    name: str  # as the user gave it
    files: list[Path]
    options: FileOptions
    progress: Progress

    @classmethod
    def at(cls, name: str, options: FileOptions | None = None, progress: Progress = quiet) -> Self:
        return cls(str(name), find_files(name), options or FileOptions(), progress)

    def partitions(self, own: Sequence[str], trained: Sequence[str] | None) -> list[str]:
        """The columns that folders such as `country=de` add to the files' `own`.

        They are those that a model was `trained` on, or else those below what the user named.
        """
        found = dict.fromkeys(pair for file in self.files for pair in partition(file).items())
        if trained is not None:
            wanted = {name for name, _ in found}.intersection(trained)
            names = [name for name in trained if name in wanted]
        else:
            named = partition(Path(os.path.expanduser(self.name), "file")).items()  # noqa: PTH111
            names = [pair[0] for pair in found if pair not in named and self.options.version > 2]
        taken = set(map(str.lower, own))
        return [name for name in dict.fromkeys(names) if name.lower() not in taken]


def partition(file: Path) -> dict[str, str]:
    """The values that a file's folders hold, as Hive, Spark and DuckDB write them."""
    folders = os.fsencode(os.path.abspath(file.parent)).decode(errors="replace")  # noqa: PTH100
    return {
        unquote(name): "" if value in _NULLS else unquote(value).replace("\0", "").strip()
        for name, value in re.findall("/([^/=]+)=([^/]*)", folders)
    }


def find_files(name: str | Path) -> list[Path]:
    """A file, or those in a folder or matching a pattern, with day_2 before day_10."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    if not str(name):
        raise InputError("The data's path is empty. Give a file, a folder or a pattern.")
    if os.path.isfile(path):  # noqa: PTH113 (Path's raises where we may not look)
        return [path]
    pattern = glob.escape(str(path)) if os.path.exists(path) else str(path)  # noqa: PTH110
    matches = [Path(match) for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207
    if not matches:
        raise InputError(f"There is no file {path}.")
    try:
        found = {file for match in matches for file in _files_under(match, match == path)}
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not found:
        raise InputError(f"{path} holds no files with data.")
    return sorted(found, key=lambda file: natural_order(str(file)))


def require_outside(data: str, flag: str, path: str | Path) -> None:
    """What psbench writes at `path` must not be read as data the next time."""
    root, own = (Path(os.path.realpath(os.path.expanduser(name))) for name in (data, path))  # noqa: PTH111
    for place in (own, *own.parents):
        if place == root or (not root.exists() and place.match(str(root))):
            raise InputError(
                f"{flag} {path} is among the data in {data}, and would be read as rows. Give "
                f"another {flag}."
            )
        if place.name.startswith((".", "_")):
            return


def _files_under(path: Path, named: bool = False) -> list[Path]:
    if path.name.startswith((".", "_")) and not named:  # Spark's _SUCCESS and .crc files
        return []
    if path.is_dir():
        return [file for child in path.iterdir() for file in _files_under(child)]
    size_bytes = path.stat().st_size
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save its rows in a file.")
    return [path] if size_bytes else []


def natural_order(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]{1,100})", name)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name


def expand_names(text: str) -> list[str]:
    """Names with commas between, in which C1..C3 stands for C1, C2 and C3."""
    names = []
    for name in listed(text):
        if (span := _RANGE.fullmatch(name)) and int(span[2]) <= int(span[3]):
            numbers = range(int(span[2]), int(span[3]) + 1)
            names += [f"{span[1]}{n:0{len(span[2])}}{span[4] or ''}" for n in numbers]
        else:
            names.append(name)
    return names
