"""What is trained and how it is scored, and a user's own of that: `--model module:function`."""

import copy
import inspect
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib import import_module
from typing import Any, ClassVar

import numpy as np

from psbench.cluster.group import Group
from psbench.data.batch import Batch
from psbench.data.dataset import Dataset
from psbench.data.metrics import group_auc
from psbench.data.objectives import BINARY, Number, Objective
from psbench.data.vocabulary import Vocabulary
from psbench.errors import InputError
from psbench.importing import imported
from psbench.metric import Metric
from psbench.models.base import Design, Model
from psbench.models.saved import Saved
from psbench.tables.backend import Backend
from psbench_kernels import Array


@dataclass(frozen=True, kw_only=True)
class DataShape:
    """What each row of `--data` or of a workload has."""

    dense_features: int
    slots: int
    classes: int = 2  # of the label; 0 if it is a number
    # The column of each, if the rows come from a file.
    dense_names: tuple[str, ...] = field(default=(), compare=False)
    slot_names: tuple[str, ...] = field(default=(), compare=False)
    _vocabulary: Vocabulary | None = field(default=None, compare=False, repr=False)
    _gpu: int | None = field(default=None, compare=False, repr=False)

    @classmethod
    def _of(cls, dataset: Dataset, vocabulary: Vocabulary, gpu: int | None = None) -> "DataShape":
        return cls(
            dense_features=dataset.train.dense.shape[1],
            slots=dataset.train.slots,
            classes=len(dataset.encoding.classes) if dataset.encoding else 2,
            dense_names=dataset.encoding.dense_names if dataset.encoding else (),
            slot_names=dataset.encoding.slot_names if dataset.encoding else (),
            _vocabulary=vocabulary,
            _gpu=gpu,
        )

    @property
    def device(self) -> str:
        """Where a PyTorch model will run, such as cuda:1, for one that must be told when built."""
        usable = self._gpu is not None and import_module("torch").cuda.is_available()
        return f"cuda:{self._gpu}" if usable else "cpu"

    @property
    def vocabulary_sizes(self) -> list[int]:
        """By slot, the rows that a table needs for a batch's ids."""
        return self._known().sizes

    @property
    def bag_size(self) -> int:
        """The most keys that a slot has in one training row."""
        return self._known().bag_size

    def _known(self) -> Vocabulary:
        if self._vocabulary is None:
            raise InputError("this shape was made by hand. Use psbench.Data(path).shape.")
        return self._vocabulary


def features(batch: Batch, vocabulary: Vocabulary, backend: Backend) -> tuple[Any, ...]:
    """As users get them: dense, keys, offsets, values and ids."""
    offsets = None if batch.offsets is None else batch.offsets[:-1] - batch.offsets[0]
    ids = vocabulary.ids(batch, backend) if vocabulary.in_use else None
    return batch.dense, batch.keys.view(np.int64), offsets, batch.values, ids


def flattened(tree: Any, leaves: list[Any]) -> Any:
    """The form of nested dicts and sequences of arrays, which has their places among `leaves`."""
    if isinstance(tree, Mapping):
        return {key: flattened(part, leaves) for key, part in tree.items()}
    if isinstance(tree, list | tuple) and any(_is_nested(part) for part in tree):
        return _like(tree, [flattened(part, leaves) for part in tree])
    leaves.append(tree)
    return len(leaves) - 1


def nested(form: Any, leaves: Sequence[Any]) -> Any:
    if isinstance(form, dict):
        return {key: nested(part, leaves) for key, part in form.items()}
    if isinstance(form, int):
        return leaves[form]
    return _like(form, [nested(part, leaves) for part in form])


def _is_nested(part: Any) -> bool:
    if isinstance(part, list | tuple):
        return any(map(_is_nested, part))
    return isinstance(part, Mapping) or bool(getattr(part, "ndim", 0))


def _like(sequence: Any, items: list[Any]) -> Any:
    return getattr(sequence, "_make", type(sequence))(items)


