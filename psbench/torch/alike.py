"""Making sure that synchronous workers have the same weights."""

from collections.abc import Mapping

import torch

from psbench.cluster.group import Group
from psbench.errors import InputError
from psbench.runtime.trees import tree_of
from psbench.torch.states import checksum

_ROUNDING = 1e-4  # of a weight's norm: workers on other processors may differ by so much


def require_same_edits(workers: Group, edited: Mapping[str, torch.Tensor], exactly: bool) -> None:
    """Collective. Unless `exactly`, only the same tensors must have been edited."""
    _refuse(_unlike(workers, {name: exactly and checksum(own) for name, own in edited.items()}))


def make_alike(workers: Group, weights: Mapping[str, torch.Tensor], strict: bool = True) -> None:
    """Collective. All take the first worker's. If `strict`, they may differ only by rounding."""
    apart = []
    for name in _unlike(workers, {name: checksum(own) for name, own in weights.items()}):
        own = weights[name].data
        first = tree_of(workers, 0, own.detach).to(own.device)
        if strict and (own - first).norm() > _ROUNDING * first.norm():
            apart.append(name)
        own.copy_(first)
    _refuse(workers.first_true(apart) or [])


def _unlike(workers: Group, checksums: Mapping[str, int]) -> list[str]:
    first, *others = everyones = workers.allgather(checksums)
    names = {name: None for own in everyones for name in own}
    return [name for name in names if any(own.get(name) != first.get(name) for own in others)]


def _refuse(names: list[str]) -> None:
    if names:
        raise InputError(
            f"{names[0]} differs between the workers. Change weights and gradients alike on all, "
            "and seed alike what draws random numbers for that."
        )
