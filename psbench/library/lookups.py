"""A sparse table as a framework uses it: any number of lookups in a step, and one gradient."""

from typing import NamedTuple

import numpy as np

from psbench.errors import InputError
from psbench.strategies.base import Pull, Strategy
from psbench.tables.backend import Buffer, cpu_backend
from psbench.tables.keys import slices
from psbench.tables.optimizers import Optimizer
from psbench.tables.spec import Rows, TableSpec
from psbench_kernels import Array


class _Bags(NamedTuple):
    keys: Array
    grads: Array
    offsets: Array | None
    weights: Array | None


class Lookup:
    def __init__(self, name: str, width: int, dtype: str, init_scale: float) -> None:
        self.name, self.width, self.dtype, self._init_scale = name, width, dtype, init_scale
        self._kernels, self._sums = cpu_backend().kernels, Buffer(cpu_backend(), dtype)
        self._strategy: Strategy | None = None
        self._pull: Pull | None = None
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

    def attach(self, strategy: Strategy | None) -> None:
        self.release()
        self._strategy = strategy

    def read(self, keys: Array, train: bool) -> Rows:
        """The rows last until the next read. `keys` must not change before the step ends."""
        if self._strategy is None:
            raise InputError("this training is closed. Do that before close().")
        self.release()
        self._strategy.meter.switch("pull")
        self._pull = self._strategy.pull({self.name: keys}, train)
        params = self._pull.wait()
        self._strategy.meter.switch("compute")
        self.distinct = params.keys[self.name]
        return params.rows[self.name]

    def release(self) -> None:
        if self._pull:
            self._pull.close()
        self._pull = None

    def add(
        self, keys: Array, grads: Array, offsets: Array | None = None, weights: Array | None = None
    ) -> None:
        """Note the gradient of each bag of these keys."""
        grads = np.ascontiguousarray(grads, self.dtype).reshape(-1, 1, self.width)
        self.pending.append(_Bags(keys, grads, offsets, weights))

    def push(self, samples: int) -> None:
        """Hand over the sum of all that was added, if anything was."""
        pending, self.pending = self.pending, []
        if not pending:
            return
        keys = pending[0].keys if len(pending) == 1 else np.concatenate([p.keys for p in pending])
        pull = self._pull
        if not (pull and pull.open and pull.train and np.array_equal(pull.keys[self.name], keys)):
            self.read(keys, train=True)
        assert self._strategy is not None
        assert self._pull is not None
        values, inverse = self._pull.wait().rows[self.name]
        sums = self._sums.zeros(*values.shape)
        for bags, part in zip(pending, slices([len(p.keys) for p in pending]), strict=True):
            self._kernels.merge(bags.grads, inverse[part], bags.offsets, bags.weights, 1.0, sums)
        self._strategy.push({self.name: sums}, self._pull, samples)
