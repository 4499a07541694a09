"""The key of a categorical value: a fixed 64-bit hash of its slot and its UTF-8 text.

    key = mix(slot << 32 | length in bytes), then for each 8 bytes: key = mix(key ^ word)

Words are little-endian, the last padded with zeros; `mix` is SplitMix64's output function.
"""

import numpy as np

from psbench_kernels import Array

KEY_VERSION = 1  # Raise it with any change to the hash: saved keys would no longer match.

_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], dtype=np.uint64)


def hash_fields(text: bytes, slots: int) -> tuple[Array, Array]:
    """Keys and bag offsets of rows of `slots` fields, each field ended by a zero byte."""
    ends = np.flatnonzero(np.frombuffer(text, np.uint8) == 0)
    lengths = np.diff(ends, prepend=-1) - 1
    offsets = np.concatenate(([0], np.cumsum(lengths > 0)))
    bags = np.flatnonzero(lengths)
    lengths = lengths[bags]
    starts = ends[bags] - lengths
    word_at = np.ndarray(len(text), "<u8", text + bytes(8), strides=(1,))

    keys = _mix((bags % max(slots, 1) << 32 | lengths).astype(np.uint64))
    unfinished = np.arange(len(keys))
    while len(unfinished):
        words = word_at[starts] & _LOW_BYTES[np.minimum(lengths, 8)]
        keys[unfinished] = _mix(keys[unfinished] ^ words)
        longer = np.flatnonzero(lengths > 8)
        unfinished, starts, lengths = unfinished[longer], starts[longer] + 8, lengths[longer] - 8
    return keys, offsets


def _mix(x: Array) -> Array:
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31
