"""Lookups as nodes of the autograd graph, which keep their gradients as rows."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from psbench.strategies.base import Pull


@dataclass(eq=False, kw_only=True)
class Embedding:
    """A parameter whose rows are in a sparse table, which it may share with others."""

    name: str
    parameter: torch.nn.Parameter
    table: str
    place: int  # among the table's members
    rows: int | None  # None if it has a row for any key
    width: int
    start: torch.Tensor | None = None  # on the host; if given, the table holds the change from it
    pending: list["Gradient"] = field(default_factory=list)
    whole: bool = False  # whether the parameter itself is up to date, and is used for this step

    def add_start(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        if self.start is not None:
            rows += self.start[ids.cpu()].to(rows.device).view(rows.shape)


class Bags(NamedTuple):
    """Ids in bags, as the kernels take them."""

    ids: torch.Tensor
    offsets: torch.Tensor | None = None  # with the end of the last bag
    weights: torch.Tensor | None = None


class Gradient(NamedTuple):
    bags: Bags
    grads: torch.Tensor  # [bags, 1, width]
    pull: Pull | None = None  # that the rows came from, and their place among its keys
    part: slice = slice(0)
    of_all: torch.Tensor | None = None  # that of all the pull's keys, which `grads` is part of
    weight: float | None = None  # of this worker in the mean, once that is known


class Pool(torch.autograd.Function):
    """One lookup."""

    @staticmethod
    def forward(context: Any, parameter: torch.Tensor, found: tuple[Any, ...]) -> torch.Tensor:
        lookups, embedding, bags, pull, part, shape = context.found = found
        out = parameter.new_empty((*shape, embedding.width))
        lookups.read(embedding, bags, pull, part, out)
        return out

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor) -> tuple[None, None]:
        lookups, embedding, bags, pull, part, _ = context.found
        lookups.on_backward()
        # A copy, since autograd may reuse the tensor.
        own = grads[0].detach().clone(memory_format=torch.contiguous_format)
        embedding.pending.append(Gradient(bags, own.view(-1, 1, embedding.width), pull, part))
        return None, None


class AllRows(torch.autograd.Function):
    """All lookups of single ids that one pull has for one table."""

    @staticmethod
    def forward(context: Any, found: tuple[Any, ...], *parameters: torch.Tensor) -> Any:
        lookups, pull, own = context.found = found
        context.set_materialize_grads(False)
        first, backend = own[0][0], lookups.strategy.backend
        values, inverse = pull.wait().rows[first.table]
        rows = parameters[0].new_empty((len(inverse), 1, first.width))
        backend.kernels.pool(values, inverse, None, None, backend.borrow(rows))
        # The parts do not overlap, so the model may change each in place.
        outs = rows[:, 0].unsafe_split_with_sizes([ids.numel() for _, ids, _ in own])
        for out, (embedding, ids, _) in zip(outs, own, strict=True):
            embedding.add_start(ids, out)
        return outs

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor | None) -> tuple[None, ...]:
        lookups, pull, own = context.found
        lookups.on_backward()
        used = [(one, grad) for one, grad in zip(own, grads, strict=True) if grad is not None]
        if used:
            joined = torch.cat([grad.detach() for _, grad in used])[:, None]
            of_all = joined if len(used) == len(own) else None
            parts = joined.split_with_sizes([grad.shape[0] for _, grad in used])
            for ((embedding, ids, part), _), rows in zip(used, parts, strict=True):
                embedding.pending.append(Gradient(Bags(ids), rows, pull, part, of_all))
        return (None,) * (1 + len(grads))
