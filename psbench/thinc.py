"""thinc and spaCy: an optimizer to use in place of thinc's own."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from thinc.api import Model, Optimizer

from psbench.config import choose
from psbench.errors import InputError
from psbench.library.rendezvous import rendezvous
from psbench.library.worker import Worker
from psbench.runtime.bundles import Bundle, Tensor, bundled
from psbench.strategies.base import Strategy
from psbench.tables.optimizers import Step
from psbench_kernels import Array

__all__ = ["DistributedOptimizer"]

Key = tuple[int, str]

_SETTINGS = ("learn_rate", "b1", "b2", "eps", "L2", "grad_clip")
_STATE = ("mom1", "mom2", "averages", "nr_update")


class DistributedOptimizer(Worker):
    """Trains a thinc model, or a spaCy pipeline, that has been initialized.

    Each call updates one parameter with the `"mean"` or the `"sum"` of the workers' gradients.
    Settings are those of `optimizer`, on this worker. Its state (`averages`, `mom1`, `mom2`,
    `nr_update`) lies with the weights, so until `close` every worker must read it alike.
    """

    samples = 1  # weighs this worker's gradients in a mean

    def __init__(
        self,
        optimizer: Optimizer,
        model: Any,
        *,
        strategy: str | type[Strategy] = "allreduce",
        reduce: str = "mean",
        comm: object = None,
        **options: Any,
    ) -> None:
        self._optimizer = optimizer
        self._sums = choose("reduce", reduce, ["mean", "sum"]) == "sum"
        ranks = rendezvous(strategy, comm, options)
        placement = ranks.placement
        if callable(optimizer.learn_rate):
            raise InputError("thinc 9 is not supported, as in spaCy 3.8. Install thinc 8.3 or 10.")
        if placement.kind.racy or placement.kind.delays_dense:
            raise InputError(
                f"{placement.name} cannot take thinc's parameters one at a time. Use allreduce or "
                "a ps- strategy."
            )
        self._places = ranks.present.together(lambda: dict(_parameters(model)))
        self._names = {(node.id, key): name for name, (node, key) in self._places.items()}
        weights = {name: node.get_param(key) for name, (node, key) in self._places.items()}
        ranks.present.require_same(
            {name: w.shape for name, w in weights.items()} | {"reduce": reduce}
        )
        if "staleness" in placement.options:  # the strategy sees a step for each parameter
            staleness = placement.options["staleness"] * len(weights)
            placement = replace(placement, options={**placement.options, "staleness": staleness})
        bundles = bundled(
            (Tensor(n, w.shape, w.dtype.name) for n, w in weights.items()),
            len(placement.team.roles.servers),
            0,
        )
        rule = partial(_OwnOptimizer, optimizer, self._sums)
        job = placement.job(
            [bundle.spec(rule) for bundle in bundles],
            {bundle.name: bundle.packed(weights) for bundle in bundles},
            hyperparameters=len(self._hyperparameters(1.0)),
            partial_steps=True,
        )
        self._join(ranks, bundles, job)
        self._bundle_of = {bundle.tensors[0].name: bundle for bundle in bundles}
        self._grads = {bundle.name: bundle.zeros() for bundle in bundles}
        self._only: Bundle | None = None
        self._schedules = _Schedules(optimizer)
        self.register("thinc.schedules", self._schedules)
        state = {
            f"{name}/{slot}": np.asarray(getattr(optimizer, slot)[key])
            for key, name in self._names.items()
            for slot in _STATE
            if key in (getattr(optimizer, slot) or ())
        }
        self._put([{"optimizer": state}])

    def __call__(
        self, key: Key, weights: Array, gradient: Array, *, lr_scale: float = 1.0
    ) -> tuple[Array, Array]:
        if len(gradient) < 1:
            return weights, gradient
        if (
            key not in self._names
            or gradient.shape != self._bundle_of[self._names[key]].tensors[0].shape
        ):
            raise InputError(
                f"the parameter {self._names.get(key, key)} is new, or has changed its shape. Add "
                "all labels and initialize the model before wrapping its optimizer."
            )
        name = self._names[key]
        bundle = self._only = self._bundle_of[name]
        bundle.views(self._grads[bundle.name])[name][...] = gradient
        samples = 1 if self._sums else self.samples
        self._step(
            {bundle.name: self._grads[bundle.name]}, samples, self._hyperparameters(lr_scale)
        )
        self._only = None
        weights[...] = self._places[name][0].get_param(key[1])
        gradient.fill(0)
        return weights, gradient

    def step_schedules(self) -> None:
        self._schedules.step()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _STATE and getattr(self._optimizer, name) is not None and self._open:
            self._fetch_state(name)
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
            setattr(self._optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def _hyperparameters(self, lr_scale: float) -> tuple[float, ...]:
        return lr_scale, *(float(getattr(self._optimizer, name)) for name in _SETTINGS)

    def _fetch_state(self, call: str) -> None:
        keys = {name: key for key, name in self._names.items()}
        _take_state(self._optimizer, self._get(call)["optimizer"], keys)

    def _refresh(self, train: bool = True) -> None:
        dense = self._pull_dense(train)
        for bundle in [self._only] if self._only else self._bundles:
            for name, fresh in bundle.views(dense[bundle.name]).items():
                node, key = self._places[name]
                node.get_param(key)[...] = fresh

    def _keep(self) -> None:
        self._fetch_state("close")


class _OwnOptimizer:
    """A copy of the user's optimizer, for one parameter."""

    def __init__(self, original: Optimizer, sums: bool, bundle: Bundle, weights: Array) -> None:
        self._bundle, self._sums = bundle, sums
        [(self._name, self._weights)] = bundle.views(weights).items()
        self._key, self._optimizer = (0, self._name), copy.copy(original)
        self._optimizer._radam_buffer = copy.deepcopy(original._radam_buffer)
        self.load({})

    def update(self, grads: Array, scale: float, step: Step) -> None:
        lr_scale, *settings = step.hyperparameters
        for name, value in zip(_SETTINGS, settings, strict=True):
            setattr(self._optimizer, name, value)
        grads *= scale * step.samples if self._sums else scale
        gradient = self._bundle.views(grads)[self._name]
        self._weights[...] = self._optimizer(self._key, self._weights, gradient, lr_scale=lr_scale)[
            0
        ]

    def state(self) -> dict[str, Array]:
        slots = {slot: getattr(self._optimizer, slot) or {} for slot in _STATE}
        return {
            f"{self._name}/{s}": np.asarray(v[self._key])
            for s, v in slots.items()
            if self._key in v
        }

    def load(self, state: Mapping[str, Array]) -> None:
        _take_state(self._optimizer, state, {self._name: self._key})


