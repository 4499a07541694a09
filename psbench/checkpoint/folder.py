"""A checkpoint's folder. Each save fills a new generation, and the manifest names the good one."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from psbench.checkpoint.manifest import NAME, Manifest
from psbench.errors import InputError
from psbench.files import sync

_GENERATION = re.compile(r"generation-(\d{6,})")
_PIECE = re.compile(r"table\d+-shard\d+-piece\d+\.safetensors")


def piece_name(table: int, shard: int, piece: int) -> str:
    return f"table{table}-shard{shard}-piece{piece}.safetensors"


def has_checkpoint(folder: Path) -> bool:
    return os.path.lexists(folder / NAME)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other trainings out of it. The claim ends with the process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(
            f"cannot use {folder} as a folder: {error.strerror}. Give another --checkpoint."
        ) from error
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another training is writing to {folder}. Wait, or give another --checkpoint."
            ) from None
        except OSError:
            pass  # some cluster file systems have no locks
        yield
    finally:
        os.close(descriptor)


def begin_generation(folder: Path) -> str:
    tidy(folder)  # what a killed save left may be what fills the disk
    newest = max(_generations(folder).values(), default=0)
    generation = folder / f"generation-{newest + 1:06}"
    generation.mkdir()
    return generation.name


def commit(folder: Path, manifest: Manifest) -> None:
    """Switch to a generation whose pieces are on the disk."""
    generation = folder / manifest.generation
    for table in manifest.tables.values():
        for piece in table.pieces:
            (generation / piece.file).stat()  # a rank may have written to a disk of its own
    sync(generation)
    sync(folder)
    manifest.write(folder)


def tidy(folder: Path) -> None:
    """Remove the pieces of every generation but the good one. Other files stay."""
    good = Manifest.read(folder).generation if has_checkpoint(folder) else None
    for generation in _generations(folder):
        if generation.name != good and not generation.is_symlink():
            with suppress(OSError):  # such as a file of the user's in there
                for file in generation.iterdir():
                    if _PIECE.fullmatch(file.name):
                        file.unlink()
                generation.rmdir()


def _generations(folder: Path) -> dict[Path, int]:
    matches = {path: _GENERATION.fullmatch(path.name) for path in folder.iterdir()}
    return {path: int(match[1]) for path, match in matches.items() if match}
