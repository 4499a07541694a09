"""From keys to row numbers by linear probing, and from row numbers to weights.

Several processes may call `find` and `find_or_insert` on one index at once: an entry is claimed,
its row is filled in, and only then is the entry published.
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
from psbench_kernels.cpu.threads import by_rows
from psbench_kernels.hashing import CLAIMED, DRAW_RANGE, EMPTY, FIRST_ROW, GOLDEN

_ROWS_AHEAD = 4
_LEAST_KEYS = 2**11  # for a thread


@inlined
def _home(index: Array, key: np.uint64) -> Any:
    return np.int64(mix(key)) & (len(index) - 1)


@inlined
def _probe(index: Array, key: np.uint64) -> Any:
    """The entry that holds the key, or else the empty one where it belongs; and its state."""
    slot = _home(index, key)
    while True:
        entry = address(index, slot)
        state = load_acquire(advance(entry, 1))
        if state == CLAIMED:
            continue  # another process is about to publish it
        if state == EMPTY or entry[0] == key:
            return entry, state
        slot = (slot + 1) & (len(index) - 1)


@inlined
def _prefetch_entry(index: Array, keys: Array, i: int) -> None:
    prefetch(address(index, _home(index, address(keys, min(i + AHEAD, len(keys) - 1))[0])))


@by_rows("numbers", "keys", least=_LEAST_KEYS)
@kernel
def find(index: Array, keys: Array, numbers: Array) -> None:
    for i in range(len(keys)):
        _prefetch_entry(index, keys, i)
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


@by_rows("numbers", "keys", least=_LEAST_KEYS)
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
    unit = rows.dtype.type(scale / DRAW_RANGE)
    for i in range(len(keys)):
        _prefetch_entry(index, keys, i)
        key = keys[i]
        entry, state = _probe(index, key)
        while state == EMPTY:
            if not swap_if(advance(entry, 1), EMPTY, CLAIMED):
                entry, state = _probe(index, key)
                continue
            number = fetch_add(address(size, 0), 1)
            # The next atomic waits for this row's stores, so have the rows to come at hand.
            prefetch_row(rows, number + _ROWS_AHEAD, width)
            row, counter = address(rows, number), mix(key ^ seed)
            for column in range(width):
                counter += GOLDEN
                draw = np.int64(mix(counter) >> np.uint64(40)) - DRAW_RANGE
                row[column] = rows.dtype.type(draw) * unit
            entry[0], state = key, np.uint64(number) + FIRST_ROW
            store_release(advance(entry, 1), state)
        numbers[i] = state - FIRST_ROW


@kernel
def reindex(old: Array, new: Array) -> None:
    # Entries keep their order when the index doubles, so this streams through memory.
    for slot in range(len(old)):
        if old[slot, 1] != EMPTY:
            entry, _ = _probe(new, old[slot, 0])
            entry[0], entry[1] = old[slot, 0], old[slot, 1]


@by_rows("numbers", "out")
@kernel
def gather(rows: Array, numbers: Array, out: Array) -> None:
    count, width = out.shape
    for i in range(count):
        prefetch_row(rows, address(numbers, min(i + AHEAD, count - 1))[0], width)
        if numbers[i] < 0:
            clear_row(width, address(out, i))
        else:
            copy_row(width, address(out, i), address(rows, numbers[i]))
