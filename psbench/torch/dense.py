"""Dense parameters, which share a table's memory, and their gradients on the way out."""

import math
from collections.abc import Callable, Mapping, Sequence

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


def is_rescaled(before: torch.Tensor, after: torch.Tensor) -> bool:
    """Whether a gradient was only multiplied by 0 or a power of two, as a GradScaler does.

    That gives the same on each worker's gradient as on their mean. Clipping does not.
    """
    before, after = before.to_dense().ravel(), after.to_dense().ravel()
    if not (before.any() and before.isfinite().all()):
        return not after.any() or not before.isfinite().all()
    largest = before.abs().argmax()
    factor = float(after[largest] / before[largest])
    tiny = torch.finfo(before.dtype).tiny
    return abs(math.frexp(factor)[0]) in (0, 0.5) and torch.allclose(
        before * factor, after, 0, tiny
    )


class Bound:
    """The parameters of one bundle, and the buffer in which their gradients travel."""

    def __init__(
        self, bundle: Bundle, parameters: Mapping[str, torch.nn.Parameter], backend: Backend
    ) -> None:
        self.name, self._bundle, self._backend = bundle.name, bundle, backend
        self.names = [tensor.name for tensor in bundle.tensors]
        self.parameters = [parameters[name] for name in self.names]
        self._weights: Array | None = None
        self._views: list[torch.Tensor] = []
        self._pulled: list[torch.Tensor] = []  # a copy of the weights, to notice edits by
        self.grads = backend.xp.zeros(bundle.width, bundle.tensors[0].dtype)
        self._flat_grads, self._grad_views = as_tensor(backend, self.grads), self._of(self.grads)
        self.passes = [0] * len(self.names)  # backward passes since the last step, by parameter

    def point_at(self, weights: Array, watch: bool) -> None:
        """If the table is only a copy of the real one, it must `watch` for edits."""
        if weights is not self._weights:
            self._weights, self._views = weights, self._of(weights)
            for parameter, view in zip(self.parameters, self._views, strict=True):
                parameter.data = view
        self.remember(watch)

    def remember(self, watch: bool) -> None:
        if watch and not self._pulled:
            self._pulled = [view.clone() for view in self._views]
        elif watch:
            torch._foreach_copy_(self._pulled, self._views)

    def detach(self) -> None:
        if self._weights is not None:
            for parameter in self.parameters:
                parameter.data = parameter.data.clone()
        self._weights, self._views, self._pulled = None, [], []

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

    def take(self, place: int) -> None:
        """Copy a gradient that a backward pass has just finished."""
        grad = self.parameters[place].grad
        assert grad is not None
        self._grad_views[place].copy_(grad.detach().to_dense())
        self.passes[place] += 1

    def flagged(self, used: Sequence[bool]) -> Array:
        if self._bundle.flags and all(used):  # a copy from the host would wait for a GPU
            self._flat_grads[: len(used)].fill_(1)
        elif self._bundle.flags:
            self._flat_grads[: len(used)] = torch.tensor(used)
        return self.grads

    def catch_up(self, on_change: Callable[[str], None]) -> tuple[list[bool], bool]:
        """Copy what is new since `take`. Returns which have a gradient, and whether any was new."""
        grads = [None if p.grad is None else p.grad.detach().to_dense() for p in self.parameters]
        taken = {i: grad for i, grad in enumerate(grads) if grad is not None and self.passes[i]}
        kept = self._all_same([self._grad_views[place] for place in taken], list(taken.values()))
        changed = False
        for place, (view, grad) in enumerate(zip(self._grad_views, grads, strict=True)):
            if grad is None:
                view.zero_()
            elif place in taken and (kept or same_bits(view, grad)):
                continue
            else:
                if place in taken and not is_rescaled(view, grad):
                    on_change(self.names[place])
                view.copy_(grad)
            changed = True
        self.passes = [0] * len(self.names)
        return [grad is not None for grad in grads], changed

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
