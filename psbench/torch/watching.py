"""An embedding's parameter, whose rows are elsewhere. Whatever touches it is seen here.

A lookup goes to the table. Any other use first brings all rows into the parameter, which is then
an ordinary one until the step ends.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from psbench.errors import InputError
from psbench.torch.dense import require_alike
from psbench.torch.graph import Bags, Gradient
from psbench.torch.inputs import tensors_in
from psbench.torch.lookups import Lookups
from psbench.torch.row_gradients import HARMLESS, RowGradient, ids_and_rows, name_of
from psbench.torch.states import checksum
from psbench.torch.whole_batch import has_hooks, on_accumulated

GRAD: Any = torch.Tensor.grad  # the real one, which `Watched` hides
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
        return _watchers[id(self)].shown()

    @grad.setter
    def grad(self, grad: torch.Tensor | None) -> None:
        _watchers[id(self)].gradient.set(grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = torch.nn.Parameter(self.data.clone(), self.requires_grad)
        return memo.setdefault(id(self), copy)


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func is functional.embedding or func is functional.embedding_bag:
        watcher = _watchers.get(id(args[1]))
        if watcher and watcher.can_look_up(kwargs):
            return watcher.looked_up(args[0], func is functional.embedding_bag, kwargs)
    if (name := name_of(func)) not in HARMLESS and not name.startswith("is_"):
        for tensor in tensors_in([args, kwargs]):
            if watcher := _watchers.get(id(tensor)):
                watcher.before(func)
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


class Watcher:
    def __init__(
        self, gradient: RowGradient, lookups: Lookups, is_shown: Callable[[], bool]
    ) -> None:
        """`is_shown` is asked whenever `.grad` is read."""
        self.gradient, self._lookups, self._is_shown = gradient, lookups, is_shown
        self.embedding = embedding = gradient.embedding
        self._parameter, self._rows = embedding.parameter, embedding.parameter.data
        self._checksum = 0  # of the rows, when they were brought up to date
        if embedding.rows is not None:
            gradient.set(self._parameter.grad)
        self._parameter.grad = None
        self._hook = on_accumulated(self._parameter, self._take_gradient)
        _watchers[id(self._parameter)], self._parameter.__class__ = self, Watched

    def remove(self) -> None:
        """The parameter keeps what all workers have of its gradient."""
        self._hook.remove()
        self._parameter.__class__ = torch.nn.Parameter
        del _watchers[id(self._parameter)]
        if self.embedding.rows is not None and (grad := self.gradient.shared) is not None:
            self._parameter.grad = grad if self.gradient.sparse else grad.to_dense()

    def shown(self) -> torch.Tensor | None:
        if self.embedding.whole:  # a user's hook may come before ours
            self._take_gradient()
        return self.gradient.get() if self._is_shown() else None

    def can_look_up(self, options: Mapping[str, Any]) -> bool:
        if options["max_norm"] is not None or options["scale_grad_by_freq"]:
            raise InputError(
                f"max_norm and scale_grad_by_freq cannot apply to {self.embedding.name}."
            )
        with torch._C.DisableTorchFunctionSubclass():
            if not has_hooks(self._parameter):  # they need the gradient as PyTorch makes it
                return not self.embedding.whole
        return False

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

    def _take_gradient(self, *_: torch.Tensor) -> None:
        """That of any other use than a lookup."""
        with torch._C.DisableTorchFunctionSubclass():
            if (grad := GRAD.__get__(self._parameter)) is None:
                return
            GRAD.__set__(self._parameter, None)
        self._lookups.on_backward()
        ids, rows = ids_and_rows(grad.detach())
        self.embedding.pending.append(Gradient(Bags(ids), rows.contiguous()[:, None]))
