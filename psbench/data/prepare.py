"""From a user's files to rows that are ready to train on or to predict, in bounded memory."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from psbench.config import flag
from psbench.data.batch import Batch
from psbench.data.cache import cached
from psbench.data.conversion import converted, read_as_trained
from psbench.data.dataset import StoredRows, describe, map_rows, write_rows
from psbench.data.encoding import Encoding
from psbench.data.labels import one_valued
from psbench.data.objectives import Number
from psbench.data.order import is_sorted, stratified
from psbench.data.reader import ahead
from psbench.data.source import (
    FITTING,
    DataOptions,
    FileOptions,
    Progress,
    Source,
    TestOptions,
    quiet,
    require_outside,
)
from psbench.data.unseen import SAMPLE_ROWS, closed_slots, notes_on_range, notes_on_unseen, seen_in
from psbench.errors import InputError

_TRAINING_SHARE = 0.8
_FEW_ROWS = 100  # so few may all have one label by chance, and do little harm
_ROWS_TO_CLOSE = 4096
_RUNS_PER_CHUNK = 256


def prepared(
    settings: DataOptions, progress: Progress = quiet, trained: Encoding | None = None
) -> AbstractContextManager[Path]:
    """The folder of the data set, with no rows set aside for validation.

    Rows for a model that is `trained` already keep its encoding, and none of them is held out.
    """
    assert settings.data is not None
    options = FileOptions(**{name: getattr(settings, name) for name in FileOptions.declared()})
    sources = [Source.at(settings.data, options, progress)]
    if settings.test_data is not None:
        own = TestOptions(format=settings.format, max_rows=settings.eval_rows)
        own = replace(own, weight=settings.weight, group=settings.group)
        sources.append(Source.at(settings.test_data, own, progress))
    if trained and (given := [name for name in FITTING if getattr(settings, name) is not None]):
        raise InputError(
            f"{flag(given[0])} cannot change how a trained model reads its columns. Drop it, or "
            "train afresh."
        )
    if settings.cache_dir:
        for source in sources:
            require_outside(source.name, "--cache-dir", settings.cache_dir)
    details = settings.seed, settings.eval_rows, trained and asdict(trained)
    write = partial(_write_split, settings, sources, trained)
    return cached(settings.cache_dir, "split", sources, details, write)


def _write_split(
    settings: DataOptions, sources: list[Source], trained: Encoding | None, folder: Path
) -> None:
    (source, *held), cache_dir = sources, settings.cache_dir
    with ExitStack() as stack:
        table, train = stack.enter_context(converted(source, cache_dir, trained))
        encoding, test, notes = table.encoding, train, list(table.notes)
        count = first_test_row = train.count if trained else int(train.count * _TRAINING_SHARE)
        if held:
            theirs, test = stack.enter_context(converted(held[0], cache_dir, encoding))
            notes += [f"In the test data, {note}" for note in theirs.notes if note not in notes]
            count, first_test_row = train.count, 0
        elif not trained and encoding.key_version > 2 and is_sorted(train, encoding):
            notes.append("the rows are sorted by their label, so a fifth of each is held out")
            count = first_test_row = stratified(train, encoding, _TRAINING_SHARE, folder / "moved")
            stack.callback(shutil.rmtree, folder / "moved")
            train = test = StoredRows(folder / "moved")
            encoding = replace(encoding, stratified=True)
        test_end = min(test.count, first_test_row + (settings.eval_rows or test.count))

        if trained:
            _require_two_labels(source, train, trained)
            encoding = trained.continued(train.column("dense", count))
            notes += notes_on_range(train.sample(SAMPLE_ROWS).dense, encoding)
        else:
            encoding = _with_label_unit(
                encoding.fitted(train.column("dense", count)), source, train, count
            )
        shuffled = _shuffled(train, count, settings.seed, source.progress)
        _write(folder / "train", shuffled, encoding, _mean_weight(source, train, 0, count))
        in_order = test.chunks(first_test_row, test_end) if first_test_row < test_end else []
        unit = _mean_weight(sources[-1], test, first_test_row, test_end)
        _write(folder / "test", in_order or [train.read([(0, 0)])], encoding, unit)
        if first_test_row < test_end and not trained:
            sample = test.read([(first_test_row, min(test_end, first_test_row + SAMPLE_ROWS))])
            seen = seen_in(train.chunks(0, count), sample)
            notes += notes_on_unseen(sample, seen, encoding, "the test rows")
        if not trained:
            encoding = replace(encoding, closed=closed_slots(train.sample(_ROWS_TO_CLOSE)))
        describe(folder, notes=notes, encoding=encoding, crc32=train.crc32(count))


def _with_label_unit(encoding: Encoding, source: Source, rows: StoredRows, count: int) -> Encoding:
    if encoding.label_kind != Number.kind:
        return encoding
    labels = rows.array("labels", np.array([(0, count)]))
    mean, deviation = float(labels.mean(dtype=float)), float(labels.std(dtype=float))
    if not deviation > 0:
        raise one_valued(source.name, f"among the training rows, is {mean:g}")
    return replace(encoding, label_mean=mean, label_deviation=deviation)


def _require_two_labels(source: Source, rows: StoredRows, encoding: Encoding) -> None:
    """A day whose labels have not been filled in would undo all earlier ones."""
    ends = {end(part) for part in rows.column("labels", rows.count) for end in (np.min, np.max)}
    if len(ends) == 1 and rows.count >= _FEW_ROWS:
        names, label = encoding.spellings or encoding.classes, float(ends.pop())
        raise InputError(
            f"{source.name}: the label is {names[int(label)] if names else label!r} in every row, "
            "which would spoil the model. Correct the labels, or add other days' rows."
        )


def _mean_weight(source: Source, rows: StoredRows, start: int, stop: int) -> float:
    sums = [float(part.sum(dtype=float)) for part in rows.column("weights", stop, start)]
    if sums and not sum(sums):
        raise InputError(
            f"{source.name}: the weights of rows {start + 1} to {stop} are all 0. Remove such rows."
        )
    return sum(sums) / (stop - start) if sums else 1.0


def _write(folder: Path, batches: Iterable[Batch], encoding: Encoding, unit: float = 1.0) -> None:
    """Weights get a mean of 1, so that one learning rate suits any unit."""

    def scaled(batch: Batch) -> Batch:
        weights = None if batch.weights is None else batch.weights / np.float64(unit)
        return replace(batch, dense=encoding.scaled(batch.dense), weights=weights)

    write_rows(folder, map(scaled, ahead(iter(batches))), lasting=True)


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


def prepared_unseen(
    source: Source, encoding: Encoding, cache_dir: str | None
) -> AbstractContextManager[Path]:
    """The folder of a data set whose `train` is the source's rows, in order, with labels of 0.

    Their columns have the roles that they had in training, and need no label.
    """
    write = partial(_write_unseen, source, encoding)
    return cached(cache_dir, "unseen", [source], asdict(encoding), write)


def _write_unseen(source: Source, encoding: Encoding, folder: Path) -> None:
    notes, empty = list[str](), list[int]()

    def counted(batch: Batch) -> Batch:
        is_empty = np.isnan(batch.dense).all(axis=1)
        if batch.slots:
            is_empty &= batch.offsets is not None and np.diff(batch.offsets[:: batch.slots]) == 0
        empty.append(int(is_empty.sum()))
        return batch

    def store(batches: Iterator[Batch]) -> None:
        first = next(batches)
        notes.extend(notes_on_range(first.dense[:SAMPLE_ROWS], encoding))
        _write(folder / "train", map(counted, chain([first], batches)), encoding)
        if any(empty):
            notes.append(f"rows of empty fields get predictions too: here {sum(empty):,}")

    notes = read_as_trained(source, store, encoding, labelled=False) + notes
    write_rows(folder / "test", [map_rows(folder / "train").slice(0, 0)])
    describe(folder, notes=notes)
