"""Finding columns whose values training never saw. They are most often written in another way."""

from collections.abc import Iterable

import numpy as np

from psbench.data.batch import Batch
from psbench.data.encoding import Encoding
from psbench_kernels import Array

SAMPLE_ROWS = 512
UNSEEN = "are unknown to the model"
UNLIKE = "unlike in the first training"
_FAR = 2  # deviations from the mean. The median of the training rows is within 1.
_LEAST_KEYS, _LEAST_SEEN = 20, 0.05
_FILTER_BITS = 22


def slots_of(rows: Batch) -> Array:
    """Each key's."""
    bags = np.arange(len(rows) * rows.slots)
    return (bags if rows.offsets is None else np.repeat(bags, np.diff(rows.offsets))) % rows.slots


def seen_in(training: Iterable[Batch], sample: Batch) -> Array:
    """For each key of the sample, whether training has it. It stops once all slots look sound."""
    seen, shift = np.zeros(len(sample.keys), bool), np.uint64(64 - _FILTER_BITS)
    for chunk in training:
        if not _strange_slots(sample, seen):
            break
        sought = np.zeros(1 << _FILTER_BITS, bool)
        sought[sample.keys[~seen] >> shift] = True
        seen |= np.isin(sample.keys, np.unique(chunk.keys[sought[chunk.keys >> shift]]))
    return seen


def notes_on_unseen(sample: Batch, seen: Array, encoding: Encoding, rows: str) -> list[str]:
    columns = encoding.positions("categorical")
    return [
        f"nearly all ids of {encoding.describe(columns[slot])} in {rows} {UNSEEN}. Check that "
        "they are written as in training; if every row has new ones, train with --ignore"
        for slot in _strange_slots(sample, seen)
    ]


def notes_on_range(raw: Array, encoding: Encoding) -> list[str]:
    """On numbers that are mostly far off, or missing, as in training they were not."""
    if encoding.key_version < 3 or len(raw) < _LEAST_KEYS:
        return []
    values, owners = encoding.scaled(raw)[:, : raw.shape[1]], np.array(encoding.owners, int)
    present, notes = ~np.isnan(raw), []
    cut = present & ((values <= encoding.low) | (values >= encoding.high) | (abs(values) > _FAR))
    for at in encoding.positions("dense", "time"):
        own = np.flatnonzero(owners == at)
        if not present[:, own].any() and own[0] not in encoding.flagged:
            notes.append(f"{encoding.describe(at)} is empty in these rows, {UNLIKE}")
        elif encoding.roles[at] == "dense" and 2 * cut[:, own].sum() > present[:, own].sum():
            notes.append(
                f"most numbers of {encoding.describe(at)} are very large or very small, {UNLIKE}. "
                "Check their unit"
            )
    return notes


def _strange_slots(sample: Batch, seen: Array) -> list[int]:
    if not len(seen):
        return []
    slots = slots_of(sample)
    counts, hits = (np.bincount(own, minlength=sample.slots) for own in (slots, slots[seen]))
    return np.flatnonzero((counts >= _LEAST_KEYS) & (hits < _LEAST_SEEN * counts)).tolist()
