"""One line of each format that is not a table. A line that breaks its grammar is a ValueError."""

import re
from collections.abc import Callable

from psbench.data.fields import number_pattern
from psbench.data.source import expand_names
from psbench.errors import InputError

Entry = tuple[str, str, float]  # a slot's name, a value's text, and its weight
Grammar = Callable[[str], list[Entry]]

LABEL, FEATURES = "label", "features"

_REAL = re.compile(number_pattern("."), re.IGNORECASE)
_INDEX_VALUE = re.compile(rf"([0-9]+):({_REAL.pattern})", re.IGNORECASE)
_FIELD_INDEX_VALUE = re.compile(rf"([0-9]+):{_INDEX_VALUE.pattern}", re.IGNORECASE)
_LARGEST_WEIGHT = 3.4e38
_DENSE_TYPES, _ID_TYPES = ("float", "dense"), ("", "uint64", "id")


def libsvm(line: str) -> list[Entry]:
    entries, tokens = _labelled(line)
    for token in tokens:
        if match := _INDEX_VALUE.fullmatch(token):
            entries.append((FEATURES, _index(match[1]), _weight(match[2])))
        elif not token.startswith("qid:"):
            raise ValueError(f"{token[:50]!r} is not index:value, with a finite value")
    return entries


def libffm(line: str) -> list[Entry]:
    entries, tokens = _labelled(line)
    for token in tokens:
        if not (match := _FIELD_INDEX_VALUE.fullmatch(token)):
            raise ValueError(f"{token[:50]!r} is not field:index:value, with a finite value")
        entries.append((_index(match[1]), _index(match[2]), _weight(match[3])))
    return entries


def slot_id(line: str) -> list[Entry]:
    return [(slot, text, 1) for slot, text in _pairs(line, 0, "slot:id")]


def id_slot(line: str) -> list[Entry]:
    return [(slot, text, 1) for text, slot in _pairs(line, 1, "id:slot")]


def multislot(names: list[str], of_ids: set[str], line: str) -> list[Entry]:
    slots = counted_values(line)
    if len(slots) != len(names):
        raise ValueError(f"it holds {len(slots)} slots, but the schema has {len(names)}")
    entries: list[Entry] = []
    for name, texts in zip(names, slots, strict=True):
        if name in of_ids and "." in "".join(texts):
            raise ValueError(f"{name!r} holds a fraction, but --slots lacks {name}:float")
        entries += [(name, text, 1) for text in texts]
    return entries


def counted_values(line: str) -> list[list[str]]:
    """MultiSlot's slots: each is a count, and then that many values."""
    tokens, slots, at = line.split(), list[list[str]](), 0
    while at < len(tokens):
        count = tokens[at]
        if not count.isdecimal() or at + int(count) >= len(tokens):
            raise ValueError(
                f"slot {len(slots) + 1} starts with {count[:50]!r}, which is not the count of "
                "the values after it"
            )
        slots.append(tokens[at + 1 : at + 1 + int(count)])
        at += 1 + int(count)
    return slots


def read_schema(text: str) -> dict[str, bool]:
    """The names in --slots, and whether each is dense."""
    schema = {}
    for entry in expand_names(text):
        name, _, kind = map(str.strip, entry.partition(":"))
        if (
            not name
            or ".." in name
            or name in schema
            or kind.lower() not in _DENSE_TYPES + _ID_TYPES
        ):
            raise InputError(
                f"--slots has {entry!r}, but must name each slot once, in the file's order, with "
                ":float after a dense one. For example: label,dense:float,C1..C26"
            )
        schema[name] = kind.lower() in _DENSE_TYPES
    return schema


def _labelled(line: str) -> tuple[list[Entry], list[str]]:
    """The label, if the line has one, and the tokens between it and any comment."""
    tokens = line.partition("#")[0].split()
    if ":" in tokens[0]:
        return [], tokens
    if not _REAL.fullmatch(tokens[0]):
        raise ValueError(f"the label is {tokens[0][:50]!r}, which is not one number")
    return [(LABEL, tokens[0], 1)], tokens[1:]


def _pairs(line: str, slot_side: int, form: str) -> list[list[str]]:
    pairs = [token.split(":") for token in line.split()]
    for pair in pairs:
        if len(pair) != 2 or not pair[slot_side]:
            raise ValueError(f"{':'.join(pair)[:50]!r} is not {form}")
    return pairs


def _index(digits: str) -> str:
    digits = digits.lstrip("0") or "0"
    if len(digits) >= 20 and (len(digits) > 20 or int(digits) >> 64):
        raise ValueError(f"the index {digits[:50]} does not fit in 64 bits")
    return digits


def _weight(text: str) -> float:
    if abs(weight := float(text)) > _LARGEST_WEIGHT:
        raise ValueError(f"the value {text[:50]} is too large for a 32-bit float")
    return weight
