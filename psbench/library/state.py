"""What workers and servers do together between steps: get, put, save and load the model's state.

State names tensors and not tables, so it fits any strategy and number of ranks.
"""

import json
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from psbench.checkpoint.folder import Manifest, Training, claimed
from psbench.checkpoint.pieces import read_table
from psbench.cluster.group import Group
from psbench.errors import DivergedError, InputError
from psbench.library.tables import Bundle
from psbench.runtime import saving
from psbench.tables.backend import cpu_backend
from psbench.tables.dense import DenseTable
from psbench.tables.optimizers import RULES
from psbench.tables.spec import TableSpec
from psbench.tables.store import Holding, Store
from psbench_kernels import Array
from psbench_kernels.hashing import mix, shard_of

State = dict[str, Any]

VERSION = 1
_PACKED = "psbench state"  # in a checkpoint, the table of bytes that holds all but sparse rows
_WHOLE = (0, 1)


class ModelState:
    """Every method is collective over the members. The first one's arguments count."""

    def __init__(self, members: Group, holding: Holding | None, bundles: Sequence[Bundle]) -> None:
        self._members, self._bundles = members, bundles
        self._holding = holding or Holding(Store([], cpu_backend()))
        self._store = self._holding.store

    def get(self, sparse: Collection[str]) -> State:
        """On the first member: all dense tensors, and the rows of these sparse tables."""
        store, writers = self._store, saving.survey(self._members, self._holding)[1]
        own: State = {"weights": {}, "optimizer": {}, "rows": {}, "updates": int(store.updates[0])}
        for bundle in self._bundles:
            if self._members.rank in writers[bundle.name] and self._table(bundle):
                own["weights"] |= bundle.views(store.dense[bundle.name].weights)
                own["optimizer"] |= self._optimizer_state(bundle)
        for name in sparse:
            if self._members.rank in writers[name]:
                table = store.sparse[name].contents()
                own["rows"][name] = table.keys, np.hstack([table.weights, table.state])
        parts = self._members.gather(np.frombuffer(encoded(own), np.uint8))
        return _joined([decoded(part.tobytes()) for part in parts], sparse) if parts else {}

    def put(self, state: Mapping[str, Any]) -> None:
        """Replace whatever `state` has."""
        state = decoded(self._members.broadcast_bytes(encoded(state)))
        if not self._holding.shared or self._members.rank == 0:
            self._store.updates[0] = state.get("updates", self._store.updates[0])
            for bundle in filter(self._table, self._bundles):
                self._put_dense(bundle, state.get("weights", {}), state.get("optimizer"))
            for name, rows in state.get("rows", {}).items():
                if name in self._store.sparse:
                    self._put_rows(name, **rows)
        self._members.barrier()

    def save(self, folder: Path, registered: State) -> None:
        state, first = self.get(sparse=()), self._members.rank == 0
        weights = state.get("weights", {})
        bad = [name for name, tensor in weights.items() if not np.isfinite(tensor).all()]
        if bad := self._members.broadcast(bad):
            raise DivergedError(f"{bad[0]} is not finite, so nothing was saved. Lower the rate.")
        content = self._members.together(lambda: encoded(state | {"registered": registered}))
        holding = self._with_packed(len(content) if first else 0)
        if first:
            holding.store.dense[_PACKED].weights[:] = np.frombuffer(content, np.uint8)
        training = Training(
            samples=0, ranks=self._members.size, settings={}, encoding=None, data_crc32=None
        )
        with ExitStack() as claim:
            self._members.together(lambda: claim.enter_context(claimed(folder)) if first else None)
            saving.save(self._members, holding, folder, training)

    def read(self, folder: Path) -> State:
        """On the first member, a checkpoint's state. Its sparse tables are there, but empty."""
        return self._members.together(lambda: _read(folder) if self._members.rank == 0 else {})

    def load(self, folder: Path) -> None:
        """Fill empty sparse tables from a checkpoint."""
        manifest = self._members.together(lambda: Manifest.read(folder))
        del manifest.tables[_PACKED]
        saving.load(self._members, self._with_packed(0), folder, manifest, self._members.rank == 0)

    def _with_packed(self, size: int) -> Holding:
        """The sparse tables, and a table of so many bytes."""
        packed = [_packed(size)] if size else []
        store = Store([*self._store.sparse.values(), *packed], cpu_backend())
        return Holding(store, self._holding.shards, self._holding.shared)

    def _table(self, bundle: Bundle) -> DenseTable | None:
        table = self._store.dense.get(bundle.name)
        return table if table and len(table.weights) else None

    def _optimizer_state(self, bundle: Bundle) -> dict[str, Array]:
        table = self._store.dense[bundle.name]
        if table.framework_optimizer:
            return table.framework_optimizer.state()
        state = {f"{t.name}/step": np.array(self._store.updates[0], "f4") for t in bundle.tensors}
        return state | _state_views(bundle, table)

    def _put_dense(
        self, bundle: Bundle, weights: Mapping[str, Array], optimizer: Mapping[str, Array] | None
    ) -> None:
        table = self._store.dense[bundle.name]
        for name, view in bundle.views(table.weights).items():
            view[...] = weights.get(name, view)
        if optimizer is not None and table.framework_optimizer:
            table.framework_optimizer.load(optimizer)
        elif optimizer is not None:
            for name, view in _state_views(bundle, table).items():
                view[...] = optimizer.get(name, 0)

    def _put_rows(self, name: str, keys: Array, values: Array, first_column: int = 0) -> None:
        """Set some columns of these keys' rows, on the holder of each."""
        table, (shard, shards) = self._store.sparse[name], self._holding.shards.get(name, _WHOLE)
        own = shard_of(mix(keys), np.uint64(shards)) == shard
        keys, numbers = keys[own], np.empty(own.sum(), np.int64)
        rows = np.empty((len(keys), table.columns), table.spec.dtype)
        table.find_or_insert(keys, numbers)
        table.read(numbers, rows)
        rows[:, first_column : first_column + values.shape[1]] = values[own]
        table.write(numbers, rows)


