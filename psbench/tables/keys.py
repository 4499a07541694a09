"""Finding the distinct keys of a batch, and summing gradients that share a key."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from psbench.tables.backend import Backend, Buffer
from psbench.tables.spec import TableSpec
from psbench_kernels import Array
from psbench_kernels.buffers import Padded

_CACHED_KEYS = 2**15


def slices(sizes: Sequence[int]) -> list[slice]:
    """Consecutive slices of these sizes."""
    bounds = list(accumulate(sizes, initial=0))
    return list(map(slice, bounds, bounds[1:]))


def joined(parts: Sequence[slice]) -> slice:
    """Of consecutive slices."""
    return slice(parts[0].start, parts[-1].stop)


def even_slices(size: int, parts: int) -> list[slice]:
    return [slice(size * part // parts, size * (part + 1) // parts) for part in range(parts)]


def dense_parts(spec: TableSpec, shards: int) -> list[slice]:
    """Each server's part of a dense table."""
    if spec.server is None:
        return even_slices(spec.width, shards)
    return slices([spec.width * (shard == spec.server) for shard in range(shards)])


class Deduplicator:
    """Each result lasts until the next call."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._scratch, self._inverse = Buffer(backend, np.int32), Buffer(backend, np.int32)
        self._distinct, self._grouped = Buffer(backend, np.uint64), Buffer(backend, np.uint64)
        self._count, self._counts = backend.xp.empty(1, np.int64), Buffer(backend, np.int64)

    def distinct(self, keys: Array) -> tuple[Array, Array]:
        """The distinct keys, and each key's place among them."""
        distinct, inverse = self._deduplicate(keys)
        return distinct[: self._backend.to_host(self._count)[0]], inverse

    def padded(self, keys: Array) -> tuple[Padded, Array]:
        """As `distinct`, but the host need not wait for their count."""
        distinct, inverse = self._deduplicate(keys)
        return Padded(distinct, self._count), inverse

    def by_shard(self, keys: Array, shards: int) -> tuple[Array, Array, Array]:
        """As `distinct`, shard after shard, with each shard's size on the host."""
        grouped, counts = self._grouped.empty(len(keys)), self._counts.empty(shards)
        with self._backend.graph():
            distinct, inverse = self._deduplicate(keys)
            scratch = self._scratch.empty(len(keys))
            self._backend.kernels.split_by_shard(
                distinct, self._count, inverse, scratch, grouped, counts
            )
        sizes = self._backend.to_host(counts).copy()
        return grouped[: sizes.sum()], inverse, sizes

    def _deduplicate(self, keys: Array) -> tuple[Array, Array]:
        # Each collision costs a CPU a wrong guess of a branch. Room is cheap while it is in cache.
        room = 4 if self._backend.on_host and len(keys) < _CACHED_KEYS else 2
        scratch = self._scratch.empty(1 << (room * len(keys)).bit_length())
        distinct, inverse = self._distinct.empty(len(keys)), self._inverse.empty(len(keys))
        with self._backend.graph():
            self._backend.kernels.deduplicate(keys, scratch, distinct, inverse, self._count)
        return distinct, inverse


class Merger:
    """Sums several workers' gradient rows by key. Each result lasts until the next call."""

    def __init__(self, spec: TableSpec, backend: Backend) -> None:
        self._backend, self._width = backend, spec.width
        self._deduplicator, self._sums = Deduplicator(backend), Buffer(backend, spec.dtype)

    def merge(
        self, keys: Array, grads: Sequence[Array], weights: Sequence[float]
    ) -> tuple[Array, Array]:
        """The distinct keys and their weighted sums.

        `keys` lists all parts' keys end to end. If there are several, none repeats within a part.
        """
        distinct, inverse = self._deduplicator.distinct(keys)
        return distinct, self.sums(len(distinct), inverse, grads, weights)

    def sums(
        self, rows: int, inverse: Array, grads: Sequence[Array], weights: Sequence[float]
    ) -> Array:
        """As `merge`, where each key's place among so many distinct ones is known."""
        sums = self._sums.empty(rows, self._width)
        with self._backend.graph():
            self._backend.clear(sums)
            self._add(inverse, grads, weights, sums)
        return sums

    def merge_padded(
        self, keys: Array, grads: Sequence[Array], weights: Sequence[float]
    ) -> tuple[Padded, Array]:
        """As `merge`, on a GPU, without a wait."""
        distinct, inverse = self._deduplicator.padded(keys)
        sums = self._sums.empty(len(keys), self._width)
        self._backend.clear(Padded(sums, distinct.count))
        self._add(inverse, grads, weights, sums)
        return distinct, sums

    def split(
        self, grads: Array, sizes: Array, weights: Sequence[float]
    ) -> tuple[Sequence[Array], Sequence[float]]:
        """Parts of these sizes that lie end to end, and their weights, as `merge` takes them."""
        # One call does for equal weights. A GPU would add in any order, and set replicas apart.
        if self._backend.on_host and len(set(weights)) == 1:
            return [grads], weights[:1]
        return [grads[part] for part in slices(sizes.tolist())], weights

    def _add(
        self, inverse: Array, grads: Sequence[Array], weights: Sequence[float], sums: Array
    ) -> None:
        kernels, places = self._backend.kernels, slices([len(part) for part in grads])
        for part, place, weight in zip(grads, places, weights, strict=True):
            if len(grads) > 1 and not self._backend.on_host:  # distinct rows need no sorting
                kernels.sgd(sums, inverse[place], part, weight, -1.0)
            else:
                bags = part.reshape(len(part), 1, self._width)
                kernels.merge(bags, inverse[place], None, None, weight, sums)
