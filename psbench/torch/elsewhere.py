"""The optimizer's state of parameters that psbench updates: on its way to the tables, and back."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from psbench.errors import InputError
from psbench.runtime.state import State
from psbench.tables.optimizers import RULES
from psbench.tables.spec import TableSpec
from psbench.torch.link import Link
from psbench.torch.rules import restored, stored, to_numpy
from psbench_kernels import Array

_CHUNK_VALUES = 2**22


def refuse(*_: Any) -> Any:
    raise InputError(
        "the wrapped optimizer's state lies with the weights. Use the DistributedOptimizer's "
        "step(), state and state_dict() in place of its own."
    )


class _Away(dict[Any, Any]):
    __getitem__ = __setitem__ = __iter__ = __len__ = get = items = values = clear = refuse


class Elsewhere:
    """The user's optimizers hold such state only while it is lent to them."""

    def __init__(self, link: Link, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._link, facts = link, link.description["parameters"]
        owners = [(own, group) for own in optimizers for group in own.param_groups]
        self.owners = {
            name: owners[own["group"]][0]
            for name, own in facts.items()
            if own["as"] == "rows" or not link.local
        }
        self._groups = {name: owners[facts[name]["group"]][1] for name in self.owners}
        self.sizes = {name: rows for table in link.tables for name, rows in table.members}
        self._tables: dict[str, TableSpec] = {
            name: table for table in link.tables for name, _ in table.members
        }
        self.unbounded = [t.name for t in link.tables if t.sparse and not t.members]

    @property
    def is_lent(self) -> bool:
        return any(type(state) is not _Away for state in self.lent())

    def lent(self) -> list[Any]:
        return [own.state.get(self._link.trained[name], {}) for name, own in self.owners.items()]

    def guard(self) -> None:
        for name, owner in self.owners.items():
            owner.state[self._link.trained[name]] = _Away()

    def given_up(self) -> Iterator[State]:
        """The optimizers' state, as parts to put."""
        states = {n: dict(own.items()) for n, own in zip(self.owners, self.lent(), strict=True)}
        self.guard()
        return self._parts(states)

    def lend(
        self, state: State, rows: Iterable[tuple[str, Array, Array]], with_weights: bool
    ) -> None:
        """From the tables' state and their `rows`, which may fill the embeddings' weights too."""
        trained, columns = self._link.trained, {}
        states: dict[str, dict[str, Any]] = {name: {} for name in self.owners}
        for key, value in state["optimizer"].items():
            name, _, slot = key.rpartition("/")
            if name in states:
                states[name][slot] = restored(value, slot, trained[name], self._groups[name])
        for name in self.sizes:
            with torch._C.DisableTorchFunctionSubclass():
                weights = trained[name].data
            states[name] = {slot: weights.new_empty(weights.shape) for slot in self.slots(name)}
            columns[name] = [weights if with_weights else None, *states[name].values()]
            if states[name]:
                states[name]["step"] = torch.tensor(float(state["steps"][name]))
        for name, ids, values in rows:
            places, whole = torch.from_numpy(ids.view(np.int64)), torch.from_numpy(values)
            for out, part in zip(columns[name], whole.chunk(len(columns[name]), 1), strict=True):
                if out is not None:
                    out.index_copy_(0, places.to(out.device), part.to(out.device))
        for name, owner in self.owners.items():
            del owner.state[trained[name]]
            owner.state.update({trained[name]: states[name]} if states[name] else {})

    def slots(self, name: str) -> Sequence[str]:
        return RULES[self._tables[name].optimizer.name].state_names

    def _parts(self, states: Mapping[str, Mapping[str, Any]]) -> Iterator[State]:
        steps = {name: int(own.get("step", 0)) for name, own in states.items()}
        first: State = {"steps": {name: steps[name] for name in self.sizes}}
        if not self._link.local:
            first["updates"] = max(steps.values(), default=0)
            first["optimizer"] = {
                f"{name}/{slot}": stored(value)
                for name, own in states.items()
                for slot, value in own.items()
                if value is not None and name not in (*self.sizes, *self.unbounded)
            }
        yield first
        for name, rows in self.sizes.items():
            width = self._tables[name].width
            for place, slot in enumerate(self.slots(name), start=1):
                zeros = torch.zeros(1).expand(rows, width)
                yield from rows_to_put(name, states[name].get(slot, zeros), place * width)


def rows_to_put(name: str, matrix: torch.Tensor, column: int = 0) -> Iterator[State]:
    for ids, values in in_chunks(matrix):
        yield {"rows": {name: {"keys": ids, "values": values, "column": column}}}


def in_chunks(matrix: torch.Tensor) -> Iterator[tuple[Array, Array]]:
    matrix = matrix.to_dense()
    for start in range(0, len(matrix), most := max(1, _CHUNK_VALUES // matrix.shape[1])):
        values = to_numpy(matrix[start : start + most])
        yield np.arange(start, start + len(values), dtype=np.uint64), values
