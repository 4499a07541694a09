"""A task's module with saved weights, for `psbench.load`."""

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from psbench.models.saved import Saved
from psbench.torch.embeddings import EmbeddingBag, TrainedBag, from_export
from psbench_kernels import Array

_CHUNK_ROWS = 2**16


def restored(module: torch.nn.Module, saved: Saved) -> torch.nn.Module:
    """A copy, in eval mode. The rows of an EmbeddingBag stay where they lie."""
    if saved.export:
        return from_export(module, saved.export)
    module = copy.deepcopy(module).cpu().eval().requires_grad_(False)
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    weights = saved.weights | saved.registered.get("torch.untrained", {})
    shapes: dict[str, object] = {name: tuple(own.shape) for name, own in tensors.items()}
    for name in tensors.keys() & saved.rows.keys():
        owner = module.get_submodule(name.rpartition(".")[0])
        width = owner.width if isinstance(owner, EmbeddingBag) else tensors[name].shape[-1]
        shapes[name] = ("rows", width)
    saved.require_fit(shapes, weights)
    for name, values in weights.items():
        tensors[name].copy_(values if torch.is_tensor(values) else torch.from_numpy(values.copy()))
    for name, rows in saved.rows.items():
        if isinstance(owner := module.get_submodule(name.rpartition(".")[0]), EmbeddingBag):
            vars(owner)["forward"] = partial(_pooled, rows, owner.mode)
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
