"""Which of a model's parameters are trained, how each travels, and what updates it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

import torch

from psbench.errors import InputError
from psbench.runtime.bundles import Tensor
from psbench.strategies.base import Strategy
from psbench.tables.optimizers import Optimizer
from psbench.torch.embeddings import EmbeddingBag
from psbench.torch.proof import finest_split, rule_is_exact
from psbench.torch.rules import matching_rule, places_in
from psbench.torch.whole_batch import has_hooks

# Plain data, from which any rank can work out the tables. If it is `local`, the workers keep all
# that travels whole, and the user's own optimizers update that.
Description = dict[str, Any]

LARGE_VALUES = 2**16  # from which an embedding without sparse=True is worth sending as rows

_TABLES = torch.nn.Embedding, torch.nn.EmbeddingBag


def describe(
    model: torch.nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    kind: type[Strategy] | None,
    as_rows: bool = True,
    obstacle: str | None = None,
) -> Description:
    """Each trained parameter, by its first name. Without optimizers, psbench's rules train all.

    If `as_rows`, large embeddings travel as rows even without sparse=True, where that is exact.
    With an `obstacle`, none does. Without a `kind`, it is for a synchronous strategy.
    """
    groups = [(own, place) for own in optimizers for place in range(len(own.param_groups))]
    settings = [own.param_groups[place] for own, place in groups]
    group_of = {p: number for number, group in enumerate(settings) for p in group["params"]}
    if not set(model.parameters()) >= group_of.keys():
        raise InputError("the optimizer has a parameter that the model has not. Add it there.")
    local = bool(optimizers) and (kind is None or kind.synchronous)
    rules = [matching_rule(own, own.param_groups[place]) for own, place in groups]
    owners: dict[torch.Tensor, list[Any]] = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners[parameter].append(module)

    @cache
    def inexact(number: int, sparse: bool) -> str | None:
        """Why updating only the rows that a step touched would give other weights."""
        if isinstance(rule := rules[number], str):
            return f"{rule} has no rule for rows"
        # However weak these are, they add up over more steps than a trial has.
        if rule.weight_decay or rule.name == "momentum" or (rule.name == "adam" and not sparse):
            return f"{'weight decay' if rule.weight_decay else rule.name} moves every row each step"
        if rule_is_exact(*groups[number], rule, sparse):
            return None
        return f"psbench's rule for rows differs from this {type(groups[number][0]).__name__}"

    parameters, notes = dict[str, Any](), []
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
        number = group_of.get(parameter, 0)
        own = {"shape": shape, "dtype": dtype, "group": number, "as": "dense"}
        if isinstance(first, EmbeddingBag):
            if has_hooks(parameter):
                raise InputError(f"{name} has no gradient for a hook to get. Hook its output.")
            own |= {"shape": (None, first.width), "as": "rows", "init_scale": first.init_scale}
        elif tables := [m for m in owners[parameter] if isinstance(m, _TABLES)]:
            if any(m.max_norm is not None or m.scale_grad_by_freq for m in tables):
                raise InputError(
                    f"max_norm and scale_grad_by_freq change {name} by what one worker's batch "
                    "holds: drop them."
                )
            tied, large = len(tables) < len(owners[parameter]), parameter.numel() >= LARGE_VALUES
            sparse = not tied and all(module.sparse for module in tables)
            why = "a layer shares the weights" if tied else obstacle
            if optimizers and (sparse or large):
                why = why or inexact(number, sparse)
            if not why and (sparse or (as_rows and large)):
                own |= {"as": "rows", "sparse": sparse}
            elif why and large and optimizers:
                notes.append((name, parameter.nbytes, why))
            if own["as"] == "dense" and sparse and local:
                own["sparse"] = _tells_sparse_from_dense(groups[number][0])
        if optimizers and (own["as"] == "rows" or (kind and kind.racy)):
            if isinstance(rule := rules[number], str):
                raise InputError(
                    f"{name} is updated by psbench's own rules, as an EmbeddingBag is and "
                    f"everything under hogwild, and they have no {rule}. Give it SGD, Adagrad, "
                    "Adam or AdamW."
                )
            own["rule"] = asdict(rule)
        parameters[name] = own
    description: Description = {"parameters": parameters, "note": _note(notes), "local": local}
    if local:
        ruled = sorted({own["group"] for own in parameters.values() if "rule" in own})
        return description | {"groups": [], "places": [(number, "lr", None) for number in ruled]}
    description["places"] = places_in(optimizers)
    description["groups"] = [
        (optimizers.index(own), {key: value for key, value in group.items() if key != "params"})
        for (own, _), group in zip(groups, settings, strict=True)
    ]
    named = dict(model.named_parameters())
    theirs = {named[name] for name, own in parameters.items() if "rule" not in own}
    description["splits"] = [_split(own, theirs) for own in optimizers]
    return description


def outdated(description: Description, optimizers: Sequence[torch.optim.Optimizer]) -> str | None:
    """A parameter whose group no longer matches the rule that updates it."""
    groups = [(own, group) for own in optimizers for group in own.param_groups]
    ruled = {own["group"]: name for name, own in description["parameters"].items() if "rule" in own}
    for number, name in ruled.items():
        if matching_rule(*groups[number]) != Optimizer(**description["parameters"][name]["rule"]):
            return name
    return None


def _split(optimizer: torch.optim.Optimizer, trained: Collection[torch.Tensor]) -> str:
    if not any(own in trained for group in optimizer.param_groups for own in group["params"]):
        return "values"
    if split := finest_split(optimizer, trained):
        return split
    raise InputError(
        f"this strategy updates the weights with a copy of {type(optimizer).__name__}, which in a "
        "trial did not do what the optimizer itself does. Choose a synchronous strategy, or "
        "another optimizer."
    )


def _tells_sparse_from_dense(optimizer: torch.optim.Optimizer) -> bool:
    kind = type(optimizer)
    return kind is torch.optim.SparseAdam or not kind.__module__.startswith("torch.optim")


def _note(whole: list[tuple[str, int, str]]) -> str | None:
    if not whole:
        return None
    others = f" and {len(whole) - 1} more embeddings" if len(whole) > 1 else ""
    return (
        f"{whole[0][0]}{others} travel whole, {sum(size for _, size, _ in whole) / 1e6:,.1f} MB a "
        f"step, because {whole[0][2]}. To send only the rows in use, give them SGD or Adagrad "
        "without momentum or decay, or sparse=True and SparseAdam"
    )
