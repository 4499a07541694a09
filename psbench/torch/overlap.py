"""Sending each bundle of gradients as soon as the backward pass has finished it."""

from collections.abc import Callable, Sequence

import torch

from psbench.errors import InputError
from psbench.torch.parameters import Bound
from psbench_kernels import Array


class Overlap:
    def __init__(
        self, bounds: Sequence[Bound], passes: int, send: Callable[[str, Array], bool]
    ) -> None:
        """`send` says whether it took the gradient."""
        self._bounds, self._passes, self._send = bounds, passes, send
        self._counts: dict[torch.Tensor, int] = {}
        self._as_sent: list[tuple[torch.Tensor, torch.Tensor | None, int]] = []
        self.sent: dict[str, Array] = {}
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(self._arrived)
            for bound in bounds
            for parameter in bound.parameters
        ]

    def end_step(self) -> dict[str, Array]:
        """What has been sent."""
        sent, as_sent = self.sent, self._as_sent
        self.sent, self._counts, self._as_sent = {}, {}, []
        for parameter, grad, version in as_sent:
            if grad is None or parameter.grad is not grad or grad._version != version:
                raise InputError(
                    "a gradient changed after it had been sent. To clip, use clip_norm; to "
                    "accumulate, backward_passes_per_step; for anything else, overlap=False."
                )
        return sent

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _arrived(self, parameter: torch.Tensor) -> None:
        self._counts[parameter] = self._counts.get(parameter, 0) + 1
        for bound in self._bounds[len(self.sent) :]:  # in order, as on every other worker
            if any(self._counts.get(p, 0) < self._passes for p in reversed(bound.parameters)):
                return
            if not self._send(bound.name, grads := bound.packed_grads()):
                return
            self.sent[bound.name] = grads
            self._as_sent += [(p, p.grad, getattr(p.grad, "_version", 0)) for p in bound.parameters]
