"""A PyTorch model in the benchmark, in `train` and in `infer`."""

import copy
import random
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from psbench.cluster.group import Group
from psbench.data import batch as data
from psbench.data.objectives import Number
from psbench.data.vocabulary import Vocabulary
from psbench.errors import CannotRunError, InputError, PsbenchError, gist
from psbench.library.reading import Data
from psbench.models import task
from psbench.models.base import Design, Model
from psbench.models.saved import Saved
from psbench.runtime.placement import Placement
from psbench.runtime.trees import tree_of
from psbench.strategies.base import Pull, Strategy
from psbench.tables.backend import Backend, reference_backend
from psbench.tables.spec import Params
from psbench.torch.alike import make_alike
from psbench.torch.describing import Description, describe
from psbench.torch.elsewhere import in_chunks
from psbench.torch.link import Link
from psbench.torch.lookups import Opened
from psbench.torch.meetings import Want
from psbench.torch.rules import as_tensor, step_hooks, to_numpy
from psbench.torch.serving import restored
from psbench.torch.states import Hyperparameters, Replica, Untrained
from psbench.torch.stepping import step_all
from psbench.torch.whole_batch import batch_norms, has_hooks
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
            task.flattened(
                module(*(given if type(given) in (tuple, list) else [given])), parts := list[Any]()
            )
            return _side_by_side(parts).double().numpy()

        return outputs

    def _agree(self, ranks: Group) -> None:
        tensors = {name: own for name, own in self._first.items() if torch.is_tensor(own)}
        make_alike(ranks, tensors, strict=False)

    def _own_loss(self, outputs: Any, targets: Any, weights: Array | None) -> float:
        host, device = reference_backend(), self._learned.get("device", "cpu")
        given = outputs, targets, weights
        return float(
            self._loss(*tree_map_only(np.ndarray, lambda a: _tensor(a, host).to(device), given))
        )

    def _loss(self, outputs: Any, targets: Any, weights: Any = None) -> torch.Tensor:
        if self.loss:
            return task.weighted(self.loss, outputs, targets, weights)
        if not (torch.is_tensor(outputs) and torch.is_tensor(targets)):
            task.require_own_scores(self)
        needed = (*targets.shape, *self._objective.shape)
        if outputs.numel() != np.prod(needed):
            raise InputError(
                f"the model's outputs are {tuple(outputs.shape)}, but this label needs {needed}. "
                "Change its last layer, or give its task a loss and a metric."
            )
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
        return self._described(None)["note"]

    @property
    def _state_id(self) -> int | None:
        return id(next(self.module.parameters(), self.module))

    @property
    def _has_step_hooks(self) -> bool:
        return any(hooks for own in self._optimizers for hooks in step_hooks(own))

    def _described(self, kind: type[Strategy] | None) -> Description:
        kind = None if kind and kind.synchronous else kind
        if (key := f"description {bool(self.optimizer)} {kind and kind.racy}") not in self._learned:
            if any(isinstance(own, torch.optim.LBFGS) for own in self._optimizers):
                raise InputError("LBFGS needs many passes for one step. Choose another optimizer.")
            if kind and self._has_step_hooks:
                raise InputError("the optimizer has step hooks, which cannot run where it updates.")
            obstacle = "the optimizer has step hooks" if self._has_step_hooks else None
            self._learned[key] = describe(self.module, self._optimizers, kind, obstacle=obstacle)
        return self._learned[key]

    @cached_property
    def _untrained(self) -> Untrained:
        return Untrained(self.module.float(), lambda: self._described(None)["parameters"])

    @cached_property
    def _first(self) -> dict[str, Any]:
        """The weights and buffers that each training starts from. Nothing writes to them.

        They stay on the host, since a GPU may have room only for its shard of an embedding.
        """
        buffers = tree_map_only(torch.Tensor, torch.Tensor.cpu, self._untrained.buffers())
        weights = {name: own.data.cpu() for name, own in self.module.named_parameters()}
        return weights | copy.deepcopy(buffers)

    def _afresh(self, device: torch.device, copies: bool) -> Replica:
        """The module and its optimizers as they were built. What they update may get `copies`."""
        described, named = self._described(None)["parameters"], dict(self.module.named_parameters())
        own = {name: named[name] for name in described if described[name]["as"] == "dense"}
        replica = Replica(own, self._optimizers, self._untrained)
        if self.optimizer and "optimizers" not in self._learned:
            start = {"optimizer": replica.get()["optimizer"], "groups": replica.groups.state_dict()}
            self._learned["optimizers"] = copy.deepcopy(start)
        for name in described:
            first = self._first[name]
            named[name].grad = None
            named[name].data = first.to(device, copy=True) if copies and name in own else first
        self._untrained.load_state_dict(self._first)
        self._untrained.move_to(device)
        if self.optimizer:
            replica.restore(self._learned["optimizers"] | {"buffers": {}})
        return replica


