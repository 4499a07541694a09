"""Which column is the label, what kind of label it is, and its classes."""

import math
import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from psbench.data import fields
from psbench.data.cells import Cells
from psbench.data.fields import class_finder, is_number, is_value, label_class
from psbench.data.objectives import Binary, Number
from psbench.data.reader import Decision, Reader
from psbench.data.source import natural_order
from psbench.errors import InputError

MOST_CLASSES = 1000
_OTHER_COLUMN = "Correct or remove such rows, or name another column with --label."


def find_label(reader: Reader, roles: dict[int, Decision]) -> int:
    """Finds its column, and adds it to the roles that the user gave."""
    given = reader.source.options.label
    if given and reader.format in ("libsvm", "libffm"):
        raise InputError(f"In {reader.format}, the label starts each line: drop --label.")
    label = _named_column(reader, given)
    if label in roles:
        raise InputError(
            f"{reader.describe(label)} is the label, but is {roles[label][1]}. Leave it out there, "
            "or name another column with --label."
        )
    role, reason = reader.declared.get(label, (None, ""))
    if role != "label":
        reason = "by its name" if reader.header else "Criteo's layout"
    roles[label] = "label", "named by --label" if given else reason
    return label


def _named_column(reader: Reader, given: str | None) -> int:
    names = _plain_names(reader)
    if given is None:
        named = [at for at, (role, _) in reader.declared.items() if role == "label"]
        named = named or [at for at, name in enumerate(names) if name in fields.LABEL_NAMES]
        # Beside `label`, a column `y` or `class` is a feature.
        named = [at for at in named if names[at] not in ("y", "class")] or named
        named = named or [at for at, name in enumerate(names) if name in fields.RATING_NAMES]
    else:
        named = reader.columns_called(given)
    if len(named) == 1:
        return named[0]

    binary = [at for at in range(len(names)) if len(_head_classes(reader, at)) == 2]
    problem = "Cannot tell which column is the label"
    if given is not None:
        problem = f"--label {given} names {'several' if named else 'none'} of {len(names)} columns"
    choices = [
        f"\n  {reader.describe(at)}: {', '.join(map(repr, _head_classes(reader, at).values()))}"
        for at in binary[:20]
    ]
    raise InputError(
        f"{problem} in {reader.path}. Give --label a column's name, or its number from 1. "
        + ("These hold two values:" if binary else "None holds exactly two values")
        + ("".join(choices) or f" in the first {len(reader.head[0])} rows.")
    )


def _plain_names(reader: Reader) -> list[str]:
    """Without the types that RecBole writes after them."""
    return [re.sub(":(float|token)$", "", name.lower()) for name in reader.names]


def label_kind(reader: Reader, column: int) -> str:
    """It refuses too many values now, before a pass over the file collects them all."""
    kind = reader.source.options.label_kind
    if len(head := _head_classes(reader, column)) > 2 and kind in (None, Binary.kind):
        is_rating = _plain_names(reader)[column] in fields.RATING_NAMES
        if kind is None and is_rating and any(map(is_number, head)):
            return Number.kind
        _two_classes(reader, column, Counter(reader.head[column]), None)
    return kind or Binary.kind


def choose_classes(
    reader: Reader, column: int, kind: str, counts: dict[str, int], known: list[str] | None
) -> list[str]:
    """Given the rows by label text. A number has no classes."""
    if kind == Binary.kind:
        return _two_classes(reader, column, counts, known)
    if known is None and reader.source.options.positive is not None:
        raise InputError("--positive needs a binary label. Drop it.")
    if kind == Number.kind:
        if counts:
            where, _ = reader.find(column, lambda text: text.lower() in fields.MISSING)
            raise InputError(
                f"{where}: the label, {reader.describe(column)}, is missing. {_OTHER_COLUMN}"
            )
        return []
    if len(counts) > MOST_CLASSES:
        raise InputError(
            f"{reader.path}: the label, {reader.describe(column)}, has over {MOST_CLASSES:,} "
            "values, which are too many classes. If it is a quantity, give --label-kind number."
        )
    found = set(counts if reader.source.options.version > 2 else map(label_class, counts))
    classes = known or sorted(filter(label_class, found), key=natural_order)
    place_of = class_finder(classes)
    if min(map(place_of, counts)) < 0:
        where, text = reader.find(column, lambda text: place_of(text) < 0)
        problem = f"{text!r}, a class that training lacks" if label_class(text) else "missing"
        raise InputError(
            f"{where}: the label, {reader.describe(column)}, is {problem}. {_OTHER_COLUMN}"
        )
    if len(classes) < 2:
        raise one_valued(reader.path, f"{reader.describe(column)}, is {classes[0]!r}")
    return classes


