"""A PyTorch model in the benchmark."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from psbench.data import batch as data
from psbench.library.tables import bundled
from psbench.models import task
from psbench.strategies.base import Strategy
from psbench.tables.spec import Params, TableSpec
from psbench.torch.embeddings import MirroredTable
from psbench.torch.parameters import Bound, split, tensor
from psbench_kernels import Array


class Batch(NamedTuple):
    """Rows of `--data`. The last three are an EmbeddingBag's arguments, for rows × slots bags."""

    dense: torch.Tensor  # [rows, features]
    keys: torch.Tensor  # int64, any value; row after row, and in each row slot after slot
    offsets: torch.Tensor | None  # where each bag starts; None if each holds one key
    values: torch.Tensor | None  # the keys' weights, if the file has any


@dataclass(frozen=True)
class Task(task.Task):
    """`module` is called with a Batch or, if the task has batches of its own, with their inputs."""

    module: torch.nn.Module

    def _model(self, example: data.Batch, dtype: str, checking: bool) -> "_Model":
        return _Model(self, getattr(torch, dtype), checking)

    def _own_loss(self, outputs: Array, targets: Array) -> float:
        return float(self._loss(torch.from_numpy(outputs), _tensor(targets, torch.float32)))

    def _loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if self.loss:
            return self.loss(outputs, targets)
        return torch.nn.functional.binary_cross_entropy_with_logits(
            outputs.reshape(targets.shape), targets.to(outputs.dtype)
        )


class _Model:
    def __init__(self, owner: Task, dtype: torch.dtype, checking: bool) -> None:
        self._task, self._dtype, self._checking = owner, dtype, checking
        self._module = copy.deepcopy(owner.module).to(dtype)
        trained = {parameter for parameter in self._module.parameters() if parameter.requires_grad}
        dense, self._tables = split(self._module, trained)
        bundles = bundled((tensor(name, parameter) for name, parameter in dense.items()), 1)
        self._bounds = [Bound(bundle, dense, flags=False) for bundle in bundles]
        weights = {name: parameter.detach().numpy() for name, parameter in dense.items()}
        self._initial = {bundle.name: bundle.packed(weights) for bundle in bundles}
        self.tables = [bundle.plain_spec() for bundle in bundles]
        for name, table in self._tables.items():
            self.tables.append(table.spec(TableSpec.optimizer))
            if isinstance(table, MirroredTable):
                table.start = owner.module.get_parameter(name).detach().to(dtype)

    def initial_weights(self, seed: int) -> dict[str, Array]:
        return self._initial

    def attach(self, strategy: Strategy) -> None:
        for table in self._tables.values():
            table.attach(strategy)

    def keys(self, batch: data.Batch) -> dict[str, Array]:
        return {}

    def logits(self, params: Params, batch: data.Batch) -> Array:
        with torch.no_grad():
            return self._forward(params, batch, training=False).numpy()

    def gradients(self, params: Params, batch: data.Batch) -> tuple[Array, dict[str, Array]]:
        if not len(batch):
            return np.zeros(()), {}
        self._module.zero_grad()
        outputs = self._forward(params, batch, training=not self._checking)
        loss = self._task._loss(outputs, _tensor(batch.labels, self._dtype))
        torch.autograd.backward(loss)
        for table in self._tables.values():
            table.push(len(batch))
        return loss.detach().numpy(), {bound.name: bound.packed_grads() for bound in self._bounds}

    def _forward(self, params: Params, batch: data.Batch, training: bool) -> torch.Tensor:
        if self._module.training != training:
            self._module.train(training)
        for bound in self._bounds:
            bound.point_at(params.dense[bound.name])
        if isinstance(batch, task.OwnRows):
            return self._module(*(_tensor(part, self._dtype) for part in batch.inputs))
        offsets = None if batch.offsets is None else batch.offsets[:-1] - batch.offsets[0]
        parts = batch.dense, batch.keys.view(np.int64), offsets, batch.values
        return self._module(Batch(*(_tensor(part, self._dtype) for part in parts)))


def _tensor(array: Array | None, dtype: torch.dtype) -> Any:
    """A copy, since the rows are mapped read-only and a model may change its inputs."""
    if array is None:
        return None
    return torch.tensor(array, dtype=dtype if array.dtype.kind == "f" else None)
