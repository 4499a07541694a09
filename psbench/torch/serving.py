"""A task's module with saved weights, for `psbench.load`."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from psbench.models.saved import Saved
from psbench.torch.embeddings import EmbeddingBag, TrainedBag
from psbench.torch.exporting import from_export, plain_copy
from psbench.torch.states import Untrained
from psbench_kernels import Array

_CHUNK_ROWS = 2**16


def restored(module: torch.nn.Module, saved: Saved) -> torch.nn.Module:
    """A copy, in eval mode. The rows of an EmbeddingBag stay where they lie."""
    if saved.export:
        return from_export(module, saved.export)
    module = plain_copy(module, {}).cpu().requires_grad_(False)
    untrained = Untrained(module, lambda: saved.weights.keys() | saved.rows.keys())
    frozen = saved.registered.get("torch.untrained", {})
    tensors = {name: own for name, own in module.named_parameters() if name not in frozen}
    shapes: dict[str, object] = {name: tuple(own.shape) for name, own in tensors.items()}
    for name in tensors.keys() & saved.rows.keys():
        owner = module.get_submodule(name.rpartition(".")[0])
        width = owner.width if isinstance(owner, EmbeddingBag) else tensors[name].shape[-1]
        shapes[name] = ("rows", width)
    untrained.require_fit(frozen)
    saved.require_fit(shapes, saved.weights)
    untrained.load_state_dict(frozen)
    for name, values in saved.weights.items():
        tensors[name].copy_(torch.from_numpy(values.copy()))
    for name, rows in saved.rows.items():
        if isinstance(owner := module.get_submodule(name.rpartition(".")[0]), EmbeddingBag):
            owner._served = partial(_pooled, rows, owner.mode)
            continue
        for number, part in enumerate(tensors[name].split(_CHUNK_ROWS)):
            ids = np.arange(len(part), dtype=np.uint64) + np.uint64(number * _CHUNK_ROWS)
            part.copy_(torch.from_numpy(rows(ids)))
    return module


def _pooled(
    rows: Callable[[Array], Array],
    mode: str,
    keys: torch.Tensor,
    offsets: torch.Tensor | None = None,
    per_sample_weights: torch.Tensor | None = None,
) -> torch.Tensor:
    distinct = np.unique(keys.long().numpy())
    weights = torch.from_numpy(rows(distinct.view(np.uint64)))
    return TrainedBag(torch.from_numpy(distinct), weights, mode)(keys, offsets, per_sample_weights)
