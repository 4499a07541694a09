"""A JAX model in the benchmark."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from psbench.data import batch as data
from psbench.jax.pytrees import Structure, named
from psbench.library.bundles import bundled
from psbench.models import task
from psbench.models.slots import Slots
from psbench.tables.backend import cpu_backend
from psbench.tables.spec import Params
from psbench_kernels import Array


class Batch(NamedTuple):
    """Rows of `--data`."""

    dense: jax.Array  # [rows, features]
    embeddings: jax.Array  # [rows, slots, width]: each slot's sum of rows, from a sparse table


@dataclass(frozen=True)
class Task(task.Task):
    """`apply(params, batch)` or, if the task has batches of its own, `apply(params, *inputs)`."""

    apply: Callable[..., jax.Array]
    params: Any
    width: int = 16  # of the embeddings

    def _model(self, example: data.Batch, dtype: str, checking: bool) -> "_Model":
        return _Model(self, example, dtype)

    def _own_loss(self, outputs: Array, targets: Array) -> float:
        return float(self._loss(outputs, targets))

    def _loss(self, outputs: Any, targets: Any) -> Any:
        if self.loss:
            return self.loss(outputs, targets)
        return optax.sigmoid_binary_cross_entropy(outputs.reshape(targets.shape), targets).mean()

    @cached_property
    def _structure(self) -> Structure:
        return Structure(self.params)

    @cached_property
    def _outputs(self) -> Callable[..., Any]:
        def outputs(leaves: Any, embeddings: Any, inputs: Any) -> Any:
            arguments = inputs if self.train is not None else [Batch(inputs[0], embeddings)]
            return self.apply(self._structure.tree(leaves), *arguments)

        return jax.jit(outputs)

    @cached_property
    def _gradients(self) -> Callable[..., Any]:
        def loss(leaves: Any, embeddings: Any, inputs: Any, targets: Any, shares: Any) -> Any:
            outputs = self._outputs(leaves, embeddings, inputs)
            return jax.vmap(self._loss)(outputs[:, None], targets[:, None]) @ shares

        return jax.jit(jax.value_and_grad(loss, argnums=(0, 1)))


class _Model:
    def __init__(self, owner: Task, example: data.Batch, dtype: str) -> None:
        self._task, self._dtype = owner, dtype
        [self._bundle] = bundled(owner._structure.tensors(dtype), 1)
        self._slots = Slots(
            example, cpu_backend(), dtype, width=owner.width, linear=False, ctr=None
        )
        self.tables = [self._bundle.plain_spec(), *self._slots.tables]
        self._grads, self._most_rows = self._bundle.zeros(), 0

    def initial_weights(self, seed: int) -> dict[str, Array]:
        return {self._bundle.name: self._bundle.packed(named(self._task.params))}

    def keys(self, batch: data.Batch) -> dict[str, Array]:
        return self._slots.keys(batch)

    def logits(self, params: Params, batch: data.Batch) -> Array:
        return np.asarray(self._task._outputs(*self._arguments(params, batch)))

    def gradients(self, params: Params, batch: data.Batch) -> tuple[Array, dict[str, Array]]:
        if not (rows := len(batch)):
            return np.zeros(()), {}
        # Each new shape would be compiled on the clock, so a short batch is padded.
        self._most_rows = most = max(self._most_rows, rows)
        leaves, *by_row = *self._arguments(params, batch), batch.labels
        if rows < most:
            by_row = jax.tree.map(lambda part: part[np.arange(most) % rows], by_row)
        shares = ((np.arange(most) < rows) / rows).astype(self._dtype)
        with jax.enable_x64(self._dtype == "float64"):
            loss, (dense, embedded) = self._task._gradients(leaves, *by_row, shares)
        for name, view in self._bundle.views(self._grads).items():
            view[...] = dense[name]
        sparse = self._slots.backward(params, batch, np.array(embedded)[:rows], shares)
        return np.asarray(loss), {self._bundle.name: self._grads} | sparse

    def _arguments(self, params: Params, batch: data.Batch) -> tuple[Any, Array, list[Array]]:
        embeddings = np.empty((len(batch), self._slots.count, self._slots.width), self._dtype)
        features = np.empty(batch.dense.shape, self._dtype)
        self._slots.forward(params, batch, embeddings, features, np.empty(0))
        inputs = batch.inputs if isinstance(batch, task.OwnRows) else [features]
        inputs = [p.astype(self._dtype, copy=False) if p.dtype.kind == "f" else p for p in inputs]
        return self._bundle.views(params.dense[self._bundle.name]), embeddings, inputs
