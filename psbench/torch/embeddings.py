"""Embeddings whose rows live wherever the strategy puts sparse tables."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from psbench.errors import InputError
from psbench.library.tables import Lookup
from psbench.tables.backend import cpu_backend
from psbench_kernels import Array

_CHUNK_VALUES = 2**23


class EmbeddingBag(torch.nn.Module):
    """Sums or averages bags of rows, with a row for any 64-bit key. No rank builds the table.

    A row is made when training first touches it, uniform in ±init_scale. Until then it reads as
    zeros. The one parameter, `rows`, is empty: it stands for the table in a parameter group.
    """

    def __init__(self, width: int, mode: str = "sum", init_scale: float = 0.01) -> None:
        super().__init__()
        if mode not in ("sum", "mean") or width < 1:
            raise InputError("an EmbeddingBag needs a width from 1, and the mode sum or mean.")
        self.width, self.mode, self.init_scale = width, mode, init_scale
        self.rows = torch.nn.Parameter(torch.empty(0))
        self._table: Table | None = None

    def forward(
        self,
        keys: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`[bags, width]`, from `[bags, n]` keys, or flat keys and where each bag starts.

        Flat keys without offsets are a bag each.
        """
        if self._table is None:
            raise InputError(
                "an EmbeddingBag has rows only between DistributedOptimizer(...) and close()."
            )
        if keys.is_floating_point() or keys.dim() not in ((1, 2) if offsets is None else (1,)):
            raise InputError(
                f"{self._table.name} needs whole keys: [bags, n], or flat with offsets."
            )
        bags, bounds, weights = len(keys if offsets is None else offsets), None, None
        if offsets is not None:
            bounds = np.append(offsets.numpy(), len(keys)).astype(np.int64)
            if (bags and bounds[0]) or (np.diff(bounds) < 0).any():
                raise InputError(
                    f"the offsets of {self._table.name} must rise from 0, within the keys."
                )
        if per_sample_weights is not None:
            if per_sample_weights.requires_grad or per_sample_weights.shape != keys.shape:
                raise InputError(
                    "per_sample_weights must be shaped like the keys, without gradient."
                )
            weights = per_sample_weights.numpy().astype(self._table.dtype).ravel()
        flat = keys.numpy().astype(np.uint64).ravel()
        train = torch.is_grad_enabled() and self.rows.requires_grad
        pooled = _Pool.apply(self.rows, self._table, train, bags, flat, bounds, weights)  # type: ignore[no-untyped-call]
        if self.mode == "sum":
            return pooled
        sizes = np.full(bags, len(flat) // max(bags, 1)) if bounds is None else np.diff(bounds)
        return pooled / torch.from_numpy(sizes).clamp(min=1).unsqueeze(1)

    def extra_repr(self) -> str:
        return f"{self.width}, mode={self.mode!r}"


class Table(Lookup):
    """Ties an embedding module to a strategy's table."""

    def __init__(self, name: str, parameter: torch.nn.Parameter, width: int, scale: float) -> None:
        super().__init__(name, width, str(parameter.dtype).removeprefix("torch."), scale)
        self.parameter = parameter
        self.hooks: list[torch.utils.hooks.RemovableHandle] = []

    def hook(self, module: torch.nn.Module) -> None:
        raise NotImplementedError

    def unhook(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()


class UnboundedTable(Table):
    """Behind an EmbeddingBag."""

    def hook(self, module: torch.nn.Module) -> None:
        assert isinstance(module, EmbeddingBag)
        self._module, module._table = module, self
        self.hooks.append(module.register_state_dict_pre_hook(self._warn))  # type: ignore[no-untyped-call]

    def unhook(self) -> None:
        self._module._table = None

    def _warn(self, *_: object) -> None:
        warnings.warn(
            f"state_dict() does not hold the rows of {self.name}. Use the optimizer's save().",
            stacklevel=2,
        )


class MirroredTable(Table):
    """Behind PyTorch's sparse Embedding or EmbeddingBag, whose weight is a cache of the table."""

    start: torch.Tensor | None = None  # if given, the table holds only the change from this

    def hook(self, module: torch.nn.Module) -> None:
        if module.max_norm is not None:
            raise InputError(f"max_norm changes {self.name} outside the optimizer: drop it.")

        def before(caller: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if caller is not module:
                raise InputError(
                    f"a copy of {self.name} has stale rows: copy its state_dict() instead."
                )
            self._before_forward(args[0] if args else kwargs["input"])

        self.hooks.append(module.register_forward_pre_hook(before, with_kwargs=True))

    def push(self, samples: int) -> None:
        if (grad := self.parameter.grad) is None:
            return
        if not grad.is_sparse:
            raise InputError(f"{self.name} got a dense gradient: make it with sparse=False.")
        self.add(grad._indices()[0].numpy().view(np.uint64), grad._values().numpy())
        super().push(samples)

    def fill(self) -> None:
        """Bring every row of the cache up to date."""
        for keys in self.all_keys():
            self._cache(keys, train=False)

    def all_keys(self) -> Iterator[Array]:
        rows, most = len(self.parameter), max(1, _CHUNK_VALUES // self.width)
        return (np.arange(i, min(i + most, rows), dtype=np.uint64) for i in range(0, rows, most))

    def _before_forward(self, indices: torch.Tensor) -> None:
        keys = indices.numpy().astype(np.uint64).ravel()
        if len(keys) and keys.max() >= len(self.parameter):
            raise IndexError(f"an index is outside the {len(self.parameter)} rows of {self.name}")
        self._cache(keys, train=torch.is_grad_enabled())

    def _cache(self, keys: Array, train: bool) -> None:
        rows = torch.from_numpy(self.read(keys, train).values)
        places = torch.from_numpy(self.distinct.view(np.int64))
        if self.start is not None:
            rows = self.start.index_select(0, places).add_(rows)
        self.parameter.data.index_copy_(0, places, rows)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, _: torch.Tensor, table: Table, train: bool, bags: int, *bagged: Any
    ) -> torch.Tensor:
        keys, offsets, weights = context.bagged = bagged
        context.table, pooled = table, np.empty((bags, 1, table.width), table.dtype)
        cpu_backend().kernels.pool(*table.read(keys, train), offsets, weights, pooled)
        return torch.from_numpy(pooled[:, 0])

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor) -> tuple[None, ...]:
        keys, offsets, weights = context.bagged
        # A copy, since autograd may reuse the tensor.
        context.table.add(keys, grads[0].detach().numpy().copy(), offsets, weights)
        return (None,) * 7
