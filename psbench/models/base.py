"""What a model offers the training loop."""

import math
from collections.abc import Mapping
from typing import Protocol

from psbench.data.batch import Batch
from psbench.tables.keys import slices
from psbench.tables.spec import Params, TableSpec
from psbench_kernels import Array


class Model(Protocol):
    """Computes gradients, and holds no weights. Each result lasts until the next call."""

    tables: list[TableSpec]

    def initial_weights(self, seed: int) -> dict[str, Array]:
        """Of the dense tables, on the host."""

    def keys(self, batch: Batch) -> dict[str, Array]:
        """For each sparse table, the keys whose rows this batch needs."""

    def logits(self, params: Params, batch: Batch) -> Array: ...

    def gradients(self, params: Params, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """The batch's mean log loss, and its gradient by table."""


class FlatLayout:
    """Named, shaped views of one flat buffer."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes = shapes
        self._parts = slices([math.prod(shape) for shape in shapes.values()])
        self.size = self._parts[-1].stop
        self._flat: Array | None = None

    def views(self, flat: Array) -> dict[str, Array]:
        if flat is not self._flat:  # from step to step, it is mostly the same buffer
            named = zip(self._shapes.items(), self._parts, strict=True)
            self._flat, self._views = flat, {n: flat[p].reshape(shape) for (n, shape), p in named}
        return self._views
