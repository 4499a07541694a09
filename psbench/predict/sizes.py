"""How many rows and bytes a number of samples touches."""

import math
from typing import NamedTuple

import numpy as np

from psbench.record import Record, TableFacts

KEY_BYTES = 8


class Rows(NamedTuple):
    """Distinct rows, over all sparse tables."""

    keys: float
    weight_bytes: float
    held_bytes: float

    @property
    def key_bytes(self) -> float:
        return KEY_BYTES * self.keys


class Sizes:
    def __init__(self, record: Record, batch: float) -> None:
        self.batch, self.train_rows = batch, record.data.train_rows
        self._sparse = [table for table in record.tables if table.sparse and table.samples]
        dense = [table for table in record.tables if not table.sparse]
        self.dense_bytes = sum(table.row_bytes for table in dense)
        self.dense_held_bytes = sum(table.held_row_bytes for table in dense)
        self.occurrences = batch * sum(table.keys_per_sample for table in self._sparse)
        self.merge_steps, self.pull_every, self.geo_steps = (
            record.config.get(name) or 1 for name in ("merge_steps", "pull_every", "geo_steps")
        )

    def rows(self, batches: float) -> Rows:
        counts = [(distinct_keys(table, batches * self.batch), table) for table in self._sparse]
        return Rows(
            sum(count for count, _ in counts),
            sum(count * table.row_bytes for count, table in counts),
            sum(count * table.held_row_bytes for count, table in counts),
        )

    def all_rows(self) -> Rows:
        """Of one epoch."""
        return self.rows(self.train_rows / self.batch)


def distinct_keys(table: TableFacts, samples: float) -> float:
    """Between the measured counts and beyond the last, a power law (Heaps' law)."""
    x, y = np.log(table.samples), np.log1p(table.distinct_keys)
    at = math.log(max(samples, 1))
    # Over a factor of four, since the last two counts may lie too close for a slope.
    slope = (y[-1] - np.interp(x[-1] - math.log(4), x, y)) / math.log(4)
    return math.expm1(np.interp(at, x, y) + np.clip(slope, 0, 1) * max(0, at - x[-1]))
