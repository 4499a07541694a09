"""From a user's files to rows that are ready to train on or to predict, in bounded memory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from psbench.data import delimited
from psbench.data.batch import Batch
from psbench.data.cache import cached
from psbench.data.columns import Profile
from psbench.data.conversion import converted, ids_of, open_reader, recognise, require_lists_fit
from psbench.data.dataset import Encoding, StoredRows, describe, map_rows, write_rows
from psbench.data.delimited import MOST_TITLE_ROWS, Delimited, by_column
from psbench.data.fields import is_number, label_class
from psbench.data.labels import one_valued
from psbench.data.objectives import Number
from psbench.data.reader import Inputs, Reader, ahead
from psbench.data.source import DataOptions, FileOptions, Progress, Source, quiet
from psbench.data.unseen import SAMPLE_ROWS, notes_on_unseen, seen_in
from psbench.errors import InputError
from psbench_kernels import Array

_TRAINING_SHARE = 0.8
_RUNS_PER_CHUNK = 256
Places = dict[int, int]  # for each column of the training file, where this file has it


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
    write = partial(_write_split, settings, sources)
    return cached(settings.cache_dir, "split", sources, [settings.seed, settings.eval_rows], write)


def _write_split(settings: DataOptions, sources: list[Source], folder: Path) -> None:
    (source, *held), cache_dir = sources, settings.cache_dir
    with ExitStack() as stack:
        table, train = stack.enter_context(converted(source, cache_dir))
        test, notes = train, list(table.notes)
        count = first_test_row = int(train.count * _TRAINING_SHARE)
        if held:
            theirs, test = stack.enter_context(converted(held[0], cache_dir, table.encoding))
            notes += [f"In the test data, {note}" for note in theirs.notes]
            count, first_test_row = train.count, 0
        test_end = min(test.count, first_test_row + (settings.eval_rows or test.count))

        scaling = Scaling.fit(train, count)
        shuffled = _shuffled(train, count, settings.seed, source.progress)
        write_rows(folder / "train", map(scaling.apply, ahead(shuffled)), lasting=True)
        in_order = test.chunks(first_test_row, test_end)
        write_rows(folder / "test", map(scaling.apply, ahead(in_order)), lasting=True)
        encoding = replace(table.encoding, **scaling._asdict())
        if encoding.label_kind == Number.kind:
            labels = train.array("labels", np.array([(0, count)]))
            mean, deviation = float(labels.mean(dtype=float)), float(labels.std(dtype=float))
            if not deviation > 0:
                raise one_valued(source.name, f"among the training rows, is {mean:g}")
            encoding = replace(encoding, label_mean=mean, label_deviation=deviation)
        if first_test_row < test_end:
            sample = test.read([(first_test_row, min(test_end, first_test_row + SAMPLE_ROWS))])
            seen = seen_in(train.chunks(0, count), sample)
            notes += notes_on_unseen(sample, seen, encoding, "the test rows")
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


def prepared_unseen(
    source: Source, encoding: Encoding, cache_dir: str | None
) -> AbstractContextManager[Path]:
    """The folder of a data set whose `train` is the source's rows, in order, with labels of 0.

    Their columns have the roles that they had in training, and need no label.
    """
    write = partial(_write_unseen, source, encoding)
    return cached(cache_dir, "unseen", [source], asdict(encoding), write)


def _write_unseen(source: Source, encoding: Encoding, folder: Path) -> None:
    format, lines = recognise(source, encoding)
    if format is None:
        reader, places = _open_delimited(source, lines, encoding)
    else:
        reader = open_reader(source, encoding)
        places = _by_name(reader.names, encoding)
    features = encoding.positions("dense", "categorical")
    if missing := [encoding.names[at] or str(at + 1) for at in features if at not in places]:
        raise InputError(
            f"{reader.path} lacks columns that the model was trained on: "
            f"{', '.join(map(repr, missing[:20]))}. Add them, under those names."
        )
    require_lists_fit(reader, encoding)

    dense = {places[at]: encoding.width(at) for at in encoding.positions("dense")}
    slots = [places[at] for at in encoding.positions("categorical")]
    profile = Profile(reader, None, list(dense))
    scaling = Scaling(encoding.mean, encoding.deviation)

    def batches() -> Iterator[Batch]:
        for cells in profile.counted_blocks():
            for at in dense:
                profile.require_numbers(at, given=True)
            yield scaling.apply(reader.batch(cells, Inputs(dense, slots, ids_of(encoding))))

    write_rows(folder / "train", batches(), lasting=True)
    write_rows(folder / "test", [map_rows(folder / "train").slice(0, 0)])
    notes = reader.notes + profile.notes
    for at in dense:
        profile.check_points(at, True, notes)
    describe(folder, notes=notes)


def _open_delimited(source: Source, lines: list[str], encoding: Encoding) -> tuple[Reader, Places]:
    path = source.files[0]
    separator = delimited.find_separator(lines, encoding.separator + "\t;,|")
    rows = delimited.split_head(path, lines, separator)
    wanted = {encoding.names[at].lower() for at in encoding.positions("dense", "categorical")} - {
        ""
    }
    shared = [len(wanted.intersection(map(str.lower, row))) for row in rows[:MOST_TITLE_ROWS]]
    has_header = 2 * max(shared) > len(wanted)
    if has_header:
        start = shared.index(max(shared))
    else:
        fewest_fields = min(2, len(encoding.names) - 1)
        start = next((at for at, row in enumerate(rows) if len(row) >= fewest_fields), 0)
    notes = [f"skipped above the table: {' '.join(row)[:50]!r}" for row in rows[:start] if any(row)]
    body = [row for row in rows[start + has_header :] if row]
    if not body:
        raise InputError(f"{path} has a header but no rows.")

    if has_header:
        names = delimited.header_names(path, rows[start], body, notes)
        places = _by_name(names, encoding)
    else:
        places = _by_position(path, body, encoding, notes)
        names = [encoding.names[at] for at in places]
        # Only a number shows that the first row is data, and not a header of other names.
        first = dict(zip(places, body[0], strict=False))
        if encoding.header and not any(map(is_number, first.values())):
            places = {}

    decimal_mark = encoding.decimal_mark
    if separator != encoding.separator:
        decimal_mark = delimited.find_decimal_mark(body, notes) if separator == ";" else "."
    reader = Delimited(
        source=source,
        format="tsv" if separator == "\t" else "csv",
        names=names,
        top=rows[: start + has_header],
        first_rows=body,
        most_fields=max(len(names), *map(len, body)),
        keeps_empty_rows=True,
        header=has_header,
        separator=separator,
        decimal_mark=decimal_mark,
        notes=notes,
    )
    return reader, places


def _by_name(names: list[str], encoding: Encoding) -> Places:
    """Columns may come in any order. Those that share a name keep theirs."""
    if names == encoding.names:
        return {at: at for at in range(len(names))}
    unclaimed: list[str | None] = [name.lower() for name in names]
    places = {}
    for at, name in enumerate(map(str.lower, encoding.names)):
        if name in unclaimed:
            places[at] = unclaimed.index(name)
            unclaimed[places[at]] = None
    return places


def _by_position(path: Path, body: list[list[str]], encoding: Encoding, notes: list[str]) -> Places:
    """The training file's columns, or all of them but the label."""
    expected, [label] = len(encoding.names), encoding.positions("label")
    width = max(map(len, body))
    columns = by_column(body, width)
    if width < expected - 1 or any(map(any, columns[expected:])):
        raise InputError(
            f"{path} has {width} columns, but the model was trained on {expected}. Give the same "
            "columns in the same order, with or without the label."
        )
    # An empty last field may be a column, or only a separator that ends the line.
    labelled = width >= expected and (
        any(columns[expected - 1])
        or set(map(label_class, columns[label])) <= {"", *encoding.classes}
    )
    if width >= expected and not (labelled or encoding.classes):
        raise InputError(
            f"{path} has no header, and its last column is empty, so psbench cannot tell whether "
            "the label is there. Add a header."
        )
    if not labelled:
        notes.append(f"read as the training file's columns without the label, column {label + 1}")
    present = [at for at in range(expected) if labelled or at != label]
    return {at: place for place, at in enumerate(present)}
