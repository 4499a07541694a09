"""Converted data, kept between runs.

    CACHE/v1/KIND-PURPOSE/STATE/

PURPOSE is a hash of the sources' paths and options. STATE is a hash of all else that the content
depends on, such as the files' sizes and times, and a new state displaces the old. An entry is
written under another name and then renamed, and its rows never change after that.

A job dies of SIGBUS if another machine removes rows that it has mapped. Locks may be missing, or
local to a machine, so each machine that uses an entry also keeps a file in it fresh.
"""

import hashlib
import json
import os
import shutil
import socket
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path

from psbench import machine
from psbench.config import BYTES, quantity
from psbench.data.source import Source, partition
from psbench.errors import InputError
from psbench.files import locked, sync

Fill = Callable[[Path], None]  # an empty folder
_VERSION = "v1"  # of the folders' arrangement
_CONTENTS = "contents.json"  # its time is that of the entry's last use
_LEASE = "used-by-"
_LIMIT, _USUAL_LIMIT = "PSBENCH_CACHE_LIMIT", "50GB"
_RENEWAL_S, _SURELY_UNUSED_S = 3600, 86_400  # of a lease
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
    limit_bytes = quantity(_LIMIT, os.environ.get(_LIMIT) or _USUAL_LIMIT, BYTES)

    with ExitStack() as using:
        try:
            states.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Whoever comes second waits here, and then finds the entry.
            with _locked(states / "lock", alone=True):
                if not _is_whole(entry):
                    for older in filter(Path.is_dir, states.iterdir()):
                        _remove_if_unused(older)
                    _create(entry, write, sources, stamps)
                using.enter_context(_locked(entry / _CONTENTS, alone=False))
                (entry / _CONTENTS).touch()
                (entry / _own_lease()).touch()
                _leases().append(entry / _own_lease())
            _trim(states.parent, limit_bytes)
        except OSError as error:
            raise InputError(
                f"cannot keep the converted data in {root}: {error.strerror}. Give --cache-dir a "
                "local folder with room for it."
            ) from error
        yield entry


def _create(entry: Path, write: Fill, sources: list[Source], stamps: list[object]) -> None:
    """Without locks, several jobs may do this at once. The first to finish counts."""
    partial = Path(tempfile.mkdtemp(prefix="partial-", dir=entry.parent))
    try:
        write(partial)
        if _stamps(sources) != stamps:
            raise InputError(f"{sources[0].files[0]} changed while it was read. Try again.")
        (partial / _CONTENTS).write_text(_contents(partial))
        for path in [*partial.rglob("*"), partial]:
            sync(path)
        if entry.exists() and not _is_whole(entry):
            shutil.rmtree(entry, ignore_errors=True)
        try:
            partial.rename(entry)
        except OSError:
            if not _is_whole(entry):
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _trim(folder: Path, limit_bytes: float) -> None:
    """Remove the entries that were used least lately, until the rest fit."""
    entries = []
    for entry in filter(Path.is_dir, folder.glob("*/*")):
        with suppress(OSError):  # another job has just removed it
            size_bytes = sum(path.stat().st_size for path in entry.rglob("*") if path.is_file())
            entries.append((_last_use(entry), size_bytes, entry))
    total_bytes = sum(size_bytes for _, size_bytes, _ in entries)
    for _, size_bytes, entry in sorted(entries):
        if total_bytes > limit_bytes:
            with suppress(OSError), _locked(entry.parent / "lock", alone=True, wait=False):
                total_bytes -= size_bytes * _remove_if_unused(entry)


def _last_use(entry: Path) -> float:
    listing = entry / _CONTENTS
    return (listing if listing.exists() else entry).stat().st_mtime


def _is_whole(entry: Path) -> bool:
    """Cleaners of scratch disks remove single files."""
    listing = entry / _CONTENTS
    return listing.exists() and listing.read_bytes() == _contents(entry).encode()


def _contents(folder: Path) -> str:
    return json.dumps({str(f.relative_to(folder)): f.stat().st_size for f in _files(folder)})


def _files(folder: Path) -> list[Path]:
    files = filter(Path.is_file, folder.rglob("*"))
    return sorted(file for file in files if not file.name.startswith((_CONTENTS, _LEASE)))


def _own_lease() -> str:
    return _LEASE + _digest([socket.gethostname(), machine.boot_id()])


@cache
def _leases() -> list[Path]:
    """Those that a thread keeps fresh, for as long as this process lives."""
    leases: list[Path] = []

    def renew() -> None:
        while True:
            time.sleep(_RENEWAL_S)
            for lease in leases:
                with suppress(OSError):
                    os.utime(lease)

    threading.Thread(target=renew, daemon=True).start()
    return leases


def _remove_if_unused(entry: Path) -> bool:
    """An entry, or what a killed job left."""

    def is_fresh(path: Path) -> bool:
        return time.time() - path.stat().st_mtime <= _SURELY_UNUSED_S

    with suppress(BlockingIOError, FileNotFoundError), ExitStack() as locks:
        users = {lease.name for lease in entry.glob(f"{_LEASE}*") if is_fresh(lease)}
        used_lately = users or time.time() - _last_use(entry) <= _SURELY_UNUSED_S
        files = [entry / _CONTENTS, *_files(entry)]
        has_locks = all(locks.enter_context(_locked(f, alone=True, wait=False)) for f in files)
        if not used_lately or (has_locks and users <= {_own_lease()}):
            locks.close()  # NFS cannot remove a folder with open files
            shutil.rmtree(entry, ignore_errors=True)
            return True
    return False


@contextmanager
def _locked(path: Path, alone: bool, wait: bool = True) -> Iterator[bool]:
    with path.open("a+b") as file:
        yield locked(file.fileno(), alone, wait)


def _stamps(sources: list[Source]) -> list[object]:
    stamps: list[object] = []
    for path in (file for source in sources for file in source.files):
        try:
            with path.open("rb") as file:
                # A copy can keep the modification time, but not the time of the last change.
                status, sample = os.fstat(file.fileno()), zlib.crc32(file.read(_SAMPLE_BYTES))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        times = status.st_mtime_ns, status.st_ctime_ns
        stamps.append((path.name, partition(path), status.st_size, times, sample))
    return stamps


@cache
def _code_digest() -> str:
    """Another release may read the same file differently."""
    return _digest([path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
