"""Finding columns whose ids training never saw. They are most often written in another way."""

from collections.abc import Iterable

import numpy as np

from psbench.data.batch import Batch
from psbench.data.dataset import Encoding
from psbench_kernels import Array

SAMPLE_ROWS = 512
UNSEEN = "are unknown to the model"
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
    return [
        f"nearly all ids of {encoding.slot_name(slot)} in {rows} {UNSEEN}. Check that they are "
        "written as in training; if every row has new ones, train with --ignore"
        for slot in _strange_slots(sample, seen)
    ]


def _strange_slots(sample: Batch, seen: Array) -> list[int]:
    if not len(seen):
        return []
    slots = slots_of(sample)
    counts, hits = (np.bincount(own, minlength=sample.slots) for own in (slots, slots[seen]))
    return np.flatnonzero((counts >= _LEAST_KEYS) & (hits < _LEAST_SEEN * counts)).tolist()
