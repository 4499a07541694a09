"""Gradients in fewer bytes.

`values` and `out` are flat float32 arrays. A `payload` is uint8, starts at a multiple of four
bytes, and may be longer than what it holds. Every backend writes the same bytes, but for the bits
of a NaN. `scratch` is int64 of length `SCRATCH`.
"""

import math

import numpy as np

from psbench_kernels import Array

SCRATCH = 1024


def fp16_shift(values: Array) -> int:
    """The power of two that brings the largest value close to the largest fp16."""
    _, exponent = math.frexp(max(values.max(initial=0), -values.min(initial=0)))
    return min(15 - exponent, 126)


def is_listed(count: int, values: int) -> bool:
    """Whether the positions of so many values take fewer bytes than a bitmap."""
    return 32 * count < values < 2**32


def encode_fp16(values: Array, scratch: Array, payload: Array) -> None:
    """The shift (int32), and then each value times two to that power."""
    payload[:4].view(np.int32)[0] = shift = fp16_shift(values)
    with np.errstate(over="ignore"):  # beside a value that is not finite
        payload[4 : 4 + 2 * len(values)].view(np.float16)[:] = values * np.float32(2.0**shift)


def decode_fp16(payload: Array, out: Array) -> None:
    shift = int(payload[:4].view(np.int32)[0])
    out[:] = payload[4 : 4 + 2 * len(out)].view(np.float16) * np.float32(2.0**-shift)


def encode_bf16(values: Array, payload: Array) -> None:
    """The upper half of each value, rounded to nearest and ties to even."""
    upper, lower = np.divmod(values.view(np.uint32), 2**16)
    upper += (lower > 2**15) | ((lower == 2**15) & (upper % 2 == 1))
    payload[: 2 * len(values)].view(np.uint16)[:] = np.where(np.isnan(values), 0x7FC0, upper)


def decode_bf16(payload: Array, out: Array) -> None:
    out.view(np.uint32)[:] = payload[: 2 * len(out)].view(np.uint16).astype(np.uint32) << 16


def encode_nonzeros(values: Array, scratch: Array, payload: Array) -> None:
    """How many values are not zero (int64), those, and their positions (uint32) or a bitmap.

    `payload` has room for all values and a bitmap.
    """
    positions = np.flatnonzero(values)
    listed = is_listed(len(positions), len(values))
    where = positions.astype(np.uint32) if listed else np.packbits(values != 0)
    count = np.array([len(positions)], np.int64)
    filled = np.concatenate([part.view(np.uint8) for part in (count, values[positions], where)])
    payload[: len(filled)] = filled


def decode_nonzeros(payload: Array, scratch: Array, out: Array) -> None:
    count = int(payload[:8].view(np.int64)[0])
    values, where = payload[8 : 8 + 4 * count].view(np.float32), payload[8 + 4 * count :]
    out.fill(0)
    if is_listed(count, len(out)):
        out[where[: 4 * count].view(np.uint32)] = values
    else:
        out[np.flatnonzero(np.unpackbits(where, count=len(out)))] = values


def keep_largest(grads: Array, held: Array, count: int, sizes: Array, scratch: Array) -> None:
    """Add `grads` and `held`. Leave the `count` largest sums in `grads`, and the rest in `held`.

    Both have two axes. Sums as large as the last of those go with them. So does a NaN, since
    divergence must reach the weights. `count` is at least 1, and `sizes` is flat int32 scratch
    space of their size.
    """
    total = held + grads
    waits = abs(total) < np.sort(abs(total), axis=None)[-count]
    grads[:], held[:] = np.where(waits, 0, total), np.where(waits, total, 0)
