"""A checkpoint's folder. Each save fills a new generation, and replacing the manifest switches.

A new generation holds the file `unfinished`, which in the end becomes the manifest. So one atomic
rename both commits it and ends its being rubbish that anyone may remove.
"""

import json
import os
import re
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from psbench.data.encoding import Encoding
from psbench.data.source import KEY_VERSION
from psbench.errors import InputError
from psbench.files import sync

Value = TypeVar("Value")

NAME = "manifest.json"
FORMAT = "psbench-checkpoint"
VERSION = 3  # see docs/formats.md
_MOST_READS = 8  # of a checkpoint that a training keeps replacing
_UNFINISHED = "unfinished"
_GENERATION = re.compile(r"generation-(\d{6,})")
_PIECE = re.compile(r"((table|waiting|index)\d+|state)-shard\d+-piece\d+\.(safetensors|u64)")


@dataclass(frozen=True, kw_only=True)
class Piece:
    """One file of a table, or of the state."""

    generation: str
    file: str
    shard: int
    shards: int  # that the table had when this was written
    rows: int  # keys of a sparse table, weights of a dense one
    size_bytes: int
    crc32: int

    def path(self, folder: Path) -> Path:
        return folder / self.generation / self.file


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
    rows: int = 0  # distinct ones
    # A key's last piece counts. A dense table's are of one generation, in the weights' order.
    pieces: list[Piece]
    waiting: list[Piece] = field(default_factory=list)  # the counts of keys without a row
    index: list[Piece] = field(default_factory=list)  # one for a generation's pieces of a shard


@dataclass(frozen=True, kw_only=True)
class Training:
    """What the tables were trained on, how, and how far."""

    # The position: so many units from the start, and these further ranges. A user's loop counts
    # batches, or nothing.
    samples: int = 0
    beyond: Sequence[Sequence[int]] = ()
    unit: Literal["samples", "batches"] | None = "samples"
    ranks: int
    settings: dict[str, Any] = field(default_factory=dict)
    encoding: Encoding | None = None  # None for generated data
    data_crc32: int | None = None
    total: int | None = None  # the samples that `train` was to reach
    shift: float = 0.0  # to add to each logit, when predicting
    # Counts of rows, and what those scored: before they were trained on or, for the best weights of
    # a training, held out.
    scores: list[tuple[int, dict[str, float]]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    generation: str  # the folder that holds the newest pieces
    identity: str = ""  # random: tables that know it can tell what has changed since
    superseded: list[str] = field(default_factory=list)  # generations that the last one used
    training: Training
    tables: dict[str, SavedTable]
    state: list[Piece] = field(default_factory=list)  # what a user's model has beside its tables

    @property
    def pieces(self) -> list[Piece]:
        return [
            p for t in self.tables.values() for p in t.pieces + t.waiting + t.index
        ] + self.state

    @property
    def sparse_rows(self) -> dict[str, int]:
        return {name: table.rows for name, table in self.tables.items() if table.shape.sparse}

    def write(self, folder: Path) -> None:
        body = {"format": FORMAT, "version": VERSION} | asdict(self)
        draft = folder / self.generation / _UNFINISHED
        draft.write_text(json.dumps(body | {"crc32": _checksum(body)}, indent=1) + "\n")
        for path in (draft, draft.parent, folder):
            sync(path)
        draft.replace(folder / NAME)
        sync(folder)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / NAME
        try:
            body = json.loads(path.read_bytes())
            if not isinstance(body, dict) or body.get("format") != FORMAT:
                raise InputError(f"{path} is not the manifest of a psbench checkpoint.")
            if body["version"] not in range(1, VERSION + 1):
                raise InputError(
                    f"{path} has version {body['version']!r}; this psbench reads {VERSION}. "
                    "Upgrade it."
                )
            if body.pop("crc32") != _checksum(body):
                raise damaged(path, "its checksum is wrong")
            if body["version"] == 1:
                _upgrade_version_1(body)
            manifest = msgspec.convert(body, cls)
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(
                f"there is no checkpoint in {folder}: it has no {NAME}. Give the folder that "
                "train wrote, on a file system that every rank sees."
            ) from None
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
            raise damaged(path, "it is not a whole manifest") from error
        encoding = manifest.training.encoding
        if encoding and encoding.key_version not in range(1, KEY_VERSION + 1):
            raise InputError(
                f"the checkpoint in {folder} has keys of hash version {encoding.key_version}, and "
                f"this psbench makes version {KEY_VERSION}. Use the release that wrote it."
            )
        return manifest


def retried(
    folder: Path, newest: Callable[[], Manifest], read: Callable[[Manifest], Value]
) -> Value:
    """A training may replace the checkpoint while `read` is at work. It then starts again."""
    manifest = newest()
    for _ in range(_MOST_READS):
        try:
            return read(manifest)
        except InputError:
            tried, manifest = manifest, newest()
            if manifest.identity == tried.identity:
                raise
    raise InputError(
        f"a training replaced the checkpoint in {folder} {_MOST_READS} times before it could be "
        "loaded. Let that training save less often, or wait for its end."
    )


def damaged(path: Path, symptom: str) -> InputError:
    return InputError(f"the checkpoint file {path} is damaged: {symptom}. Restore it from a copy.")


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True, allow_nan=False).encode())