class _Model(Model):
    """The user's module itself. A synchronous step ends when the next begins, with its mean."""

    replica: Replica | None

    def __init__(self, owner: Task, design: Design) -> None:
        self._task, self._checking = owner, design.checking
        self._vocabulary = design.vocabulary or Vocabulary(design.example)
        self._backend, self._device = design.backend, torch.device("cpu")
        self._module, self._first = owner.module, owner._first
        owner._described(None)
        self.tables = []
        self._coming: deque[tuple[Sequence[Any], Opened]] = deque()  # arguments, and their pulls
        self._due: tuple[float, bool] | None = None  # a step's rate, and whether it has our rows

    def arrange(self, placement: Placement, lr_factor: float) -> dict[str, Any]:
        owner, kind = self._task, placement.kind
        try:
            description = owner._described(kind)
        except InputError as error:
            raise CannotRunError(str(error).rstrip(".")) from error
        if placement.team.workers:
            one = self._backend.xp.zeros(1, np.float32)
            self._device = owner._learned["device"] = as_tensor(self._backend, one).device
            if isinstance(owner.loss, torch.nn.Module):
                owner.loss.to(self._device)
        replica = owner._afresh(self._device, description["local"] and bool(placement.team.workers))
        self._link = link = Link(
            self._module, owner._optimizers, description, placement, owner.keys
        )
        link.lookups.sources = owner._learned.setdefault("sources", link.lookups.sources)
        self.tables, self.bundles = link.tables, link.bundles
        self.replica, self._seed = replica if link.local else None, placement.seed
        self._lr_factor, self._hyperparameters = lr_factor, link.hyperparameters(lr_factor)
        self._threads, self._in_step = placement.team.threads, kind.synchronous
        groups = Hyperparameters(owner._optimizers)
        self.registered = {"torch.untrained": owner._untrained, "torch.groups": groups}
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

        return {"initial_rows": rows, "overlap": True} | link.job_options

    def initial_weights(self, seed: int) -> dict[str, Array]:
        return self._link.initial_weights()

    @contextmanager
    def attached(self, strategy: Strategy) -> Iterator[None]:
        link, workers = self._link, strategy.workers
        torch.set_num_threads(self._threads)
        for embedding in link.lookups.embeddings:
            own = embedding.parameter
            own.data = own.new_empty((), device=self._device).expand(own.shape)  # takes no memory
        self._coming.clear()
        # A check replays each worker's batch by itself.
        several = workers.size > 1 and not self._checking
        if several and (buffers := self._task._untrained.buffers()):
            source = workers.size - 1 if self._in_step else 0  # whose batch is never empty
            self._task._untrained.load_state_dict(tree_of(workers, source, buffers.copy))
        relates = batch_norms(self._module) or any(map(has_hooks, link.trained.values()))
        self._meetings = link.attach(strategy, several and self._in_step and bool(relates))
        self._sends_dense = several or self._checking or not link.local
        yield
        if self._due:
            with closing(strategy.pull_dense()) as pull:
                self._update(pull.wait().dense)
        for parameter in link.trained.values():
            parameter.grad = None
        link.detach()
        for name, parameter in link.trained.items():
            if not (self.replica and name in self.replica.parameters):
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
            outputs, parts = self._forward(params, batch), list[Any]()
            form = task.flattened(outputs, parts)
            if "by batch" not in owner._learned:
                task.flattened(
                    self._forward(params, batch.slice(0, max(rows - 1, 1))), fewer := list[Any]()
                )
                owner._learned["by batch"] = not all(
                    torch.is_tensor(own) and own.shape == (rows, *other.shape[1:])
                    for own, other in zip(parts, fewer, strict=True)
                )
            self._link.outdate()
            if not (owner._learned["by batch"] or torch.is_tensor(outputs)):
                owner._learned["outputs"] = form, [own.shape[1:] for own in parts]
                outputs = _side_by_side(parts)
            if not owner._learned["by batch"]:
                return backend.borrow(outputs.detach().float().contiguous())
            task.require_own_scores(owner)
            assert owner.metric
            loss = float(owner._loss(outputs, *self._targets(batch)))
        arrays = tree_map_only(torch.Tensor, to_numpy, (outputs, *self._targets(batch)))
        metric = float(task.weighted(owner.metric, *arrays))
        return backend.to_device(np.tile([metric, loss], (rows, 1)))

    def gradients(self, params: Params, batch: data.Batch) -> tuple[Any, dict[str, Array]]:
        link, loss = self._link, torch.zeros(())
        strategy = link.lookups.strategy
        if self._due:
            self._update(params.dense)
        arguments, opened = self._coming.popleft()
        link.lookups.use(opened)
        for parameter in link.trained.values():
            parameter.grad = None
        link.samples = len(batch)
        if self.replica:  # so a resumed training draws what an unbroken one does
            self._draw_by(
                zlib.crc32(f"{self._seed} {strategy.workers.rank} {self.replica.updates}".encode())
            )
        if len(batch):
            with self._on_one_device():
                outputs = self._forward(params, batch, arguments)
                loss = self._task._loss(outputs, *self._targets(batch))
            torch.autograd.backward(loss)
        strategy.meter.enter("push")
        if self._meetings:
            self._meetings.hold(Want.MEAN, len(batch))
        if self._sends_dense:
            link.push_dense(len(batch))
        link.push_rows(len(batch))
        link.outdate(release=False)
        return loss.detach(), {}

    def end_step(self, strategy: Strategy, lr_scale: float) -> None:
        strategy.end_step(lr_scale, self._hyperparameters)
        if self.replica:
            self._due = lr_scale * self._lr_factor, bool(self._link.samples)
            if not self._sends_dense:
                self._update(None)

    def _update(self, means: Mapping[str, Array] | None) -> None:
        """The user's optimizers step."""
        link, replica = self._link, self.replica
        assert replica
        assert self._due
        (factor, counted), self._due = self._due, None
        replica.updates += 1
        with link.lookups.strategy.meter.during("update"):
            if means is not None:
                link.take_mean(means, counted and not self._checking)
            if all(own.grad is None for own in replica.parameters.values()):
                return
            rates = [(group, group["lr"]) for group in replica.groups.groups() if factor != 1]
            for group, lr in rates:
                group["lr"] = lr * factor
            step_all(link, self._task._optimizers, hooked=True)
            for group, lr in rates:
                group["lr"] = lr

    def _targets(self, batch: data.Batch) -> list[Any]:
        tensor = partial(_tensor, backend=self._backend)
        return [task.targets_of(batch, tensor), tensor(batch.weights)]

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
            self._draw_by(zlib.crc32(labels.tobytes() + keys.tobytes()))
        return self._module(*(pulled_for or self._arguments_for(batch)))

    def _draw_by(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index].manual_seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        random.seed(seed)

    def _arguments_for(self, batch: data.Batch) -> Sequence[Any]:
        backend = self._backend
        arguments: Any = (
            batch.arguments(partial(_tensor, backend=backend))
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


def _side_by_side(outputs: Sequence[torch.Tensor]) -> torch.Tensor:
    if len(outputs) == 1:
        return outputs[0]
    return torch.cat([own.float().reshape(len(own), -1) for own in outputs], dim=1)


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
