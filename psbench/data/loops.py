"""The loops over a file's bytes, in Numba. A value is `text[starts[place] : ends[place]]`."""

import numpy as np

from psbench_kernels import Array
from psbench_kernels.cpu.jit import inlined, kernel
from psbench_kernels.hashing import mix

# How a value is written: not as a plain number, or like 748, 1748, 1.748 or 17.48.
OTHER, SMALL, WHOLE, GROUPED, FRACTION = FORMS = range(5)

_SPACE, _TAB, _MINUS, _ZERO = b" \t-0"
_NO_BREAK_LEAD, _NO_BREAK_TAIL = "\xa0".encode()
_MOST_WHOLE_DIGITS, _MOST_DIGITS = 15, 40

_mix = inlined(mix)
_unsigned = np.uint64  # as an index, it spares Numba's check for a negative one


@kernel
def split(
    text: Array, breaks: Array, end: int, starts: Array, ends: Array, counts: Array, filled: Array
) -> None:
    """Each row's trimmed fields, their number, and their number up to the last that holds text.

    `breaks` has the position after each field, where the text holds `end` if the row ends too.
    """
    row = column = start = last_filled = 0
    for at in breaks:
        first, last = start, at
        # Spaces are below "!", and a no-break space's bytes are above ASCII.
        if not (33 <= text[_unsigned(start)] < 128 and 33 <= text[at - 1] < 128):
            first, last = _trimmed(text, start, at)
        if column < starts.shape[1]:
            cell = _unsigned(row), _unsigned(column)
            starts[cell], ends[cell] = first, last
        column, start = column + 1, at + 1
        last_filled = column if first < last else last_filled
        if text[_unsigned(at)] == end:
            counts[row], filled[row] = column, last_filled
            row, column, last_filled = row + 1, 0, 0


@inlined
def _trimmed(text: Array, first: int, last: int) -> tuple[int, int]:
    while first < last:
        if text[first] == _SPACE or text[first] == _TAB:
            first += 1
        elif text[last - 1] == _SPACE or text[last - 1] == _TAB:
            last -= 1
        elif text[first] == _NO_BREAK_LEAD and text[first + 1] == _NO_BREAK_TAIL:
            first += 2
        elif text[last - 1] == _NO_BREAK_TAIL and text[last - 2] == _NO_BREAK_LEAD:
            last -= 2
        else:
            break
    return first, last


@kernel
def select(
    starts: Array,
    ends: Array,
    offsets: Array,
    width: int,
    columns: Array,
    places: Array,
    bags: Array,
) -> None:
    """The places of these columns' values that are not empty, in a bag for each row and column."""
    count = bag = bags[0] = 0
    for row in range((len(offsets) - 1) // width):
        for at in range(len(columns)):
            cell = row * width + columns[at]
            for place in range(offsets[_unsigned(cell)], offsets[_unsigned(cell + 1)]):
                places[_unsigned(count)] = place
                count += starts[_unsigned(place)] < ends[_unsigned(place)]
            bag += 1
            bags[_unsigned(bag)] = count


@kernel
def hash_bags(
    text: Array, starts: Array, ends: Array, places: Array, bags: Array, slots: int, keys: Array
) -> None:
    """The hash that `keys.py` defines."""
    slot = 0
    for bag in range(len(bags) - 1):
        for at in range(bags[bag], bags[bag + 1]):
            start, end = starts[places[at]], ends[places[at]]
            key = _mix(np.uint64(slot << 32 | end - start))
            for first in range(start, end, 8):
                word = np.uint64(0)
                if end - first >= 8:  # a fixed count compiles to one load
                    for byte in range(8):
                        word |= np.uint64(text[_unsigned(first + byte)]) << np.uint64(8 * byte)
                else:
                    for byte in range(end - first):
                        word |= np.uint64(text[_unsigned(first + byte)]) << np.uint64(8 * byte)
                key = _mix(key ^ word)
            keys[at] = key
        slot = slot + 1 if slot + 1 < slots else 0


@kernel
def parse(
    text: Array, starts: Array, ends: Array, places: Array, mark: int, numbers: Array, forms: Array
) -> None:
    """Numbers like -12 and 3.5, which nearly all are. The caller reads those of form OTHER."""
    for at in range(len(places)):
        start, end = starts[places[at]], ends[places[at]]
        negative = text[start] == _MINUS
        start += negative
        value, scale, point, plain = 0.0, 1.0, end, end - start <= _MOST_DIGITS
        for position in range(start, end):
            digit = np.int64(text[_unsigned(position)]) - _ZERO
            if 0 <= digit <= 9:
                value = 10 * value + digit
                if point < end:
                    scale *= 10
            elif text[_unsigned(position)] == mark and point == end:
                point = position
            else:
                plain = False
                break
        digits = point - start
        numbers[at] = -value / scale if negative else value / scale
        if (
            not plain
            or not 0 < digits <= _MOST_WHOLE_DIGITS
            or (digits > 1 and text[start] == _ZERO)
        ):
            forms[at] = OTHER
        elif point == end:
            forms[at] = SMALL if digits <= 3 else WHOLE
        elif digits <= 3 and end - point == 4 and text[start] != _ZERO:
            forms[at] = GROUPED
        else:
            forms[at] = FRACTION
