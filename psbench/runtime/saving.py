"""Checkpoints of tables that are spread over ranks. All is collective over a job's members."""

import uuid
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import asdict, replace
from pathlib import Path
from string import digits
from typing import Any, TypeVar

import msgspec
import numpy as np

from psbench import events, machine
from psbench.checkpoint.folder import (
    Manifest,
    Piece,
    SavedTable,
    Shape,
    Training,
    begin_generation,
    commit,
    has_checkpoint,
    is_intact,
    retried,
    tidy,
)
from psbench.checkpoint.lock import require_held
from psbench.checkpoint.pieces import (
    INDEX,
    PIECE_BYTES,
    WAITING,
    Writer,
    read_table,
    row_bytes,
    rows_of,
    shape_of,
)
from psbench.cluster.group import Group
from psbench.errors import DivergedError, InputError, SaveError
from psbench.tables.store import Holding
from psbench_kernels import Array

Value = TypeVar("Value")

_WHOLE = (0, 1)
# A table is written whole again before its pieces hold this many times its rows, or would be of
# more generations than this. Both bound the disk that it takes, and the time to load it.
_MOST_STORED, _MOST_GENERATIONS = 2, 64
_HELD_SHARE = 1 / 4  # of a rank's tables, and of the free memory: the most that waits as copies


def save(
    members: Group,
    holding: Holding | None,
    folder: Path,
    training: Training,
    piece_bytes: int = PIECE_BYTES,
    compact: bool = False,
    state: bytes = b"",
    token: str = "",
) -> Future[None]:
    """Begin to replace the checkpoint in `folder`. The tables may change once this has returned.

    Unless it is to be `compact`, it adds only the rows that changed since that checkpoint.
    `state` is this rank's piece of what lies in no table, and `token` is from `claim`.

    The result is done once all is on the disk, which every rank must await before it saves again.
    It then holds any SaveError or DivergedError, on all ranks, and the old checkpoint is intact.
    """
    tables, writers = survey(members, holding)
    old: Manifest | None = None

    def on_first(group: Group, change: Callable[[], Value]) -> Value:
        def checked() -> Any:
            if group.rank == 0 and token:
                require_held(folder, token)
            return change() if group.rank == 0 else None

        return _agreed(group, folder, checked)[0]

    def begin() -> tuple[str, str, dict[str, int]]:
        nonlocal old
        old = Manifest.read(folder) if has_checkpoint(folder) else None
        stored = _extensible(folder, old) if old and not compact else {}
        return begin_generation(folder), old.identity if old else "", stored

    try:
        generation, since, stored = on_first(members, begin)
    except SaveError as error:
        return _ended(error)
    held = holding.store.tables if holding else {}
    own = {name: held[name] for name in tables if members.rank in writers[name]}
    changed = _changes(members, holding, own.keys() & stored.keys(), since)
    counts = members.allgather(
        {n: [rows_of(t), len(changed[n]) if n in changed else None] for n, t in own.items()}
    )
    extended = set()
    for name, table in tables.items():
        rows, changes = zip(*(counts[rank][name] for rank in writers[name]), strict=True)
        tables[name] = replace(table, rows=sum(rows))
        if None not in changes and stored[name] + sum(changes) <= _MOST_STORED * sum(rows):
            extended.add(name)

    own_bytes = sum(rows_of(table) * row_bytes(table) for table in own.values())
    most_held_bytes = int(_HELD_SHARE * min(own_bytes, machine.free_memory_bytes()))
    writer = Writer(folder / generation, piece_bytes, most_held_bytes)
    for number, name in enumerate(tables):
        if name in own:
            shard, only = writers[name].index(members.rank), changed.get(name)
            only = only if name in extended else None
            writer.add(own[name], number, shard, tables[name].shards, only)
    if state:
        writer.add_state(state, members.rank, members.size)
    identity = members.broadcast(uuid.uuid4().hex)  # also, nobody changes a shared table too soon
    _track_changes(members, holding, tables, identity)

    def manifest(everyones: list[Any]) -> Manifest:
        written = msgspec.convert(everyones, list[tuple[dict[str, list[Piece]], list[Piece]]])
        for name, table in tables.items():
            if old and name in extended:
                table.pieces.extend(old.tables[name].pieces)
                table.index.extend(old.tables[name].index)
            kinds = {WAITING: table.waiting, INDEX: table.index}
            for piece in (piece for rank in writers[name] for piece in written[rank][0][name]):
                kinds.get(piece.file.partition("-")[0].rstrip(digits), table.pieces).append(piece)
        return Manifest(
            generation=generation,
            identity=identity,
            superseded=sorted({old.generation, *(p.generation for p in old.pieces)}) if old else [],
            training=training,
            tables=tables,
            state=[piece for _, own_state in written for piece in own_state],
        )

    def conclude(group: Group) -> None:
        try:
            everyones = _agreed(group, folder, lambda: msgspec.to_builtins(writer.written()))
            on_first(group, lambda: commit(folder, manifest(everyones)))
        except (DivergedError, SaveError):
            on_first(group, lambda: tidy(folder))
            raise
        if group.rank == 0:
            events.tell(events.SAVED)
        on_first(group, lambda: tidy(folder))

    return _in_background(members, conclude)


def _extensible(folder: Path, old: Manifest) -> dict[str, int]:
    """The tables that can take another generation, and how many rows each has stored."""
    return {
        name: sum(piece.rows for piece in table.pieces)
        for name, table in old.tables.items()
        if table.shape.sparse
        and len({piece.generation for piece in table.pieces}) < _MOST_GENERATIONS
        and is_intact(folder, table.pieces + table.index)
    }


