"""A table with a row for each 64-bit key that it has seen."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from psbench.tables.backend import STEP_BYTES, Backend, refusal, require_room, table_zeros
from psbench.tables.optimizers import Held, Step
from psbench.tables.spec import Contents, TableSpec
from psbench_kernels import Array
from psbench_kernels.buffers import Padded
from psbench_kernels.ctr_row import SEED_WIDTH, UNSEEN
from psbench_kernels.hashing import DRAW_RANGE, FIRST_ROW

FIRST_CAPACITY = 16  # so small that any warm-up grows the index, and compiles that too
MAX_LOAD = 0.75
# The host must wait for a GPU to learn a table's size. So it makes room for this many more lookups
# of nothing but new keys, as far as this share of the free memory allows.
_LOOKUPS_AHEAD, _SHARE_AHEAD = 24, 1 / 16


def capacity_for(rows: int) -> int:
    """The smallest index that holds this many rows."""
    return max(FIRST_CAPACITY, 1 << int(rows / MAX_LOAD).bit_length())


class SparseTable:
    """An open-addressing index from key to row number, over rows that only `shrink` renumbers.

    A row holds its weights and their optimizer state side by side.
    """

    def __init__(self, spec: TableSpec, backend: Backend) -> None:
        self.spec, self._backend = spec, backend
        self.updates = 0
        # A new row's random columns: its weights, or in a CTR row the seed of its later embedding.
        drawn, scale = (SEED_WIDTH, DRAW_RANGE) if spec.ctr else (spec.width, spec.init_scale)
        self._making = (drawn, spec.row_seed, float(scale))
        self._index = backend.xp.zeros((FIRST_CAPACITY, 2), np.uint64)
        self._rows = backend.xp.zeros((1, spec.row_width), spec.dtype)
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
        """Replace whole rows: weights and state."""
        self._rows[numbers] = rows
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
        if not step.number:
            return
        if step.held is not None:
            step.held.append(Held(partial(self.update, numbers, grads), grads, scale))
            return
        self.updates += not continues
        if self.spec.optimizer.counts_own_steps:
            step = step._replace(number=self.updates)
        rule = self.spec.ctr or self.spec.optimizer
        rule.apply(self._backend, self._rows, numbers, grads, scale, step)
        self._mark(numbers)

    def shrink(self) -> int:
        """Decay a CTR table's counts and evict its weak rows; returns how many.

        Row numbers from before the call are void. A plain table stays as it is.
        """
        if not self.spec.ctr:
            return 0
        self._changed = None
        evicted = self._backend.to_host(self.spec.ctr.age(self._rows[: len(self)]))
        if evicted.any():
            self._remove(evicted)
        return int(evicted.sum())

    @property
    def columns(self) -> int:
        """How many values a whole row has."""
        return self._rows.shape[1]

    def track_changes(self, since: str) -> None:
        """From now on, note which rows this process changes. `since` names this moment."""
        self._changed, self._tracked_since = self._backend.xp.zeros(len(self) + 1, np.uint8), since

    def changed_since(self, since: str) -> Array | None:
        """The numbers of the changed and the new rows, on the host; None if that is unknown."""
        if self._changed is None or since != self._tracked_since:
            return None
        marks = self._backend.to_host(self._changed)[:-1].view(bool)
        return np.concatenate((np.flatnonzero(marks), np.arange(len(marks), len(self))))

    def export(self, most: int, only: Array | None = None) -> Iterator[tuple[Array, Array]]:
        """Copies of all keys and whole rows, or `only` those, at most so many at a time."""
        backend = self._backend
        for entries in self._entries(most, only):
            rows = backend.xp.empty((len(entries), self.columns), self.spec.dtype)
            self.read(backend.to_device((entries[:, 1] - FIRST_ROW).view(np.int64)), rows)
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
        """All keys, on the host."""
        index = self._backend.to_host(self._index)
        return index[index[:, 1] >= FIRST_ROW, 0]

    def is_finite(self) -> bool:
        return bool(np.isfinite(self._backend.to_host(self._rows[: len(self)].sum())))

    def contents(self) -> Contents:
        index = self._backend.to_host(self._index)
        entries = index[index[:, 1] >= FIRST_ROW]
        keys, states = entries[np.argsort(entries[:, 0])].T
        rows = self._backend.to_host(self._rows[: len(self)])[states - FIRST_ROW]
        return Contents(keys, rows[:, : self.spec.width], rows[:, self.spec.width :])

    def _mark(self, numbers: Array | Padded) -> None:
        if self._changed is not None:
            self._backend.mark(self._changed, numbers)

    def _remove(self, evicted: Array) -> None:
        """The last rows that stay move into the gaps, so that all free rows lie at the end."""
        to_device, kept = self._backend.to_device, len(evicted) - int(evicted.sum())
        gaps, movers = np.flatnonzero(evicted[:kept]), kept + np.flatnonzero(~evicted[kept:])
        self._rows[to_device(gaps)] = self._rows[to_device(movers)]
        self._rows[kept : len(evicted)] = 0
        self._size[:] = self._size_at_most = kept

        # Linear probing cannot leave holes, so the entries that stay are entered afresh.
        index = self._backend.to_host(self._index)
        entries = index[index[:, 1] >= FIRST_ROW]
        entries = entries[~evicted[entries[:, 1] - FIRST_ROW]]
        moved = entries[:, 1] - FIRST_ROW >= kept
        places = np.searchsorted(movers, (entries[moved, 1] - FIRST_ROW).astype(np.int64))
        entries[moved, 1] = gaps[places].astype(np.uint64) + FIRST_ROW
        self._index.fill(0)
        self._backend.kernels.reindex(to_device(entries), self._index)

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
