"""What it shows when neighbouring rows have the same label.

In the file's order, it shows a file that is sorted by its label. In the order of a column's values,
it shows a column that gives the label away.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from psbench.data.dataset import StoredRows, map_rows, release_pages, write_rows
from psbench.data.encoding import Encoding
from psbench.data.objectives import Number
from psbench.data.unseen import first_keys
from psbench_kernels import Array

GIVES_AWAY = "gives the label away"
# Labels that change from row to row less than this share of what chance would make them.
_SORTED, _GIVEN_AWAY = 0.1, 0.05
_LEAST_CHANGES = 40  # by chance, below which a sample shows nothing
_SAMPLE_ROWS = 2**14
_STRATA = 1000  # at most, of a label that is a number


def is_sorted(rows: StoredRows, encoding: Encoding) -> bool:
    """Wholly, or in a few parts. A number that only wanders slowly, as a price does, is not."""
    labels = rows.column("labels", rows.count)
    rises, falls, counts = _changes(labels, len(encoding.classes))
    if encoding.label_kind == Number.kind:
        few = rises + falls < _SORTED * _by_chance(rows.sample(_SAMPLE_ROWS).labels) * rows.count
        return few or min(rises, falls) < _SORTED**2 * max(rises, falls)
    by_chance = rows.count - (counts**2).sum() / rows.count
    is_whole = rises + falls < np.count_nonzero(counts) and counts.min() >= 5
    return bool(is_whole or rises + falls < _SORTED * by_chance)


def stratified(rows: StoredRows, encoding: Encoding, share: float, folder: Path) -> int:
    """Write the first share of each class's rows, and then the rest, mixed. Returns that count."""
    mapped = map_rows(rows.folder)
    order = np.argsort(mapped.labels, kind="stable")
    if encoding.label_kind == Number.kind:
        strata = np.array_split(order, min(_STRATA, -(-len(order) // 10)))
    else:
        strata = np.split(order, np.flatnonzero(np.diff(mapped.labels[order])) + 1)
    cuts = [max(1, round(share * len(own))) for own in strata]
    kept = np.sort(np.concatenate([own[:cut] for own, cut in zip(strata, cuts, strict=True)]))
    held = np.concatenate([own[cut:] for own, cut in zip(strata, cuts, strict=True)])
    order = np.append(kept, np.random.default_rng(0).permutation(held))
    write_rows(folder, map(mapped.take, np.array_split(order, -(-len(order) // rows.chunk_rows))))
    release_pages()
    return len(kept)


def notes_on_leaks(rows: StoredRows, encoding: Encoding) -> list[str]:
    sample, is_number = rows.sample(_SAMPLE_ROWS), encoding.label_kind == Number.kind
    labels = sample.labels.astype(np.float64)
    if _by_chance(labels) * len(labels) < _LEAST_CHANGES:
        return []
    by_chance = 2 * labels.var() if is_number else _by_chance(labels)
    owners = [*encoding.owners, *encoding.positions("categorical")]
    leaking = set()
    for at, values in zip(owners, [*sample.dense.T, *first_keys(sample).T], strict=True):
        steps = np.diff(labels[np.argsort(values, kind="stable")])
        if np.mean(steps**2 if is_number else steps != 0) < _GIVEN_AWAY * by_chance:
            leaking.add(at)
    return [
        f"{encoding.describe(at)} alone {GIVES_AWAY}. If it is not known at the time of a "
        "prediction, leave it out with --ignore"
        for at in sorted(leaking)
    ]


def _by_chance(labels: Array) -> float:
    """How likely two rows' labels are to differ."""
    return 1 - float(((np.unique(labels, return_counts=True)[1] / len(labels)) ** 2).sum())


def _changes(chunks: Iterable[Array], classes: int) -> tuple[int, int, Array]:
    """How often the label rises and falls from a row to the next, and the rows of each class."""
    rises, falls, counts, last = 0, 0, np.zeros(classes), np.empty(0)
    for labels in chunks:
        steps, last = np.diff(labels, prepend=last), labels[-1:]
        rises, falls = rises + int((steps > 0).sum()), falls + int((steps < 0).sum())
        if classes:
            counts += np.bincount(labels.astype(int), minlength=classes)
    return rises, falls, counts
