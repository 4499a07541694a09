"""Passes over all rows of a source: to learn what its columns hold, and to make batches."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from psbench.data import loops
from psbench.data.batch import Batch
from psbench.data.cells import Cells, bag_of
from psbench.data.fields import kind_of, number_of
from psbench.data.layout import Layout
from psbench.errors import InputError
from psbench_kernels import Array

_LARGE_WEIGHT = 100
_MOST_LABEL_TEXTS = 1000  # far more than two classes have spellings
_ROWS_TO_TELL_AN_ID = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Profile:
    rows: int
    short_rows: int
    largest_weight: float
    labels: dict[str, int]  # rows by the label's text
    widths: list[int]  # the most values in a cell of each column, and at least 1
    # For each column asked about, its values by `fields.kind_of`, and by `loops.FORMS`.
    kinds: dict[int, Counter[str]]
    forms: dict[int, Array]

    @property
    def notes(self) -> list[str]:
        count = "1 row is" if self.short_rows == 1 else f"{self.short_rows} rows are"
        notes = [f"{count} short: read as ending in empty fields"] if self.short_rows else []
        if self.largest_weight > _LARGE_WEIGHT:
            notes.append(
                f"values reach {self.largest_weight:g} and are not scaled: if the model learns "
                "badly, scale them to about 1"
            )
        return notes


def profile(layout: Layout, label: int | None, columns: list[int]) -> Profile:
    rows, short_rows, largest_weight = 0, 0, 0.0
    labels, widths = Counter[str](), np.ones(len(layout.names), np.int64)
    kinds = {column: Counter[str]() for column in columns}
    forms = {column: np.zeros(len(loops.FORMS), np.int64) for column in columns}
    for cells in layout.blocks("checking"):
        rows, short_rows = rows + len(cells), short_rows + cells.short_rows
        if cells.weights is not None:
            largest_weight = np.abs(cells.weights).max(initial=largest_weight)
        if not layout.separator:
            widths = np.maximum(widths, np.diff(cells.offsets).reshape(len(cells), -1).max(axis=0))
        for column in columns:
            places, _ = cells.select([column])
            _, own = cells.plain_numbers(places, layout.decimal_mark)
            forms[column] += np.bincount(own, minlength=len(loops.FORMS))
            others = places[own == loops.OTHER]
            kinds[column]["number"] += len(places) - len(others)
            for text, count in _counted(cells, others).items():
                kinds[column][kind_of(text, layout.decimal_mark)] += count
        if label is not None:
            places = _label_places(layout, cells, label)
            labels += Counter(_counted(cells, places) | {"": len(cells) - len(places)})
            if len(labels) > _MOST_LABEL_TEXTS:
                break  # The label will be refused.
    return Profile(
        rows=rows,
        short_rows=short_rows,
        largest_weight=float(largest_weight),
        labels=labels,
        widths=widths.tolist(),
        kinds={column: +counts for column, counts in kinds.items()},
        forms=forms,
    )


def is_unique(layout: Layout, column: int) -> bool:
    """In the first file, as each may number its own rows."""
    keys, rows = [], 0
    most_rows = min(_ROWS_TO_TELL_AN_ID, layout.source.options.max_rows or _ROWS_TO_TELL_AN_ID)
    for cells in layout.read_file(layout.path, most_rows):
        keys.append(cells.keys(*cells.select([column]), 1))
        rows += len(cells)
    return not keys or len(np.unique(np.concatenate(keys))) == rows


def numbers_the_rows(layout: Layout, column: int) -> bool:
    """In each file, from any number."""
    path, following = None, 0
    for cells in layout.blocks("checking"):
        numbers, forms = cells.plain_numbers(cells.select([column])[0], layout.decimal_mark)
        if len(numbers) != len(cells) or (forms == loops.OTHER).any():
            return False
        first = following if cells.path == path else numbers[0]
        if (numbers != first + np.arange(len(cells))).any():
            return False
        path, following = cells.path, first + len(cells)
    return True


def read_batches(
    layout: Layout, label: int | None, positives: list[str], dense: dict[int, int], slots: list[int]
) -> Iterator[Batch]:
    """`dense` has the number of features in each dense column. The source has been profiled."""
    for cells in layout.blocks("converting"):
        labels = np.zeros(len(cells), np.float32)
        if label is not None:
            texts, which = cells.distinct(cells.select([label])[0])
            labels[:] = np.array([text in positives for text in texts])[which]
        places, bags = cells.select(slots)
        yield Batch(
            labels=labels,
            dense=_dense(layout, cells, dense),
            keys=cells.keys(places, bags, len(slots)),
            slots=len(slots),
            offsets=bags,
            values=None if cells.weights is None else cells.weights[places],
        )


def _dense(layout: Layout, cells: Cells, widths_by_column: dict[int, int]) -> Array:
    """Raw values, and NaN where missing."""
    columns, widths = list(widths_by_column), np.array([*widths_by_column.values()], np.int64)
    places, bags = cells.select(columns)
    numbers, forms = cells.plain_numbers(places, layout.decimal_mark)
    texts, which = cells.distinct(places[forms == loops.OTHER])
    numbers[forms == loops.OTHER] = np.array([*map(number_of, texts)])[which]

    for at in np.flatnonzero(np.abs(numbers) > np.finfo(np.float32).max)[:1]:
        row, column = divmod(bag_of(bags, at), len(columns))
        raise InputError(
            f"{cells.where(row)}: {layout.describe(columns[column])} holds "
            f"{cells.texts(places[[at]])[0]}, which is too large for a 32-bit float. Rescale the "
            "column, or leave the field empty."
        )
    sizes = np.diff(bags).reshape(len(cells), len(columns))
    if (uneven := (sizes > 0) & (sizes != widths)).any():
        row, column = np.argwhere(uneven)[0]
        raise InputError(
            f"{cells.where(row)}: {layout.describe(columns[column])} is dense and holds "
            f"{sizes[row, column]} values, where other rows hold {widths[column]}. Give every row "
            "all of them or none."
        )
    dense = np.full((len(cells), widths.sum()), np.nan, np.float32)
    dense[np.repeat(sizes > 0, widths, axis=1)] = numbers
    return dense


def _label_places(layout: Layout, cells: Cells, label: int) -> Array:
    places, bags = cells.select([label])
    for row in np.flatnonzero(np.diff(bags) > 1)[:1]:
        raise InputError(
            f"{cells.where(int(row))}: the label, {layout.describe(label)}, holds several values. "
            "Correct or remove such rows, or name another column with --label."
        )
    return places


def _counted(cells: Cells, places: Array) -> dict[str, int]:
    if not len(places):
        return {}
    texts, which = cells.distinct(places)
    return dict(zip(texts, np.bincount(which).tolist(), strict=True))
