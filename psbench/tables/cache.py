"""A worker's copies of hot rows, and the gradients that it has summed for them.

The cache is a ring with one segment for each step of its bound. A step fills one segment with the
most used of the rows that it fetched. When the ring comes round, that segment's rows are too old:
those with gradients are fetched again, so that their sums can leave with that pull's push.
"""

from typing import NamedTuple

import numpy as np

from psbench.tables.backend import Backend, Buffer
from psbench.tables.keys import Deduplicator
from psbench.tables.spec import Rows, TableSpec
from psbench_kernels import Array
from psbench_kernels.hashing import GOLDEN, shard_of

# A row is exchanged early once so many samples have used it. The hottest rows all move the
# prediction one way, and would overshoot together if each step did not see them move.
_MOST_USES = 32
_HINTS_A_ROW = 4  # a key whose hint another has taken is only fetched again


class Lookup(NamedTuple):
    """One pull, split into what the cache has and what must be fetched."""

    keys: Array  # distinct
    inverse: Array
    uses: Array  # of each key
    slots: Array  # of each key, or -1 if it is fetched
    missed: Array  # the places of the keys that are fetched
    due: Array  # the slots whose sums leave with this step. The first `overused` stay cached.
    overused: int
    wanted: Array  # the keys of `missed`, and then those of `due`


class RowCache:
    """Only `commit` and `drain` change it, so a pull that gets no gradient loses nothing."""

    def __init__(self, spec: TableSpec, backend: Backend, size_bytes: int, bound: int) -> None:
        self._kernels, self._width, self._bound = backend.kernels, spec.width, bound
        self._per_step = max(1, size_bytes // self.row_bytes(spec) // bound)
        capacity = self._per_step * bound
        self._weights, self._sums = (np.zeros((capacity, spec.width), spec.dtype) for _ in range(2))
        self._keys = np.zeros(capacity, np.uint64)
        self._uses = np.zeros(capacity, np.int32)  # since the row was fetched
        self._filled = np.zeros(capacity, bool)
        self._hints = np.zeros(_HINTS_A_ROW * capacity, np.int32)  # by a key's hash, its slot
        self._steps = 0
        self._deduplicator = Deduplicator(backend)
        self._values, self._outgoing = Buffer(backend, spec.dtype), Buffer(backend, spec.dtype)

    @staticmethod
    def row_bytes(spec: TableSpec) -> int:
        return 2 * spec.width * np.dtype(spec.dtype).itemsize + 8 + 4 + 1 + 4 * _HINTS_A_ROW

    def look_up(self, occurrences: Array) -> Lookup:
        """The result lasts until the next call."""
        oldest = self._oldest()
        keys, inverse = self._deduplicator.distinct(occurrences)
        uses = np.bincount(inverse, minlength=len(keys))
        slots = self._hints[self._hash(keys)].astype(np.int64)
        known = self._filled[slots] & (self._keys[slots] == keys)
        known &= (slots < oldest.start) | (slots >= oldest.stop)
        hit = known & (self._uses[slots] + uses <= _MOST_USES)
        overused, missed = slots[known & ~hit], np.flatnonzero(~hit)
        due = np.concatenate([overused, oldest.start + np.flatnonzero(self._uses[oldest])])
        wanted = np.concatenate([keys[missed], self._keys[due]])
        return Lookup(
            keys, inverse, uses, np.where(hit, slots, -1), missed, due, len(overused), wanted
        )

    def rows(self, lookup: Lookup, fetched: Rows) -> Rows:
        values = self._values.empty(len(lookup.keys), self._width)
        self._kernels.gather(self._weights, lookup.slots, values)
        values[lookup.missed] = fetched.values[fetched.inverse[: len(lookup.missed)]]
        return Rows(values, lookup.inverse)

    def commit(self, lookup: Lookup, fetched: Rows, fetched_keys: Array, grads: Array) -> Array:
        """Ends a step. Returns the gradients of the fetched rows, which last until the next."""
        due, missed = lookup.due, lookup.missed
        leaving = np.concatenate([grads[missed], self._sums[due]])
        outgoing = self.merged(leaving, fetched)
        heat = np.concatenate([lookup.uses[missed], self._uses[due]])
        heat = np.bincount(fetched.inverse, heat, len(fetched_keys))
        self._sums[due], self._uses[due] = 0, 0

        hits = np.flatnonzero(lookup.slots >= 0)
        slots = lookup.slots[hits]
        self._add(grads[hits], slots.astype(np.int32), self._sums)
        self._uses[slots] += lookup.uses[hits].astype(np.int32)

        staying = fetched.inverse[len(missed) : len(missed) + lookup.overused]
        self._weights[due[: lookup.overused]], heat[staying] = fetched.values[staying], 0
        hottest = np.argsort(-heat)[: self._per_step]
        hottest = hottest[heat[hottest] > 0]
        self._admit(fetched_keys[hottest], fetched.values[hottest])
        self._steps += 1
        return outgoing

    def drain(self) -> tuple[Array, Array]:
        """Forgets all rows. Returns the keys that have sums, which may repeat, and those sums."""
        due = np.flatnonzero(self._uses)
        keys, sums = self._keys[due], self._sums[due]
        self._sums[due], self._uses[due], self._filled[:] = 0, 0, False
        return keys, sums

    def merged(self, grads: Array, fetched: Rows) -> Array:
        """From a gradient for each wanted key, one for each fetched row."""
        total = self._outgoing.zeros(*fetched.values.shape)
        self._add(grads, fetched.inverse, total)
        return total

    def _admit(self, keys: Array, weights: Array) -> None:
        oldest = self._oldest()
        taken = slice(oldest.start, oldest.start + len(keys))
        self._filled[oldest], self._filled[taken] = False, True
        self._keys[taken], self._weights[taken] = keys, weights
        self._hints[self._hash(keys)] = np.arange(taken.start, taken.stop)

    def _oldest(self) -> slice:
        start = self._steps % self._bound * self._per_step
        return slice(start, start + self._per_step)

    def _hash(self, keys: Array) -> Array:
        return shard_of(keys * GOLDEN, np.uint64(len(self._hints))).astype(np.int64)

    def _add(self, grads: Array, places: Array, out: Array) -> None:
        self._kernels.merge(grads.reshape(len(grads), 1, self._width), places, None, None, 1.0, out)
