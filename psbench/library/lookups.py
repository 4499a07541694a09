"""A sparse table as a framework uses it: any number of lookups in a step, and one gradient."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from psbench.tables.backend import Buffer, cpu_backend
from psbench.tables.keys import slices
from psbench.tables.optimizers import Optimizer
from psbench.tables.spec import Params, Rows, TableSpec
from psbench_kernels import Array

Pull = Callable[[Mapping[str, Array], bool], Params]


class _Bags(NamedTuple):
    keys: Array
    grads: Array
    offsets: Array | None
    weights: Array | None


class Lookup:
    def __init__(self, name: str, width: int, dtype: str, init_scale: float) -> None:
        self.name, self.width, self.dtype, self._init_scale = name, width, dtype, init_scale
        self._kernels, self._sums = cpu_backend().kernels, Buffer(cpu_backend(), dtype)
        self._pulled: tuple[Array, Rows] | None = None
        self.pending: list[_Bags] = []
        self.distinct = np.empty(0, np.uint64)  # the keys of the last read's values

    def spec(self, optimizer: Optimizer) -> TableSpec:
        return TableSpec(
            name=self.name,
            sparse=True,
            width=self.width,
            dtype=self.dtype,
            init_scale=self._init_scale,
            optimizer=optimizer,
        )

    def read(self, pull: Pull, keys: Array, train: bool) -> Rows:
        """`keys` must not change before the step ends."""
        params = pull({self.name: keys}, train)
        self._pulled = (keys, params.rows[self.name]) if train else None
        self.distinct = params.keys[self.name]
        return params.rows[self.name]

    def forget_pull(self) -> None:
        self._pulled = None

    def add(
        self, keys: Array, grads: Array, offsets: Array | None = None, weights: Array | None = None
    ) -> None:
        """Note the gradient of each bag of these keys."""
        grads = np.ascontiguousarray(grads, self.dtype).reshape(-1, 1, self.width)
        self.pending.append(_Bags(keys, grads, offsets, weights))

    def gradient(self, pull: Pull) -> Array:
        """The sum of all that was added, for the rows of the table's last pull."""
        pending, self.pending = self.pending, []
        keys = pending[0].keys if len(pending) == 1 else np.concatenate([p.keys for p in pending])
        if self._pulled and np.array_equal(self._pulled[0], keys):
            values, inverse = self._pulled[1]
        else:
            values, inverse = self.read(pull, keys, True)
        sums = self._sums.zeros(*values.shape)
        for bags, part in zip(pending, slices([len(p.keys) for p in pending]), strict=True):
            self._kernels.merge(bags.grads, inverse[part], bags.offsets, bags.weights, 1.0, sums)
        return sums
