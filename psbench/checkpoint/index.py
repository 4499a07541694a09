"""The index of the pieces that one save wrote of one shard. It finds a key without reading them.

An entry is a key's hash, whose low bits are replaced by its place: piece × stride + row.
"""

from collections.abc import Sequence

import numpy as np

from psbench_kernels import Array
from psbench_kernels.hashing import mix


def layout(rows_by_piece: Sequence[int]) -> tuple[int, int]:
    """The stride, and the mask of an entry's place."""
    stride = max(rows_by_piece)
    return stride, (1 << (stride * len(rows_by_piece)).bit_length()) - 1


def index_of(keys_by_piece: list[Array]) -> Array:
    """The rising entries. It empties the list as it goes, to need no second copy of the keys."""
    sizes = list(map(len, keys_by_piece))
    (stride, mask), entries, end = layout(sizes), np.empty(sum(sizes), np.uint64), sum(sizes)
    while keys_by_piece:
        keys = keys_by_piece.pop()
        places = np.arange(len(keys), dtype=np.uint64) + np.uint64(len(keys_by_piece) * stride)
        entries[end - len(keys) : end] = mix(keys) & ~np.uint64(mask) | places
        end -= len(keys)
    entries.sort()
    return entries
