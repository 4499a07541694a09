"""The role of each column: dense, categorical or no feature. docs/data.md states the rule."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NoReturn

from psbench.data import scan
from psbench.data.fields import kind_of
from psbench.data.layout import CRITEO_NAMES, Layout
from psbench.errors import InputError

Role = Literal["label", "dense", "categorical", "ignored"]
Decision = tuple[Role, str]  # with its reason

_AVAZU_MARKS = {"click", "hour", "c1", "site_id"}
_AVAZU_FEATURE = re.compile(r"hour|c\d+|banner_pos|(site|app|device)_\w+")
_ROW_ID_NAME = re.compile(r"|_?id|index|row[_ ]?(id|names?)?|unnamed: 0")
_ID_NAME = re.compile(r"(.*[_ .-]|user|item|movie|product|ad)?id")


@dataclass(frozen=True, kw_only=True)
class Column:
    name: str  # empty where the file gives none
    role: Role
    reason: str
    example: str


def known_roles(layout: Layout) -> dict[int, Decision]:
    """The roles that a published layout fixes, whatever the columns hold."""
    names = [name.lower() for name in layout.names]
    criteo = {name.lower() for name in CRITEO_NAMES[1:]}
    roles: dict[int, Decision] = {}
    for at, name in enumerate(names):
        if name in criteo and criteo <= set(names):
            roles[at] = "dense" if name[0] == "i" else "categorical", "Criteo's layout"
        elif _AVAZU_MARKS.issubset(names) and (name == "id" or _AVAZU_FEATURE.fullmatch(name)):
            roles[at] = "ignored" if name == "id" else "categorical", "Avazu's layout"
    return roles


def decide_role(layout: Layout, column: int, counts: dict[str, int], notes: list[str]) -> Decision:
    """Apply the rule to one column, given its rows by kind of field."""
    kinds = Counter(counts)
    filled = kinds.total() - kinds["missing"]
    name = layout.names[column]
    if not filled:
        return "ignored", "holds no values"
    if layout.header and _ROW_ID_NAME.fullmatch(name.lower()) and _is_row_id(layout, column):
        return "ignored", "an id that differs in every row"
    if _counts_up(layout.head[column]) and scan.numbers_the_rows(layout, column):
        return "ignored", "numbers the rows"
    if _ID_NAME.fullmatch(name.lower()) or re.search("[a-z]I[dD]$", name):
        return "categorical", "named as an id"
    if kinds["number"] == filled:
        return "dense", "all numbers"

    ids = kinds["numeric id"] + kinds["hex id"]
    numbers = kinds["number"] + kinds["dressed number"] + kinds["infinity"]
    few_words = kinds["word"] <= max(filled // 10, numbers > 1)
    if not ids and few_words:
        refuse_non_number(layout, column)
    if 2 * numbers >= filled:
        notes.append(
            f"{layout.describe(column)} is categorical, although {numbers} of its {filled} values "
            f"are numbers: it also holds {'ids such as 007 or 1e5' if ids else 'words'}"
        )
    return "categorical", "holds text" if kinds["word"] else "holds ids"


def refuse_non_number(layout: Layout, column: int, *, fixed: bool = False) -> NoReturn:
    def is_stray(row: list[str]) -> bool:
        return kind_of(row[column], layout.decimal_mark) not in ("number", "missing")

    where, row = layout.find(is_stray)
    otherwise = "" if fixed else " If it holds categories, end its name in the header with _id."
    raise InputError(
        f"{where}: {layout.describe(column)} is numeric, but holds {row[column]!r}. Write a plain "
        f"finite number, such as -1234{layout.decimal_mark}5, or leave the field empty.{otherwise}"
    )


def _is_row_id(layout: Layout, column: int) -> bool:
    head = layout.head[column]
    # An unnamed column of measurements differs in every row too; pandas' index comes first.
    possible = (layout.names[column] or column == 0) and len(set(head)) == len(head)
    return bool(possible) and scan.is_unique(layout, column)


def _counts_up(fields: list[str]) -> bool:
    first = int(fields[0]) if re.fullmatch(r"0|[1-9]\d{0,14}", fields[0]) else None
    return first is not None and fields == [str(first + at) for at in range(len(fields))]
