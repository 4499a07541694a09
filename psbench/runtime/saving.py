"""Checkpoints of tables that are spread over ranks. All is collective over a job's members."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from psbench.checkpoint.folder import (
    Manifest,
    Piece,
    SavedTable,
    Shape,
    Training,
    begin_generation,
    commit,
    tidy,
)
from psbench.checkpoint.pieces import PIECE_BYTES, read_table, shape_of, write_table
from psbench.cluster.group import Group
from psbench.errors import DivergedError, InputError, PsbenchError
from psbench.tables.store import Holding

Value = TypeVar("Value")

_WHOLE = (0, 1)


def save(
    members: Group,
    holding: Holding | None,
    folder: Path,
    training: Training,
    piece_bytes: int = PIECE_BYTES,
) -> None:
    """Replace the checkpoint in `folder`. A failure is raised on all, and leaves the old one."""
    tables, writers = survey(members, holding)

    def write(generation: Path) -> dict[str, list[dict[str, Any]]]:
        written = {}
        for number, name in enumerate(tables):
            if holding and members.rank in writers[name]:
                table, shard = holding.store.tables[name], writers[name].index(members.rank)
                pieces = write_table(generation, table, number, shard, piece_bytes)
                written[name] = [asdict(piece) for piece in pieces]
        return written

    first = members.rank == 0
    try:
        generation = _agreed(members, folder, lambda: begin_generation(folder) if first else "")[0]
        written = _agreed(members, folder, lambda: write(folder / generation))
        for name, table in tables.items():
            table.pieces.extend(Piece(**p) for rank in writers[name] for p in written[rank][name])
        manifest = Manifest(generation=generation, training=training, tables=tables)
        _agreed(members, folder, lambda: commit(folder, manifest) if first else None)
    except PsbenchError:
        _agreed(members, folder, lambda: tidy(folder) if first else None)
        raise
    _agreed(members, folder, lambda: tidy(folder) if first else None)


def load(
    members: Group, holding: Holding | None, folder: Path, manifest: Manifest, first_on_node: bool
) -> None:
    """Fill tables that have not been trained."""
    _require_same_tables(folder, manifest.tables, survey(members, holding)[0])

    def read() -> None:
        if holding and (first_on_node or not holding.shared):
            for name, table in holding.store.tables.items():
                saved, shard = manifest.tables[name], holding.shards.get(name, _WHOLE)
                read_table(folder / manifest.generation, saved, table, *shard)
                holding.store.updates[0] = max(holding.store.updates[0], saved.step)

    members.together(read)


def survey(
    members: Group, holding: Holding | None
) -> tuple[dict[str, SavedTable], dict[str, list[int]]]:
    """The job's tables, as yet without pieces, and for each of their shards a rank that has it."""
    own = {}
    if holding:
        step = int(holding.store.updates[0])
        for name, table in holding.store.tables.items():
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


def _require_same_tables(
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
        raise PsbenchError(
            f"cannot save a checkpoint in {folder}: {next(filter(None, problems))}. Any earlier "
            "one is intact. Every rank must be able to write there, with room for two checkpoints."
        )
    return list(values)
