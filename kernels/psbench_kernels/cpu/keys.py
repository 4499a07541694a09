"""From a batch's keys to its distinct keys, grouped by owner."""

import numpy as np

from psbench_kernels import Array, hashing
from psbench_kernels.cpu.jit import inlined, kernel
from psbench_kernels.cpu.memory import AHEAD, address, advance, prefetch

mix, shard_of = inlined(hashing.mix), inlined(hashing.shard_of)


@inlined
def _home(key: np.uint64, mask: int) -> int:
    # Cheaper than `mix`. The fold lets keys that differ only in their top bits spread too.
    return np.int64(((key ^ (key >> np.uint64(32))) * hashing.GOLDEN) >> np.uint64(32)) & mask  # type: ignore[return-value]


@kernel
def deduplicate(keys: Array, scratch: Array, distinct: Array, inverse: Array, count: Array) -> None:
    seen, found, last = address(scratch, 0), address(distinct, 0), len(keys) - 1
    places, mask, free = address(inverse, 0), len(scratch) - 1, 0
    for slot in range(len(scratch)):
        seen[slot] = len(keys)
    for i in range(len(keys)):  # by itself, this loop takes many keys at a time
        places[i] = _home(address(keys, i)[0], mask)
    for i in range(len(keys)):
        prefetch(advance(seen, places[min(i + AHEAD, last)]))
        # Whether a key is new is a coin toss, so nothing branches on it: the key is written to
        # the next free place first, and an empty slot leads there.
        key = found[free] = address(keys, i)[0]
        slot = places[i] & mask
        place = min(seen[slot], free)
        while found[place] != key:
            slot = (slot + 1) & mask
            place = min(seen[slot], free)
        seen[slot] = places[i] = place
        free += place == free
    count[0] = free


@kernel
def split_by_shard(
    distinct: Array, count: Array, inverse: Array, scratch: Array, grouped: Array, counts: Array
) -> None:
    places, cursors, shards = address(scratch, 0), address(counts, 0), len(counts)
    for shard in range(shards):
        cursors[shard] = 0
    for i in range(count[0]):
        places[i] = shard_of(mix(distinct[i]), np.uint64(shards))
        cursors[places[i]] += 1
    start = 0
    for shard in range(shards):
        cursors[shard], start = start, start + cursors[shard]
    for i in range(count[0]):
        shard = places[i]
        places[i] = place = cursors[shard]
        address(grouped, place)[0] = distinct[i]
        cursors[shard] = place + 1
    for shard in range(shards - 1, 0, -1):
        cursors[shard] -= cursors[shard - 1]
    for i in range(len(inverse)):
        inverse[i] = places[inverse[i]]
