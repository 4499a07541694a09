"""Nested dicts, lists, numbers and arrays as bytes: safetensors, with the nesting as JSON."""

import json
import sys
from collections import Counter
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
import safetensors.numpy

from psbench.errors import InputError
from psbench_kernels import Array


def encoded(tree: Any) -> bytes:
    arrays: dict[str, Array] = {}

    def nesting(node: Any, path: str) -> Any:
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, Mapping):
            pairs = [[nesting(k, path), nesting(v, f"{path}/{k}")] for k, v in node.items()]
            return {"counter" if isinstance(node, Counter) else "dict": pairs}
        if isinstance(node, list | tuple):
            items = [nesting(item, path) for item in node]
            return {"list" if isinstance(node, list) else "tuple": items}
        is_tensor = "torch" in sys.modules and sys.modules["torch"].is_tensor(node)
        if not hasattr(node, "__array__"):
            raise InputError(
                f"cannot store {path}, a {type(node).__name__}. State may hold dicts, lists, "
                "tuples, text, numbers, arrays and tensors."
            )
        name = str(len(arrays))
        if not is_tensor:
            arrays[name] = np.asarray(node, order="C")
            return {"array": name}
        is_bfloat16 = str(node.dtype) == "torch.bfloat16"  # NumPy has none
        arrays[name] = np.asarray(
            (node.float() if is_bfloat16 else node).numpy(force=True), order="C"
        )
        return {"bfloat16" if is_bfloat16 else "tensor": name}

    text = json.dumps(nesting(tree, "state"))
    return safetensors.numpy.save(arrays | {"nesting": np.frombuffer(text.encode(), np.uint8)})


def decoded(content: bytes) -> Any:
    arrays = safetensors.numpy.load(content)

    def built(node: Any) -> Any:
        match node:
            case {"dict": pairs}:
                return {built(key): built(value) for key, value in pairs}
            case {"counter": pairs}:
                return Counter(built({"dict": pairs}))
            case {"bfloat16": name}:
                return built({"tensor": name}).bfloat16()
            case {"list": items}:
                return list(map(built, items))
            case {"tuple": items}:
                return tuple(map(built, items))
            case {"array": name}:
                return arrays[name]
            case {"tensor": name}:
                return import_module("torch").from_numpy(arrays[name])
        return node

    return built(json.loads(arrays["nesting"].tobytes()))