def _changes(
    members: Group, holding: Holding | None, names: Collection[str], since: str
) -> dict[str, Array]:
    """The changed rows of those of these tables for which they are known."""
    sparse = holding.store.sparse if holding else {}
    shared = members.allgather(sorted(sparse) if holding and holding.shared else None)
    if not any(shared):
        found = {name: sparse[name].changed_since(since) for name in names if name in sparse}
        return {name: rows for name, rows in found.items() if rows is not None}
    if any(own != shared[0] for own in shared):
        return {}
    changed = {}
    for name in shared[0]:
        rows = sparse[name].changed_since(since)  # each process knows only what it did itself
        known = all(members.allgather(rows is not None))
        if known and rows is not None and (parts := members.gather(rows)):
            marks = np.zeros(len(sparse[name]), bool)
            for part in parts:
                marks[part[part < len(marks)]] = True
            changed[name] = np.flatnonzero(marks)
    return {name: rows for name, rows in changed.items() if name in names}


def _track_changes(
    members: Group, holding: Holding | None, names: Collection[str], identity: str
) -> None:
    """These tables now equal those of the checkpoint with this identity."""
    writers = survey(members, holding)[1]
    if holding and identity:
        for name, table in holding.store.sparse.items():
            if name in names and (holding.shared or members.rank in writers[name]):
                table.track_changes(identity)
    members.barrier()


def _in_background(members: Group, work: Callable[[Group], None]) -> Future[None]:
    if members.allows_threads:
        thread = members.helper()
        done = thread.submit(work, members.aside)
        thread.shutdown(wait=False)
        return done
    try:
        work(members)
    except (DivergedError, SaveError) as error:
        return _ended(error)
    return _ended(None)


def _ended(error: Exception | None) -> Future[None]:
    done = Future[None]()
    if error:
        done.set_exception(error)
    else:
        done.set_result(None)
    return done


def shared_manifest(ranks: Group, first_ranks: Manifest | None) -> Manifest:
    return msgspec.convert(ranks.broadcast(msgspec.to_builtins(first_ranks)), Manifest)


def read_manifest(ranks: Group, folder: Path) -> Manifest:
    """One rank reads it, since others may see an older one in their caches."""
    return shared_manifest(ranks, ranks.on_first(lambda: Manifest.read(folder)))


def from_newest(ranks: Group, folder: Path, read: Callable[[Manifest], Value]) -> Value:
    return retried(folder, lambda: read_manifest(ranks, folder), read)


def load(
    members: Group, holding: Holding | None, folder: Path, manifest: Manifest, first_on_node: bool
) -> None:
    """Fill those tables that the manifest has. They must not have been trained."""

    def read() -> None:
        if not holding or (holding.shared and not first_on_node):
            return
        store = holding.store
        for sparse in filter(len, store.sparse.values()):  # from a read that was cut short
            sparse.clear()
        # Dense tables come first, because each save removes their last pieces.
        for name in (*store.dense, *store.sparse):
            if saved := manifest.tables.get(name):
                read_table(folder, saved, store.tables[name], *holding.shards.get(name, _WHOLE))
                store.updates[0] = max(store.updates[0], saved.step)

    members.together(read)
    _track_changes(members, holding, manifest.tables, manifest.identity)


def survey(
    members: Group, holding: Holding | None
) -> tuple[dict[str, SavedTable], dict[str, list[int]]]:
    """The job's tables, as yet without pieces, and for each of their shards a rank that has it."""
    own = {}
    if holding:
        step = int(holding.store.updates[0])
        for name, table in holding.store.tables.items():
            if not table.spec.mean:
                own[name] = asdict(shape_of(table)), step, *holding.shards.get(name, _WHOLE)
    everyones = members.allgather(own)
    tables, writers = {}, {}
    for name in sorted(set().union(*everyones)):
        holders = [(rank, *held[name]) for rank, held in enumerate(everyones) if name in held]
        ranks, shapes, steps, shards, counts = zip(*holders, strict=True)
        count, places = max(counts), list(zip(shards, counts, strict=True))
        shape = Shape(**shapes[0])
        tables[name] = SavedTable(shape=shape, step=max(steps), shards=count, pieces=[])
        writers[name] = [ranks[places.index((shard, count))] for shard in range(count)]
    return tables, writers


def require_same_tables(
    folder: Path, saved: dict[str, SavedTable], ours: dict[str, SavedTable]
) -> None:
    if saved.keys() != ours.keys():
        raise InputError(
            f"the checkpoint in {folder} has the tables {', '.join(saved)}, but this model has "
            f"{', '.join(ours)}. Use the model that it was trained with."
        )
    for name, table in saved.items():
        for trait, value in asdict(table.shape).items():
            if value != (own := getattr(ours[name].shape, trait)):
                raise InputError(
                    f"table {name!r} has {trait} {value} in the checkpoint in {folder}, but {own} "
                    "in this model. Use the model that it was trained with."
                )


def _agreed(members: Group, folder: Path, action: Callable[[], Value]) -> list[Value]:
    """What `action` returned on each rank. A failure on any is raised on all."""
    value = divergence = problem = None
    try:
        value = action()
    except DivergedError as error:
        divergence = str(error)
    except OSError as error:
        problem = error.strerror or str(error)
    except InputError as error:
        problem = str(error).rstrip(".")
    values, divergences, problems = zip(
        *members.allgather([value, divergence, problem]), strict=True
    )
    if any(divergences):
        raise DivergedError(next(filter(None, divergences)))
    if any(problems):
        raise SaveError(
            f"cannot save a checkpoint in {folder}: {next(filter(None, problems))}. Any earlier "
            "one is intact. Every rank must be able to write there, with room for three models."
        )
    return list(values)