class _Schedules:
    """Generators cannot be saved, so loading winds them on to where they were."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._steps = optimizer, 0

    def step(self) -> None:
        self._optimizer.step_schedules()
        self._steps += 1

    def state_dict(self) -> int:
        return self._steps

    def load_state_dict(self, steps: int) -> None:
        if steps < self._steps and self._optimizer.schedules:
            raise InputError("thinc's schedules cannot go back. Load into a new optimizer.")
        while self._steps < steps:
            self.step()


def _take_state(optimizer: Optimizer, state: Mapping[str, Array], keys: Mapping[str, Key]) -> None:
    for slot in _STATE:
        own = {
            k: state[f"{name}/{slot}"].copy()
            for name, k in keys.items()
            if f"{name}/{slot}" in state
        }
        if slot == "nr_update":
            optimizer.nr_update = defaultdict(int, {key: int(count) for key, count in own.items()})
        elif getattr(optimizer, slot) is not None:
            setattr(optimizer, slot, own)


def _parameters(model: Any) -> Iterator[tuple[str, tuple[Model[Any, Any], str]]]:
    """Named by their place, since a node's id differs between processes."""
    roots = [("model", model)]
    if hasattr(model, "pipeline"):
        roots = [(name, getattr(pipe, "model", None)) for name, pipe in model.pipeline]
    seen = set()
    for prefix, root in roots:
        for place, node in enumerate(root.walk() if isinstance(root, Model) else ()):
            for key in node.param_names if node.id not in seen else ():
                name = f"{prefix}.{place}.{node.name}.{key}"
                if node.has_param(key) is None:
                    raise InputError(f"{name} has no weights yet: initialize the model first.")
                if node.has_param(key) and not isinstance(node.get_param(key), np.ndarray):
                    raise InputError(f"{name} is on a GPU: psbench.thinc trains on the CPU.")
                if node.has_param(key):
                    yield name, (node, key)
            if node.shims:
                raise InputError(f"{prefix} wraps another framework's model: use its adapter.")
            seen.add(node.id)
