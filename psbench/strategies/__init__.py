"""Ways to distribute training, by name: ours, those that packages register, any module:Class."""

import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, make_dataclass, replace
from importlib.metadata import entry_points
from types import NoneType
from typing import TYPE_CHECKING, Any, Self

from psbench.cluster.codecs import compression
from psbench.config import Option, Options, choose, option, value_of
from psbench.errors import InputError
from psbench.importing import imported
from psbench.strategies.allreduce import Allreduce
from psbench.strategies.base import Interval, Strategy
from psbench.strategies.cached import Cached
from psbench.strategies.downpour import Downpour
from psbench.strategies.geo import Geo
from psbench.strategies.heter import Heter
from psbench.strategies.hogwild import Hogwild
from psbench.strategies.hybrid import Hybrid
from psbench.strategies.ps_async import AsynchronousServer, BoundedServer
from psbench.strategies.ps_buffered import Buffered
from psbench.strategies.ps_sync import SynchronousServer
from psbench.strategies.sharded import Sharded
from psbench.strategies.single import Single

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
    if (kind.fetch, kind.finish_pull) == (Strategy.fetch, Strategy.finish_pull):
        missing.append("fetch")
    if not hasattr(kind, "synchronous"):
        missing.append("synchronous")
    if missing:
        raise InputError(f"the strategy {name} must define {' and '.join(missing)}.")
    return kind


def _registered() -> dict[str, str]:
    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINTS)}


STRATEGIES = Registry(
    {
        "single": Single,
        "allreduce": Allreduce,
        "hogwild": Hogwild,
        "ps-sync": SynchronousServer,
        "ps-ssp": BoundedServer,
        "ps-async": AsynchronousServer,
        "downpour": Downpour,
        "geo": Geo,
        "sharded": Sharded,
        "hybrid": Hybrid,
        "heter": Heter,
        "ps-cached": Cached,
        "ps-buffered": Buffered,
    }
)


def declared(kind: type[Strategy]) -> dict[str, Option]:
    """A strategy's `defaults`, with those that it inherits."""
    return {
        name: default if isinstance(default, Option) else Option(default)
        for base in kind.__mro__[::-1]
        for name, default in vars(base).get("defaults", {}).items()
    }


FLAGS: dict[str, Option] = {
    name: option for kind in STRATEGIES.values() for name, option in declared(kind).items()
}


_TITLE = "Strategies"
_PAIRS = Option(None, "NAME=VALUE,... for any chosen strategy.", str | None, group=_TITLE)

if TYPE_CHECKING:
    _Flags = Options
else:  # an ordinary field for each
    _Flags = make_dataclass(
        "_Flags",
        [(name, own.type or own.kind, own.as_field()) for name, own in FLAGS.items()],
        bases=(Options,),
        namespace={"title": _TITLE},
        frozen=True,
        kw_only=True,
    )


@dataclass(frozen=True, kw_only=True)
class StrategyOptions(_Flags):
    title = _TITLE
    compress: str | None = option(
        None,
        "Gradients in fp16 or bf16, rows too with fp16:rows or bf16:rows, or topk:R to send "
        "the largest share R.",
    )
    # From --strategy-options or keywords. After `for_strategies`: typed, and without any flag's.
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        compression(self.compress)

    @classmethod
    def declared(cls) -> dict[str, Option]:
        return super().declared() | {"strategy_options": _PAIRS}

    @classmethod
    def of(cls, strategy_options: str | None = None, **values: Any) -> Self:
        """From values named as their flags are."""
        return cls(**{"options": pairs_in(strategy_options or ""), **values})

    def flat(self) -> dict[str, Any]:
        """What `of` takes, as records and checkpoints store it."""
        text = ",".join(f"{name}={value}" for name, value in self.options.items())
        values = vars(self) | {"strategy_options": text or None}
        return {name: values[name] for name in self.declared()}

    def for_strategies(self, kinds: Iterable[type[Strategy]]) -> Self:
        """Each of `options` goes to its flag if it has one, and else gets its strategy's type."""
        known = [pair for kind in kinds for pair in declared(kind).items()]
        flags, options = {}, {}
        for name, given in self.options.items():
            if not (owners := [own for other, own in known if other == name]):
                names = ", ".join(dict(known)) or "none"
                raise InputError(f"no chosen strategy has the option {name!r}. They have: {names}.")
            values = [_typed(name, given, own) for own in owners]
            for own, value in zip(owners, values, strict=True):
                if own is FLAGS.get(name):
                    flags[name] = value
                else:  # where strategies disagree on its type, each reads it for itself
                    options[name] = value if len(set(map(type, values))) == 1 else given
        return replace(self, options=options, **flags)

    def options_of(self, kind: type[Strategy]) -> dict[str, Any]:
        """All of one strategy's options: what was given, or else its defaults."""
        options = {}
        for name, own in declared(kind).items():
            value = vars(self)[name] if own is FLAGS.get(name) else own.default
            if name in self.options:
                value = _typed(name, self.options[name], own)
            options[name] = own.usual if value is None and isinstance(own, Interval) else value
        return options


def pairs_in(text: str) -> dict[str, str]:
    """From NAME=VALUE,NAME=VALUE. A value may hold commas, as in columns=user,item."""
    pairs = (item.partition("=") for item in re.split(",(?=[^,=]*=)", text) if item.strip(", "))
    return {name.strip(", "): value.strip(", ") for name, _, value in pairs}


def _typed(name: str, given: Any, option: Option) -> Any:
    """Text is read as the option's type, and so is anything given for a number or a switch."""
    kind = option.kind
    if kind is not NoneType and (isinstance(given, str) or kind in (bool, int, float, str)):
        given = value_of(kind, str(given), f"the option {name} is {given!r}")
    return option.checked(name, given)
