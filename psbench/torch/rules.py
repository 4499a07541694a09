"""A torch.optim optimizer where the weights are: itself, or psbench's matching rule."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from psbench.errors import InputError
from psbench.runtime.bundles import Bundle
from psbench.tables.backend import Backend, cpu_backend
from psbench.tables.optimizers import Optimizer, Step
from psbench_kernels import Array

ParamGroup = dict[str, Any]

_MATCHES = {
    torch.optim.SGD: "sgd",
    torch.optim.Adagrad: "adagrad",
    torch.optim.Adam: "adam",
    torch.optim.AdamW: "adam",
    torch.optim.SparseAdam: "adam",
}

_UNMATCHED = (
    *("dampening", "nesterov", "maximize", "amsgrad", "lr_decay"),
    "initial_accumulator_value",
)
# These update each value by itself, so a tensor may be cut anywhere.
ELEMENTWISE = (
    *(
        torch.optim.SGD,
        torch.optim.Adagrad,
        torch.optim.Adam,
        torch.optim.AdamW,
        torch.optim.Adamax,
    ),
    *(torch.optim.RMSprop, torch.optim.Adadelta, torch.optim.NAdam, torch.optim.RAdam),
)


def as_tensor(backend: Backend, array: Array) -> torch.Tensor:
    """The same memory."""
    if backend.on_host:
        return torch.from_numpy(array)
    if not array.size:  # PyTorch would look in vain for the device of a null pointer
        one = from_dlpack(backend.lend(backend.xp.empty(1, array.dtype)))
        return one.new_empty(array.shape)
    return from_dlpack(backend.lend(array))


def matching_rule(optimizer: torch.optim.Optimizer, group: ParamGroup) -> Optimizer | str:
    """psbench's rule for this group, but for its rate; or else the name of what no rule has."""
    kind = type(optimizer)
    if odd := [kind.__name__] * (kind not in _MATCHES) + [k for k in _UNMATCHED if group.get(k)]:
        return odd[0]
    return Optimizer(
        name="momentum" if group.get("momentum") else _MATCHES[kind],
        lr=0.0,
        eps_before_unbiasing=kind is torch.optim.SparseAdam,
        decoupled=group.get("decoupled_weight_decay", kind is torch.optim.AdamW),
        **{key: group[key] for key in ("momentum", "betas", "eps", "weight_decay") if key in group},
    )


class Groups:
    """The parameter groups of all optimizers. Their numbers are a step's hyperparameters."""

    def __init__(
        self, optimizers: Sequence[torch.optim.Optimizer], groups: Sequence[ParamGroup]
    ) -> None:
        """There is an optimizer for each group."""
        self.optimizers, self.groups = optimizers, groups
        self._places: list[tuple[int, str, int | None]] = []
        for number, group in enumerate(groups):
            for key in sorted(group.keys() & optimizers[number].defaults.keys()):
                if isinstance(group[key], tuple | list):
                    self._places += [
                        (number, key, i) for i, v in enumerate(group[key]) if _is_number(v)
                    ]
                elif _is_number(group[key]):
                    self._places.append((number, key, None))
        self._fixed: dict[int, tuple[str, Optimizer]] = {}

    def hyperparameters(self, lr_factor: float = 1.0) -> tuple[float, ...]:
        values = ((key, self.groups[number][key], part) for number, key, part in self._places)
        return tuple(
            float(value if part is None else value[part]) * (lr_factor if key == "lr" else 1)
            for key, value, part in values
        )

    def write(self, hyperparameters: Sequence[float], copies: Mapping[int, ParamGroup]) -> None:
        for (number, key, part), value in zip(self._places, hyperparameters, strict=True):
            if number in copies:
                old = copies[number][key]
                if part is None:
                    copies[number][key] = (
                        int(value) if type(old) is int and value.is_integer() else value
                    )
                else:
                    copies[number][key] = (*old[:part], value, *old[part + 1 :])

    def built_in(self, number: int, name: str) -> Optimizer:
        """psbench's rule for the parameter `name` of this group."""
        rule = matching_rule(self.optimizers[number], self.groups[number])
        if isinstance(rule, str):
            raise InputError(
                f"{name} is updated by psbench's own rules, as an EmbeddingBag is and everything "
                f"under hogwild, and they have no {rule}. Give it SGD, Adagrad, Adam or AdamW."
            )
        self._fixed[number] = name, rule
        return replace(rule, lr_place=self._places.index((number, "lr", None)))

    def outdated(self) -> str | None:
        """A parameter whose built-in rule its group no longer matches."""
        for number, (name, rule) in self._fixed.items():
            if matching_rule(self.optimizers[number], self.groups[number]) != rule:
                return name
        return None


