"""A PyTorch model in the benchmark, in `train` and in `infer`."""

import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from psbench.data import batch as data
from psbench.data.objectives import Number
from psbench.data.vocabulary import Vocabulary
from psbench.errors import CannotRunError, InputError
from psbench.library.reading import Data
from psbench.models import task
from psbench.runtime.placement import Placement
from psbench.strategies.base import Pull, Strategy
from psbench.tables.spec import Params, TableSpec
from psbench.torch.describing import describe
from psbench.torch.link import Link
from psbench.torch.lookups import ahead
from psbench.torch.rules import to_numpy
from psbench.torch.states import Hyperparameters, Untrained, in_chunks
from psbench_kernels import Array


class _Fields(NamedTuple):
    dense: torch.Tensor  # [rows, features]
    keys: torch.Tensor  # int64, any value; row after row, and in each row slot after slot
    offsets: torch.Tensor | None  # where each bag starts; None if each holds one key
    values: torch.Tensor | None  # the keys' weights, if the file has any


class Batch(_Fields):
    """Rows of `--data`. The last three are an EmbeddingBag's arguments, for rows × slots bags."""

    ids: torch.Tensor | None = None  # once the shape's vocabulary_sizes have been read


def batches(
    source: Data, size: int, part: str = "train", index: int = 0, workers: int = 1
) -> Iterator[tuple[Batch, torch.Tensor]]:
    """As `Data.batches`: each batch as a task's module gets it, and its labels."""
    for labels, *parts in source.batches(size, part, index, workers):
        yield _batch(parts), _tensor(labels)


@dataclass(frozen=True)
class Task(task.Task):
    """`module` is called with a Batch or, if the task has batches of its own, with their inputs.

    `inputs` turns those arguments into the ones that the module takes. `optimizer` is one
    torch.optim optimizer or several; without any, `--optimizer` updates all parameters.
    """

    module: torch.nn.Module
    inputs: Callable[..., Any] | None = field(default=None, kw_only=True)
    keys: Callable[..., Any] | None = field(default=None, kw_only=True)
    _wrapping = "psbench.torch.DistributedOptimizer(optimizer, model, {})"

    def _model(self, example: data.Batch, vocabulary: Vocabulary, checking: bool) -> "_Model":
        return _Model(self, vocabulary, checking)

    def _own_loss(self, outputs: Array, targets: Array) -> float:
        return float(self._loss(torch.from_numpy(outputs), _tensor(targets)))

    def _loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if self.loss:
            return self.loss(outputs, targets)
        if self._objective.shape:
            return functional.cross_entropy(outputs, targets.long())
        outputs, targets = outputs.reshape(targets.shape), targets.to(outputs.dtype)
        if isinstance(self._objective, Number):
            return functional.mse_loss(outputs, targets) / 2
        return functional.binary_cross_entropy_with_logits(outputs, targets)

    @property
    def _optimizers(self) -> list[torch.optim.Optimizer]:
        if isinstance(self.optimizer, Sequence):
            return list(self.optimizer)
        return [self.optimizer] if self.optimizer else []

    @property
    def _lr(self) -> float | None:
        return float(self._optimizers[0].param_groups[0]["lr"]) if self.optimizer else None

    @property
    def _note(self) -> str | None:
        return describe(self.module, self._optimizers, as_rows=True)["note"]

    @property
    def _state_id(self) -> int | None:
        return id(next(self.module.parameters(), self.module))

    @cached_property
    def _first(self) -> dict[str, torch.Tensor]:
        """The weights and buffers that each training starts from. Nothing writes to them."""
        weights = {name: own.data for name, own in self.module.float().named_parameters()}
        return weights | {name: own.clone() for name, own in self.module.named_buffers()}


