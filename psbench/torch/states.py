"""Between PyTorch's state dicts and psbench's state, which names tensors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from psbench.library.state import State
from psbench.tables.optimizers import RULES
from psbench.tables.spec import TableSpec
from psbench.torch.embeddings import MirroredTable

Slots = dict[str, dict[str, torch.Tensor]]  # by parameter, then by PyTorch's name for the state


def slots_of(state: State, specs: Mapping[str, TableSpec]) -> Slots:
    slots: Slots = {}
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
    slots: Slots, tables: Sequence[MirroredTable], specs: Mapping[str, TableSpec]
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
