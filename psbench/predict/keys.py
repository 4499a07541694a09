"""Keys that repeat as those of a record's data do."""

import math

import numpy as np

from psbench.record import TableFacts
from psbench_kernels import Array
from psbench_kernels.hashing import mix

_FITTED_SAMPLES = 2.0 ** np.arange(3, 25)
_RATES = 2.0 ** np.arange(-30, 3)  # how often a key occurs in a sample
_ITERATIONS = 3000


def distinct_keys(table: TableFacts, samples: float) -> float:
    """Between the measured counts and beyond the last, a power law (Heaps' law)."""
    x, y = np.log(table.samples), np.log1p(table.distinct_keys)
    at = math.log(max(samples, 1))
    # Over a factor of four, since the last two counts may lie too close for a slope.
    slope = (y[-1] - np.interp(x[-1] - math.log(4), x, y)) / math.log(4)
    keys = math.expm1(np.interp(at, x, y) + np.clip(slope, 0, 1) * max(0, at - x[-1]))
    return min(keys, table.rows or math.inf)


class Keys:
    """Classes of keys, each with one rate, in the numbers that give the table's distinct keys."""

    def __init__(self, table: TableFacts) -> None:
        self._per_sample = table.keys_per_sample
        wanted = [max(distinct_keys(table, samples), 1e-9) for samples in _FITTED_SAMPLES]
        # Each line says what a key of each class adds to one figure, as a share of that figure.
        seen = -np.expm1(-np.outer(_FITTED_SAMPLES, _RATES)) / np.array(wanted)[:, None]
        lines = np.vstack([seen, _RATES / self._per_sample])
        self._counts = 1 / lines.sum(0)
        for _ in range(_ITERATIONS):  # Richardson and Lucy's, which keeps the counts positive
            self._counts *= lines.T @ (1 / (lines @ self._counts)) / lines.sum(0)
        self._scale, self._keys = 0, np.empty(0, np.uint64)

    def of(self, samples: int, scale: int = 1) -> Array:
        """Those of so many samples. Of every `scale` keys one is kept, with all its occurrences."""
        count = math.ceil(samples * self._per_sample / scale)
        if scale != self._scale or count > len(self._keys):
            rng, shares = np.random.default_rng(0), self._counts * _RATES
            classes = rng.choice(len(shares), count, p=shares / shares.sum())
            ids = (rng.random(count) * self._counts[classes] / scale).astype(np.uint64)
            self._scale, self._keys = scale, mix(ids << np.uint64(8) | classes.astype(np.uint64))
        return self._keys[:count]
