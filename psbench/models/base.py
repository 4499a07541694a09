"""What a model offers the training loop, and the parts that the built-in models share."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from psbench.data.batch import Batch
from psbench.data.objectives import BINARY, Objective
from psbench.data.vocabulary import Vocabulary
from psbench.record import Work
from psbench.strategies.base import Pull, Strategy
from psbench.tables.backend import Backend, Buffer
from psbench.tables.ctr import Ctr
from psbench.tables.spec import Params, TableSpec
from psbench_kernels import Array


class Model(Protocol):
    """Computes gradients. Each result lasts until the next call.

    A model derives from this class, and writes `tables` and the members that have no default.
    """

    tables: list[TableSpec]
    # Whether its step gives a GPU nothing but kernels. A subclass must promise that anew.
    only_launches: ClassVar[bool] = False
    replica: Any = None  # the weights and their state, if the model holds those itself
    bundles: Sequence[Any] = ()  # how a framework's tensors are packed into the dense tables
    registered: Mapping[str, Any] = {}  # what else a checkpoint must hold, by its `state_dict`
    shift: float = 0.0  # that `train` has found for its logits, to be added when predicting

    def arrange(self, placement: Any, lr_factor: float) -> dict[str, Any]:
        """Get ready for a fresh training, which may change `tables`. Returns fields of its job."""
        return {"uses_blas_threads": False}

    def attached(self, strategy: Strategy) -> AbstractContextManager[None]:
        """Around all steps. A model that finds keys only as it runs pulls their rows itself."""
        return nullcontext()

    def pull(self, strategy: Strategy, batch: Batch) -> Pull:
        """Open the pull for a later call of `gradients`. Those come in the same order."""
        return strategy.pull(self.keys(batch))

    def end_step(self, strategy: Strategy, lr_scale: float) -> None:
        strategy.end_step(lr_scale)

    def counted(self, usual: Work, forward: Callable[[], int]) -> Work:
        """Its work, if it knows better. `forward` predicts some samples, and returns how many."""
        return usual

    def initial_weights(self, seed: int) -> dict[str, Array]:
        """Of the dense tables, on the host."""

    def keys(self, batch: Batch) -> dict[str, Array]:
        """For each sparse table, the keys of this batch that are known before the model runs."""

    def logits(self, params: Params, batch: Batch) -> Array: ...

    def gradients(self, params: Params, batch: Batch) -> tuple[Any, dict[str, Array]]:
        """The batch's mean loss, to be read with `float`, and its gradient by table."""


class Loss(NamedTuple):
    """Training needs only its gradient, so its value is computed when `float` asks for it."""

    objective: Objective
    logits: Array
    batch: Batch
    backend: Backend

    def __float__(self) -> float:
        to_host, weights = self.backend.to_host, self.batch.weights
        if not len(self.batch):
            return 0.0
        weights = None if weights is None else to_host(weights)
        loss = self.objective.loss(to_host(self.batch.labels), to_host(self.logits), weights)
        # By rows and not by their weight, so that the workers' means add up to one batch's.
        factor = 1.0 if weights is None else float(weights.mean(dtype=np.float64))
        return math.nan if loss is None else loss * factor


@dataclass(frozen=True)
class Design:
    """What a model is made for."""

    example: Batch
    backend: Backend
    dtype: str
    width: int  # of an embedding
    ctr: Ctr | None = None
    objective: Objective = BINARY
    name: str = ""  # as `--model` has it
    vocabulary: Vocabulary | None = None  # for a model that takes ids
    checking: bool = False  # whether the same batch and weights must always give the same gradient

    def buffers(self, count: int) -> list[Buffer]:
        return [Buffer(self.backend, self.dtype) for _ in range(count)]


class Perceptron:
    """Fully connected layers with ReLU after each."""

    def __init__(self, name: str, sizes: Sequence[int], backend: Backend, dtype: str) -> None:
        """`sizes` starts with the input's."""
        self._kernels, self._matmul = backend.kernels, backend.matmul
        self._names = [(f"{name}{i}.weight", f"{name}{i}.bias") for i in range(len(sizes) - 1)]
        self.shapes: dict[str, tuple[int, ...]] = {}
        for (weight, bias), shape in zip(self._names, pairwise(sizes), strict=True):
            self.shapes |= {weight: shape, bias: shape[1:]}
        self._outputs = [Buffer(backend, dtype) for _ in self._names]
        self._input_grads = [Buffer(backend, dtype) for _ in self._names]
        self._ones, self._ones_filled = Buffer(backend, dtype), 0
        self._activations: list[Array] = []

    def initialise(
        self, weights: Mapping[str, Array], rng: np.random.Generator, bias: float = 0.0
    ) -> None:
        for weight, bias_name in self._names:
            limit = math.sqrt(6 / sum(self.shapes[weight]))  # Glorot's
            weights[weight][:] = rng.uniform(-limit, limit, self.shapes[weight])
            weights[bias_name][:] = bias

    def ones(self, count: int) -> Array:
        ones = self._ones.empty(count)
        if count > self._ones_filled:
            ones.fill(1)
            self._ones_filled = count
        return ones

    def forward(self, weights: Mapping[str, Array], inputs: Array) -> Array:
        self._activations = [inputs]
        for (weight, bias), buffer in zip(self._names, self._outputs, strict=True):
            outputs = buffer.empty(len(inputs), len(weights[bias]))
            self._matmul(self._activations[-1], weights[weight], out=outputs)
            self._kernels.bias_relu(outputs, weights[bias])
            self._activations.append(outputs)
        return self._activations[-1]

    def backward(
        self, weights: Mapping[str, Array], upstream: Array, grads: Mapping[str, Array], inputs: int
    ) -> Array:
        """Fill `grads`, and return the gradient of the first `inputs` input columns.

        It overwrites `upstream`.
        """
        ones = self.ones(len(upstream))
        for layer, (weight, bias) in reversed(list(enumerate(self._names))):
            below, outputs = self._activations[layer : layer + 2]
            self._kernels.relu_backward(outputs, upstream)
            self._matmul(below.T, upstream, out=grads[weight])
            self._matmul(ones, upstream, out=grads[bias])  # a column sum, at BLAS's speed
            wanted = weights[weight] if layer else weights[weight][:inputs]
            out = self._input_grads[layer].empty(len(upstream), len(wanted))
            upstream = self._matmul(upstream, wanted.T, out=out)
        return upstream
