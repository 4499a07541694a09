"""What the words of a line mean in LIBSVM, libffm and Paddle's formats."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from psbench.data.cells import GROUPED, OTHER, Values
from psbench.data.fields import number_pattern
from psbench.data.tokens import Tokens, where, without_leading_zeros
from psbench_kernels import Array
from psbench_kernels.cpu.jit import kernel

LABEL, FEATURES, WEIGHT = "label", "features", "weight"
_LARGEST_WEIGHT, _ZERO = 3.4e38, ord("0")
_REAL = re.compile(number_pattern("."), re.IGNORECASE)


class Entries(NamedTuple):
    """Values with their rows and their slots, which are places in `names`."""

    rows: Array
    slots: Array
    names: Sequence[str]
    values: Values
    weights: Array | None = None


class BrokenLineError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


Parser = Callable[[Tokens], Entries]
Flaw = tuple[Array, Callable[[int], str]]  # which words have it, and what to say of one


def weighted(has_fields: bool, has_weights: bool, tokens: Tokens) -> Entries:
    """A label, unless the line has none, and then `index:value` or `field:index:value`.

    If it `has_weights`, a pair that starts a line is `label:weight`.
    """
    words, parts, rows = tokens.words, 2 + has_fields, tokens.rows
    is_label = np.zeros(len(words), bool)
    starts = tokens.offsets[:-1]
    weighing = starts[tokens.has_parts(2)[starts]] if has_weights else starts[:0]
    is_label[starts], is_label[weighing] = tokens.has_parts(1)[starts], True
    # The first part is a label, or else a field, or in LIBSVM the index.
    first, index, value = (tokens.part(number) for number in (0, parts - 2, parts - 1))
    sound = tokens.has_parts(parts) & tokens.is_digits(0) & ~is_label
    if has_fields:
        sound &= tokens.is_digits(1)
    weights = _reals(value, sound)
    sound &= ~np.isnan(weights)
    unsound = ~(sound | is_label)
    ignored = where(words, unsound, lambda word: not has_fields and word.startswith("qid:"))
    labels = np.flatnonzero(is_label)
    numbered = [without_leading_zeros(own) for own in (first, index)[not has_fields :]]
    form = "field:index:value" if has_fields else "index:value"
    _refuse(
        tokens,
        (
            where(words, is_label, lambda word: not all(map(_REAL.fullmatch, word.split(":")))),
            lambda at: f"the label is {_text(words, at)!r}, which is not one number",
        ),
        (unsound & ~ignored, lambda at: f"{_text(words, at)!r} is not {form}, with a finite value"),
        *(_too_long(own, sound) for own in numbered),
        (
            np.abs(weights) > _LARGEST_WEIGHT,
            lambda at: f"the value {_text(value, at)} is too large for a 32-bit float",
        ),
    )
    slots, names = np.zeros(len(words), np.int64), [FEATURES]
    if has_fields:
        slots[sound], names = _named(numbered[0][sound])
    starts, ends = numbered[-1].starts, numbered[-1].ends.copy()
    starts[labels], ends[labels] = first.starts[labels], first.ends[labels]
    slots[labels] = len(names)
    found = [rows, slots, starts, ends, weights.astype(np.float32)]
    if has_weights or ignored.any():
        given, ones = tokens.part(1)[weighing], np.ones(len(weighing), np.int8)
        more: list[Array] = [rows[weighing], slots[weighing] + 1, given.starts, given.ends, ones]
        found = [np.append(own[~ignored], extra) for own, extra in zip(found, more, strict=True)]
    rows, slots, starts, ends, weights = found
    return Entries(rows, slots, [*names, LABEL, WEIGHT], Values(words.text, starts, ends), weights)


def fields(tokens: Tokens) -> Entries:
    """Only the names of libffm's fields, which is far less work than its entries."""
    first, nothing = tokens.part(0), np.empty(0, np.int64)
    names = _named(without_leading_zeros(first[tokens.has_parts(3) & tokens.is_digits(0)]))[1]
    return Entries(nothing, nothing, names, first[nothing])


def pairs(form: str, tokens: Tokens) -> Entries:
    """`form` is slot:id or id:slot."""
    side = form.split(":").index("slot")
    slots, broken = tokens.part(side), ~tokens.has_parts(2)
    broken |= slots.starts == slots.ends
    _refuse(tokens, (broken, lambda at: f"{_text(tokens.words, at)!r} is not {form}"))
    return Entries(tokens.rows, *_named(slots), tokens.part(1 - side))


