"""A flat buffer of dense weights, or one shard of it."""

from collections.abc import Iterator

import numpy as np

from psbench.tables.backend import Backend, Buffer, table_zeros
from psbench.tables.optimizers import Step
from psbench.tables.spec import Contents, TableSpec
from psbench_kernels import Array


class DenseTable:
    def __init__(
        self,
        spec: TableSpec,
        backend: Backend,
        part: slice | None = None,
        memory: Array | None = None,
    ) -> None:
        """Holds `part` of the weights, in `memory` (zeroed, `[1, row width]`) if given."""
        self.spec, self._backend, self.on_gpu = spec, backend, backend.is_gpu
        self._part = part or slice(0, spec.width)
        self._optimizer = spec.optimizer.for_dense()
        size = self._part.stop - self._part.start
        if memory is None:
            memory = table_zeros(
                spec.name, backend, 0, (1, self._optimizer.row_width(size)), spec.dtype
            )
        self._row, self._number = memory, backend.xp.zeros(1, np.int64)
        self._piece = Buffer(backend, spec.dtype)
        self.weights: Array = self._row[0, :size]
        self.framework_optimizer = (
            spec.framework_optimizer(self.weights) if spec.framework_optimizer and size else None
        )

    def update(self, grads: Array, scale: float, step: Step, start: int = 0) -> None:
        """Fewer gradients than weights are those of a piece, from this shard's weight `start`."""
        if self.spec.mean:
            with self._backend.outside_graph():
                np.multiply(grads, scale, out=self.weights[start : start + len(grads)])
        elif self.framework_optimizer:
            with self._backend.outside_graph():
                self.framework_optimizer.update(grads, scale, step)
        elif len(grads) == len(self.weights):
            self._apply(self._row, grads, scale, step)
        else:  # a kernel wants the state right behind the weights
            scattered = self.planes[:, start : start + len(grads)]
            piece = self._piece.empty(*scattered.shape)
            with self._backend.outside_graph():
                piece[:] = scattered
                self._apply(piece.reshape(1, piece.size), grads, scale, step)
                scattered[:] = piece

    def _apply(self, row: Array, grads: Array, scale: float, step: Step) -> None:
        if len(grads):
            self._optimizer.apply(self._backend, row, self._number, grads[None], scale, step)

    @property
    def planes(self) -> Array:
        """The weights, and below them a line for each part of their state."""
        return self._row.reshape(self.columns, len(self.weights))

    @property
    def columns(self) -> int:
        """How many values a weight has with its state."""
        return self._optimizer.row_width(1)

    def export(self, most: int) -> Iterator[Array]:
        """Runs of at most so many weights with their state, `[columns, run]`, on the host."""
        for start in range(0, len(self.weights), most):
            yield self._backend.to_host(self.planes[:, start : start + most].copy())

    def restore(self, start: int, run: Array) -> None:
        """Replace weights and state with such a run, from this shard's weight `start`."""
        run = self._backend.to_device(np.ascontiguousarray(run))
        self.planes[:, start : start + run.shape[1]] = run
        self._backend.synchronize()  # another process may read them next

    def is_finite(self) -> bool:
        return bool(np.isfinite(self._backend.to_host(self._row.sum())))

    def contents(self) -> Contents:
        rows = self._backend.to_host(self.planes).T.copy()
        keys = np.arange(self._part.start, self._part.stop, dtype=np.uint64)
        return Contents(keys, rows[:, :1], rows[:, 1:])
