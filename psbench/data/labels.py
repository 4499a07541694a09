"""Which column is the label, and which of its two values is positive."""

from collections import Counter

from psbench.data.fields import (
    LABEL_NAMES,
    NEGATIVE_WORDS,
    POSITIVE_WORDS,
    is_number,
    is_value,
    label_class,
)
from psbench.data.reader import Decision, Reader
from psbench.errors import InputError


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
    names = [name.lower() for name in reader.names]
    if given is None:
        named = [at for at, (role, _) in reader.declared.items() if role == "label"]
        named = named or [at for at, name in enumerate(names) if name in LABEL_NAMES]
        # Beside `label`, a column `y` or `class` is a feature.
        named = [at for at in named if names[at] not in ("y", "class")] or named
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


def check_head(reader: Reader, column: int) -> None:
    """Refuse a column of many values before a pass over the file collects them all."""
    if len(_head_classes(reader, column)) > 2:
        choose_classes(reader, column, Counter(reader.head[column]), None)


def choose_classes(
    reader: Reader, column: int, counts: dict[str, int], known: list[str] | None
) -> list[str]:
    """The negative and the positive class, given the rows by label text."""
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
            f"(here {' and '.join(map(repr, classes)) or 'none'}). Correct or remove such rows, "
            "or name another column with --label."
        )
    if known:
        return known
    if len(classes) < 2:
        raise InputError(
            f"{reader.path}: the label, {reader.describe(column)}, is {classes[0]!r} in every row. "
            "Give rows of both classes, or name another column with --label."
        )

    def positiveness(name: str) -> tuple[float, ...]:
        if all(map(is_number, classes)):
            return (float(name),)
        says_yes = name in (*POSITIVE_WORDS, "1", "+") or name.startswith(">")
        says_no = name in (*NEGATIVE_WORDS, "0", "-") or name.startswith(("<", "no ", "not "))
        return says_yes - says_no, -rows[name]

    return sorted(sorted(classes), key=positiveness)


def _head_classes(reader: Reader, column: int) -> dict[str, str]:
    classes = {label_class(text): text for text in sorted(set(reader.head[column]))}
    classes.pop("", None)
    return classes
