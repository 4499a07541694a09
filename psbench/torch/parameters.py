"""A module's trained parameters: dense ones that share a table's memory, and sparse tables."""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from psbench.errors import InputError
from psbench.library.tables import Bundle, Tensor
from psbench.torch.embeddings import EmbeddingBag, MirroredTable, Table, UnboundedTable
from psbench_kernels import Array

Parameters = dict[str, torch.nn.Parameter]


def split(
    model: torch.nn.Module, trained: Collection[torch.Tensor]
) -> tuple[Parameters, dict[str, Table]]:
    """By name, with the tables hooked in. A tied parameter has its first name."""
    owners: dict[torch.Tensor, list[torch.nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, []).append(module)
    dense, tables = {}, dict[str, Table]()
    for name, parameter in model.named_parameters():
        first = owners[parameter][0]
        if isinstance(parameter, torch.nn.UninitializedParameter):
            raise InputError(f"{name} is lazy: run the model once first.")
        if parameter.device.type != "cpu":
            raise InputError(f"{name} is on {parameter.device}: psbench.torch trains on the CPU.")
        if parameter not in trained:
            if isinstance(first, EmbeddingBag):
                raise InputError(
                    f"{name} is frozen, or in no optimizer. Give it to one; lr may be 0."
                )
            continue
        tensor(name, parameter)
        if isinstance(first, EmbeddingBag):
            tables[name] = UnboundedTable(name, parameter, first.width, first.init_scale)
        elif all(map(_is_sparse_embedding, owners[parameter])):
            tables[name] = MirroredTable(name, parameter, parameter.shape[1], 0.0)
        else:
            dense[name] = parameter
        for module in owners[parameter] if name in tables else ():
            tables[name].hook(module)
    return dense, tables


def tensor(name: str, parameter: torch.Tensor, kind: int | None = None) -> Tensor:
    return Tensor(name, tuple(parameter.shape), str(parameter.dtype).removeprefix("torch."), kind)


class Bound:
    """The parameters of one bundle, and the buffer in which their gradients travel."""

    def __init__(
        self, bundle: Bundle, parameters: Mapping[str, torch.nn.Parameter], flags: bool = True
    ) -> None:
        self.name, self._bundle, self._flags = bundle.name, bundle, flags
        self.parameters = [parameters[tensor.name] for tensor in bundle.tensors]
        self._weights: Array | None = None
        self._addresses: list[int] = []
        self._grads = bundle.zeros()
        self._views = list(map(torch.from_numpy, bundle.views(self._grads).values()))

    def point_at(self, weights: Array) -> None:
        if weights is not self._weights:
            self._weights, views = weights, self._bundle.views(weights).values()
            for parameter, view in zip(self.parameters, views, strict=True):
                parameter.data = torch.from_numpy(view)
            self._addresses = [parameter.data_ptr() for parameter in self.parameters]

    def detach(self) -> None:
        self._weights = None
        for parameter in self.parameters:
            parameter.data = parameter.data.clone()

    def packed_grads(self) -> Array:
        for place, (parameter, view) in enumerate(zip(self.parameters, self._views, strict=True)):
            if parameter.data_ptr() != self._addresses[place]:
                raise InputError(
                    f"{self._bundle.tensors[place].name} was replaced, and would no longer be "
                    "trained. Convert or move the model before wrapping its optimizer."
                )
            self._grads[place] = (grad := parameter.grad) is not None and self._flags
            if grad is None:
                view.zero_()
            else:
                view.copy_(grad.detach().to_dense())
        return self._grads


def _is_sparse_embedding(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse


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
