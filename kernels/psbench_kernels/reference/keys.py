"""From a batch's keys to its distinct keys, grouped by owner."""

import numpy as np

from psbench_kernels import Array
from psbench_kernels.hashing import mix, shard_of


def deduplicate(keys: Array, scratch: Array, distinct: Array, inverse: Array, count: Array) -> None:
    """Write each key once to `distinct`, in any order, so that `distinct[inverse] == keys`.

    `count[0]` (int64) receives how many there are; it is not returned, because a GPU would have
    to stop for that. `distinct` (uint64) and `inverse` (int32) are as long as `keys`.
    `scratch` is int32, may hold anything, and its length is a power of two above `2 * len(keys)`.
    """
    unique, inverse[:] = np.unique(keys, return_inverse=True)
    distinct[: len(unique)] = unique
    count[0] = len(unique)


def split_by_shard(
    distinct: Array, count: Array, inverse: Array, scratch: Array, grouped: Array, counts: Array
) -> None:
    """Write `distinct[:count[0]]` to `grouped` shard after shard, and point `inverse` there.

    `counts` (int64) has one element a shard and receives their sizes. The order within a shard
    is free. `scratch` is int32, may hold anything, and is at least as long as `distinct`.
    """
    distinct = distinct[: count[0]]
    shards = shard_of(mix(distinct), np.uint64(len(counts))).astype(np.int64)
    order = np.argsort(shards, kind="stable")
    grouped[: len(order)] = distinct[order]
    inverse[:] = np.argsort(order)[inverse]
    counts[:] = np.bincount(shards, minlength=len(counts))
