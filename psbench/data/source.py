"""The files that a path or a pattern names, and how the user asked for them to be read."""

import csv
import glob
import gzip
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from psbench.config import listed
from psbench.data.options import FileOptions
from psbench.errors import InputError

# Told what is being done, and what share of it is done.
Progress = Callable[[str, float], None]

_RANGE = re.compile(r"(\D*)(\d{1,5})\.\.\1(\d{1,5})(:\w+)?")


def quiet(doing: str, done: float) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class Source:
    name: str  # as the user gave it
    files: list[Path]
    options: FileOptions = field(default_factory=FileOptions)
    progress: Progress = quiet

    @classmethod
    def at(
        cls, name: str | Path, options: FileOptions | None = None, progress: Progress = quiet
    ) -> "Source":
        return cls(
            name=str(name),
            files=find_files(name),
            options=options or FileOptions(),
            progress=progress,
        )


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


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as raw:
            opener = gzip.open if raw.read(2) == b"\x1f\x8b" else open
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it in UTF-8.") from error
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def share_read(file: TextIO) -> float:
    """Of the bytes on the disk, which for a gzipped file are the compressed ones."""
    descriptor = file.fileno()
    return os.lseek(descriptor, 0, os.SEEK_CUR) / max(os.fstat(descriptor).st_size, 1)
