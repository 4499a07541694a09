"""Keys as small whole numbers, for models whose tables have a fixed size."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from psbench.data.batch import Batch
from psbench.data.encoding import Encoding
from psbench.data.unseen import SAMPLE_ROWS, notes_on_unseen, slots_of
from psbench.errors import InputError
from psbench.tables.backend import Backend
from psbench_kernels import Array
from psbench_kernels.hashing import mix

_CHUNK_ROWS = 2**16


class _Known(NamedTuple):
    keys: Array  # rising, and mixed with their slots
    ids: Array
    sizes: Array  # by slot
    bag_size: Array  # the most keys that a bag has


class Vocabulary:
    """A model's encoding, and its ids. Both are stored with the model.

    A slot's keys in the training rows have the ids from 1. Any other key, and none, is 0. Slots
    that share a table have their ids in common. Later rows add ids, and change none.

    The ids are counted when first asked for, since most models never need them.
    """

    def __init__(self, rows: Batch | None, encoding: Encoding | None = None) -> None:
        self._rows, self.encoding = rows, encoding
        slots = rows.slots if rows is not None else len(encoding.slot_names) if encoding else 0
        self._tables = np.array((encoding and encoding.tables) or range(slots), np.int64)
        self._known: _Known | None = None
        self._on_gpu: list[Array] = []  # what `ids` reads

    @classmethod
    def stored(cls, state: Mapping[str, Any]) -> "Vocabulary":
        """From `state_dict`."""
        own = cls(None, state["encoding"] and Encoding(**state["encoding"]))
        own._known = _Known(**state["ids"]) if state["ids"] else None
        return own

    def state_dict(self) -> dict[str, Any]:
        ids = self._known._asdict() if self._known else {}
        return {"encoding": self.encoding and asdict(self.encoding), "ids": ids}

    def over(self, rows: Batch, encoding: Encoding | None, grow: bool) -> "Vocabulary":
        """For other rows. If it is to `grow`, their new keys get the next ids."""
        own = Vocabulary(rows, encoding)
        own._known = own._count(self._known) if self._known and grow else self._known
        return own

    def difference(self, other: "Vocabulary") -> str | None:
        """What keeps one model from reading the rows of both. Either may have more ids."""
        if self.encoding and other.encoding and (what := self.encoding.difference(other.encoding)):
            return what
        if not (self._known and other._known) or self._known is other._known:
            return None
        fewer, more = sorted((self._known, other._known), key=lambda own: len(own.keys))
        found = np.searchsorted(more.keys, fewer.keys).clip(max=len(more.keys) - 1)
        same = (more.keys[found] == fewer.keys) & (more.ids[found] == fewer.ids)
        return None if same.all() else "the ids"

    @property
    def in_use(self) -> bool:
        return self._known is not None

    @property
    def sizes(self) -> list[int]:
        return self._counted().sizes.tolist()

    @property
    def bag_size(self) -> int:
        return int(self._counted().bag_size)

    def ids(self, batch: Batch, backend: Backend) -> Array:
        """`[rows, slots]` or, if any training bag has several keys, `[rows, slots, bag_size]`.

        On a GPU it never makes the host wait.
        """
        xp, most = backend.xp, self.bag_size
        (known, known_ids, tables), (bags, places) = self._on(backend), _positions(batch, xp)
        ids = xp.zeros((len(batch) * batch.slots, most + 1), np.int64)  # the last is for any more
        if len(known):
            keys = _with_slots(batch.keys, tables[bags % batch.slots])
            found = xp.minimum(xp.searchsorted(known, keys), len(known) - 1)
            ids[bags, xp.minimum(places, most)] = known_ids[found] * (known[found] == keys)
        return ids[:, :most].copy().reshape(len(batch), batch.slots, *[most] * (most > 1))

    def notes_on(self, rows: Batch) -> list[str]:
        """Name the columns of which hardly any key has an id."""
        if not (self._known and self.encoding):
            return []
        sample = rows.slice(0, min(len(rows), SAMPLE_ROWS))
        known, keys = self._known.keys, _with_slots(sample.keys, self._tables[slots_of(sample)])
        seen = np.searchsorted(known, keys, "right") > np.searchsorted(known, keys)
        return notes_on_unseen(sample, seen, self.encoding, "these rows")

    def _on(self, backend: Backend) -> list[Array]:
        arrays = [self._counted().keys, self._counted().ids, self._tables]
        if backend.on_host:
            return arrays
        self._on_gpu = self._on_gpu or [backend.to_device(array) for array in arrays]
        return self._on_gpu

    def _counted(self) -> _Known:
        self._known = self._known or self._count(None)
        return self._known

    def _count(self, old: _Known | None) -> _Known:
        rows, bag_size = self._rows, 1
        if rows is None:
            raise InputError("this model was trained without ids, so it has no vocabulary.")
        parts = [(np.empty(0, np.uint64), np.empty(0, np.int64))]
        for start in range(0, len(rows), _CHUNK_ROWS):
            chunk = rows.slice(start, min(start + _CHUNK_ROWS, len(rows)))
            bags, places = _positions(chunk)
            slots = self._tables[bags % chunk.slots]
            bag_size = max(bag_size, places.max(initial=0) + 1)
            parts.append(_distinct([(_with_slots(chunk.keys, slots), slots)]))
            if sum(len(keys) for keys, _ in parts[1:]) > len(parts[0][0]):
                parts = [_distinct(parts)]
        keys, slots = _distinct(parts)
        # A model may be built for its bag size, so that stays.
        old = old or _Known(keys[:0], slots[:0], np.ones(rows.slots, np.int64), np.array(bag_size))
        places = np.searchsorted(old.keys, keys)
        new = places == np.searchsorted(old.keys, keys, "right")
        places, keys, slots = places[new], keys[new], slots[new]
        counts, ids = np.bincount(slots, minlength=rows.slots), np.empty_like(slots)
        shifts = np.repeat(old.sizes - np.cumsum(counts) + counts, counts)
        ids[np.argsort(slots, kind="stable")] = np.arange(len(keys)) + shifts
        keys, ids = np.insert(old.keys, places, keys), np.insert(old.ids, places, ids)
        return _Known(keys, ids, old.sizes + counts[self._tables], old.bag_size)


def _positions(batch: Batch, xp: Any = np) -> tuple[Array, Array]:
    """Each key's bag, and its place in that bag."""
    numbers = xp.arange(len(batch.keys))
    if batch.offsets is None:
        return numbers, xp.zeros_like(numbers)
    starts = batch.offsets - batch.offsets[0]
    bags = xp.searchsorted(starts, numbers, side="right") - 1
    return bags, numbers - starts[bags]


def _with_slots(keys: Array, slots: Array) -> Array:
    return mix(keys) + slots.astype(np.uint64)


def _distinct(parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    keys, slots = map(np.concatenate, zip(*parts, strict=True))
    keys, firsts = np.unique(keys, return_index=True)
    return keys, slots[firsts]