def _packed(size: int) -> DenseTable:
    return DenseTable(
        TableSpec(name=_PACKED, sparse=False, width=size, dtype="uint8"), cpu_backend()
    )


def _read(folder: Path) -> State:
    manifest = Manifest.read(folder)
    if not (saved := manifest.tables.pop(_PACKED, None)):
        raise InputError(f"{folder} was written by `psbench train`: use `psbench infer` on it.")
    table = _packed(saved.shape.width)
    read_table(folder / manifest.generation, saved, table, *_WHOLE)
    rows = {
        name: {"keys": np.empty(0, np.uint64), "values": np.empty((0, sparse.shape.columns))}
        for name, sparse in manifest.tables.items()
    }
    return decoded(table.weights.tobytes()) | {"rows": rows}


def _state_views(bundle: Bundle, table: DenseTable) -> dict[str, Array]:
    slots = RULES[table.spec.optimizer.for_dense().name].state_names
    return {
        f"{name}/{slot}": view
        for slot, plane in zip(slots, table.planes[1:], strict=True)
        for name, view in bundle.views(plane).items()
    }


def _joined(parts: list[State], sparse: Collection[str]) -> State:
    state: State = {"version": VERSION, "updates": max(part["updates"] for part in parts)}
    for section in ("weights", "optimizer"):
        state[section] = {name: array for part in parts for name, array in part[section].items()}
    state["rows"] = {}
    for name in sparse:
        shards = [part["rows"][name] for part in parts if name in part["rows"]]
        keys, values = map(np.concatenate, zip(*shards, strict=True))
        order = np.argsort(keys)
        state["rows"][name] = {"keys": keys[order], "values": values[order]}
    return state


def encoded(tree: Any) -> bytes:
    """Nested dicts, lists, numbers and arrays as safetensors, with the nesting as JSON."""
    arrays: dict[str, Array] = {}

    def nesting(node: Any, path: str) -> Any:
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, Mapping):
            return {
                "dict": [[nesting(k, path), nesting(v, f"{path}/{k}")] for k, v in node.items()]
            }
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
        arrays[name] = np.asarray(node.detach() if is_tensor else node, order="C")
        return {"tensor" if is_tensor else "array": name}

    text = json.dumps(nesting(tree, "state"))
    return safetensors.numpy.save(arrays | {"nesting": np.frombuffer(text.encode(), np.uint8)})


def decoded(content: bytes) -> Any:
    arrays = safetensors.numpy.load(content)

    def built(node: Any) -> Any:
        match node:
            case {"dict": pairs}:
                return {built(key): built(value) for key, value in pairs}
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
