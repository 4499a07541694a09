"""Gradients in fewer bytes.

Where a kernel needs a fact about all values, such as the largest, an earlier kernel notes it for
each chunk of them in `scratch`, and each block combines those notes. So the host reads nothing.

Values are often handled as int32. Without the sign, their bits have the order of their sizes, with
NaN last.
"""

from typing import Any

import numpy as np

from psbench_kernels import Array
from psbench_kernels.cuda.grids import THREADS, TILE, Grid, over_items
from psbench_kernels.cuda.jit import cuda, device_function
from psbench_kernels.cuda.kernel import Kernel
from psbench_kernels.reference import compression

_is_listed = device_function(compression.is_listed)

_SIZE, _INFINITY = 0x7FFFFFFF, 0x7F800000  # as bits
_HEADER_WORDS = 2  # the count of the values that are not zero
_PLACES, _DIGITS = 4, 256  # a size has four bytes, and `scratch` a tally for each value of each
_DIGITS_A_THREAD = _DIGITS // THREADS


def _over_chunks(items: int, scratch: Array) -> tuple[Grid, Array]:
    """A block for each chunk of the items, and room for a note on each."""
    chunks = min(items // TILE + 1, len(scratch))
    return over_items(chunks * THREADS), scratch[:chunks]


@device_function
def _bounds(chunk: int, chunks: int, items: int) -> tuple[int, int]:
    length = ((items - 1) // (chunks * THREADS) + 1) * THREADS  # so that warps stay aligned
    return chunk * length, min((chunk + 1) * length, items)


@device_function
def _block_max(own: int) -> Any:
    """Of an int32 from each thread. All of the block must call it."""
    largest = cuda.shared.array(1, np.int32)
    if cuda.threadIdx.x == 0:
        largest[0] = 0
    cuda.syncthreads()
    cuda.atomic.max(largest, 0, np.int32(own))
    cuda.syncthreads()
    result = np.int64(largest[0])
    cuda.syncthreads()
    return result


@device_function
def _block_sums(sums: Array, own: int) -> tuple[Any, Any]:
    """The sum over the earlier threads, and that over all. All of the block must call it.

    `sums` is shared memory. Numba cannot link a function that has its own, if two others call it.
    """
    thread, distance = cuda.threadIdx.x, 1
    sums[thread] = own
    cuda.syncthreads()
    while distance < THREADS:
        earlier = sums[thread - distance] if thread >= distance else 0
        cuda.syncthreads()
        sums[thread] += earlier
        cuda.syncthreads()
        distance *= 2
    before, total = sums[thread] - own, sums[THREADS - 1]
    cuda.syncthreads()
    return before, total


@device_function
def _block_total(sums: Array, counts: Array, end: int) -> Any:
    """Of `counts[:end]`. All of the block must call it."""
    own = 0
    for i in range(cuda.threadIdx.x, end, THREADS):
        own += counts[i]
    return _block_sums(sums, own)[1]


@device_function
def _power_of_two(exponent: int) -> Any:
    return np.int32((127 + exponent) << 23).view(np.float32)


def _fp16_parts(payload: Array, count: int) -> tuple[Array, Array]:
    return payload[:4].view(np.int32), payload[4 : 4 + 2 * count].view(np.float16)


def encode_fp16(values: Array, scratch: Array, payload: Array) -> None:
    grid, maxima = _over_chunks(len(values), scratch)
    _find_maxima(grid, values.view(np.int32), maxima)
    _to_fp16(grid, values, maxima, *_fp16_parts(payload, len(values)))


@Kernel
def _find_maxima(bits: Array, maxima: Array) -> None:
    for chunk in range(cuda.blockIdx.x, len(maxima), cuda.gridDim.x):
        start, end = _bounds(chunk, len(maxima), len(bits))
        largest = 0
        for i in range(start + cuda.threadIdx.x, end, THREADS):
            largest = max(largest, bits[i] & _SIZE)
        largest = _block_max(largest)
        if cuda.threadIdx.x == 0:
            maxima[chunk] = largest


@Kernel
def _to_fp16(values: Array, maxima: Array, header: Array, halves: Array) -> None:
    largest = 0
    for chunk in range(cuda.threadIdx.x, len(maxima), THREADS):
        largest = max(largest, maxima[chunk])
    largest = _block_max(largest)
    exponent = (largest >> 23) - 126 if 0 < largest < _INFINITY else 0  # as frexp's
    shift = min(15 - exponent, 126)
    if cuda.grid(1) == 0:
        header[0] = shift
    for i in range(cuda.grid(1), len(values), cuda.gridsize(1)):
        halves[i] = values[i] * _power_of_two(shift)


def decode_fp16(payload: Array, out: Array) -> None:
    _from_fp16(over_items(len(out)), *_fp16_parts(payload, len(out)), out)


@Kernel
def _from_fp16(header: Array, halves: Array, out: Array) -> None:
    scale = _power_of_two(-header[0])
    for i in range(cuda.grid(1), len(out), cuda.gridsize(1)):
        out[i] = np.float32(halves[i]) * scale


def encode_bf16(values: Array, payload: Array) -> None:
    halves = payload[: 2 * len(values)].view(np.uint16)
    _to_bf16(over_items(len(values)), values.view(np.uint32), halves)


@Kernel
def _to_bf16(bits: Array, halves: Array) -> None:
    for i in range(cuda.grid(1), len(bits), cuda.gridsize(1)):
        word = np.int64(bits[i])
        is_nan = word & _SIZE > _INFINITY  # rounding could make it infinite, or zero
        halves[i] = 0x7FC0 if is_nan else (word + 0x7FFF + ((word >> 16) & 1)) >> 16


def decode_bf16(payload: Array, out: Array) -> None:
    _from_bf16(over_items(len(out)), payload[: 2 * len(out)].view(np.uint16), out.view(np.uint32))


@Kernel
def _from_bf16(halves: Array, bits: Array) -> None:
    for i in range(cuda.grid(1), len(bits), cuda.gridsize(1)):
        bits[i] = np.uint32(halves[i]) << 16


def _words(payload: Array) -> Array:
    return payload[: len(payload) // 4 * 4].view(np.int32)


@device_function
def _marks(bits: Array, group: int) -> Any:
    """The bitmap's byte for a group of eight values."""
    marks = 0
    for k in range(8):
        if 8 * group + k < len(bits) and bits[8 * group + k] & _SIZE:
            marks |= 128 >> k
    return marks


@device_function
def _ones(byte: Any) -> Any:
    ones = 0
    for k in range(8):
        ones += (byte >> k) & 1
    return ones


def encode_nonzeros(values: Array, scratch: Array, payload: Array) -> None:
    grid, counts = _over_chunks((len(values) + 7) // 8, scratch)
    _count_nonzeros(grid, values.view(np.int32), counts)
    _pack_nonzeros(grid, values.view(np.int32), counts, _words(payload), payload)


@Kernel
def _count_nonzeros(bits: Array, counts: Array) -> None:
    sums = cuda.shared.array(THREADS, np.int64)
    for chunk in range(cuda.blockIdx.x, len(counts), cuda.gridDim.x):
        start, end = _bounds(chunk, len(counts), (len(bits) + 7) // 8)
        own = 0
        for i in range(8 * start + cuda.threadIdx.x, min(8 * end, len(bits)), THREADS):
            own += bits[i] & _SIZE != 0
        _, total = _block_sums(sums, own)
        if cuda.threadIdx.x == 0:
            counts[chunk] = total


@Kernel
def _pack_nonzeros(bits: Array, counts: Array, words: Array, payload: Array) -> None:
    """A thread takes a group of eight values. `words` and `payload` are the same memory."""
    sums = cuda.shared.array(THREADS, np.int64)
    count = _block_total(sums, counts, len(counts))
    listed = _is_listed(count, len(bits))
    if cuda.grid(1) == 0:
        words[0], words[1] = count, count >> 32
    for chunk in range(cuda.blockIdx.x, len(counts), cuda.gridDim.x):
        start, end = _bounds(chunk, len(counts), (len(bits) + 7) // 8)
        filled = _HEADER_WORDS + _block_total(sums, counts, chunk)
        for first in range(start, end, THREADS):
            group = first + cuda.threadIdx.x
            marks = _marks(bits, group)
            before, more = _block_sums(sums, _ones(marks))
            at, filled = filled + before, filled + more
            for k in range(8):
                if marks & (128 >> k):
                    words[at] = bits[8 * group + k]
                    if listed:
                        words[count + at] = 8 * group + k
                    at += 1
            if group < end and not listed:
                payload[4 * (_HEADER_WORDS + count) + group] = marks


def decode_nonzeros(payload: Array, scratch: Array, out: Array) -> None:
    grid, counts = _over_chunks((len(out) + 7) // 8, scratch)
    _clear_and_count_marks(grid, _words(payload), payload, counts, out.view(np.int32))
    _unpack_nonzeros(grid, _words(payload), payload, counts, out.view(np.int32))


@Kernel
def _clear_and_count_marks(words: Array, payload: Array, counts: Array, bits: Array) -> None:
    sums = cuda.shared.array(THREADS, np.int64)
    for i in range(cuda.grid(1), len(bits), cuda.gridsize(1)):
        bits[i] = 0
    count: Any = np.int64(words[0])
    if _is_listed(count, len(bits)):
        return
    for chunk in range(cuda.blockIdx.x, len(counts), cuda.gridDim.x):
        start, end = _bounds(chunk, len(counts), (len(bits) + 7) // 8)
        own = 0
        for group in range(start + cuda.threadIdx.x, end, THREADS):
            own += _ones(np.int64(payload[4 * (_HEADER_WORDS + count) + group]))
        _, total = _block_sums(sums, own)
        if cuda.threadIdx.x == 0:
            counts[chunk] = total


@Kernel
def _unpack_nonzeros(words: Array, payload: Array, counts: Array, bits: Array) -> None:
    sums = cuda.shared.array(THREADS, np.int64)
    count: Any = np.int64(words[0])
    if _is_listed(count, len(bits)):
        for at in range(_HEADER_WORDS + cuda.grid(1), _HEADER_WORDS + count, cuda.gridsize(1)):
            bits[words[count + at]] = words[at]
        return
    for chunk in range(cuda.blockIdx.x, len(counts), cuda.gridDim.x):
        start, end = _bounds(chunk, len(counts), (len(bits) + 7) // 8)
        taken = _HEADER_WORDS + _block_total(sums, counts, chunk)
        for first in range(start, end, THREADS):
            group = first + cuda.threadIdx.x
            marks = np.int64(payload[4 * (_HEADER_WORDS + count) + group]) if group < end else 0
            before, more = _block_sums(sums, _ones(marks))
            at, taken = taken + before, taken + more
            for k in range(8):
                if marks & (128 >> k):
                    bits[8 * group + k] = words[at]
                    at += 1


def keep_largest(grads: Array, held: Array, count: int, sizes: Array, scratch: Array) -> None:
    """A radix select finds the least size that is kept, a byte at a time from the highest."""
    grid, _ = _over_chunks(len(sizes), scratch)
    tallies, smaller = scratch.reshape(_PLACES, _DIGITS), len(sizes) - count
    _add_to_held(grid, grads, held, sizes, scratch)
    for place in range(_PLACES):
        _tally_digits(grid, sizes, smaller, place, tallies)
    _split_held(grid, grads, held, smaller, tallies)


@Kernel
def _add_to_held(grads: Array, held: Array, sizes: Array, tallies: Array) -> None:
    for i in range(cuda.grid(1), len(tallies), cuda.gridsize(1)):
        tallies[i] = 0
    for i in range(cuda.grid(1), len(sizes), cuda.gridsize(1)):
        row, column = i // grads.shape[1], i % grads.shape[1]
        held[row, column] = total = held[row, column] + grads[row, column]
        sizes[i] = np.float32(total).view(np.int32) & _SIZE


@device_function
def _leading_digits(tallies: Array, smaller: int, places: int) -> Any:
    """Of the size that so many precede in sorted order. All of the block must call it."""
    sums = cuda.shared.array(THREADS, np.int64)
    found = cuda.shared.array(2, np.int64)
    digits, first = 0, cuda.threadIdx.x * _DIGITS_A_THREAD
    for place in range(places):
        own = 0
        for digit in range(first, first + _DIGITS_A_THREAD):
            own += tallies[place, digit]
        before, _ = _block_sums(sums, own)
        for digit in range(first, first + _DIGITS_A_THREAD):
            if before <= smaller < before + tallies[place, digit]:
                found[0], found[1] = digit, smaller - before
            before += tallies[place, digit]
        cuda.syncthreads()
        digits, smaller = digits * _DIGITS + found[0], found[1]
    return digits


@Kernel
def _tally_digits(sizes: Array, smaller: int, place: int, tallies: Array) -> None:
    """Among the sizes whose higher digits are those of the one that is sought."""
    own = cuda.shared.array(_DIGITS, np.int32)
    for digit in range(cuda.threadIdx.x, _DIGITS, THREADS):
        own[digit] = 0
    cuda.syncthreads()
    higher = _leading_digits(tallies, smaller, place)
    for i in range(cuda.grid(1), len(sizes), cuda.gridsize(1)):
        digits = np.int64(sizes[i]) >> 8 * (_PLACES - 1 - place)
        if digits >> 8 == higher:
            cuda.atomic.add(own, digits & 255, 1)
    cuda.syncthreads()
    for digit in range(cuda.threadIdx.x, _DIGITS, THREADS):
        if own[digit]:
            cuda.atomic.add(tallies, (place, digit), own[digit])


@Kernel
def _split_held(grads: Array, held: Array, smaller: int, tallies: Array) -> None:
    least = np.int32(_leading_digits(tallies, smaller, _PLACES)).view(np.float32)
    for i in range(cuda.grid(1), grads.size, cuda.gridsize(1)):
        row, column = i // grads.shape[1], i % grads.shape[1]
        total = held[row, column]
        waits = abs(total) < least
        grads[row, column] = np.float32(0) if waits else total
        if not waits:
            held[row, column] = 0
