"""The file that says what a checkpoint holds. Replacing it is what switches checkpoints."""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from psbench.data.encoding import Encoding
from psbench.errors import InputError
from psbench.files import replacing

NAME = "manifest.json"
FORMAT = "psbench-checkpoint"
VERSION = 1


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