@dataclass(frozen=True, kw_only=True)
class OwnRows(Batch):
    """The user's batches, end to end. `labels` holds their last array."""

    inputs: tuple[Array, ...]  # the others
    form: Any  # of a batch

    @classmethod
    def of(cls, batches: Iterable[Sequence[Any]], what: str) -> "OwnRows":
        try:
            flat = [(flattened(list(batch), own := list[Any]()), own) for batch in batches]
            *inputs, labels = map(np.concatenate, zip(*(own for _, own in flat), strict=True))
            if len(form := flat[0][0]) < 2 or any(other != form for other, _ in flat):
                raise ValueError("a batch has only one part, or other parts than the first")
            if any(len(part) != len(labels) for part in inputs):
                raise ValueError("a batch's arrays differ in length")
        except (ValueError, TypeError) as error:
            raise InputError(
                f"the task's {what} batches must be tuples (inputs..., targets) of arrays, or of "
                f"dicts of arrays, that differ only in their number of rows: {error}."
            ) from error
        dense, keys = np.empty((len(labels), 0), np.float32), np.empty(0, np.uint64)
        return cls(labels=labels, dense=dense, keys=keys, slots=0, inputs=tuple(inputs), form=form)

    def arguments(self, convert: Callable[[Array], Any] = lambda array: array) -> list[Any]:
        return nested(self.form[:-1], [convert(own) for own in self.inputs])

    def slice(self, start: int, stop: int) -> "OwnRows":
        return self._rows(np.s_[start:stop])

    def take(self, rows: Array) -> "OwnRows":
        return self._rows(rows)

    @property
    def size_bytes(self) -> int:
        return self.labels.nbytes + sum(part.nbytes for part in self.inputs)

    def on(self, backend: Backend) -> "OwnRows":
        labels, *inputs = map(backend.to_device, (self.labels, *self.inputs))
        dense, keys = map(backend.to_device, (self.dense, self.keys))
        return replace(self, labels=labels, dense=dense, keys=keys, inputs=tuple(inputs))

    def _rows(self, which: Any) -> "OwnRows":
        inputs = tuple(part[which] for part in self.inputs)
        return replace(self, labels=self.labels[which], dense=self.dense[which], inputs=inputs)


def targets_of(batch: Batch, convert: Callable[[Array], Any] = lambda array: array) -> Any:
    if not isinstance(batch, OwnRows) or isinstance(batch.form[-1], int):
        return convert(batch.labels)
    return nested(batch.form[-1], [convert(own) for own in (*batch.inputs, batch.labels)])


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """`loss(outputs, targets)` is a mean over rows, and `metric(outputs, targets)` gets arrays.

    By default both suit the kind of label. `train` and `test` are the user's own batches, in place
    of `--data`.
    """

    loss: Callable[[Any, Any], Any] | None = None
    metric: Callable[[Array, Array], float] | None = None
    metric_name: str | None = None  # by default, the function's
    higher_is_better: bool = True
    train: Iterable[Sequence[Any]] | None = None
    test: Iterable[Sequence[Any]] | None = None
    optimizer: Any = None  # the framework's own
    _wrapping: ClassVar[str] = ""  # any call that trains it in the user's program; {} for options
    _objective: ClassVar[Objective] = BINARY  # `load_task` gives each task that of its data
    # Whether it runs on every backend and in float64, draws no random numbers, and treats each row
    # by itself. Only then can a check compare the workers' batches with one large batch.
    _pure: ClassVar[bool] = False

    def _predicting(self, label: Objective) -> Objective:
        """A user's model predicts a number in the label's own unit."""
        return Number() if isinstance(label, Number) else label

    def _metric(self, objective: Objective) -> Metric:
        if not self.metric:
            return objective.metric
        name = self.metric_name or getattr(self.metric, "__name__", "")
        name = "metric" if name in ("", "<lambda>") else name
        return Metric(name, bool(self.higher_is_better), own=True)

    @property
    def _lr(self) -> float | None:
        """The rate of its own optimizer, if that can be read and scaled."""
        return None

    @property
    def _note(self) -> str | None:
        """What the user could change to make it faster."""
        return None

    @property
    def _state_id(self) -> int | None:
        """The identity of the object that training changes in place, if there is one."""
        return None

    @property
    def _can_be_saved(self) -> bool:
        """A framework can load only the state of an optimizer of its own."""
        return bool(self.optimizer)

    @property
    def _scored_by_batch(self) -> bool:
        """Whether it has shown outputs that are not one for each row."""
        return bool(self._learned.get("by batch"))

    @cached_property
    def _learned(self) -> dict[str, Any]:
        """What one training finds out about the model, and the next can use."""
        return {}

    def _without_optimizer(self) -> "Task":
        """It shares all that this one has cached."""
        plain = copy.copy(self)
        vars(plain).update(optimizer=None, _learned=self._learned)
        return plain

    def _exactly(self) -> AbstractContextManager[object]:
        """Inside, a GPU takes no shortcuts that would hide an error of the size checked for."""
        return nullcontext()

    def _use(self, gpu: int | None) -> str | None:
        """Compute on this GPU, or on the host. If the framework cannot: the cause and remedy."""
        return None

    def _agree(self, ranks: Group) -> None:  # noqa: B027 (optional)
        """Collective. Take the first rank's initial weights, where more than those are used."""

    def _as_returned(self, outputs: Array) -> Any:
        """Several outputs travel side by side, as one row for each sample."""
        if not (several := self._learned.get("outputs")):
            return outputs
        form, shapes = several
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        parts = np.split(outputs.reshape(len(outputs), -1), ends[:-1], axis=1)
        return nested(form, [p.reshape(-1, *s) for p, s in zip(parts, shapes, strict=True)])

    @abstractmethod
    def _model(self, design: Design) -> Model: ...

    @abstractmethod
    def _served(self, design: Design, saved: Saved) -> Callable[[Batch], Array]:
        """The outputs of a batch, on the host and without a strategy."""

    def _own_loss(self, outputs: Any, targets: Any, weights: Array | None) -> float:
        assert self.loss is not None
        return float(weighted(self.loss, outputs, targets, weights))


