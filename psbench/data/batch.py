"""Rows of training data: a step's batch, or a whole data set."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from psbench.tables.backend import Backend
from psbench_kernels import Array


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Labels, dense features, and for each row and slot a bag of keys.

    Bag `row * slots + slot` is `keys[offsets[bag] - offsets[0] : offsets[bag + 1] - offsets[0]]`,
    so that a slice of rows copies nothing. Without offsets, every bag holds exactly one key.
    """

    labels: Array  # float32 [rows]: 0 or 1, a number, or a class's place
    dense: Array  # float32 [rows, features]
    keys: Array  # uint64 [occurrences]
    slots: int
    offsets: Array | None = None  # int64 [rows * slots + 1]
    values: Array | None = None  # float32 [occurrences]; a key's value is 1 without them
    weights: Array | None = None  # float32 [rows]: the factor on each row's loss
    groups: Array | None = None  # uint64 [rows], on the host: of --group
    host_offsets: Array | None = None  # with rows on a GPU, lets `slice` cut without asking it

    def __len__(self) -> int:
        return len(self.labels)

    def slice(self, start: int, stop: int) -> "Batch":
        """Rows `start` to `stop`, as views."""
        first, last = start * self.slots, stop * self.slots
        offsets = host_offsets = None
        if self.offsets is not None:
            known = self.offsets if self.host_offsets is None else self.host_offsets
            offsets, host_offsets = self.offsets[first : last + 1], known[first : last + 1]
            first, last = int(known[first] - known[0]), int(known[last] - known[0])
        return Batch(
            labels=self.labels[start:stop],
            dense=self.dense[start:stop],
            keys=self.keys[first:last],
            slots=self.slots,
            offsets=offsets,
            values=None if self.values is None else self.values[first:last],
            weights=None if self.weights is None else self.weights[start:stop],
            groups=None if self.groups is None else self.groups[start:stop],
            host_offsets=None if self.host_offsets is None else host_offsets,
        )

    @property
    def size_bytes(self) -> int:
        return sum(array.nbytes for array in self._arrays().values())

    def on(self, backend: Backend) -> "Batch":
        """These rows, which are on the host, where the backend needs them."""
        if backend.on_host:
            return self
        arrays: dict[str, Any] = {name: backend.to_device(a) for name, a in self._arrays().items()}
        return replace(self, host_offsets=self.offsets, **arrays)

    def _arrays(self) -> dict[str, Array]:
        names = "labels", "dense", "keys", "offsets", "values", "weights"
        arrays = {name: getattr(self, name) for name in names}
        return {name: array for name, array in arrays.items() if array is not None}

    def take(self, rows: Array) -> "Batch":
        """A copy of these rows, in this order. It works on the host."""
        offsets = None
        if self.offsets is None:
            positions = (rows[:, None] * self.slots + np.arange(self.slots)).ravel()
        else:
            # A row's keys lie together, so all its offsets and positions shift by one amount.
            starts = self.offsets[rows * self.slots]
            sizes = self.offsets[(rows + 1) * self.slots] - starts
            shifts = starts - (np.cumsum(sizes) - sizes)
            offsets = np.zeros(len(rows) * self.slots + 1, np.int64)
            ends = self.offsets[1:].reshape(len(self), self.slots).take(rows, axis=0)
            np.subtract(ends, shifts[:, None], out=offsets[1:].reshape(ends.shape))
            positions = np.repeat(shifts - self.offsets[0], sizes)
            positions += np.arange(len(positions))
        return Batch(
            labels=self.labels[rows],
            dense=self.dense.take(rows, axis=0),
            keys=self.keys.take(positions),
            slots=self.slots,
            offsets=offsets,
            values=None if self.values is None else self.values[positions],
            weights=None if self.weights is None else self.weights[rows],
            groups=None if self.groups is None else self.groups[rows],
        )
