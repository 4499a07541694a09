"""Slowing chosen ranks' compute, as a slower or busier machine would."""

import re
from dataclasses import dataclass

import numpy as np

from psbench.bench.pacing import Paced
from psbench.cluster.clock import clock
from psbench.data.batch import Batch
from psbench.errors import InputError
from psbench.models.base import Model
from psbench.tables.backend import Backend
from psbench.tables.spec import Params
from psbench_kernels import Array

_RANKS, _NUMBER = r"\d{1,9}(?:-\d{1,9})?", r"\d*\.?\d+"
_MOST_FACTOR = 1000


@dataclass(frozen=True)
class Straggler:
    ranks: frozenset[int] = frozenset()
    factor: float = 1.0
    chance: float = 1.0  # that a step is slow

    @classmethod
    def parse(cls, text: str | None, ranks: int) -> "Straggler":
        """From RANKS:FACTOR[:CHANCE], on a cluster of this many ranks."""
        if text is None:
            return cls()
        parts = re.fullmatch(rf"({_RANKS}(?:[,+]{_RANKS})*):({_NUMBER})(?::({_NUMBER}))?", text)
        factor, chance = (float(parts[2]), float(parts[3] or 1)) if parts else (0, 0)
        if not (parts and 1 <= factor <= _MOST_FACTOR and 0 < chance <= 1):
            raise InputError(
                f"--straggler {text} must be RANKS:FACTOR or RANKS:FACTOR:CHANCE, such as 1:4 or "
                f"1,3-5:4:0.1, with FACTOR from 1 to {_MOST_FACTOR} and CHANCE above 0 and up to 1."
            )
        spans = [[int(end) for end in span.split("-")] for span in re.split("[,+]", parts[1])]
        if not all(span[0] <= span[-1] < ranks for span in spans):
            raise InputError(f"--straggler {text} must name ranks from 0 up to {ranks - 1}.")
        slow = frozenset(rank for span in spans for rank in range(span[0], span[-1] + 1))
        return cls(slow, factor, chance)

    def slowing(self, model: Model, backend: Backend, rank: int, seed: int) -> Model:
        if rank not in self.ranks:
            return model
        return _Slowed(model, backend, self, np.random.default_rng([seed, rank]))


class _Slowed(Paced):
    """Sleeps after a gradient. Spinning would slow the ranks that share its core as well."""

    def __init__(
        self, model: Model, backend: Backend, straggler: Straggler, rng: np.random.Generator
    ) -> None:
        super().__init__(model)
        self._backend, self._straggler, self._rng, self._owed_s = backend, straggler, rng, 0.0

    def gradients(self, params: Params, batch: Batch) -> tuple[Array, dict[str, Array]]:
        if self._rng.random() >= self._straggler.chance:
            return self._model.gradients(params, batch)
        self._backend.synchronize()
        started = clock.now_s()
        outcome = self._model.gradients(params, batch)
        self._backend.synchronize()
        finished = clock.now_s()
        self._owed_s += (self._straggler.factor - 1) * (finished - started)
        if self._owed_s > 0:
            clock.sleep(self._owed_s)
            self._owed_s -= clock.now_s() - finished  # a sleep overshoots; the next repays it
        return outcome