def notes_on_spellings(classes: list[str]) -> list[str]:
    alike = defaultdict[str, list[str]](list)
    for name in classes:
        alike[label_class(name)].append(name)
    return [
        f"the classes {' and '.join(map(repr, names))} are kept apart: spell them alike if they "
        "are one"
        for names in alike.values()
        if len(names) > 1
    ][:3]


class Totals:
    """Notices a spreadsheet's total below a label that is a number, which would pass for one."""

    def __init__(self, reader: Reader, column: int) -> None:
        self._reader, self._column = reader, column
        # By file, of the labels above its last: their sum, the largest, and how many are not 0.
        self._above = defaultdict[Path, tuple[float, float, int]](lambda: (0.0, 0.0, 0))
        self._last = dict[Path, tuple[str, float]]()

    def add(self, cells: Cells) -> None:
        numbers = self._reader.numbers(cells, [self._column]).numbers
        if not len(numbers) or not np.isfinite(numbers).all():
            return  # Such labels are refused for what they are.
        _, previous = self._last.get(cells.path, ("", 0.0))
        more = np.append(numbers[:-1], previous)
        total, largest, count = self._above[cells.path]
        self._above[cells.path] = (
            total + more.sum(),
            max(largest, np.abs(more).max()),
            count + int(np.count_nonzero(more)),
        )
        self._last[cells.path] = cells.where(len(cells) - 1), numbers[-1]

    def refuse(self) -> None:
        for path, (where, last) in self._last.items():
            total, largest, count = self._above[path]
            if count > 3 and abs(last) > largest and math.isclose(last, total, rel_tol=1e-4):
                raise InputError(
                    f"{where}: the label, {self._reader.describe(self._column)}, is {last:g}, the "
                    "sum of all rows above it. Remove the row if it is a total, or else move it up."
                )


def one_valued(path: object, what: str) -> InputError:
    return InputError(
        f"{path}: the label, {what} in every row. Give rows with other values too, or name another "
        "column with --label."
    )


def _two_classes(
    reader: Reader, column: int, counts: dict[str, int], known: list[str] | None
) -> list[str]:
    """The negative and the positive class."""
    rows = Counter[str]()
    for text, count in sorted(counts.items()):
        rows[label_class(text)] += count
    likeliest = sorted(filter(None, rows), key=lambda name: (-rows[name], not is_value(name)))
    classes = known or likeliest[:2]
    if set(rows) - set(classes):
        where, text = reader.find(column, lambda text: label_class(text) not in classes)
        found = f"is {text!r}" if text else "is empty"
        raise InputError(
            f"{where}: the label, {reader.describe(column)}, {found}, but a label has two values "
            f"(here {' and '.join(map(repr, classes)) or 'none'}). {_OTHER_COLUMN}"
            + " If it has more, give --label-kind number or classes."
            * bool(text and not known)
        )
    if known:
        return known
    if len(classes) < 2:
        raise one_valued(reader.path, f"{reader.describe(column)}, is {classes[0]!r}")
    if (given := reader.source.options.positive) is not None:
        if (positive := label_class(given)) not in classes:
            raise InputError(
                f"--positive is {given!r}, but the label, {reader.describe(column)}, is "
                f"{' or '.join(map(repr, classes))}. Give one of those."
            )
        return sorted(classes, key=lambda name: name == positive)

    def positiveness(name: str) -> tuple[float, ...]:
        if all(map(is_number, classes)):
            return (float(name),)
        says_yes = name in (*fields.POSITIVE_WORDS, "1", "+") or name.startswith(">")
        denies = name.startswith(("<", "no ", "not "))
        says_no = name in (*fields.NEGATIVE_WORDS, "0", "-") or denies
        return says_yes - says_no, -rows[name]

    return sorted(sorted(classes), key=positiveness)


def _head_classes(reader: Reader, column: int) -> dict[str, str]:
    classes = {label_class(text): text for text in sorted(set(reader.head[column]))}
    classes.pop("", None)
    return classes
