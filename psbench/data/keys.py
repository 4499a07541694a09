"""The key of a categorical value: a fixed 64-bit hash of its slot and its UTF-8 text.

    key = mix(slot << 32 | length in bytes), then for each 8 bytes: key = mix(key ^ word)

Words are little-endian, the last padded with zeros; `mix` is SplitMix64's output function.
"""

import numpy as np

from psbench_kernels import Array
from psbench_kernels.cpu.jit import inlined, kernel
from psbench_kernels.hashing import mix

KEY_VERSION = 1  # Raise it with any change to the hash: saved keys would no longer match.

_mix = inlined(mix)
_unsigned = np.uint64  # as an index, it spares Numba's check for a negative one


@kernel
def hash_bags(
    text: Array, starts: Array, ends: Array, bags: Array, slots: int, keys: Array
) -> None:
    """Value `at` is `text[starts[at] : ends[at]]`, and the bags go through the slots in turn."""
    slot = 0
    for bag in range(len(bags) - 1):
        for at in range(bags[bag], bags[bag + 1]):
            start, end = starts[_unsigned(at)], ends[_unsigned(at)]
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
            keys[_unsigned(at)] = key
        slot = slot + 1 if slot + 1 < slots else 0
