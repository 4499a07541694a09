"""What each column holds, and so its role. See docs/data.md."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from psbench.config import listed
from psbench.data import times
from psbench.data.cells import FORMS, FRACTION, GROUPED, OTHER, SMALL, Cells
from psbench.data.delimited import CRITEO_FEATURES
from psbench.data.fields import kind_of
from psbench.data.ids import SEPARATORS, looks_like_lists, separator_in
from psbench.data.labels import MOST_CLASSES, Totals
from psbench.data.reader import Decision, Reader
from psbench.data.source import expand_names
from psbench.errors import InputError
from psbench_kernels import Array

_LARGE_WEIGHT = 100
_ROWS_TO_TELL_AN_ID = 1_000_000
_READABLE = {"number", "numeric_id", "missing"}  # in a column that is known to be dense
_MAKE_CATEGORICAL = " If it holds categories, name it in --categorical."
EMPTY: Decision = "ignored", "holds no values"
ROW_ID: Decision = "ignored", "an id that differs in every row"
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_AVAZU_NAMES = {"click", "hour", "c1", "site_id"}
_AVAZU_FEATURE = re.compile(r"hour|c\d+|banner_pos|(site|app|device)_\w+")
_ROW_ID_NAME = re.compile(r"|_?id|index|row[_ ]?(id|names?)?|unnamed: 0|__index_level_0__")
_ID_NAME = re.compile(r"(.*[_ .-]|user|item|movie|product|ad)?id")


@dataclass(frozen=True)
class Column:
    name: str  # empty where the file gives none
    role: str
    reason: str
    example: str
    width: int = 1  # the most values in a row; a dense column has as many features


class Profile:
    """What the rows so far hold, in the label and in the columns that may be dense."""

    def __init__(self, reader: Reader, label: int | None, columns: list[int]) -> None:
        """If the label is among the `columns`, it is a number."""
        self.reader, self._label, self._columns = reader, label, columns
        self.labels = Counter[str]()  # rows by the label's text; of a number, only missing ones
        self.totals = Totals(reader, label) if label is not None and label in columns else None
        self.widths = np.ones(len(reader.names), np.int64)  # the most values in a cell
        self._forms = np.zeros((len(reader.names), len(FORMS)), np.int64)
        self._others = {column: Counter[str]() for column in columns}  # by `kind_of`
        self._short_rows, self._first_file_rows, self._largest_weight = 0, 0, 0.0
        everything = range(len(reader.names))
        self._id_keys = {at: list[Array]() for at in everything if _may_be_row_id(reader, at)}
        # The columns that have counted up by one so far, and each file's next number in them.
        self._counters = {at: dict[Path, float]() for at in columns if _counts_up(reader.head[at])}
        self._dates, self._unix_times = set[int](), set[int]()  # the latter, so far
        self._ordered: list[int] = []  # columns of dates such as 01/02/2024
        self.date_orders = list(times.ORDERS)  # that fit those so far

    def look_for_times(self, columns: list[int], given: list[int]) -> None:
        names, head = self.reader.names, self.reader.head
        self._dates = {at for at in columns if times.looks_like_dates(head[at])}
        others = set(columns) - self._dates
        self._unix_times = {at for at in others if times.looks_like_unix_times(names[at], head[at])}
        dated = sorted(self._dates) + given
        self._ordered = [at for at in dated if any(map(times.depends_on_order, head[at]))]

    def holds_times(self, column: int) -> bool:
        return column in self._dates or column in self._unix_times

    def counted_blocks(self) -> Iterator[Cells]:
        """A pass over the rows, which adds each block to the profile."""
        for cells in self.reader.blocks("converting"):
            self._short_rows += cells.short_rows
            if cells.weights is not None:
                self._largest_weight = np.abs(cells.weights).max(initial=self._largest_weight)
            sizes = np.diff(cells.offsets).reshape(-1, cells.width)
            self.widths = np.maximum(self.widths, sizes.max(axis=0, initial=1))
            self._count_values(cells)
            self._follow_row_numbers(cells)
            self._follow_times(cells)
            if self._label is not None:
                self._count_labels(cells, self._label)
            if self.totals:
                self.totals.add(cells)
            yield cells
            if len(self.labels) > MOST_CLASSES:
                return  # The label will be refused.

    def _count_values(self, cells: Cells) -> None:
        values, bags, _, forms = cells.numbers(self._columns, self.reader.decimal_mark)
        columns = np.repeat(np.tile(np.array(self._columns, int), len(cells)), np.diff(bags))
        counts = np.bincount(columns * len(FORMS) + forms, minlength=self._forms.size)
        counts = counts.reshape(self._forms.shape)
        self._forms += counts
        others = np.flatnonzero(forms == OTHER)
        by_column = np.split(others[np.argsort(columns[others])], counts[:, OTHER].cumsum())
        for column in np.flatnonzero(counts[:, OTHER]).tolist():
            for text, count in values[by_column[column]].counts().items():
                self._others[column][kind_of(text, self.reader.decimal_mark)] += count

    def _follow_row_numbers(self, cells: Cells) -> None:
        # Ids are compared in the first file alone, as each file may number its own rows.
        rows = min(len(cells), _ROWS_TO_TELL_AN_ID - self._first_file_rows)
        if rows and cells.path == self.reader.path:
            self._first_file_rows += rows
            for column, keys in self._id_keys.items():
                values, bags = cells.select([column])
                keys.append(values.keys()[: bags[rows]])
        for column, following in list(self._counters.items()):
            _, _, numbers, forms = cells.numbers([column], self.reader.decimal_mark)
            whole = len(numbers) == len(cells) and not (forms == OTHER).any()
            first = following.get(cells.path, numbers[0]) if whole else np.nan
            following[cells.path] = first + len(cells)
            if not np.array_equal(numbers, first + np.arange(len(cells))):
                del self._counters[column]

    def _follow_times(self, cells: Cells) -> None:
        if self._ordered and len(self.date_orders) > 1:
            texts = cells.select(self._ordered)[0].texts()
            self.date_orders = times.narrowed(self.date_orders, dict.fromkeys(texts))
        for column in list(self._unix_times):
            values, mark = cells.select([column])[0], self.reader.decimal_mark
            if np.isinf(times.all_seconds(values, mark, self.date_orders)).any():
                self._unix_times.remove(column)

    def _count_labels(self, cells: Cells, label: int) -> None:
        values, bags = cells.select([label])
        if len(several := np.flatnonzero(np.diff(bags) > 1)):
            raise InputError(
                f"{cells.where(several[0])}: the label, {self.reader.describe(label)}, holds "
                "several values. Correct or remove such rows, or name another column with --label."
            )
        self.labels += Counter({"": len(cells) - len(values)})
        if label not in self._columns:
            self.labels += values.counts()
        elif self._others[label]["missing"]:
            self.labels[""] += 1

    @property
    def notes(self) -> list[str]:
        count = "1 row is" if self._short_rows == 1 else f"{self._short_rows} rows are"
        notes = [f"{count} short: read as ending in empty fields"] if self._short_rows else []
        if self._largest_weight > _LARGE_WEIGHT:
            notes.append(
                f"values reach {self._largest_weight:g} and are not scaled: if the model learns "
                "badly, scale them to about 1"
            )
        return notes

    def _kinds(self, column: int) -> Counter[str]:
        return self._others[column] + Counter(number=int(self._forms[column, SMALL:].sum()))

    def is_row_id(self, column: int) -> bool:
        if column not in self._id_keys:
            return False
        keys = np.concatenate([np.empty(0, np.uint64), *self._id_keys[column]])
        return len(np.unique(keys)) == self._first_file_rows

    def decide_role(self, column: int, notes: list[str]) -> Decision:
        reader, kinds, name = self.reader, self._kinds(column), self.reader.names[column]
        filled = kinds.total() - kinds["missing"]
        if not filled:
            return EMPTY
        if self.is_row_id(column):
            return ROW_ID
        if column in self._counters:
            return "ignored", "numbers the rows"
        if _ID_NAME.fullmatch(name.lower()) or re.search("[a-z]I[dD]$", name):
            return "categorical", "named as an id"
        if self.holds_times(column):
            return "time", "holds times"
        if kinds["number"] == filled:
            return "dense", "all numbers"

        ids = kinds["numeric_id"] + kinds["hex_id"]
        numbers = kinds["number"] + kinds["formatted_number"] + kinds["infinity"]
        if not ids and kinds["word"] <= max(filled // 10, numbers > 1):
            self._refuse_non_number(column, _MAKE_CATEGORICAL)
        if 2 * numbers >= filled:
            notes.append(
                f"{reader.describe(column)} is categorical, although {numbers} of its {filled} "
                f"values are numbers: it also holds {'ids such as 007 or 1e5' if ids else 'words'}"
            )
        return "categorical", "holds text" if kinds["word"] else "holds ids"

    def require_numbers(self, column: int, given: bool) -> None:
        """Of a dense column. Its role is `given` if training or a flag has fixed it."""
        if set(self._others[column]) - _READABLE:
            self._refuse_non_number(column, "" if given else _MAKE_CATEGORICAL)

    def check_points(self, column: int, given: bool, notes: list[str]) -> None:
        """1.748 may be 1748 with a point for thousands, unless its column shows otherwise."""
        reader, forms = self.reader, self._forms[column]
        if not reader.separator or reader.decimal_mark != "." or not forms[GROUPED]:
            return
        if forms[SMALL] + forms[GROUPED] < self._kinds(column)["number"]:
            return
        where, text = reader.find(column, lambda text: bool(_GROUPED.fullmatch(text)))
        # Numbers that are written to three decimals have no 748 among them.
        has_fractions = self._forms[:, FRACTION].any()
        if not given and (forms[SMALL] or (reader.separator == ";" and not has_fractions)):
            raise InputError(
                f"{where}: {reader.describe(column)} holds {text}, which may be a decimal or "
                f"{text.replace('.', '')}. Remove the points if they mark thousands; if they are "
                f"decimal points, give --dense {column + 1}."
            )
        notes.append(
            f"{text} in {reader.describe(column)} is read as a decimal: remove the points if they "
            "mark thousands"
        )

    def _refuse_non_number(self, column: int, otherwise: str) -> NoReturn:
        point = self.reader.decimal_mark
        where, text = self.reader.find(column, lambda text: kind_of(text, point) not in _READABLE)
        raise InputError(
            f"{where}: {self.reader.describe(column)} is numeric, but holds {text!r}. Write a "
            f"plain finite number, such as -1234{point}5, or leave the field empty.{otherwise}"
        )


def given_roles(reader: Reader) -> dict[int, Decision]:
    """Those that flags give, but for the label's."""
    options, roles = reader.source.options, dict[int, Decision]()
    if (options.dense or options.time) and reader.format in ("libsvm", "libffm"):
        flag = "--dense" if options.dense else "--time"
        raise InputError(f"In {reader.format}, each feature is a key with a value: drop {flag}.")
    named = [
        (flag, role, at)
        for flag, role, text in [
            ("--dense", "dense", options.dense),
            ("--time", "time", options.time),
            ("--categorical", "categorical", options.categorical),
            ("--ignore", "ignored", options.ignore),
        ]
        for name in expand_names(text or "")
        for at in _called(reader, flag, name)
    ]
    named += [("--split", "categorical", at) for at in given_separators(reader)]
    named += [("--share", "categorical", at) for at in given_tables(reader)]
    if (weight := weight_column(reader)) is not None:
        named.append(("--weight", "weight", weight))
    for flag, role, at in named:
        if roles.setdefault(at, (role, f"named by {flag}"))[0] != role:
            raise InputError(
                f"{reader.describe(at)} is {roles[at][1]} and by {flag}. Keep one of them."
            )
    return roles


