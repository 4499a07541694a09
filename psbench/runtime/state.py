"""What workers and servers do together between steps: get, put, save and load a framework's model.

State names tensors and not tables, so it fits any strategy and number of ranks. It has `weights`
by name, `optimizer` by "name/slot", `rows` by name with their `keys` and `values`, the number of
`updates`, and each sparse table's own number in `steps`.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from psbench.checkpoint.folder import Manifest, Training
from psbench.checkpoint.pieces import read_table, saved_rows
from psbench.errors import DivergedError, InputError
from psbench.runtime import saving
from psbench.runtime.bundles import Bundle
from psbench.runtime.trees import decoded, encoded
from psbench.strategies.base import Job
from psbench.tables.backend import cpu_backend
from psbench.tables.dense import DenseTable
from psbench.tables.keys import even_slices, slices
from psbench.tables.optimizers import RULES
from psbench.tables.spec import MEMBER_SHIFT, TableSpec
from psbench.tables.store import Holding, Store
from psbench_kernels import Array
from psbench_kernels.hashing import mix, shard_of

State = dict[str, Any]

VERSION = 2  # 1 has no `steps`, and a table for each embedding
_PACKED = "psbench state"  # in a checkpoint, the table of bytes that holds all but sparse rows
_WHOLE = (0, 1)
_CHUNK_VALUES = 2**21


def members_of(table: TableSpec) -> list[str]:
    return [name for name, _ in table.members] or [table.name]


def by_member(names: Sequence[str], keys: Array, rows: Array) -> Iterator[tuple[str, Array, Array]]:
    """Some of a table's keys and rows, as each member's ids and rows."""
    if len(names) == 1:
        yield names[0], keys, rows
        return
    places = (keys >> np.uint64(MEMBER_SHIFT)).astype(np.int32)
    order, counts = np.argsort(places, kind="stable"), np.bincount(places, minlength=len(names))
    for name, part in zip(names, slices(counts.tolist()), strict=True):
        yield name, keys[order[part]] & np.uint64(2**MEMBER_SHIFT - 1), rows[order[part]]


def put_rows(holding: Holding, name: str, ids: Array, values: Array, first_column: int = 0) -> None:
    """Set some columns of an embedding's rows, as far as this rank holds them."""
    backend = holding.store.backend
    for table in holding.store.sparse.values():
        if name in (names := members_of(table.spec)):
            keys = ids + np.uint64(names.index(name) << MEMBER_SHIFT)
            shard, shards = holding.shards.get(table.spec.name, _WHOLE)
            if shards > 1:
                own = shard_of(mix(keys), np.uint64(shards)) == shard
                keys, values = keys[own], values[own]
            if table.spec.members and not len(table):
                table.reserve(sum(rows for _, rows in table.spec.members) // shards)
            numbers = backend.xp.empty(len(keys), np.int64)
            rows = backend.xp.empty((len(keys), table.columns), table.spec.dtype)
            table.find_or_insert(backend.to_device(keys), numbers)
            table.read(numbers, rows)
            rows[:, first_column : first_column + values.shape[1]] = backend.to_device(values)
            table.write(numbers, rows)
            holding.store.rewrites += 1


class ModelState:
    """Every method is collective over the members. The first one's arguments count."""

    def __init__(self, job: Job, holding: Holding | None, bundles: Sequence[Bundle]) -> None:
        assert job.team.members is not None
        self._members, self._bundles = job.team.members, bundles
        self._is_worker = job.team.workers is not None
        self._holding = holding or Holding(Store([], cpu_backend()))
        self._store = self._holding.store
        self.sparse = {name: t for t in job.tables if t.sparse for name in members_of(t)}
        self._sizes = {name: rows for table in job.tables for name, rows in table.members}

    def get(self) -> State:
        """On the first member: all but the sparse rows."""
        store, writers = self._store, saving.survey(self._members, self._holding)[1]
        own: State = {"weights": {}, "optimizer": {}, "updates": int(store.updates[0])}
        own["steps"] = {n: t.updates for t in store.sparse.values() for n in members_of(t.spec)}
        for bundle in self._bundles:
            if self._members.rank in writers[bundle.name] and self._table(bundle):
                own["weights"] |= bundle.views(
                    store.backend.to_host(store.dense[bundle.name].weights)
                )
                own["optimizer"] |= self._optimizer_state(bundle)
        parts = self._members.gather(np.frombuffer(encoded(own), np.uint8))
        return self._joined([decoded(part.tobytes()) for part in parts]) if parts else {}

    def rows(self, names: Collection[str]) -> Iterator[tuple[str, Array, Array]]:
        """For every worker, these embeddings' ids and whole rows, a few at a time."""
        members, writers = self._members, saving.survey(self._members, self._holding)[1]
        for name, spec in {self.sparse[name].name: self.sparse[name] for name in names}.items():
            table, most = self._store.sparse.get(name), max(1, _CHUNK_VALUES // spec.row_width)
            whole = table is not None and self._holding.shards.get(name, _WHOLE) == _WHOLE
            chunks = table.export(most) if table is not None else iter(())
            if not all(members.allgather(whole and self._is_worker)):
                chunks = self._shared(chunks, writers[name])
            for keys, rows in chunks:
                if self._is_worker:
                    yield from (p for p in by_member(members_of(spec), keys, rows) if p[0] in names)

    def put(self, state: Mapping[str, Any]) -> None:
        """Replace whatever `state` has."""
        state = decoded(self._members.broadcast_bytes(encoded(state)))
        weights, optimizer = state.get("weights", {}), state.get("optimizer")
        if not self._holding.shared or self._members.rank == 0:
            self._store.updates[0] = state.get("updates", self._store.updates[0])
            for bundle in filter(self._table, self._bundles):
                self._put_dense(bundle, weights, optimizer)
            for table in self._store.sparse.values():
                steps = state.get("steps", {}).get(members_of(table.spec)[0], state.get("updates"))
                table.updates = table.updates if steps is None else steps
            for name, rows in state.get("rows", {}).items():
                put_rows(self._holding, name, rows["keys"], rows["values"], rows.get("column", 0))
            for name in weights.keys() & self.sparse.keys():  # it was dense where it was saved
                slots = RULES[self.sparse[name].optimizer.name].state_names
                blank = np.zeros_like(weights[name])
                parts = [
                    weights[name],
                    *((optimizer or {}).get(f"{name}/{s}", blank) for s in slots),
                ]
                put_rows(self._holding, name, np.arange(len(blank), dtype="u8"), np.hstack(parts))
        self._store.backend.synchronize()
        self._members.barrier()

    def save(
        self,
        folder: Path,
        registered: State,
        training: Training | None = None,
        compact: bool = False,
    ) -> saving.Finish:
        state, first = self.get(), self._members.rank == 0
        weights = state.get("weights", {})
        bad = [name for name, tensor in weights.items() if not np.isfinite(tensor).all()]
        if bad := self._members.broadcast(bad):
            raise DivergedError(f"{bad[0]} is not finite, so nothing was saved. Lower the rate.")
        state |= {"registered": registered}
        state |= {"members": {table.name: members_of(table) for table in self.sparse.values()}}
        content = self._members.together(lambda: encoded(state))
        tables: list[Any] = [
            *self._store.sparse.values(),
            *([_packed(len(content))] if first else []),
        ]
        store = Store(tables, self._store.backend)
        if first:
            store.dense[_PACKED].weights[:] = np.frombuffer(content, np.uint8)
        training = training or Training(
            samples=0, ranks=self._members.size, settings={}, encoding=None, data_crc32=None
        )
        holding = replace(self._holding, store=store)
        return saving.save(self._members, holding, folder, training, compact=compact)

    def load(self, folder: Path, state: State) -> None:
        """Fill fresh tables from a checkpoint, and from its state, which `read_state` gave."""
        members = self._members.broadcast(state.get("members", {}))
        manifest = self._members.together(lambda: Manifest.read(folder))
        del manifest.tables[_PACKED]
        names = {name: members.get(name, [name]) for name in manifest.tables}
        alike = {n: t for n, t in self._store.sparse.items() if members_of(t.spec) == names.get(n)}

        def read() -> None:
            for name, saved in manifest.tables.items():
                if name in alike:
                    read_table(folder, saved, alike[name], *self._holding.shards.get(name, _WHOLE))
                elif self._store.sparse:  # its embeddings are in other tables here
                    for keys, rows in saved_rows(folder, saved):
                        for part in by_member(names[name], keys, rows):
                            put_rows(self._holding, *part)

        writes = not self._holding.shared or self._members.rank == 0
        self._members.together(lambda: read() if writes else None)
        saving.track_changes(self._members, self._holding, alike, manifest.identity)
        self.put({name: part for name, part in state.items() if name != "registered"})

    def require_fit(self, state: State) -> None:
        """It is not collective."""
        if state.get("version") not in range(1, VERSION + 1):
            raise InputError(
                f"the state has version {state.get('version')!r}; this psbench reads {VERSION}. "
                "Give what get_state() or save() made, or upgrade psbench."
            )
        theirs = {name: tensor.shape for name, tensor in state["weights"].items()}
        theirs |= {name: ("rows", rows["values"].shape[1]) for name, rows in state["rows"].items()}
        ours: dict[str, object] = {t.name: t.shape for b in self._bundles for t in b.tensors}
        for name, table in self.sparse.items():
            was_dense = name in state["weights"] and name in self._sizes
            ours[name] = (
                (self._sizes[name], table.width) if was_dense else ("rows", table.row_width)
            )
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise InputError(
                    f"{name} is {theirs.get(name, 'absent')} in the saved state, but "
                    f"{ours.get(name, 'absent')} here. Use the model and optimizer that saved it."
                )

    def _shared(
        self, own: Iterator[tuple[Array, Array]], writers: list[int]
    ) -> Iterator[tuple[Array, Array]]:
        for writer in writers:
            while True:
                chunk = next(own, None) if self._members.rank == writer else None
                keys, rows = (self._members.broadcast_array(a, writer) for a in chunk or [None] * 2)
                if keys is None or rows is None:
                    break
                yield keys, rows

    def _table(self, bundle: Bundle) -> DenseTable | None:
        table = self._store.dense.get(bundle.name)
        return table if table and len(table.weights) else None

    def _optimizer_state(self, bundle: Bundle) -> dict[str, Array]:
        table = self._store.dense[bundle.name]
        if table.framework_optimizer:
            return table.framework_optimizer.state()
        state = {f"{t.name}/step": np.array(self._store.updates[0], "f4") for t in bundle.tensors}
        return state | _state_views(bundle, table, self._store.backend.to_host(table.planes))

    def _put_dense(
        self, bundle: Bundle, weights: Mapping[str, Array], optimizer: Mapping[str, Array] | None
    ) -> None:
        table, backend = self._store.dense[bundle.name], self._store.backend
        planes = backend.to_host(table.planes)
        if bundle.server is None and len(table.weights) != bundle.width:
            shard, shards = self._holding.shards[bundle.name]
            part, size = even_slices(bundle.width, shards)[shard], bundle.width

            def cut(named: Mapping[str, Array]) -> dict[str, Array]:
                return {n: a.ravel()[part] if a.size == size else a for n, a in named.items()}

            weights, optimizer = cut(weights), optimizer and cut(optimizer)
        for name, view in bundle.views(planes[0]).items():
            view[...] = weights.get(name, view)
        if optimizer is not None and table.framework_optimizer:
            table.framework_optimizer.load(optimizer)
        elif optimizer is not None:
            for name, view in _state_views(bundle, table, planes).items():
                view[...] = optimizer.get(name, 0)
        if not backend.on_host:
            table.restore(0, planes)

    def _joined(self, parts: list[State]) -> State:
        state: State = {"version": VERSION, "updates": max(part["updates"] for part in parts)}
        cut = {b.tensors[0].name: b.tensors[0].shape for b in self._bundles if b.server is None}
        for section in ("weights", "optimizer", "steps"):
            state[section] = {name: own for part in parts for name, own in part[section].items()}
            for name, own in state[section].items():
                if (shape := cut.get(name) or cut.get(name.rpartition("/")[0])) and own.ndim:
                    pieces = [part[section][name] for part in parts if name in part[section]]
                    state[section][name] = np.concatenate(pieces).reshape(shape)
        return state


def read_state(folder: Path) -> State:
    """A checkpoint's state. Its sparse tables are there, but empty."""
    manifest = Manifest.read(folder)
    if not (saved := manifest.tables.pop(_PACKED, None)):
        raise InputError(f"{folder} holds one of psbench's own models: use `psbench infer` on it.")
    table = _packed(saved.shape.width)
    read_table(folder, saved, table, *_WHOLE)
    state = decoded(table.weights.tobytes())
    state["rows"] = {
        member: {"keys": np.empty(0, np.uint64), "values": np.empty((0, sparse.shape.columns))}
        for name, sparse in manifest.tables.items()
        for member in state.get("members", {}).get(name, [name])
    }
    return state


def _packed(size: int) -> DenseTable:
    return DenseTable(
        TableSpec(name=_PACKED, sparse=False, width=size, dtype="uint8"), cpu_backend()
    )


def _state_views(bundle: Bundle, table: DenseTable, planes: Array) -> dict[str, Array]:
    slots = RULES[table.spec.optimizer.for_dense().name].state_names
    return {
        f"{name}/{slot}": view
        for slot, plane in zip(slots, planes[1:], strict=True)
        for name, view in bundle.views(plane).items()
    }
