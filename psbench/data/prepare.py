"""From a user's files to rows that are ready to train on, in bounded memory."""

import shutil
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from psbench.config import Settings
from psbench.data.batch import Batch
from psbench.data.dataset import describe
from psbench.data.encoding import Encoding
from psbench.data.keys import KEY_VERSION
from psbench.data.store import map_rows, write_rows
from psbench.data.table import Table, open_table
from psbench.errors import InputError
from psbench_kernels import Array

_CHUNK_ROWS = 65_536
_TRAINING_SHARE = 0.8


@dataclass(frozen=True)
class Scaling:
    """Dense features become sign(x)·log(1 + |x|), standardised. A missing value counts as 0."""

    mean: Array
    deviation: Array

    @classmethod
    def fit(cls, dense: Array) -> "Scaling":
        starts = range(0, len(dense), _CHUNK_ROWS)

        def mean_of(function: Callable[[Array], Array]) -> Array:
            sums = [function(_compressed(dense[i : i + _CHUNK_ROWS])).sum(axis=0) for i in starts]
            return np.sum(sums, axis=0) / len(dense)

        mean = mean_of(lambda values: values)
        deviation = np.sqrt(mean_of(lambda values: (values - mean) ** 2))
        return cls(mean, np.where(deviation > 1e-9, deviation, 1))

    def apply(self, batch: Batch) -> Batch:
        return replace(batch, dense=(_compressed(batch.dense) - self.mean) / self.deviation)


def prepare(folder: Path, settings: Settings, validation_rows: Callable[[int], int]) -> None:
    """Write the data set. `validation_rows` says how many of so many training rows to set aside."""
    assert settings.data is not None
    table = open_table(Path(settings.data), label=settings.label, format=settings.format)
    notes = list(table.notes)
    write_rows(folder / "raw", table.batches())
    train = map_rows(folder / "raw")
    if settings.test_data is None:
        cut = int(len(train) * _TRAINING_SHARE)
        train, test = train.slice(0, cut), train.slice(cut, len(train))
    else:
        test_table = open_table(Path(settings.test_data), format=settings.format, like=table)
        notes += [f"In the test data, {note}" for note in test_table.notes]
        write_rows(folder / "raw-test", test_table.batches())
        test = map_rows(folder / "raw-test")
    set_aside = validation_rows(len(train))
    if set_aside >= len(train):
        raise InputError(
            f"--validation-rows {set_aside} leaves none of {len(train)} training rows. Lower it."
        )

    # Files are often sorted, by time or even by label.
    order = np.random.default_rng(settings.seed).permutation(len(train))
    scaling = Scaling.fit(train.dense)
    write_rows(folder / "train", map(scaling.apply, _chunks(train, order)))
    write_rows(folder / "test", map(scaling.apply, _chunks(test, np.arange(len(test)))))
    crc32 = 0
    for values in (train.labels, train.dense, train.keys):
        crc32 = zlib.crc32(values.ravel().data, crc32)
    shutil.rmtree(folder / "raw")
    describe(folder, set_aside, notes, None, _encoding(table, scaling), crc32)


def _encoding(table: Table, scaling: Scaling) -> Encoding:
    return Encoding(
        names=[column.name for column in table.columns],
        roles=[column.role for column in table.columns],
        header=table.layout.header,
        separator=table.layout.separator,
        decimal_mark=table.layout.decimal_mark,
        classes=list(table.classes),
        key_version=KEY_VERSION,
        mean=scaling.mean.tolist(),
        deviation=scaling.deviation.tolist(),
    )


def _chunks(rows: Batch, order: Array) -> Iterator[Batch]:
    for start in range(0, len(order), _CHUNK_ROWS):
        yield rows.take(order[start : start + _CHUNK_ROWS])


def _compressed(dense: Array) -> Array:
    values = np.nan_to_num(dense.astype(np.float64))
    return np.sign(values) * np.log1p(np.abs(values))
