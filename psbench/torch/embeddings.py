"""An embedding with a row for any key: in training, and as plain PyTorch afterwards."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from psbench.errors import InputError
from psbench.torch.graph import Bags, Embedding
from psbench.torch.lookups import Lookups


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
        self._table: tuple[Lookups, Embedding] | None = None
        self._served: Callable[..., torch.Tensor] | None = None  # in place of the table

    def extra_repr(self) -> str:
        return f"{self.width}, mode={self.mode!r}"

    def forward(
        self,
        keys: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`[bags, width]`, from `[bags, n]` keys, or flat keys and where each bag starts.

        Flat keys without offsets are a bag each.
        """
        if self._served:
            return self._served(keys, offsets, per_sample_weights)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(EmbeddingBag.forward)(
                self, keys, offsets, per_sample_weights
            )
        if self._table is None:
            raise InputError(
                "an EmbeddingBag has rows only between DistributedOptimizer(...) and close(). To "
                "use them later, call the optimizer's export()."
            )
        lookups, embedding = self._table
        if keys.is_floating_point() or keys.dim() not in ((1, 2) if offsets is None else (1,)):
            raise InputError(f"{embedding.name} needs whole keys: [bags, n], or flat with offsets.")
        count, bags = len(keys if offsets is None else offsets), Bags(keys.reshape(-1).long())
        sizes = torch.full((count,), keys.numel() // max(count, 1), device=keys.device)
        if offsets is not None:
            bags = bags._replace(offsets=torch.cat([offsets.long(), sizes.new_tensor([len(keys)])]))
            sizes = torch.diff(bags.offsets)  # type: ignore[arg-type]
            if (count and offsets[0]) or (sizes < 0).any():
                raise InputError(
                    f"the offsets of {embedding.name} must rise from 0, within the keys."
                )
        if per_sample_weights is not None:
            if per_sample_weights.requires_grad or per_sample_weights.shape != keys.shape:
                raise InputError(
                    "per_sample_weights must be shaped like the keys, without gradient."
                )
            bags = bags._replace(weights=per_sample_weights.to(self.rows.dtype, copy=True).ravel())
        pooled = lookups.pooled(embedding, bags, (count,))
        return pooled if self.mode == "sum" else pooled / sizes.clamp(min=1).unsqueeze(1)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if self._table:
            warnings.warn(
                f"state_dict() does not hold the rows of {self._table[1].name}. Use the "
                "optimizer's save() or export().",
                stacklevel=2,
            )
        return super().state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        if self._table:
            raise InputError(
                f"a copy of {self._table[1].name} would have no rows. Use the optimizer's export() "
                "for a whole model, or its save()."
            )
        return super().__getstate__()  # type: ignore[no-untyped-call]

    def _take_rows(self, keys: torch.Tensor, weight: torch.Tensor) -> None:
        """Become a TrainedBag. A subclass, and any hooks, stay what they are."""
        device = self._parameters.pop("rows").device  # type: ignore[union-attr]
        self.register_buffer("keys", keys.to(device))
        self.weight = torch.nn.Parameter(weight.to(device))
        if type(self) is EmbeddingBag:
            self.__class__ = TrainedBag  # type: ignore[assignment]
        else:
            self._served = partial(TrainedBag.forward, self)  # type: ignore[arg-type]


class TrainedBag(torch.nn.Module):
    """What an EmbeddingBag is exported as. A key that has no row reads as zeros."""

    keys: torch.Tensor  # int64, rising

    def __init__(self, keys: torch.Tensor, weight: torch.Tensor, mode: str) -> None:
        super().__init__()
        self.register_buffer("keys", keys)
        self.weight, self.mode = torch.nn.Parameter(weight), mode

    def forward(
        self,
        keys: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        count, flat = len(keys if offsets is None else offsets), keys.reshape(-1).long()
        if not len(self.keys):
            return self.weight.new_zeros((count, self.weight.shape[1]))
        if offsets is None:
            offsets = torch.arange(count, device=flat.device) * (len(flat) // max(count, 1))
        places = torch.searchsorted(self.keys, flat.contiguous()).clamp(max=len(self.keys) - 1)
        weights = (self.keys[places] == flat).to(self.weight.dtype)
        if per_sample_weights is not None:
            weights = weights * per_sample_weights.reshape(-1).to(weights.dtype)
        pooled = torch.nn.functional.embedding_bag(
            places, self.weight, offsets.long(), mode="sum", per_sample_weights=weights
        )
        sizes = torch.diff(offsets, append=offsets.new_tensor([len(flat)]))
        return pooled if self.mode == "sum" else pooled / sizes.clamp(min=1).unsqueeze(1)
