"""What the text of one field means."""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence

MISSING = ("", "na", "n/a", "#n/a", "nan", "-nan", "<na>", "null", "none", "\\n", "?", "-", ".")
LABEL_NAMES = ("label", "click", "clicked", "is_click", "target", "y", "class")
RATING_NAMES = ("rating", "ratings", "stars")  # a label too, where no other column is named as one
POSITIVE_WORDS = ("yes", "y", "true", "t", "positive", "pos", "click", "clicked")
NEGATIVE_WORDS = ("no", "n", "false", "f", "negative", "neg")


def number_pattern(decimal_marks: str) -> str:
    return rf"[-+]?([0-9]+([{decimal_marks}][0-9]*)?|[{decimal_marks}][0-9]+)(e[-+]?[0-9]+)?"


@functools.cache
def _kinds(decimal_mark: str) -> re.Pattern[str]:
    patterns = {
        # Nobody writes a quantity so: 007, 1e5, more digits than a float64 holds.
        "numeric_id": r"0[0-9]+|-?[0-9]{16,}|[0-9]+e[0-9]+",
        "number": number_pattern(decimal_mark),
        "missing": "|".join(map(re.escape, MISSING)),
        "hex_id": r"[0-9a-f]{8,}",
        "infinity": r"[-+]?inf(inity)?",
        # A quantity formatted for people: 1,234.5, 1 234, $5, 12%, (3).
        "formatted_number": "[-+\u2212(]?[$€£]?([0-9]{1,3}([,.' \xa0\u202f][0-9]{3})+|[0-9]+)"
        "([.,][0-9]+)?[ \xa0]?[-)%€]?",
    }
    return re.compile("|".join(f"(?P<{kind}>{text})" for kind, text in patterns.items()))


def kind_of(field: str, decimal_mark: str) -> str:
    """The first kind that the field matches in lower case, or else a word."""
    match = _kinds(decimal_mark).fullmatch(field.lower())
    return str(match.lastgroup) if match else "word"


def number_of(field: str) -> float:
    """NaN if it is missing. So is a word, which the check of its column will refuse."""
    try:
        return math.nan if field.lower() in MISSING else float(field.replace(",", "."))
    except ValueError:
        return math.nan


def is_number(field: str) -> bool:
    return re.fullmatch(number_pattern(".,"), field.lower()) is not None


def is_value(field: str) -> bool:
    """Whether it is a number or a usual label word, and so more likely data than a name."""
    return is_number(field) or field.lower() in (*POSITIVE_WORDS, *NEGATIVE_WORDS)


def label_class(field: str) -> str:
    """One spelling for each class: 1, +1 and 1.0 are one, as are YES and yes. Empty if missing."""
    if is_number(field):
        return f"{float(field.replace(',', '.')) + 0.0:.15g}"
    if field.lower() in MISSING and field != "-":  # Labels may be + and -.
        return ""
    return field.lower().rstrip(".")  # Adult's test file writes ">50K." for ">50K".


def class_finder(classes: Sequence[str]) -> Callable[[str], int]:
    """From a label to its class's place, or -1. Another spelling counts if it fits only one."""
    exact, plain = {name: at for at, name in enumerate(classes)}, list(map(label_class, classes))
    counts = Counter(plain)
    loose = {name: at for at, name in enumerate(plain) if name and counts[name] == 1}
    return lambda text: exact[text] if text in exact else loose.get(label_class(text), -1)
