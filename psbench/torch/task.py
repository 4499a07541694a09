"""A PyTorch model in the benchmark, in `train` and in `infer`."""

import random
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from psbench.data import batch as data
from psbench.data.objectives import Number
from psbench.data.vocabulary import Vocabulary
from psbench.errors import CannotRunError, InputError, PsbenchError, gist
from psbench.library.reading import Data
from psbench.models import task
from psbench.models.base import Design, Model
from psbench.models.saved import Saved
from psbench.runtime.placement import Placement
from psbench.strategies.base import Pull, Strategy
from psbench.tables.backend import Backend, reference_backend
from psbench.tables.spec import Params
from psbench.torch.describing import describe
from psbench.torch.link import Link
from psbench.torch.lookups import Opened
from psbench.torch.rules import as_tensor, to_numpy
from psbench.torch.serving import restored
from psbench.torch.states import Hyperparameters, Untrained, in_chunks
from psbench_kernels import Array

# How PyTorch and CuPy complain of a tensor that is not with the others.
_MISPLACED = re.compile("(same|expected) device|can't convert cuda|CPU arrays cannot")


class _Fields(NamedTuple):
    dense: torch.Tensor  # [rows, features]
    keys: torch.Tensor  # int64, any value; row after row, and in each row slot after slot
    offsets: torch.Tensor | None  # where each bag starts; None if each holds one key
    values: torch.Tensor | None  # the keys' weights, if the file has any


class Batch(_Fields):
    """Rows of `--data`. The last three are an EmbeddingBag's arguments, for rows × slots bags."""

    ids: torch.Tensor | None = None  # once the shape's vocabulary_sizes have been read
    weights: torch.Tensor | None = None  # of the rows; only `batches` gives them


def batches(
    source: Data, size: int, part: str = "train", index: int = 0, workers: int = 1
) -> Iterator[tuple[Batch, torch.Tensor]]:
    """As `Data.batches`: each batch as a task's module gets it, and its labels."""
    host = reference_backend()
    for arrays in source.batches(size, part, index, workers):
        batch = _batch(arrays[1:], host)
        batch.weights = _tensor(arrays.weights, host)
        yield batch, _tensor(arrays.labels, host)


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

    def _use(self, gpu: int | None) -> str | None:
        if gpu is None:
            return None
        if torch.version.cuda is None:
            return f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build"
        try:
            torch.ones(1, device=f"cuda:{gpu}").sum().item()
        except RuntimeError as error:
            return f"PyTorch fails on it ({gist(error)}). Install a build that fits the driver"
        return None

    def _model(self, design: Design) -> Model:
        return _Model(self, design)

    def _served(self, design: Design, saved: Saved) -> Callable[[data.Batch], Array]:
        module, host, vocabulary = restored(self.module, saved), design.backend, design.vocabulary
        assert vocabulary

        @torch.no_grad()
        def outputs(batch: data.Batch) -> Array:
            given: Any = _batch(task.features(batch, vocabulary, host), host)
            given = self.inputs(given) if self.inputs else given
            return module(*(given if type(given) in (tuple, list) else [given])).double().numpy()

        return outputs

    def _own_loss(self, outputs: Array, targets: Array, weights: Array | None) -> float:
        host, device = reference_backend(), self._learned.get("device", "cpu")
        given = (own for own in (outputs, targets, weights) if own is not None)
        return float(self._loss(*(_tensor(own, host).to(device) for own in given)))

    def _loss(self, outputs: Any, targets: torch.Tensor, weights: Any = None) -> torch.Tensor:
        if self.loss:
            return task.weighted(self.loss, outputs, targets, weights)
        if self._objective.shape:
            each = functional.cross_entropy(outputs, targets.long(), reduction="none")
            return (each if weights is None else each * weights).mean()
        outputs, targets = outputs.reshape(targets.shape), targets.to(outputs.dtype)
        if isinstance(self._objective, Number):
            each = (outputs - targets) ** 2 / 2
            return (each if weights is None else each * weights).mean()
        return functional.binary_cross_entropy_with_logits(outputs, targets, weights)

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
        """The weights and buffers that each training starts from. Nothing writes to them.

        They stay on the host, since a GPU may have room only for its shard of an embedding.
        """
        weights = {name: own.data.cpu() for name, own in self.module.float().named_parameters()}
        return weights | {name: own.cpu().clone() for name, own in self.module.named_buffers()}


