"""Counting keys that have no row yet, by linear probing."""

from typing import Any

import numpy as np

from psbench_kernels import Array
from psbench_kernels.cpu.jit import inlined, kernel
from psbench_kernels.cpu.memory import AHEAD, address, prefetch
from psbench_kernels.hashing import COUNT, EMPTY, FINGERPRINT, FRESH


@inlined
def _home(entries: Array, entry: np.uint64) -> Any:
    """From the fingerprint's low bits, as all keys of a shard have like high ones."""
    share = np.float64((entry >> np.uint64(8)) & np.uint64(2**36 - 1)) * 2.0**-36
    return np.int64(share * len(entries))


@kernel
def add_counts(entries: Array, size: Array, additions: Array, goal: int, reached: Array) -> None:
    for i in range(len(additions)):
        prefetch(address(entries, _home(entries, additions[min(i + AHEAD, len(additions) - 1)])))
        addition = additions[i]
        at = _home(entries, addition)
        while entries[at] != EMPTY and (entries[at] ^ addition) & FINGERPRINT:
            at = at + 1 if at + 1 < len(entries) else 0
        size[0] += entries[at] == EMPTY
        count = (entries[at] & COUNT) + (addition & COUNT)
        reached[i] = np.int64(count) >= goal
        entries[at] = (entries[at] | addition) & (FINGERPRINT | FRESH)
        if not reached[i]:
            entries[at] |= count
