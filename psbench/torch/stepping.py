"""The user's optimizers as one: their step, their hooks and their state dict."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from psbench.errors import InputError
from psbench.torch.elsewhere import refuse
from psbench.torch.link import Link
from psbench.torch.rules import start_sums, step_hooks

Optimizers = Sequence[torch.optim.Optimizer]


def step_all(link: Link, optimizers: Optimizers, hooked: bool = False) -> None:
    """They see no gradient of rows. Unless `hooked`, they run no step hooks."""
    aside = [(own, own.copy()) for o in optimizers for own in step_hooks(o) if own and not hooked]
    for own, _ in aside:
        own.clear()
    link.shows_rows = False
    try:
        for optimizer in optimizers:
            start_sums(optimizer)
            optimizer.step()
    finally:
        link.shows_rows = True
        for own, hooks in aside:
            own.update(hooks)


def run_hooks(optimizers: Optimizers, after: bool) -> bool:
    """Around a whole step, so that they see the rows too. Returns whether there are any."""
    hooks = [(o, hook) for o in optimizers for hook in step_hooks(o)[after].values()]
    hooks = [pair for pair in hooks if pair[1] is not refuse]
    for optimizer, hook in hooks:
        hook(optimizer, (optimizer,), {})
    return bool(hooks)


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it may call a closure again, at other weights."""
    kind = type(optimizer)
    return kind is torch.optim.LBFGS or not kind.__module__.startswith("torch.optim")


def zero_grads(optimizers: Optimizers, set_to_none: bool) -> None:
    for optimizer in optimizers:
        if not set_to_none:
            optimizer.zero_grad(False)
        elif type(optimizer).zero_grad is not torch.optim.Optimizer.zero_grad:
            optimizer.zero_grad()
        else:  # without reading each gradient first, which is slow for rows
            for parameter in _parameters(optimizer.param_groups):
                parameter.grad = None


@torch.no_grad()
def clip(parameters: Iterable[torch.Tensor], limit: float) -> None:
    """As `clip_grad_norm_`, which takes no sparse gradient."""
    if grads := [grad for own in parameters if (grad := own.grad) is not None]:
        values = (
            g.coalesce().values() if type(g) is torch.Tensor and g.is_sparse else g for g in grads
        )
        norm = torch.stack([torch.linalg.vector_norm(own).double() for own in values]).norm()
        factor = (limit / (norm + 1e-6)).clamp(max=1)
        for grad in grads:
            grad.mul_(factor)


def joint_state_dict(
    optimizers: Optimizers, fresh: Collection[Mapping[str, Any]]
) -> dict[str, Any]:
    """A copy, which later steps leave alone. `fresh` states are copies already."""
    memo = {id(own): own for state in fresh for own in state.values()}
    whole, *others = copy.deepcopy([own.state_dict() for own in optimizers], memo)
    for own in others:
        first = len(_parameters(whole["param_groups"]))
        whole["state"] |= {first + number: state for number, state in own["state"].items()}
        for group in own["param_groups"]:
            whole["param_groups"].append(group | {"params": [first + n for n in group["params"]]})
    return whole


def load_joint_state_dict(optimizers: Optimizers, whole: dict[str, Any]) -> None:
    saved = list(whole["param_groups"])
    sizes = [len(group["params"]) for own in optimizers for group in own.param_groups]
    if [len(group["params"]) for group in saved] != sizes:
        raise InputError("the state dict has other parameter groups than this optimizer.")
    for optimizer in optimizers:
        groups = [saved.pop(0) for _ in optimizer.param_groups]
        others = set(_parameters(whole["param_groups"])).difference(_parameters(groups))
        state = {key: part for key, part in whole["state"].items() if key not in others}
        optimizer.load_state_dict(whole | {"state": copy.deepcopy(state), "param_groups": groups})


def _parameters(groups: Iterable[Mapping[str, Any]]) -> list[Any]:
    return [own for group in groups for own in group["params"]]


class JointState(MutableMapping[torch.Tensor, Any]):
    """The state of several optimizers, as that of one."""

    def __init__(self, optimizers: Optimizers) -> None:
        self._states = {p: o.state for o in optimizers for g in o.param_groups for p in g["params"]}

    def __getitem__(self, parameter: torch.Tensor) -> Any:
        return self._states[parameter][parameter]

    def __setitem__(self, parameter: torch.Tensor, state: Any) -> None:
        self._states[parameter][parameter] = state

    def __delitem__(self, parameter: torch.Tensor) -> None:
        del self._states[parameter][parameter]

    def __contains__(self, parameter: Any) -> bool:
        return parameter in self._states.get(parameter, ())

    def __iter__(self) -> Iterator[torch.Tensor]:
        return filter(self.__contains__, self._states)

    def __len__(self) -> int:
        return sum(1 for _ in self)
