"""How options are declared. Each is a flag, a key of a config file and a key of the record.

A part of psbench declares its options beside itself, as a small subclass of `Options`. None means
"choose for me".
"""

import difflib
import math
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, get_args, get_type_hints

from psbench.errors import InputError

SCHEMA = 1
COMMON = "Common"  # the first group in --help
BITS_PER_S = {"mbit": 1e6, "gbit": 1e9}
SECONDS = {"us": 1e-6, "ms": 1e-3}
LONG_SECONDS = {"s": 1, "min": 60, "d": 86_400, "m": 60, "h": 3600}
BYTES = {"mib": 2**20, "gib": 2**30, "tib": 2**40, "tb": 1e12, "mb": 1e6, "gb": 1e9}
_OLD_KEYS = {"target_auc": "target"}  # that config files may still have
_TRUTHS = {"true": True, "on": True, "false": False, "off": False}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false"}
_ENDLESS = 1e9  # JSON has no infinity


@dataclass(frozen=True)
class Option:
    default: Any
    help: str = ""
    type: Any = None  # if not that of the default
    least: float | None = None
    most: float = math.inf
    choices: Sequence[str] = ()
    group: str = ""  # its heading in --help
    endless: bool = False  # whether it may be inf

    @property
    def kind(self) -> Any:
        """What turns a flag's text into a value."""
        return (*get_args(self.type), self.type or type(self.default))[0]

    def as_field(self) -> Any:
        return field(default=self.default, metadata={"option": self})

    def checked(self, name: str, value: Any) -> Any:
        """The value, with a choice spelled as ours."""
        if value is None:
            return None
        if self.endless and value == math.inf:
            return _ENDLESS
        if isinstance(value, float) and not math.isfinite(value):
            finite = "" if math.isnan(value) else "finite "
            raise InputError(f"{flag(name)} is {value}, which is not a {finite}number. Give one.")
        if self.least is not None and not self.least <= value <= self.most:
            span = f"from {self.least} to {self.most}"
            limit = f"at least {self.least}" if self.most == math.inf else span
            raise InputError(f"{flag(name)} is {value}, but must be a number {limit}.")
        return choose(f"{flag(name)} value", value, self.choices) if self.choices else value


def option(default: Any, help: str, **rules: Any) -> Any:
    """A field of `Options`. `rules` are those of `Option`."""
    return Option(default, help, **rules).as_field()


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options. A command's settings inherit from all the groups that it needs."""

    title: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for entry in fields(self):
            if declared := entry.metadata.get("option"):
                value = declared.checked(entry.name, getattr(self, entry.name))
                object.__setattr__(self, entry.name, value)

    @classmethod
    def declared(cls) -> dict[str, Option]:
        """Group after group, in the order in which they are inherited."""
        return dict(cls._declared())

    @classmethod
    @cache
    def _declared(cls) -> dict[str, Option]:
        entries, found = {entry.name: entry for entry in fields(cls)}, dict[str, Option]()
        types = get_type_hints(cls)  # a module may postpone its annotations
        for owner in cls.__mro__:
            for name in vars(owner):
                if name in entries and name not in found:
                    declared = entries[name].metadata["option"]
                    group = declared.group or getattr(owner, "title", "")
                    found[name] = replace(declared, type=types[name], group=group)
        return found


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def choose(what: str, name: str, known: Iterable[str]) -> str:
    """`name` as it is spelled among `known`."""
    known, spelled = list(known), name.strip().lower()
    if spelled in known:
        return spelled
    close = difflib.get_close_matches(spelled, known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(known)}."
    raise InputError(f"unknown {what} {name!r}. {hint}")


def listed(names: str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()]


def value_of(kind: Any, text: str, given: str) -> Any:
    """An option's value from its text. `given` says where that was, to start an error with."""
    try:
        return _TRUTHS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        raise InputError(f"{given}, but it must be {_KINDS.get(kind, 'another value')}.") from None


def whole_number(what: str, text: str, least: int, most: int) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or not least <= int(text) <= most:
        raise InputError(f"{what} has {text!r}. Give whole numbers from {least} to {most}.")
    return int(text)


def quantity(what: str, text: str, units: Mapping[str, float]) -> float:
    """From a number and one of these units, of which the last two serve as examples."""
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) *([a-z]*)", text.strip().lower())
    if not found or found[2] not in units:
        examples = " or ".join(f"10{unit}" for unit in list(units)[-2:])
        raise InputError(f"{what} has {text!r}. Give a number and a unit, such as {examples}.")
    return float(found[1]) * units[found[2]]


def budget_s(text: str) -> float:
    if not (seconds := quantity("--budget", text, LONG_SECONDS)):
        raise InputError(f"--budget is {text}, but must be above 0.")
    return seconds


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as TOML in UTF-8: {error}") from error


def read_config(path: Path, known: Mapping[str, Option]) -> dict[str, Any]:
    """The settings in a TOML file. Each value is read as its flag would read it."""
    table = read_toml(path)
    if (schema := table.pop("schema", SCHEMA)) != SCHEMA:
        raise InputError(f"{path} has schema {schema!r}; this psbench reads {SCHEMA}. Upgrade it.")
    kinds = {name: declared.kind for name, declared in known.items()}
    settings = {}
    for key, value in table.items():
        if isinstance(value, dict):
            raise InputError(f"{path} has a section [{key}]. Put settings at the top level.")
        spelled = key.strip().lower().replace("-", "_")
        name = choose(f"setting in {path}:", _OLD_KEYS.get(spelled, spelled), kinds)
        if name in settings:
            raise InputError(f"{path} sets {name} twice. Remove one.")
        if kinds[name] is bool and not isinstance(value, bool):
            raise InputError(f"{path} sets {key} to {value!r}, but it must be true or false.")
        if isinstance(value, bool) and {"on", "off"} <= set(known[name].choices):
            value = "on" if value else "off"
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        settings[name] = value_of(kinds[name], text, f"{path} sets {key} to {text}")
    return settings
