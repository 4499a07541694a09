"""A trained model as plain PyTorch, and as a file."""

import base64
import copy
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch.overrides import TorchFunctionMode

from psbench.data.vocabulary import Vocabulary
from psbench.errors import InputError
from psbench.library import encodings
from psbench.runtime.growing import VOCABULARY
from psbench.runtime.trees import decoded, encoded
from psbench.torch.embeddings import EmbeddingBag
from psbench.torch.link import BeforeCall
from psbench.torch.states import set_buffers

_MOST_METADATA_BYTES = 64_000_000  # as text, it must fit in a header of 100 MB
_EXTRAS = "psbench.extras"  # in the file's metadata: what a state dict of dense tensors lacks


class _Detaching(TorchFunctionMode):
    """PyTorch cannot copy a tensor that has a history, such as a kept activation."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def plain_copy(
    model: torch.nn.Module, rows: Mapping[str, tuple[torch.Tensor, torch.Tensor]]
) -> torch.nn.Module:
    """In eval mode. The EmbeddingBags of these names get these keys and weights."""
    tables = {own: own._table for own in model.modules() if isinstance(own, EmbeddingBag)}
    try:
        for bag in tables:
            bag._table = None
        with _Detaching():
            plain = copy.deepcopy(model).eval()
    finally:
        for bag, table in tables.items():
            bag._table = table
    for name, own in plain.named_modules():
        if name in rows and isinstance(own, EmbeddingBag):
            own._take_rows(*rows[name])
    for module in plain.modules():
        forward = vars(module).get("forward")
        if isinstance(forward, partial) and forward.func is type(module).forward:
            del vars(module)["forward"]
        for number, hook in list(module._forward_pre_hooks.items()):
            if isinstance(hook, BeforeCall):
                del module._forward_pre_hooks[number], module._forward_pre_hooks_with_kwargs[number]
    return plain


def write(
    plain: torch.nn.Module,
    path: str | os.PathLike[str],
    changed: Mapping[str, torch.Tensor],
    vocabulary: Vocabulary | None,
) -> None:
    """`changed` are buffers that training has changed, though a state dict may leave them out."""
    state = plain.state_dict()
    tensors = {
        name: own.cpu().contiguous().clone()
        for name, own in state.items()
        if torch.is_tensor(own) and own.layout == torch.strided
    }
    extras = {name: own for name, own in {**changed, **state}.items() if name not in tensors}
    metadata = {_EXTRAS: base64.b64encode(encoded(extras)).decode()} if extras else {}
    if vocabulary and len(content := encoded(vocabulary.state_dict())) > _MOST_METADATA_BYTES:
        tensors[VOCABULARY] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    elif vocabulary:  # where a plain load_state_dict does not meet it
        metadata[VOCABULARY] = base64.b64encode(content).decode()
    safetensors.torch.save_file(tensors, path, metadata or None)


def load_exported(model: torch.nn.Module, path: str | os.PathLike[str]) -> torch.nn.Module:
    """A copy of a freshly built model, with the weights that `export` wrote. It needs no MPI."""
    vocabulary, model = encodings.meeting(encodings.in_export(path)), from_export(model, path)
    if vocabulary:
        encodings.models[model] = vocabulary
    return model


def from_export(model: torch.nn.Module, path: str | os.PathLike[str]) -> torch.nn.Module:
    try:
        state = safetensors.torch.load_file(path)
        with safetensors.safe_open(path, "pt") as file:
            extras = (file.metadata() or {}).get(_EXTRAS)
        state |= decoded(base64.b64decode(extras)) if extras else {}
        state.pop(VOCABULARY, None)
        bags = {}
        for name, bag in model.named_modules():
            if isinstance(bag, EmbeddingBag):
                keys, weight = (state[f"{name}.{part}".lstrip(".")] for part in ("keys", "weight"))
                bags[name] = keys, weight
        model = plain_copy(model, bags)
        # Training may have given a buffer another shape, or its first value.
        buffers = {
            f"{name}.{leaf}".lstrip(".")
            for name, module in model.named_modules()
            for leaf in module._buffers
        }
        set_buffers(model, {name: state[name] for name in buffers & state.keys()})
        unsaved = buffers - model.state_dict().keys()
        model.load_state_dict({name: own for name, own in state.items() if name not in unsaved})
    except (OSError, KeyError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"cannot load {path} into this model: {error}. Give the file that export() wrote, and "
            "a model that is built in the same way."
        ) from error
    return model
