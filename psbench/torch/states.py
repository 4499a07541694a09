"""What a model and its optimizers hold, as psbench's state, which names tensors."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from psbench.errors import InputError
from psbench.runtime.state import State
from psbench.torch.rules import restored, stored, to_numpy

_BORN = ""  # among the untrained tensors: their shapes in the freshly built model
_EXTRA = "_extra_state"
_PLAIN = Real, str, torch.Tensor, np.ndarray, type(None)


class Untrained:
    """Buffers, modules' extra state, and parameters that no optimizer updates."""

    def __init__(self, model: torch.nn.Module, trained: Callable[[], Collection[str]]) -> None:
        self._model, self._trained = model, trained
        self._born = {name: list(own.shape) for name, own in model.named_buffers()}
        self._first = {name: checksum(own) for name, own in self._unsaved().items()}

    def changed(self) -> dict[str, torch.Tensor]:
        """Those buffers that a state dict leaves out, and that are no longer as they were built."""
        return {n: own for n, own in self._unsaved().items() if checksum(own) != self._first.get(n)}

    def buffers(self) -> dict[str, Any]:
        state: dict[str, Any] = {name: own.data for name, own in self._model.named_buffers()}
        for name, module in self._model.named_modules():
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                state[f"{name}.{_EXTRA}".lstrip(".")] = module.get_extra_state()
        return state

    def state_dict(self) -> dict[str, Any]:
        frozen = {name: own.data for name, own in self._frozen().items()}
        return frozen | self.buffers() | {_BORN: self._born}

    def require_fit(self, state: Mapping[str, Any]) -> None:
        """A buffer may have changed its shape in training."""
        theirs = {name: list(own.shape) for name, own in state.items() if torch.is_tensor(own)}
        born = state.get(_BORN, {})
        for name, own in {**self._frozen(), **dict(self._model.named_buffers())}.items():
            saved = theirs.get(name)
            if saved != list(own.shape) and born.get(name, saved) != self._born.get(name, ()):
                raise InputError(
                    f"{name} is {'absent' if saved is None else tuple(saved)} in the saved state, "
                    f"but {tuple(own.shape)} here. Use the model that saved it."
                )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, own in self._frozen().items():
            if name in state:
                own.data.copy_(state[name])
        parameters = {name for name, _ in self._model.named_parameters()}
        set_buffers(self._model, {n: own for n, own in state.items() if n and n not in parameters})

    def move_to(self, device: torch.device) -> None:
        for tensor in (*self._frozen().values(), *self._model.buffers()):
            tensor.data = tensor.data.to(device)

    def _unsaved(self) -> dict[str, torch.Tensor]:
        return {
            f"{name}.{leaf}".lstrip("."): own
            for name, module in self._model.named_modules()
            for leaf, own in module.named_buffers(recurse=False)
            if not _is_persistent(module, leaf)
        }

    def _frozen(self) -> dict[str, torch.Tensor]:
        trained = self._trained()
        return {name: own for name, own in self._model.named_parameters() if name not in trained}


def set_buffers(model: torch.nn.Module, state: Mapping[str, Any]) -> None:
    device = next((own.device for own in model.parameters()), None)
    for name, saved in state.items():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        if leaf == _EXTRA:
            module.set_extra_state(saved)
        elif not torch.is_tensor(own := getattr(module, leaf, None)):
            vars(module).pop(leaf, None)
            module.register_buffer(leaf, saved.to(device, copy=True), _is_persistent(module, leaf))
        elif own.shape == saved.shape and not own.is_sparse and own.is_contiguous():
            own.data.copy_(saved)
        else:
            setattr(module, leaf, saved.to(own.device, copy=True))


def _is_persistent(module: torch.nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


class Hyperparameters:
    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def state_dict(self) -> list[dict[str, Any]]:
        """Without what is code, such as a function or a type."""
        return [{k: v for k, v in group.items() if _is_data(v)} for group in self.groups()]

    def load_state_dict(self, state: Sequence[Mapping[str, Any]]) -> None:
        for group, saved in zip(self.groups(), state, strict=False):
            group |= {k: _like(v, group.get(k), group) for k, v in saved.items() if k != "params"}


def _is_data(value: Any) -> bool:
    return all(
        isinstance(leaf, _PLAIN) and not isinstance(leaf, torch.nn.Parameter)
        for leaf in tree_leaves(value)
    )


def _like(saved: Any, own: Any, group: Mapping[str, Any]) -> Any:
    """A copy, with its tensors where they were before, or else with the group's parameters."""
    device = next((t.device for t in (own, *group["params"]) if torch.is_tensor(t)), "cpu")
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), saved)


