"""From keys to row numbers, and from row numbers to weights.

An index is uint64 `[capacity, 2]`, all zeros when empty; its capacity is a power of two, and the
caller keeps it from filling up. Where an entry lies is each backend's choice: here they are
simply listed.
"""

import numpy as np

from psbench_kernels import Array
from psbench_kernels.hashing import DRAW_RANGE, EMPTY, FIRST_ROW, GOLDEN, mix


def find(index: Array, keys: Array, numbers: Array) -> None:
    """Write each key's row number to `numbers` (int64), or -1 where it has no row."""
    entries = index[index[:, 1] != EMPTY]
    entries = entries[np.argsort(entries[:, 0])]
    known = np.isin(keys, entries[:, 0])
    numbers[:] = -1
    numbers[known] = entries[np.searchsorted(entries[:, 0], keys[known]), 1] - FIRST_ROW


def find_or_insert(
    index: Array,
    size: Array,
    rows: Array,
    keys: Array,
    count: Array | None,
    numbers: Array,
    width: int,
    seed: np.uint64,
    scale: float,
) -> None:
    """As `find`, but a new key takes the next free row. Keys may repeat.

    `size[0]` (int64) counts the rows in use; the others are zero. A new row's first `width`
    values are uniform in ±`scale`, and depend only on `seed`, the key and the column.
    With a `count`, only the first `count[0]` keys are real, and only they get a number.
    """
    if count is not None:
        keys, numbers = keys[: count[0]], numbers[: count[0]]
    find(index, keys, numbers)
    new = np.unique(keys[numbers < 0])
    free = np.arange(size[0], size[0] + len(new))
    index[free, 0], index[free, 1] = new, free.astype(np.uint64) + FIRST_ROW
    size[0] += len(new)
    bits = mix(mix(new ^ seed)[:, None] + GOLDEN * np.arange(1, width + 1, dtype=np.uint64))
    draws = (bits >> np.uint64(40)).astype(np.int64) - DRAW_RANGE
    rows[free, :width] = draws.astype(rows.dtype) * rows.dtype.type(scale / DRAW_RANGE)
    find(index, keys, numbers)


def reindex(old: Array, new: Array) -> None:
    """Enter all that `old` holds into `new`, which is empty and larger."""
    new[: len(old)] = old


def gather(rows: Array, numbers: Array, out: Array) -> None:
    """Copy the leading columns of the numbered rows to `out`. Row -1 reads as zeros."""
    out[:] = 0
    out[numbers >= 0] = rows[numbers[numbers >= 0], : out.shape[1]]
