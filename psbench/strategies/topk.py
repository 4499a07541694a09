"""Top-k with error feedback: only the largest gradients travel, and the rest wait for later."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from psbench.tables.backend import Backend, cpu_backend
from psbench.tables.sparse import SparseTable
from psbench.tables.spec import TableSpec
from psbench.tables.store import Reader
from psbench_kernels import Array


class TopK:
    """What is held back is kept by weight, on the host, and added to its next gradient."""

    def __init__(self, tables: Sequence[TableSpec], backend: Backend, share: float) -> None:
        self._backend, self._share, host = backend, share, cpu_backend()
        self._counts = {table.name: table.counts for table in tables}
        self._dense = {t.name: np.zeros(t.width - t.marks, t.dtype) for t in tables if not t.sparse}
        self._sparse = {
            t.name: Reader(SparseTable(t.plain(init_scale=0), host), host)
            for t in tables
            if t.sparse
        }

    def thin(self, grads: Mapping[str, Array], keys: Mapping[str, Array]) -> None:
        """Zero all but the largest share of each table's gradient, in place."""
        for name, grad in grads.items():
            own = self._backend.to_host(grad)
            if name in self._dense:
                self._split(own[-len(self._dense[name]) :], self._dense[name])
            else:
                reader = self._sparse[name]
                held = reader.read(self._backend.to_host(keys[name]), create=True)
                self._split(own[:, self._counts[name] :], held[:, self._counts[name] :])
                reader.table.write(reader.numbers, held)
            if own is not grad:
                grad[:] = self._backend.to_device(own)

    def _split(self, grad: Array, held: Array) -> None:
        held += grad
        sizes = np.abs(held).ravel()
        if len(sizes):
            dropped = len(sizes) - math.ceil(self._share * len(sizes))
            # Written so that NaN counts as large: divergence must reach the weights.
            waits = np.abs(held) < np.partition(sizes, dropped)[dropped]
            np.multiply(held, ~waits, out=grad)
            held *= waits
