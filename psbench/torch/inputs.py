"""Finding a lookup's ids among a model's arguments."""

from collections.abc import Mapping
from typing import Any

import torch


def tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    if not isinstance(tree, list | tuple):
        return []
    more = getattr(tree, "__dict__", {}).values()  # a Batch's ids
    return [tensor for part in (*tree, *more) for tensor in tensors_in(part)]


def source_of(ids: torch.Tensor, inputs: list[torch.Tensor]) -> tuple[int, Any] | None:
    """Which input, and which of its columns, if not all."""
    for place, own in enumerate(inputs):
        if own.is_sparse or own.device != ids.device or own.is_complex() or not own.ndim:
            continue
        if own.numel() == len(ids) and torch.equal(own.reshape(-1).long(), ids):
            return place, None
        if own.ndim > 1 and len(own) and len(ids) % len(own) == 0:
            columns, wanted = own.flatten(1), ids.view(len(own), -1)
            for first in (columns == wanted[:, :1]).all(dim=0).nonzero().ravel().tolist():
                if torch.equal(columns[:, first : first + wanted.shape[1]].long(), wanted):
                    return place, (first, first + wanted.shape[1])
    return None
