"""A torch.optim optimizer where the weights are: itself, or psbench's matching rule."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.dlpack import from_dlpack

from psbench.runtime.bundles import Bundle
from psbench.tables.backend import Backend, cpu_backend
from psbench.tables.optimizers import Optimizer, Step
from psbench_kernels import Array

ParamGroup = dict[str, Any]
Place = tuple[int, str, int | None]  # of a hyperparameter: its group, its key and any index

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
        self,
        optimizers: Sequence[torch.optim.Optimizer],
        groups: Sequence[ParamGroup],
        places: Sequence[Place],
    ) -> None:
        """There is an optimizer for each group."""
        self.optimizers, self.groups, self._places = optimizers, groups, places

    def hyperparameters(self, lr_factor: float = 1.0) -> tuple[float, ...]:
        values = ((key, self.groups[number][key], part) for number, key, part in self._places)
        return tuple(
            float((value if part is None else value[part]) or 0) * (lr_factor if key == "lr" else 1)
            for key, value, part in values
        )

    def write(self, hyperparameters: Sequence[float], copies: Mapping[int, ParamGroup]) -> None:
        for (number, key, part), value in zip(self._places, hyperparameters, strict=True):
            if number in copies:
                old = copies[number][key]
                if part is not None:
                    copies[number][key] = (*old[:part], value, *old[part + 1 :])
                elif isinstance(old, int) and value.is_integer():
                    copies[number][key] = type(old)(value)
                else:
                    copies[number][key] = value


def places_in(optimizers: Sequence[torch.optim.Optimizer]) -> list[Place]:
    """Of all numbers and switches that their groups were given."""
    places: list[Place] = []
    groups = ((group, own.defaults) for own in optimizers for group in own.param_groups)
    for number, (group, defaults) in enumerate(groups):
        for key in sorted(group.keys() & defaults.keys()):
            if isinstance(group[key], tuple | list):
                places += [(number, key, i) for i, v in enumerate(group[key]) if _is_number(v)]
            elif _is_number(group[key]):
                places.append((number, key, None))
    return places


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
            start_sums(optimizer)
            optimizer.step()

    def state(self) -> dict[str, Any]:
        return {
            f"{name}/{slot}": stored(value)
            for name, tensor in self._tensors.items()
            for slot, value in self._state.get(tensor, {}).items()
            if value is not None
        }

    def load(self, state: Mapping[str, Any]) -> None:
        self._state.clear()
        for key, value in state.items():
            name, _, slot = key.rpartition("/")
            if name in self._tensors:
                tensor = self._tensors[name]
                self._state[tensor][slot] = restored(value, slot, tensor, self._group_of(name))

    def _group_of(self, name: str) -> ParamGroup:
        own = self._tensors[name]
        return next(g for g in self._copies.values() if any(p is own for p in g["params"]))

    def _views(self, flat: Array) -> dict[str, torch.Tensor]:
        return {n: as_tensor(self._backend, view) for n, view in self._bundle.views(flat).items()}

    def _without_parameters(self, original: torch.optim.Optimizer) -> torch.optim.Optimizer:
        # Its constructor's arguments are unknown.
        copy = object.__new__(type(original))
        copy.__dict__ = unhooked(original) | {"param_groups": [], "state": self._state}
        return copy


def unhooked(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Its attributes. Hooks run on the worker, and a scheduler has replaced `step`."""
    return {
        key: OrderedDict() if key.startswith("_optimizer_") and key.endswith("_hooks") else value
        for key, value in vars(optimizer).items()
        if key != "step"
    }


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]


def start_sums(optimizer: torch.optim.Optimizer) -> None:
    """In older versions of PyTorch, only Adagrad's constructor makes its state."""
    for group in optimizer.param_groups if isinstance(optimizer, torch.optim.Adagrad) else ():
        new = [p for p in group["params"] if p not in optimizer.state or optimizer.state[p] == {}]
        if new := [own for own in new if own.grad is not None]:
            start = optimizer.defaults["initial_accumulator_value"]
            made = torch.optim.Adagrad(new, initial_accumulator_value=start, fused=group["fused"])
            optimizer.state.update(made.state)


def stored(value: Any) -> Any:
    """A part of an optimizer's state, with a tensor as an array if NumPy has its type."""
    if torch.is_tensor(value) and value.dtype != torch.bfloat16:
        return to_numpy(value)
    return np.asarray(value).item() if isinstance(value, np.generic) else value


def restored(value: Any, slot: str, parameter: torch.Tensor, group: ParamGroup) -> Any:
    on_host = slot == "step" and not (group.get("fused") or group.get("capturable"))
    device = "cpu" if on_host else parameter.device
    if isinstance(value, np.ndarray):
        return torch.tensor(value, device=device)
    return tree_map_only(torch.Tensor, lambda own: own.to(device, copy=True), value)


def to_numpy(value: Any) -> Array:
    return value.to_dense().numpy(force=True) if torch.is_tensor(value) else np.asarray(value)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)
