"""The rows of a run, split by purpose, and how a file's columns became them."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from psbench.data.batch import Batch
from psbench.data.store import map_rows
from psbench.tables.backend import Backend


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """How a file's columns became a model's inputs: all that is needed to treat new rows alike."""

    names: list[str]  # one a column; empty where the file gave none
    roles: list[str]
    header: bool
    separator: str
    decimal_mark: str
    classes: list[str]  # negative, positive
    key_version: int
    mean: list[float]  # of each dense feature, as `Scaling` has them
    deviation: list[float]
    # The first checkpoints have none of these, and were all trained on delimited text.
    format: str = "csv"
    widths: list[int] = field(default_factory=list)  # the most values in a cell of each column

    def positions(self, role: str) -> list[int]:
        return [at for at, own in enumerate(self.roles) if own == role]

    def width(self, column: int) -> int:
        return self.widths[column] if self.widths else 1


@dataclass(frozen=True, kw_only=True)
class Dataset:
    train: Batch
    validation: Batch
    test: Batch
    notes: list[str] = field(default_factory=list)
    best_auc: float | None = None
    encoding: Encoding | None = None  # of a file
    crc32: int | None = None  # of a file's training rows
    resident: Batch | None = None  # the training rows again, in a GPU's memory

    @classmethod
    def open(cls, folder: Path) -> "Dataset":
        """`folder` holds the rows `train` and `test`, and what `describe` wrote."""
        facts = json.loads((folder / "facts.json").read_text())
        facts["encoding"] = Encoding(**facts["encoding"]) if "encoding" in facts else None
        rows = map_rows(folder / "train")
        validation_rows = facts.pop("validation_rows")
        whole = cls(train=rows, validation=rows, test=map_rows(folder / "test"), **facts)
        return whole.setting_aside(validation_rows)

    def setting_aside(self, rows: int) -> "Dataset":
        """With the last training rows as its validation rows."""
        cut, end = len(self.train) - rows, len(self.train)
        return replace(self, train=self.train.slice(0, cut), validation=self.train.slice(cut, end))

    def samples(self, start: int, stop: int, backend: Backend) -> Batch:
        """Part of the endless stream that goes through the training rows, epoch after epoch."""
        rows = len(self.train)
        first = start % rows
        if first + stop - start > rows:
            return self.train.take(np.arange(start, stop) % rows).on(backend)
        if self.resident is not None and not backend.on_host:
            return self.resident.slice(first, first + stop - start)
        return self.train.slice(first, first + stop - start).on(backend)


def describe(folder: Path, validation_rows: int = 0, **facts: object) -> None:
    """`facts` are the fields of `Dataset` that hold no rows."""
    facts["validation_rows"] = validation_rows
    (folder / "facts.json").write_text(json.dumps(facts, default=asdict))
