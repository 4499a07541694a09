"""A table with a row for each 64-bit key that it has seen."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from psbench.tables.backend import STEP_BYTES, Backend, refusal, require_room, table_zeros
from psbench.tables.bounds import AGE, ONE_USE, USAGE_WIDTH, USES, worth_of
from psbench.tables.optimizers import Step
from psbench.tables.spec import Contents, TableSpec
from psbench_kernels import Array
from psbench_kernels.buffers import Padded, unpacked
from psbench_kernels.ctr_row import COUNTS, SEED_WIDTH, UNSEEN
from psbench_kernels.hashing import DRAW_RANGE, FIRST_ROW, mix

FIRST_CAPACITY = 16  # so small that any warm-up grows the index, and compiles that too
MAX_LOAD = 0.75
# The host must wait for a GPU to learn a table's size. So it makes room for this many more lookups
# of nothing but new keys, as far as this share of the free memory allows.
_LOOKUPS_AHEAD, _SHARE_AHEAD = 24, 1 / 16


def capacity_for(rows: int) -> int:
    """The smallest index that holds this many rows."""
    return max(FIRST_CAPACITY, 1 << int(rows / MAX_LOAD).bit_length())


class SparseTable:
    """An open-addressing index from key to row number, over rows that only `evict` renumbers.

    A row holds its weights and their optimizer state side by side. If a plain row can be evicted,
    its usage follows.
    """

    def __init__(self, spec: TableSpec, backend: Backend) -> None:
        self.spec, self._backend, self.on_gpu = spec, backend, backend.is_gpu
        self.updates = self._most_rows = 0
        self.dropped = Counter[str]()
        self._uses = backend.xp.zeros((0, USAGE_WIDTH), spec.dtype)
        # A new row's random columns: its weights, or in a CTR row the seed of its later embedding.
        drawn, scale = (SEED_WIDTH, DRAW_RANGE) if spec.ctr else (spec.width, spec.init_scale)
        self._making = (drawn, spec.row_seed, float(scale))
        self._index = backend.xp.zeros((FIRST_CAPACITY, 2), np.uint64)
        self._rows = backend.xp.zeros((1, spec.stored_width), spec.dtype)
        self._size = backend.xp.zeros(1, np.int64)
        self._size_at_most = 0  # spares a GPU from reporting the size at every step
        self._affordable_rows = 0  # as of the last look at the free memory
        # Once it is tracked: a mark for each row that it had then, and one for all later rows.
        self._changed: Array | None = None
        self._tracked_since = ""

    def __len__(self) -> int:
        return int(self._backend.to_host(self._size)[0])

    def find(self, keys: Array, numbers: Array) -> None:
        """Write each key's row number to `numbers`, or -1 where it has no row."""
        self._backend.kernels.find(self._index, keys, numbers)

    def find_or_insert(self, keys: Array, numbers: Array, count: Array | None = None) -> None:
        """As `find`, but makes missing rows. Keys past `count[0]` are padding."""
        self._make_room(len(keys), 0 if self._backend.on_host else _LOOKUPS_AHEAD * len(keys))
        drawn = self._rows[:, -SEED_WIDTH:] if self.spec.ctr else self._rows
        self._backend.kernels.find_or_insert(
            self._index, self._size, drawn, keys, count, numbers, *self._making
        )

    def read(self, numbers: Array | Padded, out: Array) -> None:
        """Copy as many leading columns as `out` has: the weights, or their state too."""
        self._backend.kernels.gather(self._rows, numbers, out)

    def write(self, numbers: Array, rows: Array) -> None:
        """Replace whole rows: weights and state, and any usage that both sides have."""
        self._rows[numbers, : rows.shape[1]] = rows[:, : self._rows.shape[1]]
        self._mark(numbers)

    def update(
        self,
        numbers: Array | Padded,
        grads: Array,
        scale: float,
        step: Step,
        continues: bool = False,
    ) -> None:
        """It `continues` if the same step has updated other rows already."""
        self.updates += not continues
        if self.spec.optimizer.counts_own_steps:
            step = step._replace(number=self.updates)
        rule, rows = self.spec.ctr or self.spec.optimizer, self._rows
        if self.spec.stored_width > self.columns:
            uses = self._one_use_each(len(unpacked(numbers)[0]))
            self._backend.kernels.sgd(rows[:, -USAGE_WIDTH:], numbers, uses, 1.0, -1.0)
            rows = rows[:, :-USAGE_WIDTH]
        rule.apply(self._backend, rows, numbers, grads, scale, step)
        self._mark(numbers)

    def age(self) -> Array:
        """Begin a shrink: decay the counts. Returns each row's worth, which is 0 if it expires."""
        spec, to_host, rows = self.spec, self._backend.to_host, self._rows[: len(self)]
        self._changed = None
        if not (spec.ctr or spec.bounds.evicts):
            return np.ones(len(rows), np.uint64)
        counts = rows[:, :COUNTS] if spec.ctr else rows[:, USES]
        ages = rows[:, spec.width + UNSEEN if spec.ctr else AGE]
        # It works on copies, since each pass over a column of the table reads all of its memory.
        counts[:] = counts = counts * spec.bounds.decay
        ages[:] = ages = self._backend.xp.maximum(ages + 1, 1)
        scores, most_age, least_score = to_host(counts), spec.bounds.expire_after, -np.inf
        if spec.ctr:
            scores, least_score = spec.ctr.scores(scores), spec.ctr.delete_threshold
            most_age = most_age or spec.ctr.expire_after
        worth = worth_of(scores, mix(self.keys() ^ spec.row_seed))
        worth[(scores < least_score) | (to_host(ages) > (most_age or np.inf))] = 0
        return worth

    def evict(self, worth: Array, cutoff: np.uint64) -> None:
        """End a shrink: keep the rows that are worth more. Earlier row numbers are void.

        The last rows that stay move into the gaps, so that all free rows lie at the end.
        """
        stays, to_device = worth > cutoff, self._backend.to_device
        kept, unexpired = int(np.count_nonzero(stays)), int(np.count_nonzero(worth))
        self._most_rows = max(self._most_rows, len(worth))
        self.dropped.update(expired=len(worth) - unexpired, evicted=unexpired - kept)
        if kept == len(worth):
            return
        keys = self.keys()
        gaps, movers = np.flatnonzero(~stays[:kept]), kept + np.flatnonzero(stays[kept:])
        self._rows[to_device(gaps)], keys[gaps] = self._rows[to_device(movers)], keys[movers]
        self._rows[kept : len(worth)] = 0
        self._size[:] = self._size_at_most = kept
        # Linear probing cannot leave holes, so the keys that stay are entered afresh.
        entries = np.column_stack((keys[:kept], np.arange(kept, dtype=np.uint64) + FIRST_ROW))
        self._index.fill(0)
        self._backend.kernels.reindex(to_device(entries), self._index)

    def census(self) -> Counter[str]:
        """The fields of the record's `Census`."""
        most_rows = max(self._most_rows, len(self))
        held = Counter(rows=len(self), most_rows=most_rows, size_bytes=self._bytes(most_rows))
        return held + self.dropped

    @property
    def columns(self) -> int:
        """How many values a whole row has, without its usage."""
        return self.spec.row_width

    def track_changes(self, since: str) -> None:
        """From now on, note which rows this process changes. `since` names this moment."""
        self._changed, self._tracked_since = self._backend.xp.zeros(len(self) + 1, np.uint8), since

    def changed_since(self, since: str) -> Array | None:
        """The numbers of the changed and the new rows, on the host; None if that is unknown."""
        if self._changed is None or since != self._tracked_since:
            return None
        marks = self._backend.to_host(self._changed)[:-1].view(bool)
        return np.concatenate((np.flatnonzero(marks), np.arange(len(marks), len(self))))

    def export(
        self, most: int, only: Array | None = None, usage: bool = False
    ) -> Iterator[tuple[Array, Array]]:
        """Copies of all keys and whole rows, or `only` those, at most so many at a time."""
        backend, columns = self._backend, self.spec.stored_width if usage else self.columns
        for entries in self._entries(most, only):
            rows = backend.xp.empty((len(entries), columns), self.spec.dtype)
            numbers = backend.to_device((entries[:, 1] - FIRST_ROW).view(np.int64))
            backend.kernels.gather(self._rows, numbers, rows)
            yield entries[:, 0].copy(), backend.to_host(rows)

    def _entries(self, most: int, only: Array | None) -> Iterator[Array]:
        wanted = np.zeros(len(self) + int(FIRST_ROW), bool)  # by an entry's state
        wanted[int(FIRST_ROW) :][slice(None) if only is None else only] = True
        parts, count = list[Array](), 0
        for start in range(0, len(self._index), most):
            entries = self._backend.to_host(self._index[start : start + most])
            used = np.flatnonzero(wanted.take(entries[:, 1].view(np.int64)))
            if count + len(used) > most:
                yield np.concatenate(parts)
                parts, count = [], 0
            parts.append(entries.take(used, axis=0))
            count += len(used)
        if count:
            yield np.concatenate(parts)

    def reserve(self, rows: int) -> None:
        """Make room at once. Exported keys come in hash order, and would jam a small index."""
        self._make_room(rows)

    def restore(self, keys: Array, rows: Array) -> None:
        """Give these distinct keys these whole rows, both from the host."""
        numbers = self._backend.xp.empty(len(keys), np.int64)
        self.find_or_insert(self._backend.to_device(keys), numbers)
        self.write(numbers, self._backend.to_device(rows))
        self._backend.synchronize()  # another process may read them next

    def add(self, numbers: Array, changes: Array) -> None:
        """Add to the weights, leaving the optimizer's state alone. CTR rows count as seen."""
        self._backend.kernels.sgd(self._rows, numbers, changes, 1.0, -1.0)
        if self.spec.ctr:
            self._rows[:, self.spec.width + UNSEEN][numbers] = 0
        self._mark(numbers)

    def clear(self) -> None:
        self._changed = None
        for array in (self._rows[: len(self)], self._index, self._size):
            array.fill(0)
        self._size_at_most = 0

    def keys(self) -> Array:
        """Each row's key, on the host."""
        index = self._backend.to_host(self._index)
        by_state = np.empty(len(self) + int(FIRST_ROW), np.uint64)
        by_state[index[:, 1].view(np.int64)] = index[:, 0]
        return by_state[int(FIRST_ROW) :]

    def is_finite(self) -> bool:
        return bool(np.isfinite(self._backend.to_host(self._rows[: len(self)].sum())))

    def contents(self) -> Contents:
        order = np.argsort(keys := self.keys())
        rows = self._backend.to_host(self._rows[: len(keys)])[order]
        return Contents(keys[order], rows[:, : self.spec.width], rows[:, self.spec.width :])

    def _one_use_each(self, rows: int) -> Array:
        if len(self._uses) < rows:
            with self._backend.outside_graph():
                uses = np.full((2 * rows, USAGE_WIDTH), ONE_USE, self.spec.dtype)
                self._uses = self._backend.to_device(uses)
        return self._uses[:rows]

    def _mark(self, numbers: Array | Padded) -> None:
        if self._changed is not None:
            self._backend.mark(self._changed, numbers)

    def _make_room(self, more: int, ahead: int = 0) -> None:
        self._size_at_most += more
        if self._size_at_most <= min(len(self._index) * MAX_LOAD, self._affordable_rows):
            return
        with self._backend.outside_graph():
            self._enlarge(more, ahead)

    def _enlarge(self, more: int, ahead: int) -> None:
        size = len(self)
        self._size_at_most = size + more
        if ahead:
            spare_rows = self._backend.free_bytes() * _SHARE_AHEAD / self._rows.strides[0]
            more += min(ahead, int(spare_rows))
        capacity = capacity_for(size + more)
        if capacity > len(self._index):
            shape = capacity, 2
            larger = table_zeros(self.spec.name, self._backend, self._bytes(size), shape, np.uint64)
            self._backend.kernels.reindex(self._index, larger)
            self._index = larger
        if size + more > self._affordable_rows:
            self._afford_rows(size, more)

    def _afford_rows(self, size: int, more: int) -> None:
        backend, row_bytes = self._backend, self._rows.strides[0]
        ahead = STEP_BYTES // row_bytes
        require_room(self.spec.name, backend, self._bytes(size), (more + ahead) * row_bytes)
        if size + more > len(self._rows):
            try:
                self._rows = backend.extended(self._rows, size + more)
            except MemoryError as error:  # there is no room for a copy beside the old rows
                copy_bytes = (size + more) * row_bytes
                raise refusal(self.spec.name, backend, self._bytes(size), copy_bytes) from error
        self._affordable_rows = len(self._rows)
        if backend.on_host:  # its rows are only reserved so far
            self._affordable_rows = min(len(self._rows), size + more + ahead)

    def _bytes(self, size: int) -> int:
        return self._index.nbytes + size * self._rows.strides[0]
