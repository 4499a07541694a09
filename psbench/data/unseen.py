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
_CLOSED, _STILL_CLOSED = 0.995, 0.9
_FILTER_BITS = 22


def slots_of(rows: Batch) -> Array:
    """Each key's."""
    bags = np.arange(len(rows) * rows.slots)
    return (bags if rows.offsets is None else np.repeat(bags, np.diff(rows.offsets))) % rows.slots


def first_keys(rows: Batch) -> Array:
    """`[rows, slots]`, with 0 for an empty bag."""
    if rows.offsets is None:
        return rows.keys.reshape(len(rows), rows.slots)
    firsts = np.append(rows.keys, np.uint64(0))[rows.offsets[:-1]]
    return (firsts * (np.diff(rows.offsets) > 0)).reshape(len(rows), rows.slots)


def closed_slots(sample: Batch) -> list[int]:
    """Those in which hardly a row has no key, or one that no other row has."""
    counted = (np.unique(own[own != 0], return_counts=True)[1] for own in first_keys(sample).T)
    enough = _CLOSED * max(len(sample), 100)
    return [slot for slot, counts in enumerate(counted) if counts[counts > 1].sum() >= enough]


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
    columns, strange = encoding.positions("categorical"), _strange_slots(sample, seen)
    hits = np.bincount(slots_of(sample)[seen], minlength=sample.slots) / max(len(sample), 1)
    opened = [at for at in encoding.closed if hits[at] < _STILL_CLOSED and at not in strange]
    return [
        f"{1 - hits[slot]:.0%} of {rows} have an empty or unknown "
        f"{encoding.describe(columns[slot])}, as at first hardly any had. Check how it is written"
        for slot in opened * (len(sample) >= _LEAST_KEYS)
    ] + [
        f"nearly all ids of {encoding.describe(columns[slot])} in {rows} {UNSEEN}. Check that "
        "they are written as in training; if every row has new ones, train with --ignore"
        for slot in strange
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
