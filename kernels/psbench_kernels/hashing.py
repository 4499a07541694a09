"""The hashes that every backend shares. They work on uint64 scalars and arrays alike.

Changing one changes every row's initial value, or which shard owns a key.
"""

from typing import Any

import numpy as np

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)

# An index entry is (key, state). The state says whether it is in use, so no key is reserved.
EMPTY, CLAIMED = np.uint64(0), np.uint64(1)
FIRST_ROW = np.uint64(2)  # a published entry's state is FIRST_ROW + its row number

# The fields of a waiting key's entry: its hash's high bits, whether it was counted lately, and how
# often in all.
FINGERPRINT, FRESH, COUNT = np.uint64(2**64 - 256), np.uint64(128), np.uint64(127)

# Initial weights are whole numbers in ±DRAW_RANGE, scaled: float32 holds each exactly.
DRAW_RANGE = 2**23


def mix(x: Any) -> Any:
    """SplitMix64's finaliser: a bijection in which each output bit depends on every input bit."""
    x = (x ^ (x >> np.uint64(30))) * _FIRST
    x = (x ^ (x >> np.uint64(27))) * _SECOND
    return x ^ (x >> np.uint64(31))


def shard_of(mixed: Any, shards: Any) -> Any:
    """The shard of a mixed key. It takes the high bits; a table's index takes the low ones."""
    return ((mixed >> np.uint64(32)) * shards) >> np.uint64(32)
