"""From a user's files to rows that are ready to train on, in bounded memory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from psbench.data.batch import Batch
from psbench.data.cache import cached
from psbench.data.conversion import converted
from psbench.data.dataset import describe
from psbench.data.options import DataOptions, FileOptions
from psbench.data.reader import ahead
from psbench.data.source import Progress, Source, quiet
from psbench.data.store import StoredRows, write_rows
from psbench_kernels import Array

_TRAINING_SHARE = 0.8
_RUNS_PER_CHUNK = 256


class Scaling(NamedTuple):
    """Dense features become sign(x)·log(1 + |x|), standardised. A missing value counts as 0."""

    mean: list[float]
    deviation: list[float]

    @classmethod
    def fit(cls, rows: StoredRows, count: int) -> "Scaling":
        """On the first rows. Chunks' moments are merged as by Chan, Golub and LeVeque."""
        mean = squares = np.zeros(1)
        for start in range(0, count, rows.chunk_rows):
            stop = min(start + rows.chunk_rows, count)
            values = _compressed(rows.dense(np.array([(start, stop)])))
            shift, share = values.mean(axis=0) - mean, len(values) / stop
            mean = mean + shift * share
            squares = squares + values.var(axis=0) * len(values) + shift**2 * start * share
        deviation = np.sqrt(squares / count)
        return cls(mean.tolist(), np.where(deviation > 1e-9, deviation, 1).tolist())

    def apply(self, batch: Batch) -> Batch:
        return replace(batch, dense=(_compressed(batch.dense) - self.mean) / self.deviation)


def prepared(settings: DataOptions, progress: Progress = quiet) -> AbstractContextManager[Path]:
    """The folder of the data set, with no rows set aside for validation."""
    assert settings.data is not None
    options = FileOptions(**{name: getattr(settings, name) for name in FileOptions.declared()})
    sources = [Source.at(settings.data, options, progress)]
    if settings.test_data is not None:
        test_options = FileOptions(format=settings.format, max_rows=settings.eval_rows)
        sources.append(Source.at(settings.test_data, test_options, progress))
    details = [settings.seed, settings.eval_rows]
    return cached(
        settings.cache_dir, "split", sources, details, lambda to: _write(to, settings, *sources)
    )


def _write(folder: Path, settings: DataOptions, source: Source, held: Source | None = None) -> None:
    with ExitStack() as stack:
        table, train = stack.enter_context(converted(source, settings.cache_dir))
        test, notes = train, list(table.notes)
        count = first_test_row = int(train.count * _TRAINING_SHARE)
        if held:
            theirs, test = stack.enter_context(converted(held, settings.cache_dir, table.encoding))
            notes += [f"In the test data, {note}" for note in theirs.notes]
            count, first_test_row = train.count, 0
        test_end = min(test.count, first_test_row + (settings.eval_rows or test.count))

        scaling = Scaling.fit(train, count)
        shuffled = _shuffled(train, count, settings.seed, source.progress)
        write_rows(folder / "train", map(scaling.apply, ahead(shuffled)), lasting=True)
        in_order = test.chunks(first_test_row, test_end)
        write_rows(folder / "test", map(scaling.apply, ahead(in_order)), lasting=True)
        encoding = replace(table.encoding, **scaling._asdict())
        describe(folder, notes=notes, encoding=encoding, crc32=train.crc32(count))


def _shuffled(rows: StoredRows, count: int, seed: int, progress: Progress) -> Iterator[Batch]:
    """The first rows, in random order: files are often sorted, by time or even by label.

    Each chunk mixes short runs of rows from all over the file, which a disk reads quickly.
    """
    rng = np.random.default_rng(seed)
    chunks = -(-count // rows.chunk_rows)
    run_rows = count if chunks == 1 else max(1, rows.chunk_rows // _RUNS_PER_CHUNK)
    runs = -(-count // run_rows)
    for done, own in enumerate(np.array_split(rng.permutation(runs), chunks), start=1):
        starts = np.sort(own) * run_rows
        batch = rows.read(np.column_stack((starts, np.minimum(starts + run_rows, count))))
        yield batch.take(rng.permutation(len(batch)))
        progress("shuffling", done / chunks)


def _compressed(dense: Array) -> Array:
    values = np.fmax(np.abs(dense), 0).astype(np.float64)  # fmax makes NaN 0
    return np.copysign(np.log1p(values, out=values), dense, out=values)