class _Model(Model):
    """The user's module itself. While it is attached, its weights are a strategy's."""

    def __init__(self, owner: Task, design: Design) -> None:
        self._task, self._checking = owner, design.checking
        self._vocabulary = design.vocabulary or Vocabulary(design.example)
        self._backend, self._device = design.backend, torch.device("cpu")
        self._module, self._first = owner.module, owner._first
        self._description = describe(self._module, owner._optimizers, as_rows=True)
        self.tables = []
        self._coming: deque[tuple[Sequence[Any], Opened]] = deque()  # arguments, and their pulls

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
        if placement.team.workers:
            one = self._backend.xp.zeros(1, np.float32)
            self._device = owner._learned["device"] = as_tensor(self._backend, one).device
            untrained.move_to(self._device)
            if isinstance(owner.loss, torch.nn.Module):
                owner.loss.to(self._device)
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

    @contextmanager
    def attached(self, strategy: Strategy) -> Iterator[None]:
        torch.set_num_threads(self._threads)
        for embedding in self._link.lookups.embeddings:
            own = embedding.parameter
            own.data = own.new_empty((), device=self._device).expand(own.shape)  # takes no memory
        self._coming.clear()
        self._link.attach(strategy)
        yield
        self._link.zero_grad()
        self._link.detach()
        for name, parameter in self._link.trained.items():
            parameter.data = self._first[name]

    def pull(self, strategy: Strategy, batch: data.Batch) -> Pull:
        arguments = self._arguments_for(batch)
        opened = self._link.lookups.open_for(arguments, {}, train=True)
        self._coming.append((arguments, opened))
        return opened.pull

    def keys(self, batch: data.Batch) -> dict[str, Array]:
        return {}

    def logits(self, params: Params, batch: data.Batch) -> Array:
        """Outputs that are not a row for each sample are scored here, batch by batch."""
        owner, backend, rows = self._task, self._backend, len(batch)
        with torch.no_grad(), self._on_one_device():
            outputs = self._forward(params, batch)
            if "by batch" not in owner._learned:
                fewer = self._forward(params, batch.slice(0, max(rows - 1, 1)))
                owner._learned["by batch"] = not torch.is_tensor(outputs) or (
                    outputs.shape != (rows, *fewer.shape[1:])
                )
            self._link.outdate()
            if not owner._learned["by batch"]:
                return backend.borrow(outputs.detach().float().contiguous())
            task.require_own_scores(owner)
            assert owner.metric
            loss = float(owner._loss(outputs, *self._targets(batch)))
        arrays = torch.utils._pytree.tree_map_only(torch.Tensor, to_numpy, outputs)
        labels, weights = (own if own is None else to_numpy(own) for own in self._targets(batch))
        metric = float(task.weighted(owner.metric, arrays, labels, weights))
        return backend.to_device(np.tile([metric, loss], (rows, 1)))

    def gradients(self, params: Params, batch: data.Batch) -> tuple[Any, dict[str, Array]]:
        link, loss = self._link, torch.zeros(())
        arguments, opened = self._coming.popleft()
        link.lookups.use(opened)
        link.zero_grad()
        link.samples = len(batch)
        if len(batch):
            with self._on_one_device():
                outputs = self._forward(params, batch, arguments)
                loss = self._task._loss(outputs, *self._targets(batch))
            torch.autograd.backward(loss)
        link.lookups.strategy.meter.enter("push")
        link.push()
        link.outdate(release=False)
        return loss.detach(), {}

    def _targets(self, batch: data.Batch) -> list[Any]:
        return [_tensor(own, self._backend) for own in (batch.labels, batch.weights)]

    def _forward(
        self, params: Params, batch: data.Batch, pulled_for: Sequence[Any] | None = None
    ) -> Any:
        """A training step brings the arguments that its pull was opened for."""
        training = pulled_for is not None
        if self._module.training != training:
            self._module.train(training)
        self._link.point_at(params.dense, watch=False)
        if self._checking:  # whoever replays this batch draws the same numbers
            labels, keys = map(self._backend.to_host, (batch.labels, batch.keys))
            seed = zlib.crc32(labels.tobytes() + keys.tobytes())
            torch.default_generator.manual_seed(seed)
            if self._device.type == "cuda":
                torch.cuda.default_generators[self._device.index].manual_seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            random.seed(seed)
        return self._module(*(pulled_for or self._arguments_for(batch)))

    def _arguments_for(self, batch: data.Batch) -> Sequence[Any]:
        backend = self._backend
        arguments: Any = (
            [_tensor(part, backend) for part in batch.inputs]
            if isinstance(batch, task.OwnRows)
            else [_batch(task.features(batch, self._vocabulary, backend), backend)]
        )
        if self._task.inputs:
            with self._on_one_device():
                arguments = self._task.inputs(*arguments)
        return arguments if type(arguments) in (tuple, list) else [arguments]

    @contextmanager
    def _on_one_device(self) -> Iterator[None]:
        """A model that was written for CPUs is the usual failure on a GPU."""
        try:
            yield
        except (RuntimeError, TypeError) as error:
            if self._backend.on_host or not _MISPLACED.search(str(error)):
                raise
            raise PsbenchError(
                f"the model runs on a GPU, but has a tensor elsewhere ({gist(error)}). Make its "
                "tensors on the device of its inputs, or use --device cpu."
            ) from error


def _batch(parts: Sequence[Array | None], backend: Backend) -> Batch:
    *fields, ids = (_tensor(part, backend) for part in parts)
    batch = Batch(*fields)
    batch.ids = ids
    return batch


def _tensor(array: Array | None, backend: Backend) -> Any:
    """A copy, since the rows may be mapped read-only and a model may change its inputs."""
    if array is None:
        return None
    return as_tensor(backend, array.astype(np.float32 if array.dtype.kind == "f" else array.dtype))
