"""An embedding's parameter, whose rows are elsewhere. Whatever touches it is seen here.

A lookup goes to the table. Any other use first brings all rows into the parameter, which is then
an ordinary one until the step ends.
"""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from psbench.errors import InputError
from psbench.torch.dense import is_rescaled, require_alike
from psbench.torch.graph import Bags, Embedding, Gradient
from psbench.torch.inputs import tensors_in
from psbench.torch.lookups import Lookups

# What says nothing of the values.
_HARMLESS = {
    *("shape", "dtype", "device", "layout", "ndim", "names", "itemsize", "nbytes", "grad_fn"),
    *("size", "dim", "numel", "nelement", "element_size", "stride", "get_device", "__len__"),
    *("requires_grad", "requires_grad_", "retains_grad", "_version", "_base", "_backward_hooks"),
    *("_post_accumulate_grad_hooks", "grad_dtype", "output_nr"),
}
_GRAD: Any = torch.Tensor.grad  # the real one, which `Watched` hides
_watchers: dict[int, "Watcher"] = {}  # by the parameter's id


class Watched(torch.nn.Parameter):
    """The class that a parameter has while it is watched."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(_dispatch)(func, args, kwargs or {})
        return _dispatch(func, args, kwargs or {})

    @property
    def grad(self) -> torch.Tensor | None:
        return _watchers[id(self)].gradient()

    @grad.setter
    def grad(self, grad: torch.Tensor | None) -> None:
        _watchers[id(self)].set_gradient(grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = torch.nn.Parameter(self.data.clone(), self.requires_grad)
        return memo.setdefault(id(self), copy)


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func is functional.embedding or func is functional.embedding_bag:
        watcher = _watchers.get(id(args[1]))
        if watcher and watcher.can_look_up(kwargs):
            return watcher.looked_up(args[0], func is functional.embedding_bag, kwargs)
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = func.__self__.__name__
    if name not in _HARMLESS and not name.startswith("is_"):
        for tensor in tensors_in([args, kwargs]):
            if watcher := _watchers.get(id(tensor)):
                watcher.before(func)
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


class Watcher:
    def __init__(self, embedding: Embedding, lookups: Lookups, sparse: bool) -> None:
        """`sparse` says whether the model expects a sparse gradient."""
        self.embedding, self._lookups, self._sparse = embedding, lookups, sparse
        self._parameter, self._rows = embedding.parameter, embedding.parameter.data
        self._checksum = 0  # of the rows, when they were brought up to date
        self._keys: Any = None  # of an EmbeddingBag's gradient, once someone has asked for it
        self._grad: torch.Tensor | None = None
        self._shown: torch.Tensor | None = None  # the gradient when it was first asked for
        self._stepped = False  # whether the gradient has been through a step
        self._stepped_gradients = 0  # and how many of the pending ones have
        self._hook = self._parameter.register_post_accumulate_grad_hook(self._accumulated)
        _watchers[id(self._parameter)], self._parameter.__class__ = self, Watched

    def remove(self) -> None:
        """The parameter keeps its gradient."""
        if self.embedding.rows is not None:
            self.gradient()
        self._hook.remove()
        self._parameter.__class__ = torch.nn.Parameter
        del _watchers[id(self._parameter)]

    def can_look_up(self, options: Mapping[str, Any]) -> bool:
        if options["max_norm"] is not None or options["scale_grad_by_freq"]:
            raise InputError(
                f"max_norm and scale_grad_by_freq cannot apply to {self.embedding.name}."
            )
        return not self.embedding.whole

    def looked_up(self, ids: torch.Tensor, bagged: bool, options: dict[str, Any]) -> torch.Tensor:
        if ids.is_floating_point():
            raise TypeError(f"the indices of {self.embedding.name} must be whole numbers")
        flat, padding = ids.reshape(-1).long(), options["padding_idx"]
        rows = self._lookups.pooled(self.embedding, Bags(flat), flat.shape if bagged else ids.shape)
        padded = None if padding is None else ids == padding % len(self._rows)
        if not bagged:
            return rows if padded is None else torch.where(padded[..., None], rows.detach(), rows)
        places = torch.arange(len(flat), dtype=ids.dtype, device=ids.device).view(ids.shape)
        if padded is not None:
            rows, places = functional.pad(rows, (0, 0, 0, 1)), places.masked_fill(padded, len(flat))
        plain: dict[str, Any] = {
            "sparse": False,
            "padding_idx": None if padded is None else len(flat),
        }
        return functional.embedding_bag(places, rows, **options | plain)

    def before(self, func: Any) -> None:
        """Something is about to read or write the parameter's values."""
        embedding = self.embedding
        if func is torch.autograd.grad:
            raise InputError(f"torch.autograd.grad cannot reach {embedding.name}: use backward().")
        if embedding.rows is not None and not embedding.whole:
            if 0 in self._rows.stride():  # until now it has had a shape, but no memory
                with torch._C.DisableTorchFunctionSubclass():
                    self._parameter.data = self._rows = self._rows.new_empty(self._rows.shape)
            self._lookups.fill(embedding, self._rows)
            embedding.whole, self._checksum = True, checksum(self._rows)

    def edited(self) -> torch.Tensor | None:
        """The rows, if they were changed by hand since they were brought up to date."""
        if not self.embedding.whole:
            return None
        require_alike(self.embedding.name, rows := self._parameter.data, self._rows)
        self._rows, before, self._checksum = rows, self._checksum, checksum(rows)
        return rows if self._checksum != before else None

    def gradient(self) -> torch.Tensor | None:
        """As PyTorch would show it. Until someone asks, it is kept as it came, which is faster."""
        embedding, grad = self.embedding, self._own_grad()
        if len(embedding.pending) > self._stepped_gradients:
            self._accumulated(self._rows)
        if embedding.pending and embedding.rows is None:
            grad = self._summed_by_key()
        elif embedding.pending:
            ids = torch.cat([own.bags.ids for own in embedding.pending])[None]
            grads = torch.cat([own.grads[:, 0] for own in embedding.pending])
            new = torch.sparse_coo_tensor(ids, grads, self._rows.shape, check_invariants=False)
            grad = new if grad is None else grad + new
        if grad is not None and not (self._sparse or self._stepped):
            grad = grad.to_dense()  # but after a step it is mostly read only to be dropped
        shown = self._shown
        self.set_gradient(grad)
        if grad is not None and not self._stepped:
            self._shown = grad.clone() if shown is None else shown
        return grad

    def set_gradient(self, grad: torch.Tensor | None) -> None:
        self.embedding.pending.clear()
        self._stepped_gradients = 0
        self._shown = None if grad is None else self._shown
        if self.embedding.rows is None:
            self._grad = grad
        else:
            with torch._C.DisableTorchFunctionSubclass():
                _GRAD.__set__(self._parameter, grad)

    def for_step(self, on_change: Callable[[str], None]) -> list[Gradient]:
        """All of the gradient. It stays until it is zeroed, but an EmbeddingBag's goes."""
        embedding, grad, shown = self.embedding, self._own_grad(), self._shown
        gradients = list(embedding.pending)
        if grad is not None:
            if shown is not None and not is_rescaled(shown, grad):
                on_change(embedding.name)
            if embedding.rows is None:
                ids, rows = self._keys, grad
            elif grad.is_sparse:
                ids, rows = grad._indices()[0], grad._values()
            else:
                ids = (grad != 0).any(dim=1).nonzero().ravel()
                rows = grad[ids]
            gradients.append(Gradient(Bags(ids), rows.contiguous()[:, None]))
        self._stepped, self._shown, self._stepped_gradients = True, None, len(embedding.pending)
        if embedding.rows is None:
            self.set_gradient(None)
        return gradients

    def _own_grad(self) -> torch.Tensor | None:
        if self.embedding.rows is None:
            return self._grad
        with torch._C.DisableTorchFunctionSubclass():
            return _GRAD.__get__(self._parameter)

    def _accumulated(self, _: torch.Tensor) -> None:
        self._stepped, self._shown = False, None

    def _summed_by_key(self) -> torch.Tensor:
        """An EmbeddingBag's gradient: a row for each of `_keys`."""
        parts = list(self.embedding.pending)
        if self._grad is not None:
            parts.append(Gradient(Bags(self._keys), self._grad[:, None]))
        self._keys, inverse = torch.cat([own.bags.ids for own in parts]).unique(return_inverse=True)
        sums = self._rows.new_zeros((len(self._keys), self.embedding.width))
        for (bags, grads, *_), places in zip(
            parts, inverse.split([len(own.bags.ids) for own in parts]), strict=True
        ):
            sizes = (
                len(places) // max(len(grads), 1) if bags.offsets is None else bags.offsets.diff()
            )
            rows = grads[:, 0].repeat_interleave(sizes, dim=0)
            sums.index_add_(
                0, places, rows if bags.weights is None else rows * bags.weights[:, None]
            )
        return sums


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(np.ascontiguousarray(tensor.numpy(force=True)).data)
