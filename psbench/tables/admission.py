"""A sparse table in which a key must wait for its row."""

from collections import Counter

import numpy as np

from psbench.tables.backend import Backend, Buffer, cpu_backend, table_zeros
from psbench.tables.optimizers import Step
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import TableSpec
from psbench_kernels import Array
from psbench_kernels.buffers import Padded, unpacked
from psbench_kernels.hashing import COUNT, FINGERPRINT, FRESH, mix

_FULL, _ROOMY = 0.85, 0.6  # the load at which the entries move, and their load afterwards
WAITING_BYTES = 2 * 8 / (_FULL + _ROOMY)  # of a key, on average


class Waiting:
    """How many updates have had each key that has no row, on the host.

    A key is known by the 56 high bits of its hash. Keys that share those share a shard too.
    """

    def __init__(self, name: str, backend: Backend, dropped: Counter[str]) -> None:
        self._name, self._host = name, backend if backend.on_host else cpu_backend()
        self._entries, self._size = np.zeros(0, np.uint64), np.zeros(1, np.int64)
        self._dropped = dropped

    def admitted(self, keys: Array, goal: int) -> Array:
        """Count these distinct keys. Returns for each whether it has reached the goal."""
        reached = self.add(mix(keys) & FINGERPRINT | (FRESH | np.uint64(1)), goal)
        self._dropped["gradients"] += len(keys) - int(np.count_nonzero(reached))
        return reached

    def add(self, entries: Array, goal: int = int(COUNT) + 1) -> Array:
        if self._size[0] + len(entries) >= _FULL * len(self._entries):
            kept, held_bytes = self.entries(), self._entries.nbytes
            shape = 1, max(int((len(kept) + len(entries)) / _ROOMY) + 16, len(self._entries))
            self._entries = table_zeros(self._name, self._host, held_bytes, shape, np.uint64)[0]
            self._size[0] = 0
            self.add(kept)
        reached = np.empty(len(entries), bool)
        self._host.kernels.waiting.add_counts(self._entries, self._size, entries, goal, reached)
        return reached

    def entries(self) -> Array:
        return self._entries.compress(self._entries.astype(np.uint8) & np.uint8(COUNT) != 0)

    def forget(self) -> None:
        """Those that have not been counted since the last call."""
        entries = self.entries()
        fresh = entries.compress(entries & FRESH != 0)
        self._dropped["forgotten"] += len(entries) - len(fresh)
        self.clear()
        self.add(fresh ^ FRESH)

    def clear(self) -> None:
        self._entries[:] = self._size[0] = 0

    @property
    def size_bytes(self) -> int:
        return self._entries.nbytes


class AdmittingTable(SparseTable):
    """A key reads as zeros, and its gradients are dropped, until the update that makes its row.

    That update may come between finding a key and reading it. So the row numbers that this table
    hands out are the keys themselves, and it looks them up at each use.
    """

    def __init__(self, spec: TableSpec, backend: Backend) -> None:
        super().__init__(spec, backend)
        self.waiting = Waiting(spec.name, backend, self.dropped)
        self._numbers = Buffer(backend, np.int64)

    def find(self, keys: Array, numbers: Array) -> None:
        with self._backend.outside_graph():
            numbers[:] = keys.view(np.int64)

    def find_or_insert(self, keys: Array, numbers: Array, count: Array | None = None) -> None:
        self.find(keys, numbers)

    def read(self, numbers: Array | Padded, out: Array) -> None:
        keys = self._keys(numbers)
        super().read(self._found(keys), out[: len(keys)])

    def write(self, numbers: Array, rows: Array) -> None:
        super().write(self._made(self._keys(numbers)), rows)

    def update(
        self,
        numbers: Array | Padded,
        grads: Array,
        scale: float,
        step: Step,
        continues: bool = False,
    ) -> None:
        backend, keys = self._backend, self._keys(numbers)
        found = self._found(keys)
        with backend.outside_graph():
            missing = np.flatnonzero(backend.to_host(found) < 0)
            waiting = backend.to_host(keys)[missing]
            admitted = self.waiting.admitted(waiting, self.spec.bounds.admit_after)
            if admitted.any():
                made = self._made(backend.to_device(waiting[admitted]))
                found[backend.to_device(missing[admitted])] = made
        super().update(found, grads[: len(keys)], scale, step, continues)

    def with_rows(self, keys: Array) -> Array:
        return keys[self._found(keys) >= 0]

    def evict(self, worth: Array, cutoff: np.uint64) -> None:
        super().evict(worth, cutoff)
        self.waiting.forget()

    def census(self) -> Counter[str]:
        return super().census() + Counter(
            waiting=len(self.waiting.entries()), size_bytes=self.waiting.size_bytes
        )

    def _keys(self, numbers: Array | Padded) -> Array:
        numbers, count = unpacked(numbers)
        real = len(numbers) if count is None else self._backend.to_host(count)[0]
        return numbers[:real].view(np.uint64)

    def _found(self, keys: Array) -> Array:
        super().find(keys, numbers := self._numbers.empty(len(keys)))
        return numbers

    def _made(self, keys: Array) -> Array:
        super().find_or_insert(keys, numbers := self._backend.xp.empty(len(keys), np.int64))
        return numbers


def sparse_table(spec: TableSpec, backend: Backend) -> SparseTable:
    """In this process's own memory."""
    return (AdmittingTable if spec.bounds.admit_after > 1 else SparseTable)(spec, backend)