def _upgrade_version_1(body: dict[str, Any]) -> None:
    """All its pieces are of one generation."""
    for table in body["tables"].values():
        table["rows"] = sum(piece["rows"] for piece in table["pieces"])
        for piece in table["pieces"]:
            piece |= {"generation": body["generation"], "shards": table["shards"]}


def piece_name(owner: str, shard: int, piece: int, suffix: str = "safetensors") -> str:
    return f"{owner}-shard{shard}-piece{piece}.{suffix}"


def has_checkpoint(folder: Path) -> bool:
    return os.path.lexists(folder / NAME)


def refuse_lost_manifest(folder: Path) -> None:
    if has_checkpoint(folder):
        return
    for generation in _generations(folder):
        if not (generation / _UNFINISHED).exists() and any(generation.glob("table*.safetensors")):
            raise InputError(
                f"{generation} holds a saved model, but {folder} has no {NAME}. Restore that file "
                "from a copy, or remove the folder to start afresh."
            )


def begin_generation(folder: Path) -> str:
    tidy(folder)  # what a killed save left may be what fills the disk
    newest = max(_generations(folder).values(), default=0)
    generation = folder / f"generation-{newest + 1:06}"
    generation.mkdir()
    (generation / _UNFINISHED).touch()
    return generation.name


def is_intact(folder: Path, pieces: list[Piece]) -> bool:
    """As far as sizes show."""
    try:
        return all(piece.path(folder).stat().st_size == piece.size_bytes for piece in pieces)
    except OSError:
        return False


def commit(folder: Path, manifest: Manifest) -> None:
    """Switch to a generation whose pieces are on the disk."""
    for piece in manifest.pieces:
        piece.path(folder).stat()  # a rank may have written to a disk of its own
    manifest.write(folder)


def tidy(folder: Path) -> None:
    """Remove the pieces that were superseded, or never finished. Other files stay."""
    good = Manifest.read(folder) if has_checkpoint(folder) else None
    needed = {piece.path(folder) for piece in good.pieces} if good else set()
    for generation in _generations(folder):
        superseded = good and generation.name in good.superseded
        if (superseded or (generation / _UNFINISHED).exists()) and not generation.is_symlink():
            with suppress(OSError):  # it holds pieces that are needed, or a file of the user's
                for file in generation.iterdir():
                    if _PIECE.fullmatch(file.name) and file not in needed:
                        file.unlink()
                (generation / _UNFINISHED).unlink(missing_ok=True)
                generation.rmdir()


def _generations(folder: Path) -> dict[Path, int]:
    matches = {path: _GENERATION.fullmatch(path.name) for path in folder.iterdir()}
    return {path: int(match[1]) for path, match in matches.items() if match}
