"""A worker's copies of hot rows, and the gradients that it has summed for them.

Rows enter a ring in the order in which they were fetched, and leave at its other end when they get
too old or the ring is full. A row's sum leaves with it. So within the bound a row travels once each
way, however often it is used.
"""

from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from psbench.tables.backend import Backend, Buffer
from psbench.tables.keys import Deduplicator
from psbench.tables.spec import Rows, TableSpec
from psbench_kernels import Array
from psbench_kernels.hashing import GOLDEN, shard_of

# A row leaves early once so many samples have used it. The hottest rows all move the prediction
# one way, and would overshoot together if each step did not see them move.
_MOST_USES = 32
_HINTS_A_ROW = 16  # a key whose hint another has taken is only fetched again


class Lookup(NamedTuple):
    """One pull, split into what the cache had and what must be fetched."""

    keys: Array  # distinct
    rows: Rows
    slots: Array  # where each was, or -1
    missed: Array  # the places of the keys that are fetched
    step: int  # how many steps had ended when they were asked for

    def fill(self, fetched: Rows) -> None:
        # As single items, rows are copied several times as fast.
        item = np.dtype((np.void, fetched.values.shape[1] * fetched.values.itemsize))
        rows = fetched.values.view(item).ravel().take(fetched.inverse)
        self.rows.values.view(item).ravel()[self.missed] = rows


class RowCache:
    """Only `commit` and `drain` change it, so a pull that gets no gradient loses nothing."""

    def __init__(self, spec: TableSpec, backend: Backend, size_bytes: int, bound: int) -> None:
        self._kernels, self._width, self._bound = backend.kernels, spec.width, bound
        capacity = max(1, size_bytes // self.row_bytes(spec))
        self._weights, self._sums = (np.zeros((capacity, spec.width), spec.dtype) for _ in range(2))
        self._keys = np.zeros(capacity, np.uint64)
        self._uses = np.zeros(capacity, np.uint8)  # since the row was fetched; 0 once it has left
        self._hints = np.zeros(_HINTS_A_ROW * capacity, np.int32)  # by a key's hash, its slot
        # How many rows have ever entered and left; and of those that are inside, each group's
        # step and end.
        self._entered = self._left = self._steps = 0
        self._groups: deque[tuple[int, int]] = deque()
        self._scratch: dict[int, tuple[Deduplicator, Buffer]] = defaultdict(
            lambda: (Deduplicator(backend), Buffer(backend, spec.dtype))
        )

    @staticmethod
    def row_bytes(spec: TableSpec) -> int:
        return 2 * spec.width * np.dtype(spec.dtype).itemsize + 8 + 1 + 4 * _HINTS_A_ROW

    def look_up(self, occurrences: Array, pull: int, ahead: int) -> Lookup:
        """For the step that comes after so many others. It lasts until the pull's id is reused."""
        deduplicator, buffer = self._scratch[pull]
        keys, inverse = deduplicator.distinct(occurrences)
        slots = self._slots(keys)
        if too_old := self._end_of_old(self._steps + ahead) - self._left:
            slots[(slots - self._left) % len(self._keys) < too_old] = -1
        values = buffer.empty(len(keys), self._width)
        self._kernels.gather(self._weights, slots, values)
        return Lookup(keys, Rows(values, inverse), slots, np.flatnonzero(slots < 0), self._steps)

    def commit(self, lookup: Lookup | None, grads: Array | None) -> list[tuple[Array, Array]]:
        """Ends a step. Returns the keys and gradients that must leave now. Keys may repeat."""
        self._steps += 1
        leaving = [] if lookup is None or grads is None else self._take_in(lookup, grads)
        return [*leaving, self._release_to(self._end_of_old(self._steps))]

    def drain(self) -> tuple[Array, Array]:
        """Forgets all rows. Returns their keys, which may repeat, and their sums."""
        return self._release_to(self._entered)

    def _take_in(self, lookup: Lookup, grads: Array) -> list[tuple[Array, Array]]:
        keys, slots = lookup.keys, self._holding(lookup.slots, lookup.keys)
        slots[lookup.missed] = self._slots(keys[lookup.missed])  # an earlier step may have had them
        uses = np.bincount(lookup.rows.inverse, minlength=len(keys))
        self._kernels.sgd(self._sums, slots, grads, 1.0, -1.0)
        kept = np.flatnonzero(slots >= 0)
        total = np.minimum(self._uses[slots[kept]] + uses[kept], _MOST_USES)
        self._uses[slots[kept]] = total
        overused = self._release(slots[kept[total == _MOST_USES]])

        outside, new = slots < 0, lookup.missed
        fresh = lookup.step + self._bound > self._steps
        new = new[outside[new] & (uses[new] < _MOST_USES)][: len(self._keys) * fresh]
        outside[new] = False
        displaced = self._release_to(self._entered + len(new) - len(self._keys))
        until_end = len(self._keys) - self._entered % len(self._keys)
        for places in (new[:until_end], new[until_end:]):
            start = self._entered % len(self._keys)
            own = slice(start, start + len(places))
            self._keys[own], self._uses[own] = keys[places], uses[places]
            self._kernels.gather(lookup.rows.values, places, self._weights[own])
            self._kernels.gather(grads, places, self._sums[own])
            self._hints[self._hash(self._keys[own])] = np.arange(own.start, own.stop)
            self._entered += len(places)
        self._groups.append((lookup.step, self._entered))
        return [overused, displaced, (keys[outside], grads[outside])]

    def _end_of_old(self, step: int) -> int:
        """Where the rows end that are too old for this step."""
        ends = (end for fetched, end in self._groups if fetched + self._bound <= step)
        return max(self._left, max(ends, default=0))

    def _release_to(self, end: int) -> tuple[Array, Array]:
        slots = np.arange(self._left, end) % len(self._keys)
        self._left = max(self._left, end)
        while self._groups and self._groups[0][1] <= self._left:
            self._groups.popleft()
        return self._release(slots[self._uses[slots] > 0])

    def _release(self, slots: Array) -> tuple[Array, Array]:
        self._uses[slots] = 0
        sums = np.empty((len(slots), self._width), self._sums.dtype)
        self._kernels.gather(self._sums, slots, sums)
        return self._keys[slots], sums

    def _slots(self, keys: Array) -> Array:
        """Or -1."""
        return self._holding(self._hints.take(self._hash(keys)).astype(np.int64), keys)

    def _holding(self, slots: Array, keys: Array) -> Array:
        """Those slots that hold their keys, and -1 for the others."""
        return np.where((self._keys.take(slots) == keys) & (self._uses.take(slots) > 0), slots, -1)

    def _hash(self, keys: Array) -> Array:
        return shard_of(keys * GOLDEN, np.uint64(len(self._hints))).view(np.int64)
