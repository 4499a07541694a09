"""Nested dicts, lists, numbers and arrays as bytes: safetensors, with the nesting as JSON."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from psbench.cluster.group import Group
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
        name = str(len(arrays))
        if "torch" in sys.modules and sys.modules["torch"].is_tensor(node):
            if node.layout != sys.modules["torch"].strided:
                own = node.to_sparse_coo().coalesce()
                parts = nesting((own.indices(), own.values(), list(own.shape)), path)
                return {"sparse": parts, "by_rows": node.is_sparse_csr}
            if str(node.dtype) == "torch.bfloat16":  # NumPy has none
                arrays[name] = np.asarray(node.float().numpy(force=True), order="C")
                return {"bfloat16": name}
            own = nesting(node.numpy(force=True), path)
            return {"tensor": own.get("array", own)}
        if isinstance(node, bytes):
            arrays[name] = np.frombuffer(node, np.uint8)
            return {"bytes": name}
        if not hasattr(node, "__array__") or (array := np.asarray(node, order="C")).dtype.hasobject:
            raise InputError(
                f"cannot store {path}, a {type(node).__name__}. State may hold dicts, lists, "
                "tuples, text, numbers, arrays and tensors."
            )
        if array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1 and array.itemsize <= 8:
            arrays[name] = array
            return {"array": name}
        arrays[name] = np.frombuffer(array.tobytes(), np.uint8)
        kind = array.dtype.name if array.dtype.isbuiltin == 2 else dtype_to_descr(array.dtype)
        return {"raw": name, "type": nesting(kind, path), "shape": array.shape}

    text = json.dumps(nesting(tree, "state"))
    return safetensors.numpy.save(arrays | {"nesting": np.frombuffer(text.encode(), np.uint8)})


def tree_of(ranks: Group, source: int, make: Callable[[], Any]) -> Any:
    """Collective. A copy of what `make` returns on that rank."""
    own = ranks.together(lambda: encoded(make()) if ranks.rank == source else b"")
    return decoded(
        np.asarray(ranks.broadcast_array(np.frombuffer(own, np.uint8), source)).tobytes()
    )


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
            case {"bytes": name}:
                return arrays[name].tobytes()
            case {"raw": name, "type": kind, "shape": shape}:
                if str(kind).startswith(("bfloat", "float", "int", "uint")):
                    import_module("ml_dtypes")  # it tells NumPy of them
                return arrays[name].view(descr_to_dtype(built(kind))).reshape(shape)
            case {"tensor": own}:
                array = built(own) if isinstance(own, dict) else arrays[own]
                return import_module("torch").from_numpy(array)
            case {"sparse": parts, "by_rows": by_rows}:
                coo = import_module("torch").sparse_coo_tensor(*built(parts), check_invariants=True)
                return coo.to_sparse_csr() if by_rows else coo.coalesce()
        return node

    return built(json.loads(arrays["nesting"].tobytes()))
