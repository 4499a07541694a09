"""A torch.optim optimizer where the weights are, itself or as psbench's rule; and its state."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from psbench.errors import InputError
from psbench.library.state import State
from psbench.library.tables import Bundle
from psbench.tables.optimizers import RULES, Optimizer, Step
from psbench.tables.spec import TableSpec
from psbench.torch.embeddings import MirroredTable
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
    *("weight_decay", "dampening", "nesterov", "maximize", "amsgrad", "lr_decay"),
    "initial_accumulator_value",
)
States = dict[str, dict[str, torch.Tensor]]  # by parameter, then by PyTorch's name for the state


class Groups:
    """The parameter groups of all optimizers. Their numbers are a step's hyperparameters."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.optimizers = [optimizer for optimizer in optimizers for _ in optimizer.param_groups]
        self.groups: list[ParamGroup] = [
            g for optimizer in optimizers for g in optimizer.param_groups
        ]
        self.number = {p: number for number, g in enumerate(self.groups) for p in g["params"]}
        self._places: list[tuple[int, str, int | None]] = []
        for number, group in enumerate(self.groups):
            for key in sorted(group.keys() & self.optimizers[number].defaults.keys()):
                if isinstance(group[key], tuple | list):
                    self._places += [
                        (number, key, i) for i, v in enumerate(group[key]) if _is_number(v)
                    ]
                elif _is_number(group[key]):
                    self._places.append((number, key, None))
        self._fixed: dict[int, tuple[str, Optimizer]] = {}

    def hyperparameters(self) -> list[float]:
        for number, (name, rule) in self._fixed.items():
            if self._matching(number, name) != rule:
                raise InputError(f"for {name}, a schedule may change only the learning rate.")
        values = ((self.groups[number][key], part) for number, key, part in self._places)
        return [float(value if part is None else value[part]) for value, part in values]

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
        self._fixed[number] = name, self._matching(number, name)
        return self._fixed[number][1]

    def _matching(self, number: int, name: str) -> Optimizer:
        group, kind = self.groups[number], type(self.optimizers[number])
        odd = [kind.__name__] * (kind not in _MATCHES) + [k for k in _UNMATCHED if group.get(k)]
        if odd:
            raise InputError(
                f"{name} is updated by psbench's own rules, as sparse tables are and everything "
                f"under hogwild, and they have no {odd[0]}. Give it plain SGD, Adagrad or Adam."
            )
        return Optimizer(
            name="momentum" if group.get("momentum") else _MATCHES[kind],
            lr=0.0,
            lr_place=self._places.index((number, "lr", None)),
            eps_before_unbiasing=kind is torch.optim.SparseAdam,
            **{key: group[key] for key in ("momentum", "betas", "eps") if key in group},
        )


