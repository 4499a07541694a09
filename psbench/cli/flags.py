"""Giving a command one flag for each setting."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from psbench.config import Settings, flag, overlay, read_config

_CONFIG = typer.Option(metavar="FILE.toml", help="Settings from a file; flags override them.")


def with_settings(
    command: Callable[[Settings], None], only: Sequence[str] = ()
) -> Callable[..., None]:
    """For a command that takes every setting of a run, or `only` these."""
    taken = [setting for setting in fields(Settings) if not only or setting.name in only]
    parsed = with_flags(lambda given: command(Settings(**given)), taken)
    parsed.__doc__ = command.__doc__
    return parsed


def with_flags(
    command: Callable[[dict[str, Any]], None], settings: Sequence[Field[Any]]
) -> Callable[..., None]:
    """`command` gets those of these settings that a flag or the config file gave."""

    def parsed(context: typer.Context, config: Path | None, **values: Any) -> None:
        given = {name: value for name, value in values.items() if _was_given(context, name)}
        command(overlay(read_config(config, settings) if config else {}, given))

    def parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
        kind = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(name, kind, annotation=annotation, default=default)

    parameters = [parameter("context", typer.Context, inspect.Parameter.empty)]
    for setting in settings:
        option = typer.Option(flag(setting.name), help=setting.metadata["help"])
        parameters.append(parameter(setting.name, Annotated[setting.type, option], setting.default))
    parameters.append(parameter("config", Annotated[Path | None, _CONFIG], None))
    parsed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    parsed.__annotations__ = {p.name: p.annotation for p in parameters}
    parsed.__doc__ = command.__doc__
    return parsed


def _was_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"
