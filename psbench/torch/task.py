"""A PyTorch model in the benchmark, in `train` and in `infer`."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from psbench.cluster.group import Group
from psbench.data import batch as data
from psbench.data.objectives import Number
from psbench.errors import InputError, gist
from psbench.models import task
from psbench.models.base import Design, Model
from psbench.models.saved import Saved
from psbench.strategies.base import Strategy
from psbench.tables.backend import reference_backend
from psbench.torch.alike import make_alike
from psbench.torch.batch import batch_of, side_by_side, tensor_of
from psbench.torch.describing import Description, describe
from psbench.torch.rules import step_hooks
from psbench.torch.serving import restored
from psbench.torch.states import Replica, Untrained
from psbench.torch.task_model import TaskModel
from psbench_kernels import Array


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
        return TaskModel(self, design)

    def _served(self, design: Design, saved: Saved) -> Callable[[data.Batch], Array]:
        module, host, vocabulary = restored(self.module, saved), design.backend, design.vocabulary
        assert vocabulary

        @torch.no_grad()
        def outputs(batch: data.Batch) -> Array:
            given: Any = batch_of(task.features(batch, vocabulary, host), host)
            given = self.inputs(given) if self.inputs else given
            task.flattened(
                module(*(given if type(given) in (tuple, list) else [given])), parts := list[Any]()
            )
            return side_by_side(parts).double().numpy()

        return outputs

    def _agree(self, ranks: Group) -> None:
        tensors = {name: own for name, own in self._first.items() if torch.is_tensor(own)}
        make_alike(ranks, tensors, strict=False)

    def _own_loss(self, outputs: Any, targets: Any, weights: Array | None) -> float:
        host, device = reference_backend(), self._learned.get("device", "cpu")
        given = outputs, targets, weights
        return float(
            self._loss(*tree_map_only(np.ndarray, lambda a: tensor_of(a, host).to(device), given))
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
