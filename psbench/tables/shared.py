"""A sparse table that the processes of one node use at once.

Updates race, on purpose. Inserting a key is atomic in the kernel. Only growing the index needs
the table to itself: the process that finds it full waits for lookups in flight, builds the next
index, and lets the others back in. Nobody has to meet, so a slow process holds no one up.

On a GPU a lookup is in flight until the host has waited for the device. So there a process takes
a lease: it stays admitted for several lookups, or until it sees that the index must grow.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from psbench.importing import Lazy
from psbench.tables.backend import Backend
from psbench.tables.sparse import FIRST_CAPACITY, MAX_LOAD, SparseTable, capacity_for
from psbench.tables.spec import TableSpec
from psbench_kernels import Array

atomics = Lazy("psbench_kernels.cpu.atomics")

_PROMISED, _GROWING, _DOUBLINGS = range(3)  # the shared counters
_LEASED_LOOKUPS, _LEASED_SHARE = 8, 64  # but no more than one row in so many, beyond one lookup


class SharedMemory(Protocol):
    leases: list[ExitStack]  # it ends them before it waits for others, who may be waiting for that

    def counters(self, count: int) -> Array:
        """Zeros on the host, wherever the other arrays are."""

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array: ...

    def reserve_rows(self, columns: int, dtype: DTypeLike) -> Array:
        """As many rows of zeros as can ever be had. On the host they take memory once touched."""

    def touch(self, reserved: Array, start: int, stop: int) -> None:
        """Give these reserved rows their memory, or raise where there is too little."""

    def wait_until(self, ready: Callable[[], bool], what: str) -> None: ...


class SharedSparseTable(SparseTable):
    def __init__(self, spec: TableSpec, backend: Backend, memory: SharedMemory) -> None:
        super().__init__(spec, backend)
        self._memory = memory
        self._counters, self._size = memory.counters(3), memory.zeros((1,), np.int64)
        self._rows = memory.reserve_rows(spec.stored_width, spec.dtype)
        self._indexes = memory.reserve_rows(2, np.uint64)
        self._touched_rows = self._leased_rows = 0
        self._lease = ExitStack()
        memory.leases.append(self._lease)

    def find(self, keys: Array, numbers: Array) -> None:
        with self._admitted(0):
            super().find(keys, numbers)

    def find_or_insert(self, keys: Array, numbers: Array, count: Array | None = None) -> None:
        if count is None:
            with self._admitted(len(keys)):
                super().find_or_insert(keys, numbers)
            return
        if len(keys) >= self._leased_rows or self._add(_GROWING, 0):
            self._lease.close()
            rows = len(keys) + min(_LEASED_LOOKUPS * len(keys), len(self._rows) // _LEASED_SHARE)
            self._lease.enter_context(self._admitted(rows))
            self._lease.callback(setattr, self, "_leased_rows", 0)
            self._leased_rows = rows
        self._leased_rows -= len(keys)
        super().find_or_insert(keys, numbers, count)

    def export(
        self, most: int, only: Array | None = None, usage: bool = False
    ) -> Iterator[tuple[Array, Array]]:
        with self._admitted(0):
            yield from super().export(most, only, usage)

    def reserve(self, rows: int) -> None:
        with self._admitted(rows):
            pass

    def keys(self) -> Array:
        """A shrink begins with it, while the other processes keep away from the table."""
        with self._admitted(0):
            return super().keys()

    def _make_room(self, more: int, ahead: int = 0) -> None:
        """Admission has made it."""

    def _add(self, counter: int, amount: int) -> int:
        return atomics.add(self._counters, counter, amount)

    def _index_of(self, capacity: int) -> Array:
        return self._indexes[capacity : 2 * capacity]  # powers of two never overlap here

    def _capacity(self) -> int:
        return FIRST_CAPACITY << self._add(_DOUBLINGS, 0)

    @contextmanager
    def _admitted(self, new_rows: int) -> Iterator[None]:
        """Hold the current index, with room in it promised for this many new rows."""
        promise = new_rows + 1  # never 0, so that a grower sees readers too
        while True:
            promised = self._add(_PROMISED, promise) + promise
            try:
                growing, capacity = self._add(_GROWING, 0), self._capacity()
                needed = len(self) + promised
                if not growing and (needed <= capacity * MAX_LOAD or not new_rows):
                    if new_rows and needed > self._touched_rows:
                        self._memory.touch(self._rows, self._touched_rows, needed)
                        self._touched_rows = needed
                    self._index = self._index_of(capacity)
                    yield
                    return
            finally:
                self._backend.synchronize()
                self._add(_PROMISED, -promise)
            if not growing and atomics.compare_and_swap(self._counters, _GROWING, 0, 1):
                self._grow(capacity_for(needed))
            self._memory.wait_until(lambda: not self._add(_GROWING, 0), "a shared table to grow")

    def _grow(self, capacity: int) -> None:
        try:
            self._memory.wait_until(lambda: not self._add(_PROMISED, 0), "lookups to end")
            current = self._capacity()
            if capacity > current:
                self._memory.touch(self._indexes, capacity, 2 * capacity)
                self._backend.kernels.reindex(self._index_of(current), self._index_of(capacity))
                self._backend.synchronize()
                self._add(_DOUBLINGS, (capacity // current).bit_length() - 1)
        finally:
            self._add(_GROWING, -1)
