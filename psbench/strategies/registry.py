"""Strategies by name: ours, those that other packages register, and any module:Class."""

import inspect
from collections.abc import Iterable, Mapping
from importlib.metadata import entry_points
from typing import Any

from psbench.config import choose, listed
from psbench.errors import InputError
from psbench.importing import imported
from psbench.strategies.base import Strategy

ENTRY_POINTS = "psbench.strategies"


class Registry(dict[str, type[Strategy]]):
    """It lists the built-in strategies, and finds the others when asked for one."""

    def __missing__(self, name: str) -> type[Strategy]:
        reference = name if ":" in name else _registered()[name]
        return require_strategy(imported("strategy", reference), name)

    def spelled(self, name: str, *more: str) -> str:
        """`name` as the registry, or `more`, has it."""
        if name not in self and (":" in name or name in _registered()):
            self[name]
            return name
        return choose("strategy", name, [*self, *more])


def require_strategy(kind: Any, name: str) -> type[Strategy]:
    if not (isinstance(kind, type) and issubclass(kind, Strategy)):
        raise InputError(f"{name} is no strategy: make it a subclass of psbench.strategy.Strategy.")
    missing = sorted(kind.__abstractmethods__) if inspect.isabstract(kind) else []
    if missing := missing + ["synchronous"] * (not hasattr(kind, "synchronous")):
        raise InputError(f"the strategy {name} must define {' and '.join(missing)}.")
    return kind


def require_known_options(text: str | None, kinds: Iterable[type[Strategy]]) -> None:
    kinds = list(kinds)
    known: Mapping[str, Any] = {name: None for kind in kinds for name in kind.defaults}
    for option in listed(text or ""):
        if (name := option.partition("=")[0].strip()) not in known:
            raise InputError(
                f"no chosen strategy has the option {name!r}. They have: "
                f"{', '.join(known) or 'none'}."
            )
    for kind in kinds:
        kind.options_from(text)


def _registered() -> dict[str, str]:
    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINTS)}
