"""A user's table of labelled rows, checked as a whole and then streamed as batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from psbench.data import scan
from psbench.data.batch import Batch
from psbench.data.columns import (
    Column,
    Decision,
    Role,
    decide_role,
    known_roles,
    refuse_non_number,
)
from psbench.data.fields import label_class
from psbench.data.labels import check_head, choose_classes, find_label
from psbench.data.layout import Layout, read_layout
from psbench.errors import InputError

FORMATS: tuple[str, ...] = ("criteo", "csv", "tsv")


@dataclass(frozen=True, kw_only=True)
class Table:
    format: str
    layout: Layout
    columns: list[Column]
    rows: int
    classes: tuple[str, str]  # negative, positive
    positive_texts: list[str]  # the positive class as this file spells it
    notes: list[str]

    def positions(self, role: Role) -> list[int]:
        return [at for at, column in enumerate(self.columns) if column.role == role]

    def batches(self) -> Iterator[Batch]:
        """Rows in file order. Dense values are raw, and NaN where missing."""
        [label] = self.positions("label")
        dense, slots = self.positions("dense"), self.positions("categorical")
        yield from scan.read_batches(self.layout, label, self.positive_texts, dense, slots)


def open_table(
    path: Path, *, label: str | None = None, format: str | None = None, like: Table | None = None
) -> Table:
    """Read `path` once to decide what its columns are, or to check them against `like`'s."""
    if format is not None and format not in FORMATS:
        raise InputError(f"Unknown format {format!r}. Choose from {', '.join(FORMATS)}.")
    if like:
        label = like.columns[like.positions("label")[0]].name
    layout = read_layout(path, format, label)
    notes = list(layout.notes)

    roles = _roles_like(like, layout) if like else known_roles(layout)
    label_column = like.positions("label")[0] if like else find_label(layout, label)
    found_by = "by its name" if layout.header else "Criteo's layout"
    roles[label_column] = "label", "named by --label" if label else found_by
    check_head(layout, label_column)

    everything = range(len(layout.names))
    maybe_dense = [at for at in everything if at not in roles or roles[at][0] == "dense"]
    profile = scan.profile(layout, label_column, maybe_dense)
    classes = choose_classes(layout, label_column, profile.labels, like.classes if like else None)
    for at, kinds in profile.kinds.items():
        if at not in roles:
            roles[at] = decide_role(layout, at, kinds, notes)
        elif set(kinds) - {"number", "missing"}:
            refuse_non_number(layout, at, fixed=True)
    _require_a_feature(layout, roles)
    notes += profile.notes

    examples = [next(filter(None, fields), "") for fields in layout.head]
    return Table(
        format=layout.format,
        layout=layout,
        columns=[
            Column(name=name, role=roles[at][0], reason=roles[at][1], example=examples[at])
            for at, name in enumerate(layout.names)
        ],
        rows=profile.rows,
        classes=classes,
        positive_texts=sorted(text for text in profile.labels if label_class(text) == classes[1]),
        notes=notes,
    )


def _roles_like(like: Table, layout: Layout) -> dict[int, Decision]:
    first = like.layout
    remedy = "Give both files the same columns in the same order."
    if len(layout.names) != len(first.names):
        raise InputError(
            f"{layout.path} has {len(layout.names)} columns, but {first.path} has "
            f"{len(first.names)}. {remedy}"
        )
    for at, (name, expected) in enumerate(zip(layout.names, first.names, strict=True)):
        if layout.header and first.header and name.lower() != expected.lower():
            raise InputError(
                f"{layout.path} has {layout.describe(at)} where {first.path} has {expected!r}. "
                + remedy
            )
    return {at: (column.role, column.reason) for at, column in enumerate(like.columns)}


def _require_a_feature(layout: Layout, roles: dict[int, Decision]) -> None:
    if any(role in ("dense", "categorical") for role, _ in roles.values()):
        return
    counters = [at for at, (_, reason) in roles.items() if reason == "numbers the rows"]
    if not counters:
        raise InputError(f"{layout.path} has a label but no features. Add a column of them.")
    roles[counters[-1]] = "dense", "counts up, but is the only feature"
