"""Summing gradients by row, with few atomics.

A row that occurs once gets a plain store. For the others, a block sorts a tile of occurrences by
row, and sums each row's run in a register. A hot row so costs a few atomics a tile, and all tiles
work on it at once.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from psbench_kernels import Array
from psbench_kernels.cuda.bags import weighted
from psbench_kernels.cuda.grids import TILE, over_items, over_tiles_of_cells
from psbench_kernels.cuda.jit import cuda, device_function
from psbench_kernels.cuda.kernel import Kernel

SHARED = -1  # in `owners`, which otherwise names the one occurrence of a row

_BUCKETS = 2 * TILE
_PLACES = _BUCKETS + 1  # the last counts those that are taken
_LEAST_RUN = max(TILE // 32, 2)  # occurrences for a thread, however narrow the rows
_IN_FLIGHT = 4


def merge(
    grads: Array,
    inverse: Array,
    offsets: Array | None,
    values: Array | None,
    scale: float,
    out: Array,
) -> None:
    samples, slots, width = grads.shape
    owners = np.empty_like(inverse, shape=len(out))  # NumPy hands this call to CuPy
    _claim(over_items(len(inverse)), inverse, offsets, owners)
    contest(inverse, offsets, owners)
    grid, source = over_tiles_of_cells(len(inverse), width), (grads, out.dtype.type(scale))
    _merge(grid, source, samples, slots, inverse, offsets, values, owners, out)


@device_function
def _occurrences(inverse: Array, offsets: Array | None) -> Any:
    """With offsets, `inverse` may be longer."""
    if offsets is None:
        return len(inverse)
    return offsets[len(offsets) - 1] - offsets[0]


@Kernel
def _claim(inverse: Array, offsets: Array | None, owners: Array) -> None:
    for i in range(cuda.grid(1), _occurrences(inverse, offsets), cuda.gridsize(1)):
        owners[inverse[i]] = i


def contest(inverse: Array, offsets: Array | None, owners: Array) -> None:
    """Every occurrence has written its number to its row's owner. Those that lost now object."""
    _contest(over_items(len(inverse)), inverse, offsets, owners)


@Kernel
def _contest(inverse: Array, offsets: Array | None, owners: Array) -> None:
    for i in range(cuda.grid(1), _occurrences(inverse, offsets), cuda.gridsize(1)):
        owner = owners[inverse[i]]
        if owner != i and owner != SHARED:
            owners[inverse[i]] = SHARED


@device_function
def _locate(number: int, samples: int, slots: int, total: int, offsets: Array | None) -> Any:
    """The occurrence, sample and slot that come at this place in the order of the tiles."""
    if offsets is None:
        # Slot after slot, since only keys of one slot are likely to be equal.
        a_sample, position = total // samples, number // samples
        sample = number - position * samples
        return sample * a_sample + position, sample, position * slots // a_sample
    bag, end, wanted = 0, samples * slots, number + offsets[0]
    while end - bag > 1:
        middle = (bag + end) >> 1
        if offsets[middle] <= wanted:
            bag = middle
        else:
            end = middle
    return number, bag // slots, bag % slots


def merging(gradient: Callable[..., Any], adds: bool) -> Kernel:
    """A kernel that sums `gradient(source, sample, slot, row, column)` over each row's occurrences.

    Unless it `adds` to `out`, only the rows whose owner is SHARED need be zero there.
    """
    gradient_of = device_function(gradient)

    def kernel(
        source: Any,
        samples: int,
        slots: int,
        inverse: Array,
        offsets: Array | None,
        values: Array | None,
        owners: Array,
        out: Array,
    ) -> None:
        places = cuda.shared.array(_PLACES, np.int32)
        rows = cuda.shared.array(TILE, np.uint32)
        sources = cuda.shared.array((TILE, 3), np.uint32)
        alone = cuda.shared.array(TILE, np.uint8)
        total, first = _occurrences(inverse, offsets), cuda.blockIdx.x * TILE
        size = min(TILE, total - first)
        if size <= 0:
            return
        thread = cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x
        threads = cuda.blockDim.x * cuda.blockDim.y

        # A counting sort by the rows' low bits. Rows that share them cost atomics, and no more.
        for bucket in range(thread, _PLACES, threads):
            places[bucket] = 0
        cuda.syncthreads()
        for number in range(first + thread, first + size, threads):
            i, _, _ = _locate(number, samples, slots, total, offsets)
            cuda.atomic.add(places, inverse[i] & (_BUCKETS - 1), 1)
        cuda.syncthreads()
        for bucket in range(thread, _BUCKETS, threads):
            if places[bucket]:
                places[bucket] = cuda.atomic.add(places, _BUCKETS, places[bucket])
        cuda.syncthreads()
        for number in range(first + thread, first + size, threads):
            i, sample, slot = _locate(number, samples, slots, total, offsets)
            row = inverse[i]
            at = cuda.atomic.add(places, row & (_BUCKETS - 1), 1)
            rows[at], alone[at] = row, owners[row] != SHARED
            sources[at, 0], sources[at, 1], sources[at, 2] = sample, slot, i
        cuda.syncthreads()

        run = max((size + cuda.blockDim.y - 1) // cuda.blockDim.y, _LEAST_RUN)
        begin = np.uint32(cuda.threadIdx.y * run)
        end: Any = np.uint32(min(begin + run, size))
        loaded = cuda.local.array(_IN_FLIGHT, out.dtype)
        start_column = cuda.blockIdx.y * cuda.blockDim.x + cuda.threadIdx.x
        for signed in range(start_column, out.shape[1], cuda.gridDim.y * cuda.blockDim.x):
            column, summed = np.uint32(signed), out.dtype.type(0)
            for start in range(begin, end, _IN_FLIGHT):
                for k in range(_IN_FLIGHT):
                    own = np.uint32(min(start + k, end - 1))
                    grad = gradient_of(source, sources[own, 0], sources[own, 1], rows[own], column)
                    loaded[k] = weighted(grad, values, sources[own, 2])
                    if adds and alone[own]:
                        loaded[k] += out[rows[own], column]
                for k in range(_IN_FLIGHT):
                    own = np.uint32(start + k)
                    if own < end:
                        summed += loaded[k]
                        if alone[own]:
                            out[rows[own], column], summed = summed, out.dtype.type(0)
                        elif own + 1 == end or rows[np.uint32(own + 1)] != rows[own]:
                            cuda.atomic.add(out, (np.int64(rows[own]), signed), summed)
                            summed = out.dtype.type(0)

    kernel.__name__ = kernel.__qualname__ = f"_merge{gradient.__name__}"
    return Kernel(kernel)


def _scaled(source: Any, sample: int, slot: int, row: int, column: int) -> Any:
    grads, scale = source
    return grads[sample, slot, column] * scale


_merge = merging(_scaled, adds=True)
