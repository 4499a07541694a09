"""Training from plain NumPy arrays, with psbench's own optimizers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from psbench.config import choose
from psbench.errors import InputError
from psbench.library.rank import Arrange
from psbench.library.rendezvous import rendezvous
from psbench.library.worker import Worker, checked_samples
from psbench.runtime.bundles import Tensor, bundled
from psbench.runtime.placement import Placement
from psbench.strategies.base import Pull, Strategy
from psbench.tables.optimizers import RULES, Optimizer
from psbench.tables.spec import TableSpec
from psbench_kernels import Array


class ArrayWorker(Worker):
    """Trains dense `weights`, and `sparse` tables (name: width) with a row for any 64-bit key."""

    weights: dict[str, Array]  # as of the last step; borrowed, so read but do not change them
    lr: float  # a schedule may set it before any step

    def __init__(
        self,
        weights: Mapping[str, Array],
        sparse: Mapping[str, int] | None = None,
        *,
        strategy: str | type[Strategy] = "allreduce",
        optimizer: str = "sgd",
        lr: float,
        init_scale: float = 0.01,
        comm: object = None,
        **options: Any,
    ) -> None:
        ranks, self.lr = rendezvous(strategy, comm, options), lr
        widths = dict(sparse or {})
        ranks.present.require_same({n: f"{w.shape} {w.dtype}" for n, w in weights.items()} | widths)
        facts = {
            "tensors": [(name, w.shape, w.dtype.name) for name, w in weights.items()],
            "widths": widths,
            "rule": {"name": choose("optimizer", optimizer, RULES), "lr": lr},
            "init_scale": init_scale,
        }
        bundles, job = arranger(ranks.placement, facts, weights)(None)
        self._tables = {table.name: table for table in job.tables if table.sparse}
        self._pulls: dict[str, Pull] = {}  # each table's latest
        self._join(ranks, bundles, job, lambda: (f"{__name__}:arranger", facts))
        self._grads = {bundle.name: bundle.zeros() for bundle in bundles}
        self._refresh()

    def rows(self, table: str, keys: Array, train: bool = True) -> Array:
        """A copy of each key's row. Unless `train`, a key that has none reads as zeros."""
        values, inverse = self._pull(table, _keys(keys), train).wait().rows[table]
        return values[inverse].reshape(*keys.shape, values.shape[1])

    def step(self, grads: Mapping[str, Array | tuple[Array, Array]], samples: int = 1) -> None:
        """Take mean gradients over so many samples. A sparse one is `(keys, a row for each)`."""
        for name, grad in grads.items():
            if isinstance(grad, tuple):
                given, shape = np.shape(grad[1]), (*grad[0].shape, self._table(name).width)
            elif name in self.weights:
                given, shape = np.shape(grad), self.weights[name].shape
            else:
                raise InputError(f"there is no dense weight {name!r} for this gradient.")
            if given != shape:
                raise InputError(f"the gradient of {name} is {given}, but must be {shape}.")
        for name in filter(grads.__contains__, self._tables):
            keys, pull = _keys(grads[name][0]), self._pulls.get(name)
            if not (pull and pull.train and np.array_equal(pull.keys[name], keys)):
                pull = self._pull(name, keys, train=True)
            values, inverse = pull.wait().rows[name]
            bags = np.ascontiguousarray(grads[name][1], values.dtype).reshape(
                -1, 1, values.shape[1]
            )
            sums = np.zeros_like(values)
            self._running.backend.kernels.merge(bags, inverse, None, None, 1.0, sums)
            self._running.push({name: sums}, pull, checked_samples(samples))
        pushed = {}
        for bundle in self._bundles:
            if any(tensor.name in grads for tensor in bundle.tensors):
                pushed[bundle.name] = self._grads[bundle.name]
                for name, view in bundle.views(pushed[bundle.name]).items():
                    view[...] = grads.get(name, 0)
        self._step(pushed, samples, (self.lr,))

    def _table(self, table: str) -> TableSpec:
        if table not in self._tables:
            raise InputError(f"there is no sparse table {table!r}. Name it in `sparse`.")
        return self._tables[table]

    def _pull(self, table: str, keys: Array, train: bool) -> Pull:
        if earlier := self._pulls.pop(self._table(table).name, None):
            earlier.close()
        self._pulls[table] = self._running.pull({table: keys}, train)
        return self._pulls[table]

    def _attach(self, strategy: Strategy | None) -> None:
        while self._pulls:
            self._pulls.popitem()[1].close()

    def _refresh(self, train: bool = True) -> None:
        self._attach(self._running)
        self.weights = self._pull_weights(train)

    def _detach(self) -> None:
        self.weights = {name: weights.copy() for name, weights in self.weights.items()}


def arranger(
    placement: Placement, facts: Mapping[str, Any], weights: Mapping[str, Array] | None = None
) -> Arrange:
    rule = Optimizer(**facts["rule"], lr_place=0)
    # Other rules move a weight whose gradient is left out, if it shares a table with another.
    alone = rule.name not in ("sgd", "adagrad", "rowwise-adagrad")
    tensors = [Tensor(name, shape, kind, alone and name) for name, shape, kind in facts["tensors"]]
    bundles = bundled(tensors, len(placement.team.roles.servers))
    dtype = tensors[0].dtype if tensors else "float32"
    rows = TableSpec(name="", sparse=True, width=0, dtype=dtype, init_scale=facts["init_scale"])
    tables = [bundle.spec(rule) for bundle in bundles]
    tables += [replace(rows, name=n, width=w, optimizer=rule) for n, w in facts["widths"].items()]
    initial = {bundle.name: bundle.packed(weights) for bundle in bundles} if weights else {}
    job = placement.job(tables, initial, hyperparameters=1)
    return lambda description: (bundles, job)


def _keys(keys: Array) -> Array:
    if keys.dtype.kind not in "iu":
        raise InputError(f"keys are {keys.dtype}, but must be whole numbers.")
    return keys.astype(np.uint64).ravel()
