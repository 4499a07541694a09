"""A cache of rows in a ring of slots.

Hints are read in one pass and tested in the next, so that no load waits for another.
"""

from typing import Any

import numpy as np

from psbench_kernels import Array
from psbench_kernels.cpu.jit import inlined, kernel
from psbench_kernels.cpu.keys import shard_of
from psbench_kernels.cpu.memory import AHEAD, address, prefetch_row
from psbench_kernels.cpu.rowops import copy_row
from psbench_kernels.hashing import GOLDEN
from psbench_kernels.reference.cache import MOST_USES, Ring


@inlined
def _hint(ring: Ring, key: np.uint64) -> Any:
    return address(ring[2], shard_of(key * GOLDEN, np.uint64(len(ring[2]))))


@inlined
def _holds(ring: Ring, slot: int, key: np.uint64) -> Any:
    return (address(ring[0], slot)[0] == key) & (address(ring[1], slot)[0] > 0)


@inlined
def _wrapped(ring: Ring, slot: int) -> int:
    return slot - len(ring[0]) if slot >= len(ring[0]) else slot


@kernel
def cache_find(
    ring: Ring,
    keys: Array,
    oldest: int,
    too_old: int,
    slots: Array,
    missed: Array,
    missed_keys: Array,
    count: Array,
) -> None:
    for i in range(len(keys)):
        slots[i] = _hint(ring, keys[i])[0]
    misses = 0
    for i in range(len(keys)):
        slot = slots[i]
        rank = _wrapped(ring, slot + len(ring[0]) - oldest)
        hit = _holds(ring, slot, keys[i]) & (rank >= too_old)
        # A hit is a coin toss, so each key is listed, and the next overwrites it after a hit.
        slots[i], missed[misses], missed_keys[misses] = slot if hit else -1, i, keys[i]
        misses += not hit
    count[0] = misses


@kernel
def cache_fill(fetched: Array, inverse: Array, missed: Array, rows: Array) -> None:
    for i in range(len(missed)):
        copy_row(rows.shape[1], address(rows, missed[i]), address(fetched, inverse[i]))


@kernel
def cache_commit(
    ring: Ring,
    keys: Array,
    inverse: Array,
    oldest: int,
    too_old: int,
    free: int,
    slots: Array,
    uses: Array,
    entering: Array,
    leaving: Array,
    counts: Array,
) -> None:
    used, entered, left = ring[1], 0, 0
    for i in range(len(keys)):
        uses[i] = 0
        if slots[i] < 0:
            slots[i] = -1 - _hint(ring, keys[i])[0]
    for i in range(len(inverse)):
        address(uses, inverse[i])[0] += 1
    for i in range(len(keys)):
        missed = slots[i] < 0
        slot = -1 - slots[i] if missed else slots[i]
        if _holds(ring, slot, keys[i]):
            slots[i], total = slot, used[slot] + uses[i]
            used[slot] = total if total < MOST_USES else 0
            if total >= MOST_USES:
                leaving[left], left = slot, left + 1
        elif missed and uses[i] < MOST_USES and entered < len(entering):
            slots[i], entering[entered], entered = -1, i, entered + 1
        else:
            slots[i], leaving[left], left = -1, -1 - i, left + 1
    for rank in range(max(too_old, entered - free)):
        slot = _wrapped(ring, oldest + rank)
        if used[slot] > 0:
            used[slot], leaving[left], left = 0, slot, left + 1
    counts[0], counts[1] = entered, left


@kernel
def cache_leave(
    ring: Ring, sums: Array, keys: Array, grads: Array, leaving: Array, out_keys: Array, out: Array
) -> None:
    count, width = out.shape
    for i in range(count):
        prefetch_row(sums, max(leaving[min(i + AHEAD, count - 1)], 0), width)
        if leaving[i] >= 0:
            out_keys[i], row = ring[0][leaving[i]], address(sums, leaving[i])
        else:
            out_keys[i], row = keys[-1 - leaving[i]], address(grads, -1 - leaving[i])
        copy_row(width, address(out, i), row)


@kernel
def cache_enter(
    ring: Ring,
    weights: Array,
    sums: Array,
    start: int,
    entering: Array,
    keys: Array,
    uses: Array,
    rows: Array,
    grads: Array,
) -> None:
    for i in range(len(entering)):
        _hint(ring, keys[entering[i]])[0] = _wrapped(ring, start + i)
    for i in range(len(entering)):
        place, slot = entering[i], _wrapped(ring, start + i)
        ring[0][slot], ring[1][slot] = keys[place], uses[place]
        copy_row(rows.shape[1], address(weights, slot), address(rows, place))
        copy_row(rows.shape[1], address(sums, slot), address(grads, place))
