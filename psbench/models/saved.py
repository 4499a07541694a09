"""A saved model's weights, as a task gets them for serving."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from psbench.errors import InputError
from psbench.tables.backend import cpu_backend
from psbench.tables.keys import Deduplicator
from psbench.tables.spec import Params, Rows
from psbench_kernels import Array


@dataclass(frozen=True, kw_only=True)
class Saved:
    weights: dict[str, Array] = field(default_factory=dict)
    rows: dict[str, Callable[[Array], Array]] = field(default_factory=dict)  # from keys
    registered: dict[str, Any] = field(default_factory=dict)
    export: Path | None = None  # in place of all those
    _keys: Deduplicator = field(default_factory=lambda: Deduplicator(cpu_backend()))

    def params(self, keys: Mapping[str, Array]) -> Params:
        """For the keys of one table at most. They last until the next call."""
        params = Params(self.weights, {}, {})
        for name, own in keys.items():
            params.keys[name], inverse = self._keys.distinct(own)
            params.rows[name] = Rows(self.rows[name](params.keys[name]), inverse)
        return params

    def require_fit(self, shapes: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
        """A sparse table's shape is ("rows", width)."""
        theirs: dict[str, Any] = {name: tuple(own.shape) for name, own in weights.items()}
        for name, rows in self.rows.items():
            theirs[name] = "rows", rows(np.empty(0, np.uint64)).shape[1]
        for name in {**shapes, **theirs}:
            if shapes.get(name) != theirs.get(name):
                raise InputError(
                    f"{name} is {theirs.get(name, 'absent')} in the checkpoint, but "
                    f"{shapes.get(name, 'absent')} here. Use the model that was saved."
                )
