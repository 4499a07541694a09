"""A checkpoint's folder. Each save fills a new generation, and replacing the manifest switches."""

import fcntl
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from psbench.data.dataset import Encoding
from psbench.errors import InputError
from psbench.files import replacing, sync

NAME = "manifest.json"
FORMAT = "psbench-checkpoint"
VERSION = 1
_GENERATION = re.compile(r"generation-(\d{6,})")
_PIECE = re.compile(r"table\d+-shard\d+-piece\d+\.safetensors")


@dataclass(frozen=True, kw_only=True)
class Piece:
    """One safetensors file of a table."""

    file: str
    shard: int
    rows: int  # keys of a sparse table, weights of a dense one
    size_bytes: int
    crc32: int


@dataclass(frozen=True, kw_only=True)
class Shape:
    """What a table must have in common with a saved one to take its rows."""

    sparse: bool
    width: int
    columns: int  # a row's weights and state; a dense weight counts as a row
    optimizer: str
    dtype: str


@dataclass(frozen=True, kw_only=True)
class SavedTable:
    shape: Shape
    step: int  # updates applied
    shards: int
    pieces: list[Piece]  # shard after shard, so a dense table's are in the weights' order


@dataclass(frozen=True, kw_only=True)
class Training:
    """What the tables were trained on, how, and how far."""

    samples: int  # the position in the stream of training rows
    ranks: int
    settings: dict[str, Any]
    encoding: Encoding | None  # None for generated data
    data_crc32: int | None


@dataclass(frozen=True, kw_only=True)
class Manifest:
    generation: str  # the folder that holds the pieces
    training: Training
    tables: dict[str, SavedTable]

    def write(self, folder: Path) -> None:
        body = {"format": FORMAT, "version": VERSION} | asdict(self)
        with replacing(folder / NAME) as file:
            file.write(json.dumps(body | {"crc32": _checksum(body)}, indent=1) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / NAME
        try:
            body = json.loads(path.read_bytes())
            if not isinstance(body, dict) or body.get("format") != FORMAT:
                raise InputError(f"{path} is not the manifest of a psbench checkpoint.")
            if body["version"] != VERSION:
                raise InputError(
                    f"{path} has version {body['version']!r}; this psbench reads {VERSION}. "
                    "Upgrade it."
                )
            if body.pop("crc32") != _checksum(body):
                raise damaged(path, "its checksum is wrong")
            return cls(
                generation=body["generation"],
                training=_training(**body["training"]),
                tables={name: _table(**table) for name, table in body["tables"].items()},
            )
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(
                f"there is no checkpoint in {folder}: it has no {NAME}. Give --checkpoint the "
                "folder that train wrote, on a file system that every rank sees."
            ) from None
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(path, "it is not a whole manifest") from error


def damaged(path: Path, symptom: str) -> InputError:
    return InputError(f"the checkpoint file {path} is damaged: {symptom}. Restore it from a copy.")


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True, allow_nan=False).encode())


def _training(encoding: dict[str, Any] | None, **rest: Any) -> Training:
    return Training(encoding=Encoding(**encoding) if encoding else None, **rest)


def _table(shape: dict[str, Any], pieces: list[dict[str, Any]], **rest: Any) -> SavedTable:
    return SavedTable(shape=Shape(**shape), pieces=[Piece(**piece) for piece in pieces], **rest)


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