class OwnOptimizer:
    """Copies of the user's optimizers, for the tensors of one table."""

    def __init__(
        self, groups: Groups, parameters: Mapping[str, torch.Tensor], bundle: Bundle, weights: Array
    ) -> None:
        self._groups, self._bundle = groups, bundle
        self._tensors = {n: torch.from_numpy(view) for n, view in bundle.views(weights).items()}
        self._copies: dict[int, ParamGroup] = {}
        self._optimizers: dict[torch.optim.Optimizer, torch.optim.Optimizer] = {}
        self._state: defaultdict[torch.Tensor, Any] = defaultdict(dict)
        for name, tensor in self._tensors.items():
            number = groups.number[parameters[name]]
            original = groups.optimizers[number]
            if original not in self._optimizers:
                self._optimizers[original] = self._without_parameters(original)
            if number not in self._copies:
                self._copies[number] = groups.groups[number] | {"params": []}
                self._optimizers[original].param_groups.append(self._copies[number])
            self._copies[number]["params"].append(tensor)

    def update(self, grads: Array, scale: float, step: Step) -> None:
        self._groups.write(step.hyperparameters, self._copies)
        used = grads[: len(self._tensors)].tolist()
        if scale != 1:
            grads *= scale
        for (name, view), flag in zip(self._bundle.views(grads).items(), used, strict=True):
            self._tensors[name].grad = torch.from_numpy(view) if flag else None
        for optimizer in self._optimizers.values():
            optimizer.step()

    def state(self) -> dict[str, Array]:
        return {
            f"{name}/{slot}": np.asarray(value)
            for name, tensor in self._tensors.items()
            for slot, value in self._state.get(tensor, {}).items()
            if value is not None
        }

    def load(self, state: Mapping[str, Array]) -> None:
        self._state.clear()
        for key, value in state.items():
            name, _, slot = key.rpartition("/")
            if name in self._tensors:
                self._state[self._tensors[name]][slot] = torch.tensor(value)

    def _without_parameters(self, original: torch.optim.Optimizer) -> torch.optim.Optimizer:
        # Its constructor's arguments are unknown. A scheduler has replaced its `step`.
        copy = object.__new__(type(original))
        copy.__dict__ = {key: value for key, value in vars(original).items() if key != "step"}
        copy.param_groups, copy.state = [], self._state
        return copy


def _is_number(value: object) -> bool:
    return isinstance(value, Real | torch.Tensor) and not isinstance(value, bool)


def slots_of(state: State, specs: Mapping[str, TableSpec]) -> States:
    slots: States = {}
    for key, value in state["optimizer"].items():
        name, _, slot = key.rpartition("/")
        slots.setdefault(name, {})[slot] = torch.from_numpy(value)
    for name, rows in state["rows"].items():
        if names := RULES[specs[name].optimizer.name].state_names:
            _, *parts = torch.from_numpy(rows["values"]).chunk(1 + len(names), dim=1)
            slots[name] = {slot: part.clone() for slot, part in zip(names, parts, strict=True)}
            slots[name]["step"] = torch.tensor(float(state["updates"]))
    return slots


def states_of(
    slots: States, tables: Sequence[MirroredTable], specs: Mapping[str, TableSpec]
) -> Iterator[State]:
    dense = {name: own for name, own in slots.items() if name not in specs}
    yield {
        "updates": max((int(own.get("step", 0)) for own in slots.values()), default=0),
        "optimizer": {
            f"{name}/{slot}": np.asarray(value)
            for name, own in dense.items()
            for slot, value in own.items()
            if value is not None
        },
    }
    for table in tables:
        for place, slot in enumerate(RULES[specs[table.name].optimizer.name].state_names, start=1):
            zeros = table.parameter.new_zeros(1).expand_as(table.parameter)
            yield from rows_of(
                table, slots.get(table.name, {}).get(slot, zeros), place * table.width
            )


def rows_of(table: MirroredTable, matrix: torch.Tensor, first_column: int = 0) -> Iterator[State]:
    for keys in table.all_keys():
        values = matrix.detach()[int(keys[0]) : int(keys[-1]) + 1].numpy()
        yield {"rows": {table.name: {"keys": keys, "values": values, "first_column": first_column}}}


class Untrained:
    """Buffers and frozen parameters."""

    def __init__(self, model: torch.nn.Module, trained: Mapping[str, object]) -> None:
        self._model, self._trained = model, trained

    def state_dict(self) -> dict[str, torch.Tensor]:
        named = (*self._model.named_parameters(), *self._model.named_buffers())
        return {name: tensor.data for name, tensor in named if name not in self._trained}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])


class Hyperparameters:
    def __init__(self, groups: Sequence[dict[str, Any]]) -> None:
        self._groups = groups

    def state_dict(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in group.items() if k != "params"} for group in self._groups]

    def load_state_dict(self, state: Sequence[Mapping[str, Any]]) -> None:
        for group, saved in zip(self._groups, state, strict=True):
            group.update({key: value for key, value in saved.items() if key != "params"})
