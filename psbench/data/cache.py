"""Converted data, kept between runs.

    CACHE/v1/KIND-PURPOSE/STATE/

PURPOSE is a hash of the sources' paths and options. STATE is a hash of all else that the content
depends on, such as the files' sizes and times, and a new state displaces the old. An entry is
written under another name and then renamed, and never changes after that.
"""

import fcntl
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path

from psbench.data.source import Source
from psbench.errors import InputError
from psbench.files import sync

Fill = Callable[[Path], None]  # an empty folder
_VERSION = "v1"  # of the folders' arrangement
_CONTENTS, _PARTIAL = "contents.json", "partial"
_SAMPLE_BYTES = 1 << 16


@contextmanager
def cached(
    cache_dir: str | None, kind: str, sources: list[Source], details: object, write: Fill
) -> Iterator[Path]:
    """The entry's folder, which `write` fills unless it exists. It stays until the block ends."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "psbench", "data")
    root = Path(os.path.expanduser(cache_dir or usual)).absolute()  # noqa: PTH111
    purpose = [(os.path.realpath(source.name), asdict(source.options)) for source in sources]
    states, stamps = root / _VERSION / f"{kind}-{_digest(purpose)}", _stamps(sources)
    entry = states / _digest([stamps, details, _code_digest()])

    with ExitStack() as using:
        try:
            states.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Whoever comes second waits here, and then finds the entry.
            with _locked(states / "lock", fcntl.LOCK_EX):
                if not _is_whole(entry):
                    _remove_unused(states)
                    _create(entry, write, sources, stamps)
                using.enter_context(_locked(entry / _CONTENTS, fcntl.LOCK_SH))
        except OSError as error:
            raise InputError(
                f"cannot keep the converted data in {root}: {error.strerror}. Give --cache-dir a "
                "local folder with room for it."
            ) from error
        yield entry


def _create(entry: Path, write: Fill, sources: list[Source], stamps: list[object]) -> None:
    partial = entry.with_name(_PARTIAL)
    partial.mkdir()
    try:
        write(partial)
        if _stamps(sources) != stamps:
            raise InputError(f"{sources[0].files[0]} changed while it was read. Try again.")
        (partial / _CONTENTS).write_text(_contents(partial))
        for path in [*partial.rglob("*"), partial]:
            sync(path)
        shutil.rmtree(entry, ignore_errors=True)  # a damaged one
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_whole(entry: Path) -> bool:
    """Cleaners of scratch disks remove single files."""
    listing = entry / _CONTENTS
    return listing.exists() and listing.read_bytes() == _contents(entry).encode()


def _contents(folder: Path) -> str:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != _CONTENTS)
    return json.dumps({str(file.relative_to(folder)): file.stat().st_size for file in files})


def _remove_unused(states: Path) -> None:
    """Older states, and what a killed job left. Rows that are mapped stay readable."""
    for entry in filter(Path.is_dir, states.iterdir()):
        with suppress(BlockingIOError), _locked(entry / _CONTENTS, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(entry, ignore_errors=True)


@contextmanager
def _locked(path: Path, how: int) -> Iterator[None]:
    with path.open("a+b") as file:
        fcntl.flock(file, how)
        yield


def _stamps(sources: list[Source]) -> list[object]:
    stamps: list[object] = []
    for path in (file for source in sources for file in source.files):
        try:
            with path.open("rb") as file:
                # A copy can keep the modification time, but not the time of the last change.
                status, sample = os.fstat(file.fileno()), zlib.crc32(file.read(_SAMPLE_BYTES))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        stamps.append((path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns, sample))
    return stamps


@cache
def _code_digest() -> str:
    """Another release may read the same file differently."""
    return _digest([path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
