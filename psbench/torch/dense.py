"""Dense parameters: their gradients on the way out and back, or their weights in a table."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch

from psbench.errors import InputError
from psbench.runtime.bundles import Bundle
from psbench.tables.backend import Backend
from psbench.torch.rules import as_tensor
from psbench_kernels import Array

_AS_INTEGERS = {4: torch.int32, 8: torch.int64}


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Unlike `torch.equal`, it takes NaN to equal itself."""
    kind = _AS_INTEGERS[first.element_size()]
    if first.device.type == "cpu":  # NumPy compares several times faster
        return np.array_equal(first.view(kind).numpy(), second.view(kind).numpy())
    return torch.equal(first.view(kind), second.view(kind))


class Bound:
    """The parameters of one bundle, and the buffer in which their gradients travel."""

    def __init__(
        self, bundle: Bundle, parameters: Mapping[str, torch.nn.Parameter], backend: Backend
    ) -> None:
        self.name, self._bundle, self._backend = bundle.name, bundle, backend
        self.names = [tensor.name for tensor in bundle.tensors]
        self.parameters = [parameters[name] for name in self.names]
        self._table: Array | None = None
        self._views: list[torch.Tensor] = []  # of the table
        self._pulled: list[torch.Tensor] = []  # a copy of the weights, to notice edits by
        self._grads = backend.xp.zeros(bundle.width, bundle.tensors[0].dtype)
        self._flat_grads, self._grad_views = as_tensor(backend, self._grads), self._of(self._grads)
        self.arrived = set[int]()  # the places that have got a gradient in this backward pass

    def used(self) -> list[bool]:
        return [parameter.grad is not None for parameter in self.parameters]

    def packed(self, flagged: bool) -> Array:
        """The gradients, with zeros for those that there are not."""
        views, grads = [], []
        for view, parameter in zip(self._grad_views, self.parameters, strict=True):
            if (grad := parameter.grad) is None:
                view.zero_()
            else:
                views.append(view)
                grads.append(grad.data.to_dense())
        if views:
            torch._foreach_copy_(views, grads)
        flags = self._flat_grads[: min(self._bundle.flags, len(self.names))]
        if not flagged or len(views) == len(self.names):  # a copy from the host would await a GPU
            flags.fill_(flagged)
        elif len(flags):
            flags[:] = torch.tensor(self.used())
        return self._grads

    def take_mean(self, table: Array, counted: bool, sparse: Collection[str]) -> None:
        """Into `.grad`. `counted` says whether this worker's own gradients are part of it."""
        if table is not self._table:
            self._table, self._views = table, self._of(table)
        used = self.used()
        if not (counted and all(used)):
            used = self._backend.to_host(table[: len(used)]).tolist()
        grads, means = [], []
        for name, own, mean, is_used in zip(
            self.names, self.parameters, self._views, used, strict=True
        ):
            if not is_used:
                own.grad = None
            elif name in sparse:
                own.grad = mean.to_sparse(1)
            elif (grad := own.grad) is None or grad.is_sparse:
                own.grad = torch.empty_like(own).copy_(mean)
            else:
                grads.append(grad.data)
                means.append(mean)
        if grads:
            torch._foreach_copy_(grads, means)

    def point_at(self, weights: Array, watch: bool) -> None:
        """If the table is only a copy of the real one, it must `watch` for edits."""
        if weights is not self._table:
            self._table, self._views = weights, self._of(weights)
            for parameter, view in zip(self.parameters, self._views, strict=True):
                parameter.data = view
        self.remember(watch)

    def remember(self, watch: bool) -> None:
        if watch and not self._pulled:
            self._pulled = [view.clone() for view in self._views]
        elif watch:
            torch._foreach_copy_(self._pulled, self._views)

    def detach(self) -> None:
        for parameter, view in zip(self.parameters, self._views, strict=False):
            if parameter.data_ptr() == view.data_ptr():
                parameter.data = view.clone()
        self._table, self._views, self._pulled = None, [], []

    def require_unconverted(self) -> None:
        for name, own, view in zip(self.names, self.parameters, self._grad_views, strict=True):
            require_alike(name, own, view)

    def edits(self) -> dict[str, torch.Tensor]:
        """The weights that were set by hand in a mere copy of the table, which is restored."""
        for name, parameter, view in zip(self.names, self.parameters, self._views, strict=False):
            if parameter.data_ptr() != view.data_ptr():
                require_alike(name, parameter, view)
                parameter.data = view.copy_(parameter.data)
        edited = {}
        if self._pulled and not self._all_same(self._views, self._pulled):
            for name, view, pulled in zip(self.names, self._views, self._pulled, strict=True):
                if not same_bits(view, pulled):
                    edited[name] = view.clone()
                    view.copy_(pulled)
        return edited

    def _all_same(self, firsts: Sequence[torch.Tensor], seconds: Sequence[torch.Tensor]) -> bool:
        """Each answer makes the host wait for a GPU, so there all are compared at once."""
        if self._backend.on_host or len(firsts) < 2:
            return all(map(same_bits, firsts, seconds))
        return same_bits(*(torch.cat([own.ravel() for own in side]) for side in (firsts, seconds)))

    def _of(self, flat: Array) -> list[torch.Tensor]:
        return [as_tensor(self._backend, view) for view in self._bundle.views(flat).values()]


def require_alike(name: str, new: torch.Tensor, old: torch.Tensor) -> None:
    if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
        raise InputError(
            f"{name} was replaced, and would no longer be trained. Convert or move the model "
            "before wrapping its optimizer."
        )
