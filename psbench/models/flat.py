"""What the built-in models share: slots, and named weights that lie in one flat dense table."""

import math
from collections.abc import Mapping

from psbench.data.batch import Batch
from psbench.models.base import Design, Loss, Model
from psbench.models.slots import Slots
from psbench.tables.backend import Buffer
from psbench.tables.keys import slices
from psbench.tables.spec import TableSpec
from psbench_kernels import Array


class FlatModel(Model):
    def __init__(self, design: Design, slots: Slots, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """The logits' `bias` comes after these weights."""
        backend, dtype = design.backend, design.dtype
        self._backend, self._xp, self._kernels = backend, backend.xp, backend.kernels
        self._slots, self._objective = slots, design.objective
        self._shapes = {**shapes, "bias": design.objective.shape or (1,)}
        self._parts = slices([math.prod(shape) for shape in self._shapes.values()])
        self._size = self._parts[-1].stop
        dense = TableSpec(name="dense", sparse=False, width=self._size, dtype=dtype)
        self.tables = [dense, *slots.tables]
        self._flat: Array | None = None
        self._dense_grads = self._xp.empty(self._size, dtype)
        self._named_grads = self._views(self._dense_grads)
        self._inputs, self._upstream = design.buffers(2)
        self._logits, self._logit_grads, self._term = design.buffers(3)

    def keys(self, batch: Batch) -> dict[str, Array]:
        return self._slots.keys(batch)

    def _views(self, flat: Array) -> dict[str, Array]:
        if flat is not self._flat:  # from step to step, it is mostly the same buffer
            named = zip(self._shapes.items(), self._parts, strict=True)
            self._flat, self._named = flat, {n: flat[p].reshape(shape) for (n, shape), p in named}
        return self._named

    def _loss_backward(self, loss: Loss) -> Array:
        """Fill the gradient of `bias`, and return that of each logit."""
        grads = self._logit_grads.empty(*loss.logits.shape)
        self._objective.gradient(self._xp, loss.batch.labels, loss.logits, grads)
        if (weights := loss.batch.weights) is not None:
            grads *= weights.reshape(len(grads), *[1] * (grads.ndim - 1))
        grads *= 1 / max(len(grads), 1)
        grads.sum(axis=0, keepdims=grads.ndim == 1, out=self._named_grads["bias"])
        return grads

    def _head_backward(
        self, weights: dict[str, Array], name: str, inputs: Array, logit_grads: Array, into: Buffer
    ) -> Array:
        """For `logits += inputs @ weights[name]`: fill that gradient, and return the inputs'."""
        head, out = weights[name], into.empty(*inputs.shape)
        self._backend.matmul(inputs.T, logit_grads, out=self._named_grads[name])
        if head.ndim > 1:
            self._backend.matmul(logit_grads, head.T, out=out)
        else:
            self._xp.multiply(logit_grads.reshape(len(inputs), 1), head, out=out)
        return out
