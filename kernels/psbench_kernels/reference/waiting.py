"""Counting keys that have no row yet. The counts lie on the host, so there is no CUDA twin.

An entry is a uint64, and 0 where there is none. `hashing` names its three fields. The caller keeps
the entries from filling up. Where one lies is each backend's choice: here they are simply listed.
"""

import numpy as np

from psbench_kernels import Array
from psbench_kernels.hashing import COUNT, FINGERPRINT, FRESH


def add_counts(entries: Array, size: Array, additions: Array, goal: int, reached: Array) -> None:
    """Add each entry of `additions` to the one with its fingerprint, or else to a new one.

    `size[0]` (int64) counts the entries. Where a count has reached `goal`, it starts again from 0,
    and `reached` (bool) says so. An addition is FRESH, unless its count stays below the goal.
    """
    places = {int(entry & FINGERPRINT): at for at, entry in enumerate(entries[: size[0]])}
    for i, addition in enumerate(additions):
        at = places.setdefault(int(addition & FINGERPRINT), len(places))
        count = (entries[at] & COUNT) + (addition & COUNT)
        reached[i] = count >= goal
        entries[at] = (entries[at] | addition) & (FINGERPRINT | FRESH)
        entries[at] |= np.uint64(0) if reached[i] else count
    size[0] = len(places)
