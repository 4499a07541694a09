"""From keys to row numbers by linear probing, and from row numbers to weights.

Several threads or processes may call `find` and `find_or_insert` on one index at once: an entry is
claimed, its row is filled in, and only then is the entry published. Claims get their rows some at a
time, so that threads seldom meet at the table's size, and make no neighbouring rows.
"""

from typing import Any

import numpy as np

from psbench_kernels import Array
from psbench_kernels.cpu.jit import inlined, kernel
from psbench_kernels.cpu.keys import mix
from psbench_kernels.cpu.memory import (
    AHEAD,
    address,
    advance,
    fetch_add,
    load_acquire,
    prefetch,
    prefetch_row,
    store_release,
    swap_if,
)
from psbench_kernels.cpu.rowops import clear_row, copy_row
from psbench_kernels.cpu.threads import LOOKUP_VALUES, by_rows
from psbench_kernels.hashing import CLAIMED, DRAW_RANGE, EMPTY, FIRST_ROW, GOLDEN

_MOST_CLAIMS = 32
_PROBE_VALUES = 4 * LOOKUP_VALUES


@inlined
def _home(index: Array, key: np.uint64) -> Any:
    return np.int64(mix(key)) & (len(index) - 1)


@inlined
def _probe(index: Array, key: np.uint64) -> Any:
    """The slot and the state of the first entry that holds the key, or is empty or claimed."""
    slot = _home(index, key)
    while True:
        entry = address(index, slot)
        state = load_acquire(advance(entry, 1))
        if state < FIRST_ROW or entry[0] == key:
            return slot, state
        slot = (slot + 1) & (len(index) - 1)


@inlined
def _prefetch_entry(index: Array, keys: Array, i: int) -> None:
    home = _home(index, address(keys, min(i + AHEAD, len(keys) - 1))[0])
    prefetch(address(index, home))
    prefetch(address(index, home + 4))  # a probe often goes on into the next cache line


@by_rows("numbers", "keys", each=_PROBE_VALUES)
@kernel
def find(index: Array, keys: Array, numbers: Array) -> None:
    for i in range(len(keys)):
        _prefetch_entry(index, keys, i)
        state = CLAIMED
        while state == CLAIMED:  # its owner is about to publish it
            _, state = _probe(index, keys[i])
        numbers[i] = -1 if state == EMPTY else np.int64(state - FIRST_ROW)


def find_or_insert(
    index: Array,
    size: Array,
    rows: Array,
    keys: Array,
    count: Array | None,
    numbers: Array,
    width: int,
    seed: np.uint64,
    scale: float,
) -> None:
    if count is not None:
        keys, numbers = keys[: count[0]], numbers[: count[0]]
    _find_or_insert(index, size, rows, keys, numbers, width, seed, scale)


@by_rows("numbers", "keys", each=_PROBE_VALUES)
@kernel
def _find_or_insert(
    index: Array,
    size: Array,
    rows: Array,
    keys: Array,
    numbers: Array,
    width: int,
    seed: np.uint64,
    scale: float,
) -> None:
    unit, i = rows.dtype.type(scale / DRAW_RANGE), 0
    while i < len(keys):
        # The claims form a chain: an entry holds its key's place, whose number is the slot before.
        claims, claimed = 0, 0
        while i < len(keys) and claims < _MOST_CLAIMS:
            _prefetch_entry(index, keys, i)
            slot, state = _probe(index, address(keys, i)[0])
            entry = address(index, slot)
            if state >= FIRST_ROW:
                address(numbers, i)[0] = state - FIRST_ROW
            elif state == EMPTY and swap_if(advance(entry, 1), EMPTY, CLAIMED):
                entry[0], numbers[i], claimed = i, claimed, slot
                claims += 1
            else:
                break  # nobody waits for a claim while holding one
            i += 1
        first = fetch_add(address(size, 0), claims) if claims else 0
        for number in range(first + claims - 1, first - 1, -1):
            entry = address(index, claimed)
            place = np.int64(entry[0])
            key, claimed = keys[place], numbers[place]
            row, counter = address(rows, number), mix(key ^ seed)
            for column in range(width):
                counter += GOLDEN
                draw = np.int64(mix(counter) >> np.uint64(40)) - DRAW_RANGE
                row[column] = rows.dtype.type(draw) * unit
            entry[0], numbers[place] = key, number
            store_release(advance(entry, 1), np.uint64(number) + FIRST_ROW)


@by_rows("old", each=LOOKUP_VALUES)
@kernel
def reindex(old: Array, new: Array) -> None:
    # Entries keep their order when the index doubles, so this streams through memory.
    for at in range(len(old)):
        if old[at, 1] != EMPTY:
            slot = _home(new, old[at, 0])
            while not swap_if(advance(address(new, slot), 1), EMPTY, old[at, 1]):
                slot = (slot + 1) & (len(new) - 1)
            new[slot, 0] = old[at, 0]


@inlined
def _gather(rows: Array, numbers: Array, out: Array, width: int) -> None:
    for i in range(len(out)):
        prefetch_row(rows, address(numbers, min(i + AHEAD, len(out) - 1))[0], width)
        if numbers[i] < 0:
            clear_row(width, address(out, i))
        else:
            copy_row(width, address(out, i), address(rows, numbers[i]))


@by_rows("numbers", "out", each=LOOKUP_VALUES)
@kernel
def gather(rows: Array, numbers: Array, out: Array) -> None:
    if out.shape[1] == 1:  # a constant width leaves no branches in the loop
        _gather(rows, numbers, out, 1)
    else:
        _gather(rows, numbers, out, out.shape[1])
