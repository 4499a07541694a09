"""Kernels whose time is counted from the bytes that they touch, where this machine's is wrong.

That is so on a simulated GPU, in a table far larger than the one at hand, and in a *miniature*,
whose arrays stand for ones that are `scale` times as large.
"""

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from psbench.cluster.cards import LAUNCH_S, Card
from psbench.cluster.simulated.scheduler import local
from psbench.tables.backend import ThreadedBackend, cpu_backend
from psbench.tables.optimizers import RULES
from psbench_kernels import Array

_LINE_BYTES, _CORE_BYTES_PER_S = 64, 20e9
_LEAST_NOTED_BYTES = 2**12
# From scripts/lookup-costs: a table's bytes, and the time to find, read and update one of its rows.
_TABLE_BYTES = (3e6, 9e6, 36e6, 142e6, 569e6, 2278e6, 7874e6)
_KEY_S = (16e-9, 24e-9, 31e-9, 33e-9, 39e-9, 78e-9, 102e-9)


def key_s(table_bytes: float) -> float:
    """Beyond the largest table that was measured, each doubling adds what the last ones did."""
    sizes, at = np.log(_TABLE_BYTES), math.log(max(table_bytes, 1))
    slope = (_KEY_S[-1] - _KEY_S[-3]) / (sizes[-1] - sizes[-3])
    return float(np.interp(at, sizes, _KEY_S) + slope * max(at - sizes[-1], 0))


def _of_rule(rows: Array, numbers: Array, grads: Array, *_: object) -> tuple[int, int]:
    return len(numbers), 2 * len(numbers) * rows.strides[0] + grads.nbytes


# For kernels that reach into a table: how many rows, and the bytes that they touch besides.
_REACHES: dict[str, Callable[..., tuple[int, int]]] = {
    "find": lambda index, keys, numbers: (len(keys), 2 * keys.nbytes),
    "find_or_insert": lambda index, size, rows, keys, *_: (len(keys), 2 * keys.nbytes),
    "gather": lambda rows, numbers, out: (len(numbers), 2 * out.nbytes),
    **{name.replace("-", "_"): _of_rule for name in (*RULES, "ctr_push")},
}


def _of_all(*arguments: object) -> tuple[int, int]:
    return 0, sum(own.nbytes for own in arguments if isinstance(own, np.ndarray))


class CountingBackend(ThreadedBackend):
    """It computes on the host, and charges the rank's clock as a card or a core would."""

    def __init__(self, card: Card | None = None, scale: int = 1) -> None:
        super().__init__(cpu_backend().kernels)
        self.is_gpu, self._card, self._scale = card is not None, card, scale
        self.kernels = cast(Any, _Kernels(self.kernels, self._run))
        self.xp = _Arrays()
        self.further_key_s = 0.0  # that a core takes, since the real tables are larger

    def to_device(self, array: Array) -> Array:
        if self._card:
            local.actor.charge(LAUNCH_S + self.crossing_s(array))
        return array

    to_host = to_device

    def crossing_s(self, array: Array) -> float:
        """Between the host and the card."""
        assert self._card is not None
        return self._scale * array.nbytes / self._card.host_bytes_per_s

    def _run(self, name: str, kernel: Callable[..., None], *arguments: Any) -> None:
        actor, counts = local.actor, self._card or self._scale > 1
        if counts:
            actor.tick()
        kernel(*arguments)
        if not (counts or self.further_key_s):
            return
        rows, size_bytes = _REACHES.get(name, _of_all)(*arguments)
        size_bytes = self._scale * (size_bytes + rows * _LINE_BYTES)
        further_s = self._scale * rows * self.further_key_s / 3  # to find, to read, to update
        if self._card:
            actor.instead(LAUNCH_S + self._card.touching_s(size_bytes))
        elif counts:
            actor.instead((size_bytes / _CORE_BYTES_PER_S + further_s) * actor.slowness)
        elif rows:
            actor.charge(further_s * actor.slowness)


class _Kernels:
    def __init__(self, real: Any, run: Callable[..., None]) -> None:
        self._real, self._run = real, weakref.WeakMethod(run)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        if callable(found):
            found = partial(self._call, name, found)
        setattr(self, name, found)
        return found

    def _call(self, *arguments: Any) -> None:
        cast(Any, self._run())(*arguments)


class _Arrays:
    """NumPy, and a note of the arrays that it has made."""

    def __init__(self) -> None:
        self._made = weakref.WeakValueDictionary[int, Array]()
        self.empty, self.zeros = (partial(_noted, self._made, f) for f in (np.empty, np.zeros))

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def held_bytes(self) -> int:
        return sum(array.nbytes for array in self._made.values())


def _noted(made: Any, make: Callable[..., Array], *arguments: Any, **keywords: Any) -> Array:
    if (array := make(*arguments, **keywords)).nbytes >= _LEAST_NOTED_BYTES:
        made[id(array)] = array
    return array