class _Model:
    """The user's module itself. Between `attach` and `detach` its weights are a strategy's."""

    def __init__(self, owner: Task, vocabulary: Vocabulary, checking: bool) -> None:
        self._task, self._vocabulary, self._checking = owner, vocabulary, checking
        self._module, self._first = owner.module, owner._first
        self._description = describe(self._module, owner._optimizers, as_rows=True)
        self.tables: list[TableSpec] = []
        self.registered: dict[str, Any] = {}
        self._arguments: tuple[data.Batch, Sequence[Any]] | None = None

    def arrange(self, placement: Placement, lr_factor: float) -> dict[str, Any]:
        owner = self._task
        try:
            link = Link(
                self._module, owner._optimizers, self._description, placement, keys=owner.keys
            )
        except InputError as error:
            if placement.kind.racy:
                raise CannotRunError(str(error).rstrip(".")) from error
            raise
        link.lookups.sources = owner._learned.setdefault("sources", link.lookups.sources)
        self._link, self.tables, self.bundles = link, link.tables, link.bundles
        self.hyperparameters = link.groups.hyperparameters(lr_factor)
        self._threads = placement.team.threads
        untrained = Untrained(self._module, lambda: link.trained)
        untrained.load_state_dict(self._first)
        groups = Hyperparameters(owner._optimizers)
        self.registered = {"torch.untrained": untrained, "torch.groups": groups}
        torch.manual_seed(placement.seed * placement.cluster.size + placement.cluster.rank)
        bounded = [embedding for embedding in link.lookups.embeddings if embedding.rows]
        if self._checking:  # filling large tables would take longer than all the rest
            for embedding in bounded:
                embedding.start = self._first[embedding.name]
            bounded = []

        def rows() -> Iterator[tuple[str, Array, Array]]:
            for embedding in bounded:
                yield from (
                    (embedding.name, *part) for part in in_chunks(self._first[embedding.name])
                )

        return {"initial_rows": rows, "hyperparameters": len(self.hyperparameters), "overlap": True}

    def initial_weights(self, seed: int) -> dict[str, Array]:
        return self._link.initial_weights()

    def attach(self, strategy: Strategy) -> None:
        torch.set_num_threads(self._threads)
        for embedding in self._link.lookups.embeddings:
            embedding.parameter.data = torch.empty_like(embedding.parameter)
        self._link.attach(strategy)

    def detach(self) -> None:
        self._link.zero_grad()
        self._link.detach()
        for name, parameter in self._link.trained.items():
            parameter.data = self._first[name]

    def pulled(self, rows: Iterable[data.Batch]) -> Iterator[tuple[data.Batch, Pull]]:
        lookups = self._link.lookups
        with_arguments = ((batch, self._arguments_for(batch)) for batch in rows)
        for self._arguments in ahead(with_arguments, itemgetter(1), lambda: lookups):
            yield self._arguments[0], lookups.strategy.pull_dense()

    def keys(self, batch: data.Batch) -> dict[str, Array]:
        return {}

    def logits(self, params: Params, batch: data.Batch) -> Array:
        """Outputs that are not a row for each sample are scored here, batch by batch."""
        owner, rows = self._task, len(batch)
        with torch.no_grad():
            outputs = self._forward(params, batch, training=False)
            if "by batch" not in owner._learned:
                fewer = self._forward(params, batch.slice(0, max(rows - 1, 1)), training=False)
                owner._learned["by batch"] = not torch.is_tensor(outputs) or (
                    outputs.shape != (rows, *fewer.shape[1:])
                )
            self._link.outdate()
            if not owner._learned["by batch"]:
                return outputs.float().numpy()
            task.require_own_scores(owner)
            assert owner.metric
            loss = float(owner._loss(outputs, _tensor(batch.labels)))
            arrays = torch.utils._pytree.tree_map_only(torch.Tensor, to_numpy, outputs)
            return np.tile([float(owner.metric(arrays, batch.labels)), loss], (rows, 1))

    def gradients(self, params: Params, batch: data.Batch) -> tuple[Any, dict[str, Array]]:
        link, loss = self._link, torch.zeros(())
        link.zero_grad()
        link.samples = len(batch)
        if len(batch):
            loss = self._task._loss(self._forward(params, batch, True), _tensor(batch.labels))
            torch.autograd.backward(loss)
        link.lookups.strategy.meter.enter("push")
        link.push()
        link.outdate(release=False)
        return loss.detach(), {}

    def _forward(self, params: Params, batch: data.Batch, training: bool) -> Any:
        if self._module.training != training:
            self._module.train(training)
        self._link.point_at(params.dense, watch=False)
        if self._checking:  # whoever replays this batch draws the same numbers
            seed = zlib.crc32(batch.labels.tobytes() + batch.keys.tobytes())
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            random.seed(seed)
        known = self._arguments and self._arguments[0] is batch and self._arguments[1]
        return self._module(*(known or self._arguments_for(batch)))

    def _arguments_for(self, batch: data.Batch) -> Sequence[Any]:
        arguments: Any = (
            [_tensor(part) for part in batch.inputs]
            if isinstance(batch, task.OwnRows)
            else [_batch(task.features(batch, self._vocabulary))]
        )
        if self._task.inputs:
            arguments = self._task.inputs(*arguments)
        return arguments if type(arguments) in (tuple, list) else [arguments]


def _batch(parts: Sequence[Array | None]) -> Batch:
    *fields, ids = map(_tensor, parts)
    batch = Batch(*fields)
    batch.ids = ids
    return batch


def _tensor(array: Array | None) -> Any:
    """A copy, since the rows are mapped read-only and a model may change its inputs."""
    if array is None:
        return None
    return torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None)