def multislot(names: Sequence[str], of_ids: set[str], tokens: Tokens) -> Entries:
    words, rows, (slots, counts, flawed) = tokens.words, tokens.rows, counted(tokens)
    is_id = np.array([name in of_ids for name in names] + [False])[slots.clip(max=len(names))]
    is_value = ~(flawed | (slots < 0))
    _refuse(
        tokens,
        (
            flawed,
            lambda at: (
                f"slot {counts[rows[at]] + 1} starts with {_text(words, at)!r}, which is not the "
                "count of the values after it"
            ),
        ),
        (
            (counts != len(names))[rows],
            lambda at: f"it holds {counts[rows[at]]} slots, but the schema has {len(names)}",
        ),
        (
            where(words, is_value & is_id & (tokens.others > 0), lambda word: "." in word),
            lambda at: (
                f"{names[slots[at]]!r} holds a fraction, but --slots lacks {names[slots[at]]}:float"
            ),
        ),
    )
    return Entries(rows[is_value], slots[is_value], names, words[is_value])


def counted(tokens: Tokens) -> tuple[Array, Array, Array]:
    """In MultiSlot text, each slot is a count, and then that many values.

    Returns each value's slot, or -1 for a count; each row's slots; and which counts are wrong.
    """
    words = tokens.words
    slots, flawed = np.full(len(words), -1), np.zeros(len(words), bool)
    counts = np.zeros(len(tokens), np.int64)
    _follow_counts(words.text, words.starts, words.ends, tokens.offsets, slots, counts, flawed)
    return slots, counts, flawed


@kernel
def _follow_counts(
    text: Array,
    starts: Array,
    ends: Array,
    offsets: Array,
    slots: Array,
    counts: Array,
    flawed: Array,
) -> None:
    for row in range(len(counts)):
        at, end = offsets[row], offsets[row + 1]
        while at < end:
            count = 0
            for position in range(starts[at], ends[at]):
                digit = int(text[position]) - _ZERO
                count = min(10 * count + digit, end) if 0 <= digit <= 9 else end
            if at + count >= end:
                flawed[at] = True
                break
            for value in range(at + 1, at + 1 + count):
                slots[value] = counts[row]
            at, counts[row] = at + 1 + count, counts[row] + 1


def _refuse(tokens: Tokens, *flaws: Flaw) -> None:
    """The first line that has any, for the first that it has."""
    found = [(int(words.argmax()), say) for words, say in flaws if words.any()]
    if found:
        rows = tokens.rows
        at, say = min(found, key=lambda flaw: rows[flaw[0]])
        raise BrokenLineError(int(tokens.lines[rows[at]]), say(at))


def _too_long(digits: Values, among: Array) -> Flaw:
    long = among & (digits.ends - digits.starts >= 20)
    return (
        where(digits, long, lambda text: len(text) > 20 or int(text) >= 2**64),
        lambda at: f"the index {_text(digits, at)} does not fit in 64 bits",
    )


def _reals(values: Values, among: Array) -> Array:
    """NaN for what is no number, and 1 for those not `among` them.

    Each rounds to 32 bits as Python's reading of it would.
    """
    numbers, forms = values.parsed(".")
    unsure = among & (forms == OTHER)
    if (inexact := among & (forms >= GROUPED)).any():
        with np.errstate(over="ignore"):
            low, high = ((numbers * (1 + side * 1e-14)).astype(np.float32) for side in (-1, 1))
        unsure |= inexact & (low != high)
    asked = np.flatnonzero(unsure)
    numbers[asked] = values[asked].map(lambda t: float(t) if _REAL.fullmatch(t) else math.nan)
    numbers[~among] = 1
    return numbers


def _named(names: Values) -> tuple[Array, list[str]]:
    """Each one's place among the distinct names. There are few, and most come early."""
    keys = names.keys()
    known, firsts = np.unique(keys[:4096], return_index=True)
    places = known.searchsorted(keys).clip(max=max(len(known) - 1, 0))
    if not np.array_equal(known[places], keys):
        _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    return places, names[firsts].texts()


def _text(values: Values, at: int) -> str:
    return values[np.s_[at : at + 1]].texts()[0][:50]
