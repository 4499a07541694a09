"""The user's own code, named as module:attribute; and modules that load only once used."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from psbench.errors import InputError


def imported(what: str, reference: str) -> Any:
    module, _, attribute = reference.partition(":")
    if str(Path.cwd()) not in sys.path:  # `python -m psbench` looks there, but `psbench` does not
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"cannot load the {what} {reference}: {error}. Name it as module:name, without .py, "
            "with the module in this folder or on PYTHONPATH."
        ) from error


class Lazy:
    """A module that is imported at first use, so that commands which need none of it start fast."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        setattr(self, attribute, value := getattr(import_module(self._name), attribute))
        return value
