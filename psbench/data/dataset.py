"""The rows of a run, split by purpose."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from psbench.data.batch import Batch
from psbench.data.store import map_rows
from psbench.tables.backend import Backend


@dataclass(frozen=True, kw_only=True)
class Dataset:
    train: Batch
    validation: Batch
    test: Batch
    notes: list[str] = field(default_factory=list)
    best_auc: float | None = None
    resident: Batch | None = None  # the training rows again, in a GPU's memory

    @classmethod
    def open(cls, folder: Path) -> "Dataset":
        """`folder` holds the rows `train` and `test`, and what `describe` wrote."""
        facts = json.loads((folder / "facts.json").read_text())
        rows = map_rows(folder / "train")
        cut = len(rows) - facts.pop("validation_rows")
        train, validation = rows.slice(0, cut), rows.slice(cut, len(rows))
        return cls(train=train, validation=validation, test=map_rows(folder / "test"), **facts)

    def samples(self, start: int, stop: int, backend: Backend) -> Batch:
        """Part of the endless stream that goes through the training rows, epoch after epoch."""
        rows = len(self.train)
        first = start % rows
        if first + stop - start > rows:
            return self.train.take(np.arange(start, stop) % rows).on(backend)
        if self.resident is not None and not backend.on_host:
            return self.resident.slice(first, first + stop - start)
        return self.train.slice(first, first + stop - start).on(backend)


def describe(folder: Path, validation_rows: int, notes: list[str], best_auc: float | None) -> None:
    facts = {"validation_rows": validation_rows, "notes": notes, "best_auc": best_auc}
    (folder / "facts.json").write_text(json.dumps(facts))
