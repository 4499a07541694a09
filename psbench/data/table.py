"""A user's labelled rows, checked as a whole and then streamed as batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from psbench.data import scan
from psbench.data.batch import Batch
from psbench.data.columns import (
    Column,
    check_points,
    decide_role,
    given_roles,
    known_roles,
    require_numbers,
)
from psbench.data.encoding import Encoding
from psbench.data.fields import label_class
from psbench.data.formats import read_layout
from psbench.data.keys import KEY_VERSION
from psbench.data.labels import check_head, choose_classes, find_label
from psbench.data.layout import Decision, Layout, Role
from psbench.data.source import Source
from psbench.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Table:
    layout: Layout
    columns: list[Column]
    rows: int
    classes: tuple[str, str]  # negative, positive
    positive_texts: list[str]  # the positive class as this file spells it
    notes: list[str]

    @property
    def encoding(self) -> Encoding:
        """Without the scaling, which depends on which rows are trained on."""
        return Encoding(
            names=self.layout.names,
            roles=[column.role for column in self.columns],
            header=self.layout.header,
            separator=self.layout.separator,
            decimal_mark=self.layout.decimal_mark,
            classes=list(self.classes),
            key_version=KEY_VERSION,
            mean=[],
            deviation=[],
            format=self.layout.format,
            widths=[column.width for column in self.columns],
        )

    def batches(self) -> Iterator[Batch]:
        """Rows in file order. Dense values are raw, and NaN where missing."""
        encoding = self.encoding
        [label], slots = encoding.positions("label"), encoding.positions("categorical")
        dense = {at: encoding.width(at) for at in encoding.positions("dense")}
        return scan.read_batches(self.layout, label, self.positive_texts, dense, slots)


def open_table(source: Source, like: Encoding | None = None) -> Table:
    """Read the source once to decide what its columns are, or to check them against `like`'s."""
    layout = read_layout(source, like)
    notes = list(layout.notes)
    settled = _roles_like(like, layout) if like else given_roles(layout)
    label = like.positions("label")[0] if like else _label_column(layout, settled)
    roles = settled if like else known_roles(layout) | settled
    check_head(layout, label)

    everything = range(len(layout.names))
    maybe_dense = [at for at in everything if at not in roles or roles[at][0] == "dense"]
    profile = scan.profile(layout, label, maybe_dense)
    known_classes = (like.classes[0], like.classes[1]) if like else None
    classes = choose_classes(layout, label, profile.labels, known_classes)
    for at in maybe_dense:
        if at not in roles:
            roles[at] = decide_role(layout, at, profile.kinds[at], notes)
        if roles[at][0] == "dense":
            require_numbers(layout, profile, at, at in settled)
            if like or at not in settled:
                check_points(layout, profile, at, at in settled, notes)
    _require_a_feature(layout, roles)

    return Table(
        layout=layout,
        columns=[
            Column(
                name=name,
                role=roles[at][0],
                reason=roles[at][1],
                example=next(filter(None, layout.head[at]), ""),
                width=like.width(at) if like else profile.widths[at],
            )
            for at, name in enumerate(layout.names)
        ],
        rows=profile.rows,
        classes=classes,
        positive_texts=sorted(text for text in profile.labels if label_class(text) == classes[1]),
        notes=notes + profile.notes,
    )


def require_lists_fit(layout: Layout, like: Encoding) -> None:
    """In delimited text, a list would pass for one id."""
    for at in like.positions("dense") + like.positions("categorical"):
        if layout.separator and like.width(at) > 1:
            raise InputError(
                f"{like.names[at]!r} held lists in training, which {layout.path} cannot hold. "
                f"Give these rows as {like.format} too."
            )


def _label_column(layout: Layout, roles: dict[int, Decision]) -> int:
    """Finds it, and adds it to the roles that the user gave."""
    given = layout.source.options.label
    if given and layout.format in ("libsvm", "libffm"):
        raise InputError(f"In {layout.format}, the label starts each line: drop --label.")
    label = find_label(layout, given)
    if label in roles:
        raise InputError(
            f"{layout.describe(label)} is the label, but is {roles[label][1]}. Leave it out there, "
            "or name another column with --label."
        )
    role, reason = layout.declared.get(label, (None, ""))
    if role != "label":
        reason = "by its name" if layout.header else "Criteo's layout"
    roles[label] = "label", "named by --label" if given else reason
    return label


def _roles_like(like: Encoding, layout: Layout) -> dict[int, Decision]:
    remedy = "Give both files the same columns in the same order."
    if len(layout.names) != len(like.names):
        raise InputError(
            f"{layout.path} has {len(layout.names)} columns, but the training file has "
            f"{len(like.names)}. {remedy}"
        )
    for at, (name, expected) in enumerate(zip(layout.names, like.names, strict=True)):
        if layout.header and like.header and name.lower() != expected.lower():
            raise InputError(
                f"{layout.path} has {layout.describe(at)} where the training file has "
                f"{expected!r}. {remedy}"
            )
    require_lists_fit(layout, like)
    return {at: (cast(Role, role), "as in training") for at, role in enumerate(like.roles)}


def _require_a_feature(layout: Layout, roles: dict[int, Decision]) -> None:
    if any(role in ("dense", "categorical") for role, _ in roles.values()):
        return
    counters = [at for at, (_, reason) in roles.items() if reason == "numbers the rows"]
    if not counters:
        raise InputError(f"{layout.path} has a label but no features. Add a column of them.")
    roles[counters[-1]] = "dense", "counts up, but is the only feature"