def weight_column(reader: Reader) -> int | None:
    given = reader.source.options.weight
    declared = (at for at, (role, _) in reader.declared.items() if role == "weight")
    return _one_called(reader, "--weight", given) if given else next(declared, None)


def group_column(reader: Reader) -> int | None:
    given = reader.source.options.group
    return _one_called(reader, "--group", given) if given else None


def _one_called(reader: Reader, flag: str, name: str) -> int:
    first, *others = _called(reader, flag, name)
    if others:
        raise InputError(f"{flag} {name} names several columns of {reader.path}. Give a number.")
    return first


def given_separators(reader: Reader) -> dict[int, str]:
    """By column, from --split."""
    separators = {}
    for entry in expand_names(reader.source.options.split or ""):
        if not reader.separator and reader.format != "parquet":
            raise InputError(f"In {reader.format}, a slot already holds many ids: drop --split.")
        name, _, kind = entry.rpartition(":")
        if (kind := kind.strip().lower()) not in SEPARATORS or not name:
            name, kind = entry, ""
        for at in _called(reader, "--split", name):
            if not (found := kind or separator_in(reader.head[at])):
                raise InputError(
                    f"the first rows of {reader.describe(at)} show no separator. Name it, as in "
                    f"--split {at + 1}:bar, from {', '.join(SEPARATORS)}."
                )
            separators[at] = SEPARATORS[found]
    return separators


