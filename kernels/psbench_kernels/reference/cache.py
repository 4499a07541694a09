"""A cache of rows in a ring of slots.

A `ring` is three arrays. For each slot, the first has its key (uint64). The second (uint8) counts
the samples that have used its row, and is 0 if the slot is free. The third (int32) has, at the hash
of a key, the slot where that key may be. A key whose hint another has taken is simply not found.

A step's `keys` are distinct, and a place is a position among them. Lists of places or slots are
int64, and their order is each backend's choice.
"""

import numpy as np

from psbench_kernels import Array
from psbench_kernels.hashing import GOLDEN, shard_of

Ring = tuple[Array, Array, Array]

# A row leaves early once so many samples have used it. The hottest rows all move the prediction
# one way, and would overshoot together if each step did not see them move.
MOST_USES = 32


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
    """Write each key's slot, or -1. List the places and keys of the latter; `count[0]` is how many.

    The `too_old` slots from slot `oldest` on count as free.
    """
    slots[:] = _holding(ring, _hinted(ring, keys), keys)
    slots[(slots - oldest) % len(ring[0]) < too_old] = -1
    places = np.flatnonzero(slots < 0)
    missed[: len(places)], missed_keys[: len(places)], count[0] = places, keys[places], len(places)


def cache_fill(fetched: Array, inverse: Array, missed: Array, rows: Array) -> None:
    """Put the rows of the keys that were missed in their places."""
    rows[missed] = fetched[inverse]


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
    """Count a step's uses, and list what enters and what leaves. `counts` receives both lengths.

    `slots` comes from `cache_find`, and is brought up to date, as other steps may have ended since.
    `uses` (int32) receives how often each key occurs in `inverse`, exactly if below `MOST_USES`.

    `entering` lists the places of missed keys that still have no slot and are not overused, as many
    as it has room for. The other keys without a slot are listed in `leaving`, as -1 - place.

    `leaving` also lists the slots that this call frees: those that are overused, the `too_old` from
    slot `oldest` on, and more of the oldest if over `free` keys enter. It has room for
    `len(keys) + too_old`.
    """
    _, used, _ = ring
    missed = slots < 0
    slots[:] = _holding(ring, np.where(missed, _hinted(ring, keys), slots), keys)
    uses[:] = np.bincount(inverse, minlength=len(keys))
    new = np.flatnonzero(missed & (slots < 0) & (uses < MOST_USES))[: len(entering)]
    passing = np.setdiff1d(np.flatnonzero(slots < 0), new)

    held = slots[slots >= 0]
    used[held] = np.minimum(used[held] + uses[slots >= 0], MOST_USES)
    old = (oldest + np.arange(max(too_old, len(new) - free))) % len(used)
    freed = np.union1d(held[used[held] == MOST_USES], old[used[old] > 0])
    used[freed] = 0

    counts[:] = len(new), len(passing) + len(freed)
    entering[: counts[0]], leaving[: counts[1]] = new, np.concatenate((-1 - passing, freed))


def cache_leave(
    ring: Ring, sums: Array, keys: Array, grads: Array, leaving: Array, out_keys: Array, out: Array
) -> None:
    """Copy out the key and the sum of each listed slot, or the key and gradient of each place."""
    slots, places = leaving[leaving >= 0], -1 - leaving[leaving < 0]
    out_keys[leaving >= 0], out[leaving >= 0] = ring[0][slots], sums[slots]
    out_keys[leaving < 0], out[leaving < 0] = keys[places], grads[places]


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
    """Give the listed places the slots from `start` on."""
    held_keys, used, hints = ring
    slots = (start + np.arange(len(entering))) % len(used)
    held_keys[slots], used[slots] = keys[entering], uses[entering]
    weights[slots], sums[slots] = rows[entering], grads[entering]
    hints[_hash(hints, keys[entering])] = slots


def _hash(hints: Array, keys: Array) -> Array:
    return shard_of(keys * GOLDEN, np.uint64(len(hints)))


def _hinted(ring: Ring, keys: Array) -> Array:
    return ring[2][_hash(ring[2], keys)]


def _holding(ring: Ring, slots: Array, keys: Array) -> Array:
    """Those slots that hold their keys, and -1 for the others."""
    held_keys, used, _ = ring
    return np.where((held_keys[slots] == keys) & (used[slots] > 0), slots, -1)