def weighted(function: Callable[..., Any], outputs: Any, targets: Any, weights: Any) -> Any:
    """Call the user's loss or metric."""
    if weights is None:
        return function(outputs, targets)
    if "weights" not in inspect.signature(getattr(function, "forward", function)).parameters:
        raise InputError(
            "the rows have weights, so the task's loss and metric need a parameter `weights`. Add "
            "it, or leave them to psbench."
        )
    return function(outputs, targets, weights=weights)


def scores(
    task: Task, objective: Objective, rows: Batch, outputs: Array
) -> tuple[float | None, float | None]:
    """The metric and the loss, or None where they are undefined."""
    targets, weights = targets_of(rows), rows.weights
    if not (len(outputs) and np.isfinite(outputs).all()):
        return None, None
    if task._scored_by_batch:
        return _finite(outputs[:, 0].mean()), _finite(outputs[:, 1].mean())
    if outputs.size != len(rows) * math.prod(objective.shape) or targets is not rows.labels:
        require_own_scores(task)
    outputs = task._as_returned(outputs)

    def usual(measure: Callable[..., float | None]) -> float | None:
        return measure(targets.ravel(), outputs.reshape(-1, *objective.shape), weights=weights)

    score = objective.score if rows.groups is None else partial(group_auc, groups=rows.groups)
    metric = weighted(task.metric, outputs, targets, weights) if task.metric else usual(score)
    loss = task._own_loss(outputs, targets, weights) if task.loss else usual(objective.loss)
    return _finite(metric), _finite(loss)


def require_own_scores(task: Task) -> None:
    if not (task.metric and task.loss):
        raise InputError(
            "the model has other outputs than the label needs: give its task a loss and a metric."
        )


def brings_batches(reference: str) -> bool:
    return not inspect.signature(_function(reference)).parameters


def load_task(reference: str, objective: Objective, gpu: int | None, *shape: DataShape) -> Task:
    function = _function(reference)
    if gpu is not None and "jax" in sys.modules:  # or it would open all GPUs, and use the first
        sys.modules["jax"].config.update("jax_cuda_visible_devices", str(gpu))
    task = function(*shape)
    if not isinstance(task, Task):
        raise InputError(
            f"{reference} returned a {type(task).__name__}. Return a psbench.torch.Task or a "
            "psbench.jax.Task."
        )
    if (task.train is None, task.test is None) != (bool(shape),) * 2:
        raise InputError(
            f"{reference} must either take one argument, the shape of psbench's data, or take none "
            "and give its task both train and test batches."
        )
    vars(task)["_objective"] = task._predicting(objective)
    return task


def _function(reference: str) -> Callable[..., object]:
    if not callable(function := imported("model", reference)):
        raise InputError(f"{reference} is no function. Name one that returns a Task.")
    return function


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