def given_tables(reader: Reader) -> dict[int, int]:
    """For each column in --share, the first of those that hold the same ids."""
    tables: dict[int, int] = {}
    for group in listed(reader.source.options.share or ""):
        names = expand_names(group.replace("+", ","))
        columns = {at for name in names for at in _called(reader, "--share", name)}
        if len(columns) < 2 or columns & tables.keys():
            raise InputError(
                f"--share has {group!r}, but each group needs two columns or more that are in no "
                "other. For example: --share item+history,user+friend"
            )
        tables |= dict.fromkeys(columns, min(columns))
    return tables


def hints_at_lists(reader: Reader, columns: list[int]) -> list[str]:
    return [
        f"each cell of {reader.describe(at)} is one id, such as "
        f"{max(reader.head[at][:20], key=len)[:30]!r}. To read its parts as ids, add "
        f"--split {at + 1}"
        for at in columns
        if looks_like_lists(reader.names[at], reader.head[at])
    ]


def _called(reader: Reader, flag: str, name: str) -> list[int]:
    if not (columns := reader.columns_called(name)):
        known = ", ".join(filter(None, reader.names[:50])) or "they have only numbers"
        raise InputError(
            f"{flag} {name} names none of the {len(reader.names)} columns of "
            f"{reader.path} ({known}). Give names, or numbers from 1, with commas between."
        )
    return columns


