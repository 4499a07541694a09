"""Ways to distribute training, by name: ours, those that packages register, any module:Class."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from typing import Any

from psbench.cluster.codecs import compression
from psbench.config import Option, Options, choose, listed, option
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
from psbench.strategies.parameter_server import AsynchronousServer, BoundedServer, SynchronousServer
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
    }
)


def declared(kind: type[Strategy]) -> dict[str, Any]:
    """A strategy's `defaults`, with those that it inherits."""
    return {n: d for base in kind.__mro__[::-1] for n, d in vars(base).get("defaults", {}).items()}


FLAGS: dict[str, Option] = {
    name: option for kind in STRATEGIES.values() for name, option in declared(kind).items()
}


@dataclass(frozen=True, kw_only=True)
class StrategyOptions(Options):
    title = "Strategies"
    compress: str | None = option(None, "fp16, bf16, or topk:R to send the largest share R.")
    strategy_options: str | None = option(None, "NAME=VALUE,... for a strategy of your own.")
    strategy_flags: Mapping[str, Any] = field(default_factory=dict)  # the values of FLAGS

    def __post_init__(self) -> None:
        super().__post_init__()
        compression(self.compress)
        values = {n: o.checked(n, self.strategy_flags.get(n, o.default)) for n, o in FLAGS.items()}
        object.__setattr__(self, "strategy_flags", values)

    @classmethod
    def declared(cls) -> dict[str, Option]:
        flags = {name: replace(o, group=StrategyOptions.title) for name, o in FLAGS.items()}
        return super().declared() | flags

    def options_of(self, kind: type[Strategy]) -> dict[str, Any]:
        """A strategy's own: from --strategy-options, or else their flags, or else its defaults."""
        texts, options = self._texts(), {}
        for name, default in declared(kind).items():
            option = default if isinstance(default, Option) else Option(default)
            value = self.strategy_flags[name] if option is FLAGS.get(name) else option.default
            if name in texts:
                value = option.checked(name, _parsed(name, texts[name], option))
            options[name] = (
                option.usual if value is None and isinstance(option, Interval) else value
            )
        return options

    def require_known_options(self, kinds: Iterable[type[Strategy]]) -> None:
        known = {name: None for kind in kinds for name in self.options_of(kind)}
        if unknown := [name for name in self._texts() if name not in known]:
            raise InputError(
                f"no chosen strategy has the option {unknown[0]!r}. They have: "
                f"{', '.join(known) or 'none'}."
            )

    def _texts(self) -> dict[str, str]:
        pairs = (item.partition("=") for item in listed(self.strategy_options or ""))
        return {name.strip(): text.strip() for name, _, text in pairs}


def _parsed(name: str, text: str, option: Option) -> Any:
    try:
        return (
            {"true": True, "false": False}[text.lower()]
            if option.kind is bool
            else option.kind(text)
        )
    except (ValueError, KeyError):
        like = getattr(option, "usual", option.default)
        raise InputError(
            f"the option {name} is {text!r}, but needs a value like {like!r}."
        ) from None
