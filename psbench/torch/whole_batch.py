"""What must see all workers' batches in the middle of a pass: BatchNorm, and gradient hooks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from psbench.torch.meetings import Meetings, Want

# Sums a tensor over the workers or takes its mean, and says what weight this worker has.
Sum = Callable[[torch.Tensor, Want, bool], tuple[torch.Tensor, float]]


def sum_for(meetings: Meetings, subject: int, samples: Callable[[], int]) -> Sum:
    def total(own: torch.Tensor, want: Want, mean: bool) -> tuple[torch.Tensor, float]:
        values = own.detach().to_dense().to("cpu", torch.float64, copy=True).contiguous()
        weight = meetings.sum(want, subject, samples(), values.numpy().reshape(-1), mean)
        return values.to(own.device, own.dtype), weight

    return total


def batch_norms(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {name: own for name, own in model.named_modules() if isinstance(own, _BatchNorm)}


class WholeBatchForward:
    """Stands in for a BatchNorm's `forward`. A copy of the module gets the plain one."""

    def __init__(self, module: torch.nn.Module, total: Sum) -> None:
        self._module, self._total, self._earlier = module, total, vars(module).get("forward")
        self._forward = module.forward
        vars(module)["forward"] = self

    def remove(self) -> None:
        if vars(self._module).get("forward") is self:
            del vars(self._module)["forward"]
            vars(self._module).update({"forward": self._earlier} if self._earlier else {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._module.training:
            return self._forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._together)(*args, **kwargs)
        return self._together(*args, **kwargs)

    def _together(self, *args: Any, **kwargs: Any) -> Any:
        with _WholeBatch(self._total):
            return self._forward(*args, **kwargs)

    def __reduce__(self) -> Any:
        return partial, (type(self._module).forward, self._module)


class _WholeBatch(TorchFunctionMode):
    def __init__(self, total: Sum) -> None:
        self._total = total

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm and kwargs["training"]:
            return _batch_norm(self._total, *args, **kwargs)
        return func(*args, **kwargs or {})


def _batch_norm(
    total: Sum,
    x: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    *,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> torch.Tensor:
    exact, axes = x.to(torch.promote_types(x.dtype, torch.float32)), [0, *range(2, x.ndim)]
    own = x.numel() // x.shape[1]
    mean = exact.sum(axes, keepdim=True) / max(own, 1)
    deviations = (exact - mean).square().sum(axes).double()
    mean = mean.ravel().double()
    sums = torch.stack([torch.full_like(mean, own), own * mean, own * mean**2 + deviations])
    want = Want.SUM if torch.is_grad_enabled() else Want.SUM_WITHOUT_GRAD
    count, first, second = _Summed.apply(sums, total, want)  # type: ignore[no-untyped-call]
    if (rows := int(count.detach()[0])) == 1:
        raise ValueError("BatchNorm needs more than one value a channel in all workers' batches")
    mean = first / max(rows, 1)
    variance = (second / max(rows, 1) - mean**2).clamp(min=0)
    if rows and running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach().to(running_mean), momentum)
        running_var.lerp_(variance.detach().to(running_var) * rows / (rows - 1), momentum)
    shape, scale = (-1, *[1] * (x.ndim - 2)), (variance + eps).rsqrt().to(exact)
    scale = scale if weight is None else scale * weight
    y = (exact - mean.to(exact).view(shape)) * scale.view(shape)
    return (y if bias is None else y + bias.view(shape)).to(x.dtype)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: torch.Tensor, total: Sum, want: Want) -> torch.Tensor:
        context.total = total
        return total(own, want, False)[0]

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        # The loss is the workers' mean, and this worker's gradient will get its weight later.
        mean, weight = context.total(grads[0], Want.SUM, True)
        return mean / weight if weight else torch.zeros_like(mean), None, None


class _Ours(partial[Any]):
    """Tells psbench's hooks from the user's."""

    __torch_unserializable__ = True


def on_accumulated(parameter: torch.Tensor, hook: Callable[..., None], *first: Any) -> Any:
    """A frozen parameter gets it too, for when it is thawed."""
    trained = parameter.requires_grad
    handle = parameter.requires_grad_().register_post_accumulate_grad_hook(_Ours(hook, *first))
    parameter.requires_grad_(trained)
    return handle


def has_hooks(parameter: Any) -> bool:
    for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
        for hook in hooks.values() if hooks else ():
            if type(hook) is not _Ours:
                return True
    return False


def mean_for_hooks(parameter: Any, total: Sum) -> Any:
    """Any hooks that the user gives this parameter, now or later, get the workers' mean."""

    def first(grad: torch.Tensor | None) -> torch.Tensor | None:
        if grad is None or not has_hooks(parameter):
            return None
        mean = total(grad, Want.SUM, True)[0]
        return mean.to_sparse(1) if grad.is_sparse else mean

    handle, hooks = parameter.register_hook(_Ours(first)), parameter._backward_hooks
    for number in [number for number in hooks if number != handle.id]:
        hooks[number] = hooks.pop(number)  # PyTorch calls them in the order of insertion
    return handle
