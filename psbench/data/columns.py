"""The role of each column: dense, categorical or no feature. docs/data.md states the rule."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import NoReturn

from psbench.data import loops, scan
from psbench.data.delimited import CRITEO_NAMES
from psbench.data.fields import kind_of
from psbench.data.layout import Decision, Layout, Role
from psbench.data.source import expand_names
from psbench.errors import InputError

_READABLE = {"number", "numeric_id", "missing"}  # in a column that is known to be dense
_MAKE_CATEGORICAL = " If it holds categories, name it in --categorical."
_ROW_ID: Decision = "ignored", "an id that differs in every row"
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_AVAZU_MARKS = {"click", "hour", "c1", "site_id"}
_AVAZU_FEATURE = re.compile(r"hour|c\d+|banner_pos|(site|app|device)_\w+")
_ROW_ID_NAME = re.compile(r"|_?id|index|row[_ ]?(id|names?)?|unnamed: 0|__index_level_0__")
_ID_NAME = re.compile(r"(.*[_ .-]|user|item|movie|product|ad)?id")


@dataclass(frozen=True, kw_only=True)
class Column:
    name: str  # empty where the file gives none
    role: Role
    reason: str
    example: str
    width: int = 1  # the most values in a row; a dense column has as many features


def given_roles(layout: Layout) -> dict[int, Decision]:
    """Those of --dense, --categorical and --ignore."""
    options = layout.source.options
    flags: list[tuple[str, Role, str | None]] = [
        ("--dense", "dense", options.dense),
        ("--categorical", "categorical", options.categorical),
        ("--ignore", "ignored", options.ignore),
    ]
    roles: dict[int, Decision] = {}
    for flag, role, text in flags:
        if text and role == "dense" and layout.format in ("libsvm", "libffm"):
            raise InputError(
                f"In {layout.format}, each feature is a key with a value: drop --dense."
            )
        for name in expand_names(text or ""):
            if not (columns := layout.columns_called(name)):
                known = ", ".join(filter(None, layout.names[:50])) or "they have only numbers"
                raise InputError(
                    f"{flag} {name} names none of the {len(layout.names)} columns of "
                    f"{layout.path} ({known}). Give names, or numbers from 1, with commas between."
                )
            for at in columns:
                if roles.setdefault(at, (role, f"named by {flag}"))[0] != role:
                    raise InputError(
                        f"{layout.describe(at)} is {roles[at][1]} and by {flag}. Keep one of them."
                    )
    return roles


def known_roles(layout: Layout) -> dict[int, Decision]:
    """The roles that a type, a schema or a published layout fixes, whatever the columns hold."""
    names = [name.lower().replace(" ", "_") for name in layout.names]
    criteo = {name.lower() for name in CRITEO_NAMES[1:]}
    roles = dict(layout.declared)
    for at, name in enumerate(names):
        if layout.format == "parquet" and at in roles and _is_row_id(layout, at):
            roles[at] = _ROW_ID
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
    if _is_row_id(layout, column):
        return _ROW_ID
    if _counts_up(layout.head[column]) and scan.numbers_the_rows(layout, column):
        return "ignored", "numbers the rows"
    if _ID_NAME.fullmatch(name.lower()) or re.search("[a-z]I[dD]$", name):
        return "categorical", "named as an id"
    if kinds["number"] == filled:
        return "dense", "all numbers"

    ids = kinds["numeric_id"] + kinds["hex_id"]
    numbers = kinds["number"] + kinds["dressed_number"] + kinds["infinity"]
    few_words = kinds["word"] <= max(filled // 10, numbers > 1)
    if not ids and few_words:
        _refuse_non_number(layout, column, _MAKE_CATEGORICAL)
    if 2 * numbers >= filled:
        notes.append(
            f"{layout.describe(column)} is categorical, although {numbers} of its {filled} values "
            f"are numbers: it also holds {'ids such as 007 or 1e5' if ids else 'words'}"
        )
    return "categorical", "holds text" if kinds["word"] else "holds ids"


def require_numbers(layout: Layout, profile: scan.Profile, column: int, settled: bool) -> None:
    """Of a dense column. It is `settled` if training or the user has made it so."""
    if set(profile.kinds[column]) - _READABLE:
        _refuse_non_number(layout, column, "" if settled else _MAKE_CATEGORICAL)


def check_points(
    layout: Layout, profile: scan.Profile, column: int, settled: bool, notes: list[str]
) -> None:
    """1.748 may be 1748 with a mark for thousands, if no value of its column shows otherwise."""
    forms = profile.forms[column]
    if not layout.separator or layout.decimal_mark != "." or not forms[loops.GROUPED]:
        return
    if forms[loops.SMALL] + forms[loops.GROUPED] < profile.kinds[column]["number"]:
        return
    where, text = layout.find(column, lambda text: bool(_GROUPED.fullmatch(text)))
    # Numbers that are written to three decimals have no 748 among them.
    has_fractions = any(other[loops.FRACTION] for other in profile.forms.values())
    if not settled and (forms[loops.SMALL] or (layout.separator == ";" and not has_fractions)):
        raise InputError(
            f"{where}: {layout.describe(column)} holds {text}, which may be a decimal or "
            f"{text.replace('.', '')}. Remove the points if they mark thousands; if they are "
            f"decimal points, give --dense {column + 1}."
        )
    notes.append(
        f"{text} in {layout.describe(column)} is read as a decimal: remove the points if they "
        "mark thousands"
    )


def _refuse_non_number(layout: Layout, column: int, otherwise: str) -> NoReturn:
    where, text = layout.find(
        column, lambda text: kind_of(text, layout.decimal_mark) not in _READABLE
    )
    raise InputError(
        f"{where}: {layout.describe(column)} is numeric, but holds {text!r}. Write a plain "
        f"finite number, such as -1234{layout.decimal_mark}5, or leave the field empty.{otherwise}"
    )


def _is_row_id(layout: Layout, column: int) -> bool:
    name, head = layout.names[column], layout.head[column]
    if not layout.header or not _ROW_ID_NAME.fullmatch(name.lower()):
        return False
    # An unnamed column of measurements differs in every row too; pandas' index comes first.
    possible = (name or column == 0) and len(set(head)) == len(head)
    return bool(possible) and scan.is_unique(layout, column)


def _counts_up(fields: list[str]) -> bool:
    first = int(fields[0]) if re.fullmatch(r"0|[1-9]\d{0,14}", fields[0]) else None
    return first is not None and fields == [str(first + at) for at in range(len(fields))]
