"""A cache of rows in a ring of slots.

Some kernels decide, with a thread to each key or slot, and the others move rows, with a thread to
each weight. A step's keys are distinct, so no two threads change one slot.
"""

from typing import Any

import numpy as np

from psbench_kernels import Array, hashing
from psbench_kernels.cuda.grids import over_cells, over_items
from psbench_kernels.cuda.jit import cuda, device_function
from psbench_kernels.cuda.kernel import Kernel
from psbench_kernels.hashing import GOLDEN
from psbench_kernels.reference.cache import MOST_USES, Ring

_shard_of = device_function(hashing.shard_of)


@device_function
def _hash(ring: Ring, key: np.uint64) -> Any:
    return np.int64(_shard_of(key * GOLDEN, np.uint64(len(ring[2]))))


@device_function
def _holds(ring: Ring, slot: int, key: np.uint64) -> Any:
    return ring[0][slot] == key and ring[1][slot] > 0


@device_function
def _wrapped(ring: Ring, slot: int) -> int:
    return slot - len(ring[0]) if slot >= len(ring[0]) else slot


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
    count.fill(0)
    grid = over_items(len(keys))
    _cache_find(grid, ring, keys, oldest, too_old, slots, missed, missed_keys, count)


@Kernel
def _cache_find(
    ring: Ring,
    keys: Array,
    oldest: int,
    too_old: int,
    slots: Array,
    missed: Array,
    missed_keys: Array,
    count: Array,
) -> None:
    for i in range(cuda.grid(1), len(keys), cuda.gridsize(1)):
        key = keys[i]
        slot = ring[2][_hash(ring, key)]
        hit = _holds(ring, slot, key) and _wrapped(ring, slot + len(ring[0]) - oldest) >= too_old
        slots[i] = slot if hit else -1
        if not hit:
            at = cuda.atomic.add(count, 0, 1)
            missed[at], missed_keys[at] = i, key


def cache_fill(fetched: Array, inverse: Array, missed: Array, rows: Array) -> None:
    _cache_fill(over_cells(len(missed), rows.shape[1]), fetched, inverse, missed, rows)


@Kernel
def _cache_fill(fetched: Array, inverse: Array, missed: Array, rows: Array) -> None:
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    for column in range(x, rows.shape[1], x_step):
        for i in range(y, len(missed), y_step):
            rows[missed[i], column] = fetched[inverse[i], column]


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
    uses.fill(0)
    counts.fill(0)
    _cache_count_uses(over_items(len(inverse)), inverse, uses)
    _cache_use(over_items(len(keys)), ring, keys, slots, uses, entering, leaving, counts)
    grid = over_items(max(too_old, len(entering) - free, 1))
    _cache_evict(grid, ring, oldest, too_old, free, len(entering), leaving, counts)


@Kernel
def _cache_count_uses(inverse: Array, uses: Array) -> None:
    for i in range(cuda.grid(1), len(inverse), cuda.gridsize(1)):
        if uses[inverse[i]] < MOST_USES:  # so a hot key soon needs no atomics
            cuda.atomic.add(uses, inverse[i], 1)


@Kernel
def _cache_use(
    ring: Ring,
    keys: Array,
    slots: Array,
    uses: Array,
    entering: Array,
    leaving: Array,
    counts: Array,
) -> None:
    for i in range(cuda.grid(1), len(keys), cuda.gridsize(1)):
        key, missed = keys[i], slots[i] < 0
        slot = ring[2][_hash(ring, key)] if missed else slots[i]
        held, leaves = _holds(ring, slot, key), True
        slots[i] = slot if held else -1
        if held:
            total = ring[1][slot] + uses[i]
            leaves = total >= MOST_USES
            ring[1][slot] = 0 if leaves else total
        elif missed and uses[i] < MOST_USES:
            at = cuda.atomic.add(counts, 0, 1)
            leaves = at >= len(entering)
            if not leaves:
                entering[at] = i
        if leaves:
            leaving[cuda.atomic.add(counts, 1, 1)] = slot if held else -1 - i


@Kernel
def _cache_evict(
    ring: Ring, oldest: int, too_old: int, free: int, room: int, leaving: Array, counts: Array
) -> None:
    entered = min(counts[0], room)  # the same, whether or not the first thread has written it
    if cuda.grid(1) == 0:
        counts[0] = entered
    for rank in range(cuda.grid(1), max(too_old, entered - free), cuda.gridsize(1)):
        slot = _wrapped(ring, oldest + rank)
        if ring[1][slot] > 0:
            ring[1][slot] = 0
            leaving[cuda.atomic.add(counts, 1, 1)] = slot


def cache_leave(
    ring: Ring, sums: Array, keys: Array, grads: Array, leaving: Array, out_keys: Array, out: Array
) -> None:
    _cache_leave(over_cells(*out.shape), ring[0], sums, keys, grads, leaving, out_keys, out)


@Kernel
def _cache_leave(
    held_keys: Array,
    sums: Array,
    keys: Array,
    grads: Array,
    leaving: Array,
    out_keys: Array,
    out: Array,
) -> None:
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    for column in range(x, out.shape[1], x_step):
        for i in range(y, len(leaving), y_step):
            slot = leaving[i]
            out[i, column] = sums[slot, column] if slot >= 0 else grads[-1 - slot, column]
            if column == 0:
                out_keys[i] = held_keys[slot] if slot >= 0 else keys[-1 - slot]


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
    grid = over_cells(len(entering), rows.shape[1])
    _cache_enter(grid, ring, weights, sums, start, entering, keys, uses, rows, grads)


@Kernel
def _cache_enter(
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
    (x, y), (x_step, y_step) = cuda.grid(2), cuda.gridsize(2)
    for column in range(x, rows.shape[1], x_step):
        for i in range(y, len(entering), y_step):
            place, slot = entering[i], _wrapped(ring, start + i)
            weights[slot, column], sums[slot, column] = rows[place, column], grads[place, column]
            if column == 0:
                ring[0][slot], ring[1][slot] = keys[place], uses[place]
                ring[2][_hash(ring, keys[place])] = slot
