"""A worker's copies of hot rows, and the gradients that it has summed for them.

Rows enter a ring in the order in which they were fetched, and leave at its other end when they get
too old or the ring is full. A row's sum leaves with it. So within the bound a row travels once each
way, however often it is used.

The ring lies where the backend's arrays do. The host only keeps track of its two ends.
"""

from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from psbench.tables.backend import Backend, Buffer
from psbench.tables.keys import Deduplicator
from psbench.tables.spec import Rows, TableSpec
from psbench_kernels import Array

_HINTS_A_ROW = 8  # a key whose hint another has taken is only fetched again


class Lookup(NamedTuple):
    """One pull, split into what the cache had and what must be fetched."""

    keys: Array  # distinct
    rows: Rows
    slots: Array  # where each was, or -1
    missed: Array  # the places of the keys that are fetched
    missed_keys: Array
    step: int  # how many steps had ended when they were asked for


class RowCache:
    """Only `commit` and `drain` change it, so a pull that gets no gradient loses nothing."""

    def __init__(self, spec: TableSpec, backend: Backend, size_bytes: int, bound: int) -> None:
        self._backend, self._kernels, xp = backend, backend.kernels, backend.xp
        self._width, self._bound = spec.width, bound
        self._capacity = capacity = max(1, size_bytes // self.row_bytes(spec))
        self._weights, self._sums = (xp.zeros((capacity, spec.width), spec.dtype) for _ in range(2))
        self._ring = (
            xp.zeros(capacity, np.uint64),
            xp.zeros(capacity, np.uint8),
            xp.zeros(_HINTS_A_ROW * capacity, np.int32),
        )
        # How many rows have ever entered and left; and of those that are inside, each group's
        # step and end.
        self._entered = self._left = self._steps = 0
        self._groups: deque[tuple[int, int]] = deque()
        self._scratch: dict[int, tuple[Deduplicator, Buffer]] = defaultdict(
            lambda: (Deduplicator(backend), Buffer(backend, spec.dtype))
        )
        self._misses, self._moves = xp.empty(1, np.int64), xp.empty(2, np.int64)
        keys, places = xp.empty(0, np.uint64), xp.empty(0, np.int64)
        no_rows = Rows(xp.empty((0, spec.width), spec.dtype), xp.empty(0, np.int32))
        self._nothing = Lookup(keys, no_rows, places, places, keys, step=0)

    @staticmethod
    def row_bytes(spec: TableSpec) -> int:
        return 2 * spec.width * np.dtype(spec.dtype).itemsize + 8 + 1 + 4 * _HINTS_A_ROW

    def look_up(self, occurrences: Array, pull: int, ahead: int) -> Lookup:
        """For the step that comes after so many others. It lasts until the pull's id is reused."""
        (deduplicator, buffer), empty = self._scratch[pull], self._backend.xp.empty
        keys, inverse = deduplicator.distinct(occurrences)
        slots, missed = empty(len(keys), np.int64), empty(len(keys), np.int64)
        missed_keys, values = empty(len(keys), np.uint64), buffer.empty(len(keys), self._width)
        oldest, too_old = self._left % self._capacity, self._too_old_for(self._steps + ahead)
        self._kernels.cache_find(
            self._ring, keys, oldest, too_old, slots, missed, missed_keys, self._misses
        )
        self._kernels.gather(self._weights, slots, values)
        [misses] = self._backend.to_host(self._misses).tolist()
        rows = Rows(values, inverse)
        return Lookup(keys, rows, slots, missed[:misses], missed_keys[:misses], self._steps)

    def fill(self, lookup: Lookup, fetched: Rows) -> None:
        """Complete its rows with those of the keys that it missed."""
        self._kernels.cache_fill(*fetched, lookup.missed, lookup.rows.values)

    def commit(self, lookup: Lookup | None, grads: Array | None) -> tuple[Array, Array]:
        """Ends a step. Returns the keys and gradients that must leave now. Keys may repeat."""
        self._steps += 1
        if lookup is None or grads is None:
            lookup, grads = self._nothing, self._nothing.rows.values
        return self._turn_over(lookup, grads, self._too_old_for(self._steps))

    def drain(self) -> tuple[Array, Array]:
        """Forgets all rows. Returns their keys, which may repeat, and their sums."""
        return self._turn_over(self._nothing, self._nothing.rows.values, self._entered - self._left)

    def _too_old_for(self, step: int) -> int:
        """How many of the oldest rows."""
        ends = (end for fetched, end in self._groups if fetched + self._bound <= step)
        return max(ends, default=self._left) - self._left

    def _turn_over(self, lookup: Lookup, grads: Array, too_old: int) -> tuple[Array, Array]:
        """Take in a step's gradients and fetched rows, and let out what is old or has no room."""
        keys, (rows, inverse), slots = lookup.keys, lookup.rows, lookup.slots
        if not (len(keys) or too_old):
            return keys, grads
        kernels, ring, empty = self._kernels, self._ring, self._backend.xp.empty
        oldest, free = self._left % self._capacity, self._capacity - (self._entered - self._left)
        fresh = lookup.step + self._bound > self._steps
        entering = empty(min(len(lookup.missed), self._capacity) if fresh else 0, np.int64)
        uses, leaving = empty(len(keys), np.int32), empty(len(keys) + too_old, np.int64)
        kernels.cache_commit(
            ring, keys, inverse, oldest, too_old, free, slots, uses, entering, leaving, self._moves
        )
        kernels.sgd(self._sums, slots, grads, 1.0, -1.0)
        entered, left = self._backend.to_host(self._moves).tolist()

        out = empty(left, np.uint64), empty((left, self._width), self._sums.dtype)
        kernels.cache_leave(ring, self._sums, keys, grads, leaving[:left], *out)
        start = self._entered % self._capacity
        kernels.cache_enter(
            ring, self._weights, self._sums, start, entering[:entered], keys, uses, rows, grads
        )

        self._entered += entered
        self._left += max(too_old, entered - free)
        if entered:
            self._groups.append((lookup.step, self._entered))
        while self._groups and self._groups[0][1] <= self._left:
            self._groups.popleft()
        return out
