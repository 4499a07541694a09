"""What keeps a sparse table from growing for ever.

Each rule looks only at a key's own updates, or at its rank among all keys of the table. So it does
not matter how the keys are sharded.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from psbench.config import Options, option
from psbench_kernels import Array
from psbench_kernels.hashing import COUNT

# The columns that end a plain row, if it can be evicted: its updates, which decay, and the shrinks
# since the last. An update adds `ONE_USE`, and a shrink takes an age below 0 for 0.
USES, AGE, USAGE_WIDTH = -2, -1, 2
ONE_USE = 1.0, -(2.0**24)
_LEAST_INTERVAL = 16_384


@dataclass(frozen=True, kw_only=True)
class Bounds:
    admit_after: int = 1  # the update with a key that gives it a row
    capacity: int | None = None  # the rows that a shrink leaves, in all shards together
    expire_after: int | None = None  # shrinks that a row survives without an update
    decay: float = 0.98  # a shrink's factor on the counts that make a row's score

    @property
    def evicts(self) -> bool:
        return bool(self.capacity or self.expire_after)

    @property
    def any(self) -> bool:
        return self.evicts or self.admit_after > 1

    def cutoff(self, worth: Array, total: Callable[[Array], Array]) -> np.uint64:
        """The least worth that at most `capacity` rows exceed. `total` sums over the shards."""
        cutoff = np.uint64(0)
        if self.capacity:
            worth = np.sort(worth)
            for shift in range(56, -1, -8):  # a byte at a time
                steps = cutoff + (np.arange(256, dtype=np.uint64) << np.uint64(shift))
                too_many = total(len(worth) - np.searchsorted(worth, steps)) > self.capacity
                cutoff = steps[too_many].max(initial=cutoff)
        return cutoff


def worth_of(scores: Array, hashes: Array) -> Array:
    """A uint64 above 0 that orders rows by score, and then by hash."""
    bits = np.maximum(scores, 0).astype(np.float32).view(np.uint32).astype(np.uint64)
    return bits << np.uint64(32) | hashes >> np.uint64(32) | np.uint64(1)


@dataclass(frozen=True, kw_only=True)
class BoundsOptions(Options):
    title = "Bounded tables"
    admit_after: int = option(
        1, "A key gets its row once so many updates have had it.", least=1, most=int(COUNT)
    )
    capacity: int | None = option(
        None, "A shrink evicts the least used rows beyond so many.", least=1, most=2**53
    )
    expire_after: int | None = option(
        None, "Shrinks that a row survives unused. Default: 30 for CTR rows.", least=1, most=2**20
    )
    shrink_every: int | None = option(
        None, "Samples between shrinks. Default: half of --capacity.", least=1, most=2**53
    )
    show_decay: float = option(0.98, "A shrink's factor on each row's counts.", least=0, most=1)

    @property
    def bounds(self) -> Bounds:
        return Bounds(
            admit_after=self.admit_after,
            capacity=self.capacity,
            expire_after=self.expire_after,
            decay=self.show_decay,
        )

    @property
    def shrink_interval(self) -> int | None:
        return self.shrink_every or (self.capacity and max(self.capacity // 2, _LEAST_INTERVAL))
