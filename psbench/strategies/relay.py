"""The second leg of a key's way to its owner, after the workers of its node have merged theirs.

The keys of a node are dealt among its workers by ranges of hashes. Workers that have the same place
in their nodes form a rail, and own that range between them. So a key leaves a node once, however
many of its workers want it, and a worker talks to its node and its rail instead of to everyone.
"""

import math
from collections.abc import Sequence

from psbench.cluster.codecs import Codec
from psbench.cluster.transport import Lane, Parts
from psbench.strategies.collectives import Inbox
from psbench.tables.backend import Backend, Buffer
from psbench.tables.keys import Deduplicator, Merger
from psbench.tables.spec import TableSpec
from psbench_kernels import Array


def rails_of(nodes: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """None, unless there are several equal nodes with several workers each."""
    if len(nodes) == 1 or len({len(node) for node in nodes}) > 1 or len(nodes[0]) == 1:
        return []
    return list(zip(*nodes, strict=True))


class Relay:
    """For one table. It makes lanes of the rail, about the keys that it was last dealt."""

    def __init__(
        self,
        spec: TableSpec,
        backend: Backend,
        place: int,
        shape: tuple[int, int],
        codec: Codec | None,
    ) -> None:
        """`shape` has the numbers of rails and of nodes, and `place` says which rail this is."""
        self._kernels, self._width = backend.kernels, spec.width
        self._place, self._shape = place, shape
        self._deduplicator, self._merger = Deduplicator(backend), Merger(spec, backend)
        self._keys_inbox = Inbox(backend, "uint64")
        self._grads_inbox = Inbox(backend, spec.dtype, codec)
        self._distinct_rows, self._rows = Buffer(backend, spec.dtype), Buffer(backend, spec.dtype)

    def deal(self, keys: Array) -> Parts:
        """The node's distinct keys, by owner."""
        distinct, self._inverse, sizes = self._deduplicator.by_shard(keys, math.prod(self._shape))
        self._sent = Parts.end_to_end(distinct, sizes.reshape(self._shape)[self._place])
        return self._sent

    def keys(self, counts: Array) -> Lane:
        self._counts = counts
        return self._keys_inbox.lane(self._sent, counts)

    def rows(self, values: Array, codec: Codec | None) -> Lane:
        """The weights of the keys that came go back."""
        distinct = self._distinct_rows.empty(len(self._sent.array), self._width)
        incoming = self._sent._replace(array=distinct)
        return Lane(Parts.end_to_end(values, self._counts), incoming, codec)

    def repeated(self, distinct: Array) -> Array:
        """A row for each key that it was dealt."""
        rows = self._rows.empty(len(self._inverse), self._width)
        self._kernels.pool(distinct, self._inverse, None, None, rows[:, None])
        return rows

    def grads(self, came: Parts, weights: Sequence[float]) -> Lane:
        """The weighted sums of the node's gradients go on."""
        parts = self._merger.split(came.array, came.sizes, weights)
        sums = self._merger.sums(len(self._sent.array), self._inverse, *parts)
        return self._grads_inbox.lane(self._sent._replace(array=sums), self._counts)
