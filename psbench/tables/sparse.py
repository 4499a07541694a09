"""A table with a row for each 64-bit key that it has seen."""

from collections.abc import Iterator

import numpy as np

from psbench.tables.backend import Backend
from psbench.tables.optimizers import Step
from psbench.tables.spec import Contents, TableSpec
from psbench_kernels import Array
from psbench_kernels.hashing import FIRST_ROW

FIRST_CAPACITY = 16  # so small that any warm-up grows the index, and compiles that too
MAX_LOAD = 0.75


def capacity_for(rows: int) -> int:
    """The smallest index that holds this many rows."""
    return max(FIRST_CAPACITY, 1 << int(rows / MAX_LOAD).bit_length())


class SparseTable:
    """An open-addressing index from key to row number, over rows whose numbers never change.

    A row holds its weights and their optimizer state side by side.
    """

    def __init__(self, spec: TableSpec, backend: Backend) -> None:
        self.spec, self._backend = spec, backend
        self._making = (spec.width, spec.row_seed, float(spec.init_scale))
        self._index = backend.xp.zeros((FIRST_CAPACITY, 2), np.uint64)
        self._rows = backend.xp.zeros((1, spec.optimizer.row_width(spec.width)), spec.dtype)
        self._size = backend.xp.zeros(1, np.int64)
        self._size_at_most = 0  # spares a GPU from reporting the size at every step

    def __len__(self) -> int:
        return int(self._backend.to_host(self._size)[0])

    def find(self, keys: Array, numbers: Array) -> None:
        """Write each key's row number to `numbers`, or -1 where it has no row."""
        self._backend.kernels.find(self._index, keys, numbers)

    def find_or_insert(self, keys: Array, numbers: Array, count: Array | None = None) -> None:
        """As `find`, but makes missing rows. Keys past `count[0]` are padding."""
        self._make_room(len(keys))
        self._backend.kernels.find_or_insert(
            self._index, self._size, self._rows, keys, count, numbers, *self._making
        )

    def read(self, numbers: Array, out: Array) -> None:
        """Copy as many leading columns as `out` has: the weights, or their state too."""
        self._backend.kernels.gather(self._rows, numbers, out)

    def write(self, numbers: Array, rows: Array) -> None:
        """Replace whole rows: weights and state."""
        self._rows[numbers] = rows

    def update(self, numbers: Array, grads: Array, scale: float, step: Step) -> None:
        self.spec.optimizer.apply(self._backend.kernels, self._rows, numbers, grads, scale, step)

    @property
    def columns(self) -> int:
        """How many values a whole row has."""
        return self._rows.shape[1]

    def export(self, most: int) -> Iterator[tuple[Array, Array]]:
        """All keys and their whole rows on the host, at most so many at a time."""
        backend = self._backend
        for start in range(0, len(self._index), most):
            keys, states = backend.to_host(self._index[start : start + most]).T
            used = np.flatnonzero(states >= FIRST_ROW)
            if len(used):
                rows = backend.xp.empty((len(used), self.columns), self.spec.dtype)
                self.read(backend.to_device((states[used] - FIRST_ROW).view(np.int64)), rows)
                yield keys[used], backend.to_host(rows)

    def reserve(self, rows: int) -> None:
        """Make room at once. Exported keys come in hash order, and would jam a small index."""
        self._make_room(rows)

    def restore(self, keys: Array, rows: Array) -> None:
        """Give these distinct keys these whole rows, both from the host."""
        numbers = self._backend.xp.empty(len(keys), np.int64)
        self.find_or_insert(self._backend.to_device(keys), numbers)
        self.write(numbers, self._backend.to_device(rows))

    def add(self, numbers: Array, changes: Array) -> None:
        """Add to the weights, leaving their state alone."""
        self._backend.kernels.sgd(self._rows, numbers, changes, 1.0, -1.0)

    def clear(self) -> None:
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

    def _make_room(self, more: int) -> None:
        self._size_at_most += more
        if self._size_at_most <= min(len(self._index) * MAX_LOAD, len(self._rows)):
            return
        self._size_at_most = len(self) + more
        capacity = capacity_for(self._size_at_most)
        if capacity > len(self._index):
            larger = self._backend.xp.zeros((capacity, 2), np.uint64)
            self._backend.kernels.reindex(self._index, larger)
            self._index = larger
        if self._size_at_most > len(self._rows):
            self._rows = self._backend.extended(self._rows, self._size_at_most)
