"""Between PyTorch's state dicts and psbench's state, which names tensors."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from psbench.errors import InputError
from psbench.runtime.state import State
from psbench.tables.optimizers import RULES
from psbench.tables.spec import TableSpec
from psbench.torch.rules import to_numpy
from psbench_kernels import Array

States = dict[str, dict[str, Any]]  # by parameter, then by PyTorch's name for a part of its state

_CHUNK_VALUES = 2**22


def states_of(state: State) -> States:
    states: States = {}
    for key, value in state["optimizer"].items():
        name, _, slot = key.rpartition("/")
        states.setdefault(name, {})[slot] = torch.from_numpy(value)
    return states


def to_put(
    states: States, sizes: Mapping[str, int], specs: Mapping[str, TableSpec]
) -> Iterator[State]:
    """The optimizers' state. `sizes` has the rows of each embedding of fixed size."""
    steps = {name: int(own.get("step", 0)) for name, own in states.items()}
    yield {
        "updates": max(steps.values(), default=0),
        "steps": {name: steps.get(name, 0) for name in sizes},
        "optimizer": {
            f"{name}/{slot}": to_numpy(value)
            for name, own in states.items()
            for slot, value in own.items()
            if value is not None and name not in specs
        },
    }
    for name, rows in sizes.items():
        width = specs[name].width
        for place, slot in enumerate(RULES[specs[name].optimizer.name].state_names, start=1):
            zeros = torch.zeros(1).expand(rows, width)
            yield from rows_to_put(name, states.get(name, {}).get(slot, zeros), place * width)


def rows_to_put(name: str, matrix: torch.Tensor, column: int = 0) -> Iterator[State]:
    for ids, values in in_chunks(matrix):
        yield {"rows": {name: {"keys": ids, "values": values, "column": column}}}


def in_chunks(matrix: torch.Tensor) -> Iterator[tuple[Array, Array]]:
    for start in range(0, len(matrix), most := max(1, _CHUNK_VALUES // matrix.shape[1])):
        values = to_numpy(matrix[start : start + most])
        yield np.arange(start, start + len(values), dtype=np.uint64), values


class Elsewhere(dict[Any, Any]):
    """In place of the state of an optimizer that has been wrapped."""

    def _refuse(self, *_: Any) -> Any:
        raise InputError(
            "the wrapped optimizer's state lies with the weights. Use the DistributedOptimizer's "
            "step(), state and state_dict() in place of its own."
        )

    __getitem__ = __setitem__ = __iter__ = get = items = values = clear = _refuse


class Untrained:
    """Buffers and frozen parameters."""

    def __init__(self, model: torch.nn.Module, trained: Callable[[], Collection[str]]) -> None:
        self._model, self._trained = model, trained

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: tensor.data for name, tensor in self._tensors().items()}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])

    def move_to(self, device: torch.device) -> None:
        for tensor in self._tensors().values():
            tensor.data = tensor.data.to(device)

    def _tensors(self) -> dict[str, torch.Tensor]:
        named = (*self._model.named_parameters(), *self._model.named_buffers())
        return {name: tensor for name, tensor in named if name not in self._trained()}


class Hyperparameters:
    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def state_dict(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in group.items() if k != "params"} for group in self.groups()]

    def load_state_dict(self, state: Sequence[Mapping[str, Any]]) -> None:
        for group, saved in zip(self.groups(), state, strict=False):
            group.update({key: value for key, value in saved.items() if key != "params"})
