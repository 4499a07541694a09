"""Writing files so that a kill or a power cut leaves the old content or the new, never a mix."""

import fcntl
import os
import re
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from psbench.errors import InputError


def require_writable(flag: str, path: Path, suffix: str) -> None:
    """Find out before the work, and not after it, that the file of this flag can be written."""
    if path.suffix.lower() != suffix or path.is_dir():
        raise InputError(f"{flag} {path} must name a {suffix} file.")
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{flag} {path} is a pipe or a device. Give {flag} a file's name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Give another {flag}.") from error


def sync(path: Path) -> None:
    """Return once a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def locked(descriptor: int, alone: bool, wait: bool = True) -> bool:
    """Lock a file until it is closed. False where there are no locks, as on many clusters.

    Unless it is to `wait`, it raises BlockingIOError if another process is in the way.
    """
    how = (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB)
    try:
        fcntl.flock(descriptor, how)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """A file that takes the place of `path` if the block ends well."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            yield file
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, or that reorder the text after them."""
    return "".join(ascii(char)[1:-1] if _is_control(char) else char for char in text)


def _is_control(char: str) -> bool:
    reorders = "\u202a" <= char <= "\u202e" or "\u2066" <= char <= "\u2069"
    return reorders or unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")


def as_cell(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless a quote comes first."""
    is_formula = re.match(r"\s*[-=+@](?![0-9.]+$)|\s*[=@]", text)
    return "'" * bool(is_formula) + printable(text)