class OwnOptimizer:
    """Copies of the user's optimizers, for the tensors of one table."""

    def __init__(
        self,
        groups: Groups,
        group_of: Mapping[str, int],
        backend: Backend,
        bundle: Bundle,
        weights: Array,
    ) -> None:
        self._groups, self._bundle = groups, bundle
        self._backend = cpu_backend() if isinstance(weights, np.ndarray) else backend
        self._tensors = self._views(weights)
        self._copies: dict[int, ParamGroup] = {}
        self._optimizers: dict[torch.optim.Optimizer, torch.optim.Optimizer] = {}
        self._state: defaultdict[torch.Tensor, Any] = defaultdict(dict)
        for name, tensor in self._tensors.items():
            number = group_of[name]
            original = groups.optimizers[number]
            if original not in self._optimizers:
                self._optimizers[original] = self._without_parameters(original)
            if number not in self._copies:
                self._copies[number] = groups.groups[number] | {"params": []}
                self._optimizers[original].param_groups.append(self._copies[number])
            self._copies[number]["params"].append(tensor)

    def update(self, grads: Array, scale: float, step: Step) -> None:
        self._groups.write(step.hyperparameters, self._copies)
        if step.lr_scale != 1:
            for group in self._copies.values():
                group["lr"] *= step.lr_scale
        flags = self._backend.to_host(grads[: self._bundle.flags]).tolist()
        if scale != 1:
            grads *= scale
        for place, (name, view) in enumerate(self._views(grads).items()):
            self._tensors[name].grad = view if not flags or flags[place] else None
        for optimizer in self._optimizers.values():
            if isinstance(optimizer, torch.optim.Adagrad):
                self._start_sums(optimizer)
            optimizer.step()

    def state(self) -> dict[str, Array]:
        return {
            f"{name}/{slot}": to_numpy(value)
            for name, tensor in self._tensors.items()
            for slot, value in self._state.get(tensor, {}).items()
            if value is not None
        }

    def load(self, state: Mapping[str, Array]) -> None:
        self._state.clear()
        for key, value in state.items():
            name, _, slot = key.rpartition("/")
            if name in self._tensors:
                tensor, group = self._tensors[name], self._group_of(name)
                on_host = slot == "step" and not (group.get("fused") or group.get("capturable"))
                device = "cpu" if on_host else tensor.device
                self._state[tensor][slot] = torch.tensor(value, device=device)

    def _start_sums(self, adagrad: torch.optim.Adagrad) -> None:
        """PyTorch 2.11 makes Adagrad's state only in its constructor, which a copy has skipped."""
        start = adagrad.defaults["initial_accumulator_value"]
        for group in adagrad.param_groups:
            if new := [own for own in group["params"] if not self._state.get(own)]:
                made = torch.optim.Adagrad(
                    new, initial_accumulator_value=start, fused=group["fused"]
                )
                self._state.update(made.state)

    def _group_of(self, name: str) -> ParamGroup:
        own = self._tensors[name]
        return next(g for g in self._copies.values() if any(p is own for p in g["params"]))

    def _views(self, flat: Array) -> dict[str, torch.Tensor]:
        return {n: as_tensor(self._backend, view) for n, view in self._bundle.views(flat).items()}

    def _without_parameters(self, original: torch.optim.Optimizer) -> torch.optim.Optimizer:
        # Its constructor's arguments are unknown. A scheduler has replaced its `step`.
        copy = object.__new__(type(original))
        copy.__dict__ = {key: value for key, value in vars(original).items() if key != "step"}
        copy.param_groups, copy.state = [], self._state
        return copy


def to_numpy(value: Any) -> Array:
    return value.numpy(force=True) if torch.is_tensor(value) else np.asarray(value)


def _is_number(value: object) -> bool:
    return isinstance(value, Real | torch.Tensor) and not isinstance(value, bool)
