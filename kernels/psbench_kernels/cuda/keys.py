"""From a batch's keys to its distinct keys, grouped by owner. No thread waits for another block."""

from typing import Any

import numpy as np

from psbench_kernels import Array, hashing
from psbench_kernels.cuda.grids import THREADS, TILE, over_items, over_tiles
from psbench_kernels.cuda.jit import cuda, device_function
from psbench_kernels.cuda.kernel import Kernel

mix, shard_of = device_function(hashing.mix), device_function(hashing.shard_of)

MAX_SHARDS = 4096  # a block counts them in shared memory
_FREE = -1


@device_function
def home(key: np.uint64, capacity: int) -> Any:
    """Where probing for a key starts, in a table whose capacity is a power of two."""
    return np.int64(mix(key) & np.uint64(capacity - 1))


def deduplicate(keys: Array, scratch: Array, distinct: Array, inverse: Array, count: Array) -> None:
    # Most keys repeat, and a small table is quicker to clear and more of it stays in the cache.
    capacity = 1 << (len(keys) + len(keys) // 8).bit_length()
    _clear_firsts(over_items(capacity), scratch, capacity, count)
    grid = over_items(len(keys))
    _elect_firsts(grid, keys, scratch, capacity, distinct, inverse, count)
    _follow_firsts(grid, inverse)


@Kernel
def _clear_firsts(firsts: Array, capacity: int, count: Array) -> None:
    if cuda.grid(1) == 0:
        count[0] = 0
    for slot in range(cuda.grid(1), capacity, cuda.gridsize(1)):
        firsts[slot] = _FREE


@Kernel
def _elect_firsts(
    keys: Array, firsts: Array, capacity: int, distinct: Array, inverse: Array, count: Array
) -> None:
    """One occurrence of each key wins a slot, and lists the key. The others note who won."""
    for i in range(cuda.grid(1), len(keys), cuda.gridsize(1)):
        key = keys[i]
        slot = home(key, capacity)
        while True:
            first = firsts[slot]  # a slot is written once, so a hot key needs no atomics
            if first == _FREE:
                first = cuda.atomic.cas(firsts, slot, np.int32(_FREE), np.int32(i))
            if first == _FREE or keys[first] == key:
                break
            slot = (slot + 1) & (capacity - 1)
        if first == _FREE:
            place = cuda.atomic.add(count, 0, 1)
            distinct[place], inverse[i] = key, place
        else:
            inverse[i] = -1 - first


@Kernel
def _follow_firsts(inverse: Array) -> None:
    for i in range(cuda.grid(1), len(inverse), cuda.gridsize(1)):
        if inverse[i] < 0:
            inverse[i] = inverse[-1 - inverse[i]]


def split_by_shard(
    distinct: Array, count: Array, inverse: Array, scratch: Array, grouped: Array, counts: Array
) -> None:
    if len(counts) > MAX_SHARDS:
        raise ValueError(f"A GPU splits keys over {MAX_SHARDS} shards at most, not {len(counts)}.")
    _clear_counts(over_items(len(counts)), counts)
    _rank_in_shard(over_tiles(len(distinct)), distinct, count, scratch, counts)
    grid = over_items(max(len(distinct), len(inverse)))
    _group(grid, distinct, count, inverse, scratch, grouped, counts)


@device_function
def _shard(key: np.uint64, counts: Array) -> Any:
    return np.int64(shard_of(mix(key), np.uint64(len(counts))))


@Kernel
def _clear_counts(counts: Array) -> None:
    for shard in range(cuda.grid(1), len(counts), cuda.gridsize(1)):
        counts[shard] = 0


@Kernel
def _rank_in_shard(distinct: Array, count: Array, ranks: Array, counts: Array) -> None:
    """A block counts its keys by shard, then reserves their ranks with one atomic a shard."""
    tallies = cuda.shared.array(MAX_SHARDS, np.int32)
    thread, start = cuda.threadIdx.x, cuda.blockIdx.x * TILE
    end = min(start + TILE, count[0])
    if start >= end:
        return
    for shard in range(thread, len(counts), THREADS):
        tallies[shard] = 0
    cuda.syncthreads()
    for i in range(start + thread, end, THREADS):
        ranks[i] = cuda.atomic.add(tallies, _shard(distinct[i], counts), 1)
    cuda.syncthreads()
    for shard in range(thread, len(counts), THREADS):
        tallies[shard] = cuda.atomic.add(counts, shard, tallies[shard])
    cuda.syncthreads()
    for i in range(start + thread, end, THREADS):
        ranks[i] += tallies[_shard(distinct[i], counts)]


@Kernel
def _group(
    distinct: Array, count: Array, inverse: Array, ranks: Array, grouped: Array, counts: Array
) -> None:
    starts = cuda.shared.array(MAX_SHARDS, np.int32)
    for shard in range(cuda.threadIdx.x, len(counts), THREADS):
        start = 0
        for earlier in range(shard):
            start += counts[earlier]
        starts[shard] = start
    cuda.syncthreads()
    for i in range(cuda.grid(1), count[0], cuda.gridsize(1)):
        grouped[starts[_shard(distinct[i], counts)] + ranks[i]] = distinct[i]
    for i in range(cuda.grid(1), len(inverse), cuda.gridsize(1)):
        place = inverse[i]
        inverse[i] = starts[_shard(distinct[place], counts)] + ranks[place]