class Replica:
    """A worker's own weights, and the state that the user's optimizers have for them."""

    def __init__(
        self,
        parameters: Mapping[str, torch.nn.Parameter],
        optimizers: Sequence[torch.optim.Optimizer],
        untrained: Untrained,
    ) -> None:
        self.parameters, self.groups = parameters, Hyperparameters(optimizers)
        self._optimizers, self._untrained, self.updates = optimizers, untrained, 0

    def get(self) -> State:
        weights = {name: to_numpy(own) for name, own in self.parameters.items()}
        optimizer = {
            f"{prefix}{slot}": stored(value)
            for prefix, state, _, _ in self._states()
            for slot, value in state.items()
            if value is not None and _is_data(value)
        }
        for prefix, owner in self._owners():
            beside = {key: own for key, own in owner.state.items() if isinstance(key, str)}
            optimizer |= {f"/{prefix}state.{k}": v for k, v in beside.items() if _is_data(v)}
            for key, value in vars(owner).items():  # another package's may count in attributes
                is_switch = isinstance(value, bool) and key.startswith("_")
                if isinstance(value, Real | torch.Tensor) and not is_switch:
                    optimizer[f"/{prefix}{key}"] = value
        return {"weights": weights, "optimizer": optimizer, "updates": self.updates}

    def put(self, state: Mapping[str, Any]) -> None:
        """Replace whatever `state` has."""
        self.updates = state.get("updates", self.updates)
        for name in self.parameters.keys() & state.get("weights", {}).keys():
            self.parameters[name].data.copy_(torch.from_numpy(state["weights"][name]))
        if (saved := state.get("optimizer")) is None:
            return
        by_prefix: dict[str, dict[str, Any]] = {}
        for key, value in saved.items():
            cut = max(key.rfind("/"), key.rfind(":")) + 1
            by_prefix.setdefault(key[:cut], {})[key[cut:]] = value
        for prefix, own, parameter, group in self._states(prefixes=by_prefix):
            own.clear()
            for slot, value in by_prefix.get(prefix, {}).items():
                own[slot] = restored(value, slot, parameter, group)
        for prefix, owner in self._owners():
            for key, value in by_prefix.get(f"/{prefix}", {}).items():
                holder: Any = owner.state if key.startswith("state.") else vars(owner)
                key = key.removeprefix("state.")
                holder[key] = _like(value, holder.get(key), owner.param_groups[0])

    def snapshot(self) -> State:
        """All that training changes."""
        return self.get() | {
            "groups": self.groups.state_dict(),
            "buffers": self._untrained.buffers(),
        }

    def restore(self, snapshot: State) -> None:
        self.put(snapshot)
        self.groups.load_state_dict(snapshot["groups"])
        self._untrained.load_state_dict(snapshot["buffers"])

    def _owners(self) -> Iterator[tuple[str, torch.optim.Optimizer]]:
        """The optimizers, and those within them, as Lookahead has one."""
        for number, optimizer in enumerate(self._optimizers):
            yield f"{number}:", optimizer
            for name, inner in vars(optimizer).items():
                if isinstance(inner, torch.optim.Optimizer):
                    yield f"{number}:{name}:", inner

    def _states(self, prefixes: Collection[str] = ()) -> Iterator[tuple[str, Any, Any, Any]]:
        """Each parameter's state that exists or is named, after the prefix of its slots' names."""
        names = {own: name for name, own in self.parameters.items()}
        for path, owner in self._owners():
            for group in owner.param_groups:
                for own in filter(names.__contains__, group["params"]):
                    prefix = f"{names[own]}/{path.partition(':')[2]}"
                    if own in owner.state or prefix in prefixes:
                        yield prefix, owner.state[own], own, group


def checksum(tensor: torch.Tensor) -> int:
    own = tensor.detach()
    dense = (
        (own if own.layout == torch.strided else own.to_sparse_coo()._values()).cpu().contiguous()
    )
    return zlib.crc32(dense.reshape(-1).view(torch.uint8).numpy().data)
