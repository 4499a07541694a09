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
from psbench.data.layout import Layout
from psbench.errors import InputError


def find_label(layout: Layout, given: str | None) -> int:
    names = [name.lower() for name in layout.names]
    if given is None:
        named = [at for at, (role, _) in layout.declared.items() if role == "label"]
        named = named or [at for at, name in enumerate(names) if name in LABEL_NAMES]
        # Beside `label`, a column `y` or `class` is a feature.
        named = [at for at in named if names[at] not in ("y", "class")] or named
    else:
        named = layout.columns_called(given)
    if len(named) == 1:
        return named[0]

    binary = [at for at in range(len(names)) if len(_head_classes(layout, at)) == 2]
    problem = "Cannot tell which column is the label"
    if given is not None:
        problem = f"--label {given} names {'several' if named else 'none'} of {len(names)} columns"
    choices = [
        f"\n  {layout.describe(at)}: {', '.join(map(repr, _head_classes(layout, at).values()))}"
        for at in binary[:20]
    ]
    raise InputError(
        f"{problem} in {layout.path}. Give --label a column's name, or its number from 1. "
        + ("These hold two values:" if binary else "None holds exactly two values")
        + ("".join(choices) or f" in the first {len(layout.head[0])} rows.")
    )


def check_head(layout: Layout, column: int) -> None:
    """Refuse a column of many values before a pass over the file collects them all."""
    if len(_head_classes(layout, column)) > 2:
        choose_classes(layout, column, Counter(layout.head[column]), None)


def choose_classes(
    layout: Layout, column: int, counts: dict[str, int], known: tuple[str, str] | None
) -> tuple[str, str]:
    """The negative and the positive class, given the rows by label text."""
    rows = Counter[str]()
    for text, count in sorted(counts.items()):
        rows[label_class(text)] += count
    likeliest = sorted(filter(None, rows), key=lambda name: (-rows[name], not is_value(name)))
    classes = known or likeliest[:2]
    if set(rows) - set(classes):
        where, text = layout.find(column, lambda text: label_class(text) not in classes)
        found = f"is {text!r}" if text else "is empty"
        raise InputError(
            f"{where}: the label, {layout.describe(column)}, {found}, but a label has two values "
            f"(here {' and '.join(map(repr, classes)) or 'none'}). Correct or remove such rows, "
            "or name another column with --label."
        )
    if known:
        return known
    if len(classes) < 2:
        raise InputError(
            f"{layout.path}: the label, {layout.describe(column)}, is {classes[0]!r} in every row. "
            "Give rows of both classes, or name another column with --label."
        )

    def positiveness(name: str) -> tuple[float, ...]:
        if all(map(is_number, classes)):
            return (float(name),)
        says_yes = name in (*POSITIVE_WORDS, "1", "+") or name.startswith(">")
        says_no = name in (*NEGATIVE_WORDS, "0", "-") or name.startswith(("<", "no ", "not "))
        return says_yes - says_no, -rows[name]

    negative, positive = sorted(sorted(classes), key=positiveness)
    return negative, positive


def _head_classes(layout: Layout, column: int) -> dict[str, str]:
    classes = {label_class(text): text for text in sorted(set(layout.head[column]))}
    classes.pop("", None)
    return classes
