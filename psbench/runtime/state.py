"""What workers and servers do together between steps: get, put, save and load a model.

State names tensors and not tables, so it fits any strategy and number of ranks. It has `weights`
by name, `optimizer` by "name/slot", `rows` by name with their `keys` and `values`, the number of
`updates`, each sparse table's own number in `steps`, and the rows of embeddings in `sizes`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from psbench.checkpoint.folder import Manifest, Training
from psbench.checkpoint.pieces import content_of, saved_planes, saved_rows
from psbench.errors import DivergedError, InputError, SaveError
from psbench.runtime import saving
from psbench.runtime.bundles import Bundle, views_at
from psbench.runtime.checkpointer import Position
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
# Up to version 2 of checkpoints: the table of bytes that held all but sparse rows, and the name
# under which the position of `resumable` was registered.
_PACKED, _POSITION = "psbench state", "psbench.position"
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


class Replica(Protocol):
    """Weights and their state that every worker keeps for itself, outside the tables."""

    def get(self) -> State: ...

    def put(self, state: Mapping[str, Any]) -> None: ...


class ModelState:
    """Every method is collective over the members. The first one's arguments count."""

    def __init__(
        self,
        job: Job,
        holding: Holding | None,
        first_on_node: bool,
        bundles: Sequence[Bundle],
        replica: Replica | None = None,
    ) -> None:
        assert job.team.members is not None
        means = {table.name for table in job.tables if table.mean}
        self._members, self._bundles = job.team.members, [b for b in bundles if b.name not in means]
        self._is_worker = job.team.workers is not None
        self._replica = replica if self._is_worker else None
        self.shapes = {t.name: t.shape for bundle in bundles for t in bundle.tensors}
        self._holding = holding or Holding(Store([], cpu_backend()))
        self._store, self._may_write = (
            self._holding.store,
            first_on_node or not self._holding.shared,
        )
        # A built-in model's tables are the same under every strategy, and need no names within.
        self._is_built_in = sum(not table.sparse for table in job.tables) > len(bundles)
        self._slots = {table.name: _slots(table) for table in job.tables if not table.sparse}
        self._saving: Future[None] | None = None
        self.sparse = {name: t for t in job.tables if t.sparse for name in members_of(t)}
        self.sizes = {name: rows for table in job.tables for name, rows in table.members}

    def get(self) -> State:
        """On the first member: all but the sparse rows."""
        own, bundles = self._beside_tables()
        for bundle in bundles:
            planes = self._store.backend.to_host(self._store.dense[bundle.name].planes)
            _add(own, _named(planes, self._slots[bundle.name], bundle.views))
        parts = self._members.gather(np.frombuffer(encoded(own), np.uint8))
        return _joined([decoded(part.tobytes()) for part in parts]) if parts else {}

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
        if self._replica:
            self._replica.put(state)
        if self._may_write:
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
        training: Training,
        registered: State,
        token: str = "",
        compact: bool = False,
    ) -> Future[None]:
        """As `saving.save`. Each rank writes the tables and the optimizer state that it holds."""
        self.wait_for_save()
        state = b"" if self._is_built_in else self._state_piece(registered)
        self._saving = saving.save(
            self._members,
            self._holding,
            folder,
            training,
            compact=compact,
            state=state,
            token=token,
        )
        return self._saving

    def wait_for_save(self) -> None:
        """It is not collective. A failure is for whoever asked for that save."""
        if self._saving:
            with suppress(DivergedError, SaveError):
                self._saving.result()

    def load(self, folder: Path, manifest: Manifest | None, state: State) -> None:
        """Fill fresh tables from a checkpoint, and from its state, which `read_state` gave."""
        members, holding = self._members, self._holding
        manifest = saving.shared_manifest(members, manifest)
        if self._is_built_in:
            saving.require_same_tables(folder, manifest.tables, saving.survey(members, holding)[0])
            saving.load(members, holding, folder, manifest, self._may_write)
            return
        names = members.broadcast(state.get("members", {}))
        ours = {table.name: members_of(table) for table in self.sparse.values()}
        sparse = {name: saved for name, saved in manifest.tables.items() if saved.shape.sparse}
        alike = {name: saved for name, saved in sparse.items() if ours.get(name) == names[name]}
        saving.load(members, holding, folder, replace(manifest, tables=alike), self._may_write)

        def regroup() -> None:
            """Those whose embeddings are in other tables here."""
            for name in sorted(sparse.keys() - alike.keys()):
                for keys, rows in saved_rows(folder, sparse[name]):
                    for part in by_member(names[name], keys, rows):
                        put_rows(holding, *part)

        members.together(lambda: regroup() if self._may_write and self._store.sparse else None)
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
        ours: dict[str, object] = dict(self.shapes)
        for name, table in self.sparse.items():
            was_dense = name in state["weights"] and name in self.sizes
            ours[name] = (self.sizes[name], table.width) if was_dense else ("rows", table.row_width)
        sizes = state.get("sizes") or {n: len(own["keys"]) for n, own in state["rows"].items()}
        # An old checkpoint tells only the rows of all embeddings that shared a table.
        for names, rows in (
            *(([name], own) for name, own in sizes.items()),
            *state.get("sums", ()),
        ):
            here = sum(self.sizes.get(name, 0) for name in names)
            if rows and self.sizes.keys() >= set(names) and rows != here:
                raise InputError(
                    f"{' with '.join(names)} has {rows:,} rows in the saved state, but {here:,} "
                    "here. Use the model that saved it."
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

    def _beside_tables(self) -> tuple[State, list[Bundle]]:
        """This rank's part of the state that no table holds, and the bundles that it speaks for."""
        store, (tables, writers) = self._store, saving.survey(self._members, self._holding)
        bundles = [b for b in self._bundles if self._members.rank in writers[b.name]]
        bundles = list(filter(self._table, bundles))
        own: State = {"weights": {}, "optimizer": {}}
        for bundle in bundles:
            if framework := store.dense[bundle.name].framework_optimizer:
                own["optimizer"] |= framework.state()
            else:
                step = np.array(store.updates[0], "f4")
                own["optimizer"] |= {f"{tensor.name}/step": step for tensor in bundle.tensors}
        steps = {name: t.updates for t in store.sparse.values() for name in members_of(t.spec)}
        everyones = self._members.allgather(steps)
        if self._members.rank == 0:
            own["updates"] = max((table.step for table in tables.values()), default=0)
            own["steps"] = {name: count for steps in everyones for name, count in steps.items()}
            own["members"] = {table.name: members_of(table) for table in self.sparse.values()}
            own["tensors"] = {bundle.name: bundle.places for bundle in self._bundles}
            own["slots"], own["sizes"] = self._slots, self.sizes
            own |= self._replica.get() if self._replica else {}
        return own, bundles

    def _state_piece(self, registered: State) -> bytes:
        (own, bundles), store = self._beside_tables(), self._store
        views = (b.views(store.backend.to_host(store.dense[b.name].weights)) for b in bundles)
        named = (pair for part in (own["weights"], *views) for pair in part.items())
        bad = [name for name, weights in named if not np.isfinite(weights).all()]
        if bad := self._members.first_true(bad):
            raise DivergedError(f"{bad[0]} is not finite, so nothing was saved. Lower the rate.")
        if self._members.rank == 0:
            own["registered"] = registered
        is_needed = self._members.rank == 0 or own["optimizer"]
        return self._members.together(lambda: encoded(own) if is_needed else b"")

    def _put_dense(
        self, bundle: Bundle, weights: Mapping[str, Array], optimizer: Mapping[str, Array] | None
    ) -> None:
        table, backend = self._store.dense[bundle.name], self._store.backend
        planes = backend.to_host(table.planes)
        if bundle.server is None and len(table.weights) != bundle.width:
            shard, shards = self._holding.shards[bundle.name]
            part, size = even_slices(bundle.width, shards)[shard], bundle.width

            def cut(named: Mapping[str, Array]) -> dict[str, Array]:
                return {n: a.ravel()[part] if np.size(a) == size else a for n, a in named.items()}

            weights, optimizer = cut(weights), optimizer and cut(optimizer)
        for name, view in bundle.views(planes[0]).items():
            view[...] = weights.get(name, view)
        if optimizer is not None and table.framework_optimizer:
            table.framework_optimizer.load(optimizer)
        elif optimizer is not None:
            views = _named(planes, self._slots[bundle.name], bundle.views)["optimizer"]
            for name, view in views.items():
                view[...] = optimizer.get(name, 0)
        if not backend.on_host:
            table.restore(0, planes)


def read_state(folder: Path, manifest: Manifest) -> State:
    """A checkpoint's state, with its sparse tables empty. A built-in model has none."""
    tables = manifest.tables
    if manifest.state:
        parts = [decoded(content_of(folder, piece)) for piece in manifest.state]
        state = _joined(parts) | {name: parts[0][name] for name in ("members", "registered")}
        for name, places in parts[0]["tensors"].items():
            planes = saved_planes(folder, tables[name])
            _add(state, _named(planes, parts[0]["slots"][name], partial(views_at, places)))
    elif _PACKED in tables:
        state = decoded(saved_planes(folder, tables[_PACKED]).tobytes())
    else:
        return {}
    sparse = {name: saved for name, saved in tables.items() if saved.shape.sparse}
    state["members"] = {name: state.get("members", {}).get(name, [name]) for name in sparse}
    if "sizes" not in state:
        state["sums"] = [(state["members"][n], own.rows) for n, own in sparse.items() if own.rows]
    state["rows"] = {
        member: {"keys": np.empty(0, np.uint64), "values": np.empty((0, saved.shape.columns))}
        for name, saved in sparse.items()
        for member in state["members"][name]
    }
    return state


def require_registered_fit(registered: Mapping[str, Any], state: State) -> None:
    """Before anything is loaded."""
    for name, own in registered.items():
        if name not in state["registered"]:
            raise InputError(f"the saved state has no {name!r}. Register it after loading.")
        if hasattr(type(own), "require_fit"):
            own.require_fit(state["registered"][name])


def batches_done(manifest: Manifest, state: State) -> Position | None:
    """The position of a checkpoint that `resumable` saved."""
    if manifest.training.unit == "batches":
        return Position(manifest.training.samples, manifest.training.beyond)
    if old := state["registered"].get(_POSITION):
        return Position(old["first"], [(number, number + 1) for number in old["beyond"].tolist()])
    return None


def _slots(table: TableSpec) -> list[str]:
    """The names of a dense table's planes, after the weights."""
    return list(RULES[table.optimizer.for_dense().name].state_names)


def _named(planes: Array, slots: list[str], views: Callable[[Array], dict[str, Array]]) -> State:
    optimizer = {
        f"{name}/{slot}": view
        for slot, plane in zip(slots, planes[1:], strict=True)
        for name, view in views(plane).items()
    }
    return {"weights": views(planes[0]), "optimizer": optimizer}


def _add(state: State, more: State) -> None:
    for section, arrays in more.items():
        state[section] |= arrays


def _joined(parts: list[State]) -> State:
    """From each rank's part. A tensor that is cut over servers starts its table, without flags."""
    first = parts[0]
    state: State = {"version": VERSION, "updates": first["updates"], "steps": first["steps"]}
    state |= {"sizes": first["sizes"]} if "sizes" in first else {}
    places = (place for own in first["tensors"].values() for place in own.items())
    cut = {name: shape for name, (start, shape) in places if start == 0}
    for section in ("weights", "optimizer"):
        state[section] = {name: own for part in parts for name, own in part[section].items()}
        for name, own in state[section].items():
            if (shape := cut.get(name) or cut.get(name.rpartition("/")[0])) and np.ndim(own):
                pieces = [part[section][name] for part in parts if name in part[section]]
                state[section][name] = np.concatenate(pieces).reshape(shape)
    return state
