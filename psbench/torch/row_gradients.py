"""The `.grad` of an embedding that travels as rows.

It is kept as the lookups' gradients came, on each worker, until someone uses it. Then all workers'
are gathered and summed by row. Norms and scaling need no more. Anything else gets a plain tensor.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from psbench.errors import InputError
from psbench.tables.spec import MEMBER_SHIFT
from psbench.torch.graph import Bags, Embedding, Gradient
from psbench_kernels import Array

# What says nothing of a tensor's values.
HARMLESS = {
    *("shape", "dtype", "device", "layout", "ndim", "names", "itemsize", "nbytes", "grad_fn"),
    *("size", "dim", "numel", "nelement", "element_size", "stride", "get_device", "__len__"),
    *("requires_grad", "requires_grad_", "retains_grad", "_version", "_base", "_backward_hooks"),
    *("_post_accumulate_grad_hooks", "grad_dtype", "output_nr"),
}
_NORMS = {"norm", "linalg_vector_norm", "_foreach_norm"}
_SCALINGS = {"mul_", "div_", "__imul__", "__idiv__", "__itruediv__", "_foreach_mul_"}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


class RowGradient:
    """It is the sum of `shared`, which all workers have alike, and of each one's pending parts."""

    def __init__(self, embedding: Embedding, sparse: bool, gather: Callable[[], None]) -> None:
        """`sparse` says whether the model expects a sparse gradient."""
        self.embedding, self.sparse, self._gather = embedding, sparse, gather
        self._like = embedding.parameter.data
        self._stand_in: StandIn | None = None
        self.clear()

    def clear(self) -> None:
        self.embedding.pending.clear()
        self.exists, self._stand_in = False, None  # whether any worker has some
        self.shared: torch.Tensor | None = None
        self._keys: Any = None  # of the rows of `shared`, if the table has one for any key

    def get(self) -> torch.Tensor | None:
        if not (self.exists or self.embedding.pending):
            return None
        if self.embedding.rows is None:
            return self.summed()
        if self._stand_in is None:
            blank = self._like.new_full((), torch.nan).expand(self._like.shape)
            self._stand_in = blank.as_subclass(StandIn)
            self._stand_in.source = self
        return self._stand_in

    def set(self, grad: torch.Tensor | None) -> None:
        if grad is None:
            self.clear()
        elif grad is not self._stand_in:
            grad, keys = _plain(grad) if isinstance(grad, StandIn) else grad, self._keys
            self.clear()
            self.exists, self.shared, self._keys = True, grad, keys

    def zero(self) -> None:
        self.embedding.pending.clear()
        self.shared = None
        self._add_nothing()  # it still counts as a step of Adam's

    def summed(self) -> torch.Tensor:
        self._gather()
        if self.shared is None:
            self._add_nothing()
        assert self.shared is not None
        if self.shared.is_sparse and not self.shared.is_coalesced():
            self.shared = self.shared.coalesce()
        return self.shared

    def add(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """Distinct, rising ids."""
        self.exists = True
        if self.embedding.rows is not None:
            new = torch.sparse_coo_tensor(
                ids[None], rows, self._like.shape, check_invariants=False, is_coalesced=True
            )
            self.shared = new if self.shared is None else self.shared.add_(new)
        elif self.shared is None:
            self._keys, self.shared = ids, rows
        else:
            self._keys, self.shared = _by_key([self._keys, ids], [self.shared, rows])

    def take_over(self, other: "RowGradient") -> None:
        self.exists, self.shared, self._keys = other.exists, other.shared, other._keys

    def own_it(self) -> None:
        """Make the shared part this worker's own."""
        self.embedding.pending[:], self.shared = self.parts(slice(None)), None

    def parts(self, share: slice) -> list[Gradient]:
        """This worker's own, and this share of the rows that all have."""
        if self.shared is None:
            return list(self.embedding.pending)
        keyed = self.embedding.rows is None
        ids, rows = (self._keys, self.shared) if keyed else ids_and_rows(self.shared)
        own = Gradient(Bags(ids[share].contiguous()), rows[share].contiguous()[:, None], weight=1.0)
        return [*self.embedding.pending, *[own] * bool(len(ids))] or [own]

    def _add_nothing(self) -> None:
        self.add(self._like.new_empty(0).long(), self._like.new_empty(0, self.embedding.width))


class StandIn(torch.Tensor):
    source: RowGradient

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in ("is_sparse", "layout"):
            sparse = args[0].source.sparse
            return sparse if name == "is_sparse" else torch.sparse_coo if sparse else torch.strided
        if name in HARMLESS or (name.startswith("is_") and name != "is_coalesced"):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in ("data", "detach", "detach_") and len(args) == 1:
            return args[0]
        if name == "zero_":
            _source(args[0]).zero()
            return args[0]
        by_value = _ignores_zeros(name, args, kwargs)
        plain = tree_map_only(StandIn, _values if by_value else _plain, (args, kwargs))
        outcome = func(*plain[0], **plain[1])
        return args[0] if args and outcome is plain[0][0] else outcome


def _ignores_zeros(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in _NORMS and len(args) <= 2 and kwargs.get("dim") is None:
        order = (*args[1:], kwargs.get("p", kwargs.get("ord", 2)))[0]
        return not kwargs.get("keepdim") and (order == "fro" or (order != "nuc" and order > 0))
    return name == _UNSCALE or (name in _SCALINGS and np.ndim(args[1]) == 0)


def _source(stand_in: StandIn) -> RowGradient:
    if stand_in is not stand_in.source._stand_in:
        raise InputError(
            f"that gradient of {stand_in.source.embedding.name} is gone. To keep one, clone() it."
        )
    return stand_in.source


def _values(stand_in: StandIn) -> torch.Tensor:
    grad = _source(stand_in).summed()
    values = grad._values() if grad.is_sparse else grad
    return values if len(values) else values.new_zeros(1)


def _plain(stand_in: StandIn) -> torch.Tensor:
    source = _source(stand_in)
    source.shared = source.summed() if source.sparse else source.summed().to_dense()
    return source.shared


def ids_and_rows(grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if grad.is_sparse:
        return grad._indices()[0], grad._values()
    ids = (grad != 0).any(dim=1).nonzero().ravel()
    return ids, grad[ids]


def gather(
    gradients: Iterable[RowGradient], everyones: Callable[[Array], Array] | None = None
) -> None:
    """Move the pending parts of all workers, or of this one, to `shared`."""
    by_table = defaultdict(list)
    for gradient in gradients:
        by_table[gradient.embedding.table].append(gradient)
    for members in by_table.values():
        like, width = members[0]._like, members[0].embedding.width
        keys, rows = [like.new_empty(0).long()], [like.new_empty(0, width)]
        for embedding in (member.embedding for member in members):
            for part in embedding.pending:
                keys.append(part.bags.ids + (embedding.place << MEMBER_SHIFT))
                rows.append(_by_id(part))
            embedding.pending.clear()
        distinct, sums = _by_key(keys, rows)
        if everyones:  # on the host, whose sums are the same on every worker
            keys, rows = (
                [torch.from_numpy(everyones(a.numpy(force=True)))] for a in (distinct, sums)
            )
            distinct, sums = (own.to(like.device) for own in _by_key(keys, rows))
        counts = [len(distinct)]
        if len(members) > 1:
            counts = torch.bincount(distinct >> MEMBER_SHIFT, minlength=len(members)).tolist()
            distinct = distinct & (2**MEMBER_SHIFT - 1)
        for member, ids, own in zip(
            members, distinct.split_with_sizes(counts), sums.split_with_sizes(counts), strict=True
        ):
            if ids.numel():
                member.add(ids, own)


def _by_id(part: Gradient) -> torch.Tensor:
    bags, rows = part.bags, part.grads[:, 0]
    if bags.offsets is not None:
        rows = rows.repeat_interleave(bags.offsets.diff(), dim=0)
    elif len(bags.ids) != len(rows):
        rows = rows.repeat_interleave(len(bags.ids) // len(rows), dim=0)
    rows = rows if bags.weights is None else rows * bags.weights[:, None]
    return rows if part.weight in (None, 1) else rows * part.weight


def _by_key(
    keys: list[torch.Tensor], rows: list[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    distinct, inverse = torch.cat(keys).unique(return_inverse=True)
    sums = rows[0].new_zeros(len(distinct), rows[0].shape[1])
    return distinct, sums.index_add_(0, inverse, torch.cat(rows))