def known_roles(reader: Reader) -> dict[int, Decision]:
    """The roles that a type, a schema or a published layout fixes, whatever the columns hold."""
    names = [name.lower().replace(" ", "_") for name in reader.names]
    is_criteo, is_avazu = CRITEO_FEATURES.issubset(names), _AVAZU_NAMES.issubset(names)
    roles = dict(reader.declared)
    for at, name in enumerate(names):
        if is_criteo and name in CRITEO_FEATURES:
            roles[at] = "dense" if name[0] == "i" else "categorical", "Criteo's layout"
        elif is_avazu and (name == "id" or _AVAZU_FEATURE.fullmatch(name)):
            roles[at] = "ignored" if name == "id" else "categorical", "Avazu's layout"
        elif name.endswith(":token"):
            roles[at] = "categorical", "RecBole's layout"
    return roles


def _may_be_row_id(reader: Reader, column: int) -> bool:
    name, head = reader.names[column], reader.head[column]
    # An unnamed column of measurements differs in every row too; pandas' index comes first.
    named = reader.header and _ROW_ID_NAME.fullmatch(name.lower()) and (name or column == 0)
    return bool(named) and len(set(head)) == len(head)


def _counts_up(head: list[str]) -> bool:
    first = int(head[0]) if re.fullmatch(r"0|[1-9]\d{0,14}", head[0]) else None
    return first is not None and head == [str(first + at) for at in range(len(head))]
