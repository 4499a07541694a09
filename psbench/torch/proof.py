"""Whether what would update the weights elsewhere does just what the user's optimizer does.

Both make a few steps on small tensors, which stand for the model's.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from psbench.runtime.bundles import Tensor, bundled
from psbench.tables.backend import reference_backend
from psbench.tables.optimizers import Optimizer, Step
from psbench.torch.rules import Groups, OwnOptimizer, places_in, start_sums, stored, unhooked
from psbench.torch.states import Hyperparameters
from psbench_kernels import Array

_STEPS, _SIDE, _LR = 7, 4, 0.1  # some optimizers only warm up in their first five steps


def rule_is_exact(
    optimizer: torch.optim.Optimizer, number: int, rule: Optimizer, sparse: bool
) -> bool:
    """Whether `rule`, on the rows that a step touches, does what group `number` gets."""

    def both() -> tuple[Array, Array, Array]:
        twin, rng = _twin(optimizer, ()), np.random.default_rng(0)
        table = torch.from_numpy(rng.normal(size=(_SIDE, 2)))
        twin.param_groups = [twin.param_groups[number] | {"params": [table]}]
        rows = np.zeros((_SIDE, rule.row_width(2)))
        rows[:, :2] = start = table.numpy().copy()
        for step in range(1, _STEPS + 1):
            ids, grads = np.sort(rng.permutation(_SIDE)[:2]), rng.normal(size=(2, 2))
            grad = torch.sparse_coo_tensor(
                torch.tensor(ids[None]), torch.tensor(grads), table.shape
            )
            table.grad = grad if sparse else grad.to_dense()
            start_sums(twin)
            twin.step()
            replace(rule, lr=_LR).apply(reference_backend(), rows, ids, grads, 1.0, Step(step))
        return start, table.numpy(), rows[:, :2]

    return _agree(both)


def finest_split(optimizer: torch.optim.Optimizer, trained: Collection[torch.Tensor]) -> str | None:
    """What copies of it may each get: "values", "tensors" or "all". None if no copy works."""

    def both(split: str) -> tuple[Array, Array, Array]:
        ours, theirs = _twin(optimizer, trained), _twin(optimizer, trained)
        members = [(n, p) for n, group in enumerate(ours.param_groups) for p in group["params"]]
        small = [p for group in theirs.param_groups for p in group["params"]]
        tensors = [Tensor(str(n), tuple(p.shape), "float64") for n, p in enumerate(small)]
        groups = Groups([ours] * len(ours.param_groups), ours.param_groups, places_in([ours]))
        group_of = {str(place): number for place, (number, _) in enumerate(members)}
        cut = group_of if split == "values" else ()
        bundles = bundled(tensors, 1, np.inf if split == "all" else 1, cut)
        tables = [b.packed({t.name: small[int(t.name)].data for t in b.tensors}) for b in bundles]
        state = {
            f"{place}/{slot}": stored(value)
            for place, (_, own) in enumerate(members)
            for slot, value in ours.state.get(own, {}).items()
        }
        halves = [np.s_[:1], np.s_[1:]] if cut else [np.s_[:]]
        servers = [
            (place, half, OwnOptimizer(groups, group_of, reference_backend(), bundle, table[half]))
            for place, (bundle, table) in enumerate(zip(bundles, tables, strict=True))
            for half in halves
            if len(table[half])
        ]
        for _, half, server in servers:
            server.load({k: v.ravel()[half] if cut and np.ndim(v) else v for k, v in state.items()})
        start, rng = np.concatenate(tables), np.random.default_rng(0)
        for step in range(1, _STEPS + 1):
            grads = [np.ones_like(table) for table in tables]
            for bundle, flat in zip(bundles, grads, strict=True):
                for name, view in bundle.views(flat).items():
                    view[...] = rng.normal(1, 1, view.shape)
                    small[int(name)].grad = torch.tensor(view)
            start_sums(theirs)
            theirs.step()
            for place, half, server in servers:
                server.update(grads[place][half], 1.0, Step(step, 1, 1.0, groups.hyperparameters()))
        before, after = (repr(Hyperparameters([own]).state_dict()) for own in (ours, theirs))
        if before != after:
            raise ValueError("it counts in its groups, which workers would overwrite or not save")
        expected = [b.packed({t.name: small[int(t.name)].data for t in b.tensors}) for b in bundles]
        return start, np.concatenate(expected), np.concatenate(tables)

    splits = ("values", "tensors", "all")
    return next((split for split in splits if _agree(both, split)), None)


def _agree(both: Callable[..., tuple[Array, Array, Array]], *arguments: Any) -> bool:
    try:
        with _quietly():
            start, expected, actual = both(*arguments)
    except Exception:  # whatever another package's optimizer misses in the stand-in
        return False
    return bool(np.linalg.norm(actual - expected) < 1e-6 * np.linalg.norm(expected - start))


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]), torch.no_grad():
        yield


def _twin(original: torch.optim.Optimizer, kept: Collection[torch.Tensor]) -> torch.optim.Optimizer:
    """A deep copy, for a corner of each of the `kept` parameters and of their state."""
    twin, rng = object.__new__(type(original)), np.random.default_rng(0)
    memo: dict[int, Any] = {id(original): twin}
    state = memo[id(original.state)] = defaultdict(dict)
    for parameter in (own for group in original.param_groups for own in group["params"]):
        shape = [min(size, _SIDE) for size in parameter.shape]
        small = memo[id(parameter)] = torch.nn.Parameter(torch.tensor(rng.normal(size=shape)))
        own = original.state.get(parameter) if parameter in kept else None
        for slot, value in own.items() if type(own) is dict else ():
            if torch.is_tensor(value) and value.shape == parameter.shape and slot != "step":
                corner = value.detach().to_dense()[tuple(map(slice, shape))]
                state[small][slot] = corner.to("cpu", torch.float64, copy=True)
            elif not torch.is_tensor(value) or not value.ndim:
                state[small][slot] = value.cpu().clone() if torch.is_tensor(value) else value
            else:  # of a shape that only the optimizer knows, so it starts afresh
                state.pop(small, None)
                break
    twin.__dict__ = copy.deepcopy(unhooked(original), memo)
    for theirs, group in zip(original.param_groups, twin.param_groups, strict=True):
        group["params"] = [memo[id(own)] for own in theirs["params"] if own in kept]
        group |= {key: False for key in ("capturable", "fused") if key in group} | {"lr": _LR}
    return twin
