"""From stored JSON to dataclasses, refusing any value that its annotation does not allow."""

import sys
from collections.abc import Collection
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, get_args, get_origin


def typed(kind: Any, value: Any, where: str, signed: Collection[str] = ()) -> Any:
    """A JSON value as an instance of the annotation `kind`. `where` names it in a ValueError.

    Only the fields named in `signed` may be negative.
    """
    origin, inner = get_origin(kind), get_args(kind)
    if kind is Any or (value is None and NoneType in inner):
        return value
    if origin is UnionType:
        return typed(inner[0], value, where, signed)
    if origin is list and isinstance(value, list):
        return [typed(inner[0], item, f"{where}[{i}]", signed) for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: typed(inner[1], item, f"{where}.{key}", signed) for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        known = {}
        for entry in fields(kind):
            if entry.name in value:
                known[entry.name] = typed(
                    entry.type, value[entry.name], f"{where}.{entry.name}", signed
                )
            elif entry.default is MISSING and entry.default_factory is MISSING:
                raise ValueError(f"{where} has no {entry.name}")
        return kind(**known)
    if kind in (str, bool) and type(value) is kind:
        return value
    # Other numbers are counts or times. NaN fails the comparison too.
    least = -sys.float_info.max if where.rpartition(".")[2] in signed else 0
    if kind in (int, float) and type(value) in (int, kind) and least <= value <= sys.float_info.max:
        return value
    raise ValueError(f"{where} cannot be {value!r:.40}")
