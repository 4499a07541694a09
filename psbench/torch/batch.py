"""Rows of `--data` as tensors."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from psbench.library.reading import Data
from psbench.tables.backend import Backend, reference_backend
from psbench.torch.rules import as_tensor
from psbench_kernels import Array


class _Fields(NamedTuple):
    dense: torch.Tensor  # [rows, features]
    keys: torch.Tensor  # int64, any value; row after row, and in each row slot after slot
    offsets: torch.Tensor | None  # where each bag starts; None if each holds one key
    values: torch.Tensor | None  # the keys' weights, if the file has any


class Batch(_Fields):
    """Rows of `--data`. The last three are an EmbeddingBag's arguments, for rows × slots bags."""

    ids: torch.Tensor | None = None  # once the shape's vocabulary_sizes have been read
    weights: torch.Tensor | None = None  # of the rows; only `batches` gives them


def batches(
    source: Data, size: int, part: str = "train", index: int = 0, workers: int = 1
) -> Iterator[tuple[Batch, torch.Tensor]]:
    """As `Data.batches`: each batch as a task's module gets it, and its labels."""
    host = reference_backend()
    for arrays in source.batches(size, part, index, workers):
        batch = batch_of(arrays[1:], host)
        batch.weights = tensor_of(arrays.weights, host)
        yield batch, tensor_of(arrays.labels, host)


def side_by_side(outputs: Sequence[torch.Tensor]) -> torch.Tensor:
    if len(outputs) == 1:
        return outputs[0]
    return torch.cat([own.float().reshape(len(own), -1) for own in outputs], dim=1)


def batch_of(parts: Sequence[Array | None], backend: Backend) -> Batch:
    *fields, ids = (tensor_of(part, backend) for part in parts)
    batch = Batch(*fields)
    batch.ids = ids
    return batch


def tensor_of(array: Array | None, backend: Backend) -> Any:
    """A copy, since the rows may be mapped read-only and a model may change its inputs."""
    if array is None:
        return None
    return as_tensor(backend, array.astype(np.float32 if array.dtype.kind == "f" else array.dtype))
