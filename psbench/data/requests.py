"""Rows that a program holds, encoded as the same values in a file would be."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, cycle
from operator import add, itemgetter
from types import NoneType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from psbench.data import times
from psbench.data.batch import Batch
from psbench.data.cells import Values
from psbench.data.encoding import FEATURES, Encoding
from psbench.data.fields import kind_of, number_of
from psbench.data.ids import Ids
from psbench.errors import InputError
from psbench.tables.keys import slices
from psbench_kernels import Array

_LISTS = list, tuple, np.ndarray
_MANY = *_LISTS, set, Mapping
_PLAIN = str, int
_LARGEST = float(np.finfo(np.float32).max)
_WEIGHTED = "libsvm", "libffm"


class Request(NamedTuple):
    """The cells of so many rows, row after row, in each of the three roles."""

    rows: int
    cells: list[list[Any]]

    def slice(self, start: int, stop: int) -> "Request":
        if stop - start >= self.rows:
            return self
        widths = ((own, len(own) // self.rows) for own in self.cells)
        return Request(
            min(stop, self.rows) - start, [own[start * n : stop * n] for own, n in widths]
        )

    def joined(self, other: "Request") -> "Request":
        return Request(self.rows + other.rows, list(map(add, self.cells, other.cells)))


class Requests:
    def __init__(self, encoding: Encoding) -> None:
        self._encoding, self._ids = encoding, Ids.of(encoding)
        dense, moments, slots = map(encoding.positions, FEATURES)
        self.names = [encoding.name(at) for at in dense + moments + slots]
        self._first_time, self._first_slot = len(dense), len(dense + moments)
        self._roles = slices([len(dense), len(moments), len(slots)])
        self._widths = [encoding.width(at) for at in dense]
        self._takes_many = [
            bool(mark or encoding.width(at) > 1 or not encoding.separator)
            for at, mark in zip(slots, encoding.separators or [""] * len(slots), strict=True)
        ]
        self._truths = encoding.truths or [""] * len(slots)

    def of(self, given: Any) -> Request:
        """From a data frame, or from dicts. Names may come in any order and letter case."""
        try:
            if hasattr(given, "columns"):
                columns = [given[name].to_list() for name in self._found(given.columns)]
                by_role = (zip(*columns[role], strict=True) for role in self._roles)
                return Request(len(given), [list(chain.from_iterable(own)) for own in by_role])
            rows = list(given)
            names = self._found(rows[0].keys()) if rows else self.names
            return Request(len(rows), [_picked(rows, names[role]) for role in self._roles])
        except KeyError:
            respelled = ([row[name] for name in self._found(row)] for row in rows)
            return self.of([dict(zip(self.names, own, strict=True)) for own in respelled])
        except (TypeError, AttributeError) as error:
            raise InputError(
                "rows to predict are a dict by column name, a list of those, or a data frame."
            ) from error

    def raw(self, request: Request) -> Batch:
        """Its dense features are not yet scaled, and its labels are 0."""
        rows, (numbers, moments, ids) = request
        dense = self._numbers(numbers, rows)
        if moments:
            columns = cycle(range(self._first_time, self._first_slot))
            seconds = np.reshape(list(map(self._seconds, moments, columns)), (rows, -1))
            dense = np.hstack((dense, times.features(seconds)))
        keys, offsets, values = self._keys(ids)
        labels, slots = np.zeros(rows, np.float32), len(self._truths)
        return Batch(
            labels=labels, dense=dense, keys=keys, slots=slots, offsets=offsets, values=values
        )

    def _found(self, names: Iterable[Any]) -> list[Any]:
        """As the user spells ours."""
        exact = set(names)
        if exact.issuperset(self.names) and len(set(self.names)) == len(self.names):
            return self.names
        loose = {str(name).strip().lower(): name for name in exact}
        found = [loose.pop(name.lower(), None) for name in self.names]
        if lacking := [name for name, own in zip(self.names, found, strict=True) if own is None]:
            raise InputError(
                f"a row lacks columns that the model was trained on: "
                f"{', '.join(map(repr, lacking[:20]))}. Add them, with None for a missing value."
            )
        return found

    def _numbers(self, cells: list[Any], rows: int) -> Array:
        widths, columns = self._widths, cycle(range(self._first_time))
        if max(widths, default=1) > 1:
            cells = list(chain.from_iterable(map(self._vector, cells, columns)))
        elif not {int, float, NoneType}.issuperset(map(type, cells)):
            cells = list(map(self._number, cells, columns))
        numbers = np.array(cells, np.float64).reshape(rows, sum(widths))
        if (too_large := np.abs(numbers) > _LARGEST).any():
            row, at = np.argwhere(too_large)[0]
            column = np.repeat(range(len(widths)), widths)[at]
            self._refuse(column, numbers[row, at].item(), "a number that fits a 32-bit float")
        return numbers.astype(np.float32)

    def _vector(self, value: Any, column: int) -> Sequence[float]:
        width = self._widths[column]
        values = list(value) if isinstance(value, _LISTS) else [] if _is_missing(value) else [value]
        if len(values) not in (0, width):
            self._refuse(column, value, f"{width} numbers" if width > 1 else "one number")
        return [self._number(own, column) for own in values] or [math.nan] * width

    def _number(self, value: Any, column: int) -> float:
        if not isinstance(value, str):
            try:
                return math.nan if _is_missing(value) else float(value)
            except (TypeError, ValueError, OverflowError):
                self._refuse(column, value, "a number")
        if not value or (value.isascii() and value.isdigit()):
            return float(value or "nan")
        text, mark = value.strip(), self._encoding.decimal_mark
        if kind_of(text, mark) not in ("number", "numeric_id", "missing"):
            self._refuse(column, value, f"a number such as -1234{mark}5")
        return number_of(text)

    def _seconds(self, value: Any, column: int) -> float:
        text = "" if _is_missing(value) else str(value).strip()
        seconds = times.seconds_of(text, self._encoding.date_orders)
        if seconds == math.inf:
            self._refuse(column, value, "a time such as 2024-01-31 12:00:00, or a Unix time")
        return seconds

    def _keys(self, cells: list[Any]) -> tuple[Array, Array, Array | None]:
        """The keys, their bags and their values. A cell is one text, unless it is `_MANY`."""
        slots, sizes, weights = len(self._truths), np.ones(len(cells), np.int64), None
        kinds = set(map(type, cells))
        if any(issubclass(kind, _MANY) for kind in kinds) or self._encoding.format in _WEIGHTED:
            bags = [self._bag(cell, at % slots) for at, cell in enumerate(cells)]
            sizes[:] = list(map(len, bags))
            texts = [self._text(own, at % slots) for at, bag in enumerate(bags) for own, _ in bag]
            if self._encoding.format in _WEIGHTED:
                weights = np.array([weight for bag in bags for _, weight in bag], np.float32)
        elif kinds <= {str}:
            texts = cells
        else:
            texts = [
                str(cell) if type(cell) in _PLAIN else self._text(cell, at % slots)
                for at, cell in enumerate(cells)
            ]
        keys, offsets, _ = self._ids.keys(*Values.of(texts, sizes), self._encoding.decimal_mark)
        return keys, offsets, weights

    def _bag(self, cell: Any, slot: int) -> list[tuple[Any, float]]:
        """Its ids, each with its value."""
        column, is_weighted = self._first_slot + slot, self._encoding.format in _WEIGHTED
        if isinstance(cell, Mapping) and is_weighted:
            pairs = [(index, self._number(value, column)) for index, value in cell.items()]
            if all(str(index).isdecimal() and abs(value) <= _LARGEST for index, value in pairs):
                return [(int(index), value) for index, value in pairs]
        elif not isinstance(cell, _MANY):
            if _is_missing(cell) or not is_weighted:
                return [] if is_weighted else [(cell, 1.0)]
        elif self._takes_many[slot] and not (is_weighted or isinstance(cell, Mapping)):
            return [(own, 1.0) for own in cell]
        usual = "an id or a list of ids" if self._takes_many[slot] else "one id"
        self._refuse(column, cell, "a dict from index to value" if is_weighted else usual)

    def _text(self, value: Any, slot: int) -> str:
        if _is_missing(value):
            return ""
        if isinstance(value, bool | np.bool_):
            like = self._truths[slot] or str(int(value))
            text = str(value) if like.isalpha() else like
            return text.lower() if like.islower() else text.upper() if like.isupper() else text
        if isinstance(value, (*_MANY, bytes)):
            self._refuse(self._first_slot + slot, value, "an id as text or as a number")
        if isinstance(value, float) and abs(value) > 2**53:
            self._refuse(self._first_slot + slot, value, "an id, whose digits a float has lost")
        return str(value)

    def _refuse(self, column: int, value: Any, wanted: str) -> NoReturn:
        raise InputError(
            f"the column {self.names[column]!r} is {value!r:.80}, but the model needs {wanted}. "
            "Correct it, or give None for a missing value."
        )


def _picked(rows: list[Any], names: list[Any]) -> list[Any]:
    if len(names) < 2:
        return [row[name] for row in rows for name in names]
    return list(chain.from_iterable(map(itemgetter(*names), rows)))


def _is_missing(value: Any) -> bool:
    """None, or any library's NaN, NaT or NA."""
    return value is None or type(value).__name__ == "NAType" or value != value
