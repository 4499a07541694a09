"""Which of a model's parameters are trained, and whether each travels whole or as rows."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from psbench.errors import InputError
from psbench.runtime.bundles import Tensor
from psbench.tables.optimizers import Optimizer
from psbench.tables.spec import TableSpec
from psbench.torch.embeddings import EmbeddingBag
from psbench.torch.rules import matching_rule

Description = dict[str, Any]  # plain data, from which any rank can work out the tables

LARGE_VALUES = 2**16  # from which an embedding without sparse=True is worth sending as rows

_TABLES = torch.nn.Embedding, torch.nn.EmbeddingBag


def describe(
    model: torch.nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    as_rows: bool,
) -> Description:
    """Each trained parameter, by its first name. Without optimizers, psbench's rules train all.

    If `as_rows`, large embeddings travel as rows even without sparse=True, where that is exact.
    """
    groups = [(o, group) for o in optimizers for group in o.param_groups]
    group_of = {p: number for number, (_, group) in enumerate(groups) for p in group["params"]}
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
        raise InputError("LBFGS needs many passes for one step. Choose another optimizer.")
    if not set(model.parameters()) >= group_of.keys():
        raise InputError("the optimizer has a parameter that the model has not. Add it there.")
    owners: dict[torch.Tensor, list[Any]] = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners[parameter].append(module)
    parameters, notes = {}, []
    for name, parameter in model.named_parameters():
        if isinstance(parameter, torch.nn.UninitializedParameter):
            raise InputError(f"{name} is lazy: run the model once first.")
        first = owners[parameter][0]
        if not parameter.requires_grad or (optimizers and parameter not in group_of):
            if isinstance(first, EmbeddingBag):
                raise InputError(
                    f"{name} is frozen, or in no optimizer. Give it to one; lr may be 0."
                )
            continue
        shape, dtype = tuple(parameter.shape), str(parameter.dtype).removeprefix("torch.")
        Tensor(name, shape, dtype)  # it refuses other precisions
        own = {"shape": shape, "dtype": dtype, "group": group_of.get(parameter, 0), "as": "dense"}
        if isinstance(first, EmbeddingBag):
            own |= {"shape": (None, first.width), "as": "rows", "init_scale": first.init_scale}
        elif tables := [m for m in owners[parameter] if isinstance(m, _TABLES)]:
            if any(m.max_norm is not None or m.scale_grad_by_freq for m in tables):
                raise InputError(
                    f"max_norm and scale_grad_by_freq change {name} by what one worker's batch "
                    "holds: drop them."
                )
            rule = (
                matching_rule(*groups[group_of[parameter]]) if optimizers else TableSpec.optimizer
            )
            sparse = all(module.sparse for module in tables)
            large = parameter.numel() >= LARGE_VALUES
            obstacle = _obstacle(rule, sparse, tied=len(tables) < len(owners[parameter]))
            if not obstacle and (sparse or (as_rows and large)):
                own |= {"as": "rows", "sparse": sparse}
            elif large and obstacle and optimizers:
                notes.append((name, parameter.nbytes, obstacle))
        parameters[name] = own
    description: Description = {"parameters": parameters, "note": _note(notes)}
    description["groups"] = [
        (optimizers.index(optimizer), {k: v for k, v in group.items() if k != "params"})
        for optimizer, group in groups
    ]
    return description


def _obstacle(rule: Optimizer | str, sparse: bool, tied: bool) -> str | None:
    """Why updating only the rows that a step touched would give other weights."""
    if tied:
        return "a layer shares the weights"
    if isinstance(rule, str):
        return f"{rule} has no rule for rows"
    if rule.weight_decay or rule.name == "momentum" or (rule.name == "adam" and not sparse):
        return f"{'weight decay' if rule.weight_decay else rule.name} moves every row at each step"
    return None


def _note(whole: list[tuple[str, int, str]]) -> str | None:
    if not whole:
        return None
    others = f" and {len(whole) - 1} more embeddings" if len(whole) > 1 else ""
    return (
        f"{whole[0][0]}{others} travel whole, {sum(size for _, size, _ in whole) / 1e6:,.1f} MB a "
        f"step, because {whole[0][2]}. To send only the rows in use, give them SGD or Adagrad "
        "without momentum or decay, or sparse=True and SparseAdam"
    )
