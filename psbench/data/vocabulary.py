"""Keys as small whole numbers, for models whose tables have a fixed size."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from psbench.data.batch import Batch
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
    """A slot's keys in the training rows have the ids from 1. Any other key, and none, is 0.

    Slots that share a table have their ids in common.

    It is counted when first asked for, since most models never need it.
    """

    def __init__(self, rows: Batch, tables: Sequence[int] = ()) -> None:
        self._rows, self._tables = rows, np.array(tables or range(rows.slots), np.int64)
        self._known: _Known | None = None
        self._on_gpu: list[Array] = []  # what `ids` reads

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

    def knows(self, batch: Batch) -> Array:
        """Whether each key has an id."""
        tables = self._tables[_positions(batch)[0] % batch.slots]
        known, keys = self._counted().keys, _with_slots(batch.keys, tables)
        return np.searchsorted(known, keys, "right") > np.searchsorted(known, keys)

    def state_dict(self) -> dict[str, Array]:
        return self._known._asdict() if self._known else {}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self._known, self._on_gpu = _Known(**state) if state else None, []

    def _on(self, backend: Backend) -> list[Array]:
        arrays = [self._counted().keys, self._counted().ids, self._tables]
        if backend.on_host:
            return arrays
        self._on_gpu = self._on_gpu or [backend.to_device(array) for array in arrays]
        return self._on_gpu

    def _counted(self) -> _Known:
        if self._known is None:
            parts, bag_size = [(np.empty(0, np.uint64), np.empty(0, np.int64))], 1
            for chunk in self._chunks():
                bags, places = _positions(chunk)
                slots = self._tables[bags % chunk.slots]
                bag_size = max(bag_size, places.max(initial=0) + 1)
                parts.append(_distinct([(_with_slots(chunk.keys, slots), slots)]))
                if sum(len(keys) for keys, _ in parts[1:]) > len(parts[0][0]):
                    parts = [_distinct(parts)]
            keys, slots = _distinct(parts)
            counts, ids = np.bincount(slots, minlength=self._rows.slots), np.empty_like(slots)
            firsts = np.repeat(np.cumsum(counts) - counts, counts)
            ids[np.argsort(slots, kind="stable")] = np.arange(1, len(keys) + 1) - firsts
            self._known = _Known(keys, ids, counts[self._tables] + 1, np.array(bag_size))
        return self._known

    def _chunks(self) -> Iterator[Batch]:
        for start in range(0, len(self._rows), _CHUNK_ROWS):
            yield self._rows.slice(start, min(start + _CHUNK_ROWS, len(self._rows)))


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
