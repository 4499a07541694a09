"""The second leg of a key's way to its owner, after the workers of its node have merged theirs.

The keys of a node are dealt among its workers by ranges of hashes. Workers that have the same place
in their nodes form a rail, and own that range between them. So a key leaves a node once, however
many of its workers want it, and a worker talks to its node and its rail instead of to everyone.
"""

from collections.abc import Callable, Sequence

from psbench.cluster.codecs import Codec
from psbench.cluster.transport import Lane, Parts, Transport
from psbench.strategies.collectives import Inbox, counts_from
from psbench.tables.backend import Backend, Buffer
from psbench.tables.keys import Deduplicator, Merger, slices
from psbench.tables.spec import TableSpec
from psbench_kernels import Array


def rails_of(nodes: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """None, unless there are several equal nodes with several workers each."""
    if len(nodes) == 1 or len({len(node) for node in nodes}) > 1 or len(nodes[0]) == 1:
        return []
    return list(zip(*nodes, strict=True))


class Relay:
    """For one table. Every call is collective over the rail. A result lasts until the next."""

    def __init__(
        self,
        spec: TableSpec,
        backend: Backend,
        rail: Transport,
        place: tuple[int, int],
        codec: Codec | None,
    ) -> None:
        """`place` says which rail this is, and of how many."""
        self._rail, self._kernels, self._width = rail, backend.kernels, spec.width
        self._shards = place[1] * rail.size
        self._own = slice(place[0] * rail.size, (place[0] + 1) * rail.size)
        self._deduplicator, self._merger = Deduplicator(backend), Merger(spec, backend)
        self._keys_inbox = Inbox(backend, "uint64")
        self._grads_inbox = Inbox(backend, spec.dtype, codec)
        self._distinct_rows, self._rows = Buffer(backend, spec.dtype), Buffer(backend, spec.dtype)

    def ask(self, keys: Array) -> None:
        """Send the node's keys on to their owners. The other calls are about these keys."""
        distinct, self._inverse, parts = self._deduplicator.by_shard(keys, self._shards)
        self._sent = Parts(distinct, parts[self._own])
        self._counts = counts_from(self._rail, self._sent)
        self._asked, lane = self._keys_inbox.lane(self._sent, self._counts)
        self._rail.exchange(lane)

    def rows(self, read: Callable[[Array], Array]) -> Array:
        """`read` gives the weights of keys that this worker owns."""
        distinct = self._distinct_rows.empty(len(self._sent.array), self._width)
        outgoing = Parts(read(self._asked), slices(self._counts))
        self._rail.exchange(Lane(outgoing, Parts(distinct, self._sent.rows)))
        rows = self._rows.empty(len(self._inverse), self._width)
        self._kernels.pool(distinct, self._inverse, None, None, rows[:, None])
        return rows

    def reduce(
        self, grads: Array, counts: Sequence[int], weights: Sequence[float]
    ) -> tuple[Array, Array]:
        """From each worker's gradients, the keys that this one owns and their weighted sums."""
        sums = self._distinct_rows.zeros(len(self._sent.array), self._width)
        for part, weight in zip(slices(counts), weights, strict=True):
            if part.stop > part.start:
                self._kernels.merge(
                    grads[part, None], self._inverse[part], None, None, weight, sums
                )
        received, lane = self._grads_inbox.lane(Parts(sums, self._sent.rows), self._counts)
        self._rail.exchange(lane)
        return self._merger.merge(self._asked, [received], [1.0])
