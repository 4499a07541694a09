"""A sparse table's keys and gradients, on their way to the workers that own them."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from psbench.cluster.codecs import Codec
from psbench.cluster.transport import Lane, Transport
from psbench.strategies.rounds import Round
from psbench.tables.backend import Backend, Buffer
from psbench.tables.keys import Deduplicator, Merger, slices
from psbench.tables.spec import Params, Rows, TableSpec
from psbench_kernels import Array

NOTHING = slice(0, 0)


def counts_from(transport: Transport, outgoing: Sequence[Array]) -> list[int]:
    """Tell each worker how many rows it will get. Returns how many each will send here."""
    return transport.swap_counts(np.array([[len(part)] for part in outgoing])).ravel().tolist()


class Inbox:
    """Arrays from every worker, end to end. Each result lasts until the next call."""

    def __init__(self, backend: Backend, dtype: str, codec: Codec | None = None) -> None:
        self._buffer, self._codec = Buffer(backend, dtype), codec

    def lane(self, outgoing: Sequence[Array], counts: Sequence[int]) -> tuple[Array, Lane]:
        """Where `counts[r]` rows from each worker `r` will lie, and the lane that brings them."""
        incoming = self._buffer.empty(sum(counts), *outgoing[0].shape[1:])
        return incoming, Lane(outgoing, [incoming[part] for part in slices(counts)], self._codec)


def dealt(routers: "Mapping[str, Router]", keys: Mapping[str, Array]) -> dict[str, list[slice]]:
    """Begin a pull of these tables. Returns each owner's part of each."""
    for name, wanted in keys.items():
        routers[name].deal(wanted)
    return {name: routers[name].parts for name in keys}


def pulled(
    dense: dict[str, Array], routers: "Mapping[str, Router]", names: Collection[str]
) -> Params:
    return Params(dense, {n: routers[n].rows for n in names}, {n: routers[n].keys for n in names})


class Router:
    """One worker's traffic in one table, whose keys are dealt among `owners` (worker ranks)."""

    def __init__(
        self,
        spec: TableSpec,
        backend: Backend,
        transport: Transport,
        owners: Sequence[int],
        codec: Codec | None,
    ) -> None:
        self._spec, self._transport, self._owners = spec, transport, owners
        self._deduplicator, self._merger = Deduplicator(backend), Merger(spec, backend)
        self._asked_inbox, self._keys_inbox = Inbox(backend, "uint64"), Inbox(backend, "uint64")
        self._grads_inbox = Inbox(backend, spec.dtype, codec)
        self._values = Buffer(backend, spec.dtype)
        self._no_grads = backend.xp.empty((0, spec.width), spec.dtype)
        self._none = [NOTHING] * transport.size
        # The last pull: its distinct keys, each owner's part of them, and their weights.
        self.keys, self.parts = backend.xp.empty(0, np.uint64), self._none
        self.rows = Rows(self._no_grads, backend.xp.empty(0, np.int32))
        # What the workers last asked of this owner, and which of them did.
        self._asked, self._askers = self.keys, list[bool]()

    def deal(self, keys: Array) -> None:
        """Begin a pull: find the distinct keys and their owners."""
        self.keys, inverse, shares = self._deduplicator.by_shard(keys, len(self._owners))
        self.rows = Rows(self._values.empty(len(self.keys), self._spec.width), inverse)
        by_owner = dict(zip(self._owners, shares, strict=True))
        self.parts = [by_owner.get(rank, NOTHING) for rank in range(self._transport.size)]

    def ask(self, round_: Round) -> Array:
        """Send the pull's keys to their owners. Returns the keys that were sent here."""
        traffic = round_.traffic[self._spec.name]
        self._asked, lane = self._asked_inbox.lane(self._own(self.keys, round_), traffic.counts)
        self._askers = traffic.present
        self._transport.exchange(lane)
        return self._asked

    def answer(self, round_: Round, values: Array) -> None:
        """Send the weights of the keys that `ask` returned, and get this worker's into `rows`."""
        outgoing = [values[part] for part in slices(round_.traffic[self._spec.name].counts)]
        self._transport.exchange(Lane(outgoing, self._own(self.rows.values, round_)))

    def collect(self, round_: Round) -> tuple[Array, Array]:
        """Send gradients to their owners. Returns the keys and rows sent here, worker by worker."""
        traffic = round_.traffic[self._spec.name]
        outgoing = self._own(round_.own.grads.get(self._spec.name, self._no_grads), round_)
        if self.pushers_pulled_last(round_):
            return self._swap(None, outgoing, traffic.counts)
        self._askers = []
        return self._swap(self._own(self.keys, round_), outgoing, traffic.counts)

    def pushers_pulled_last(self, round_: Round) -> bool:
        """If so, the owners still have the keys, and they need not travel again."""
        return round_.traffic[self._spec.name].present == self._askers

    def reduce(self, round_: Round) -> tuple[Array, Array]:
        """The keys that this worker owns, and the mean of all workers' gradients for each."""
        weights = [samples / sum(round_.samples) for samples in round_.samples]
        keys, grads = self.collect(round_)
        parts = slices(round_.traffic[self._spec.name].counts)
        return self._merger.merge(keys, [grads[part] for part in parts], weights)

    def spread(
        self, keys: Sequence[Array], grads: Sequence[Array]
    ) -> tuple[Array, Array, list[int]]:
        """Send each worker these keys and gradients. Returns what came, and how much from whom."""
        counts = counts_from(self._transport, keys)
        return *self._swap(keys, grads, counts), counts

    def _swap(
        self, keys: Sequence[Array] | None, grads: Sequence[Array], counts: Sequence[int]
    ) -> tuple[Array, Array]:
        received, lane = self._grads_inbox.lane(grads, counts)
        if keys is None:
            self._transport.exchange(lane)
            return self._asked, received
        incoming, keys_lane = self._keys_inbox.lane(keys, counts)
        self._transport.exchange(keys_lane, lane)
        return incoming, received

    def _own(self, array: Array, round_: Round) -> list[Array]:
        """`array` cut by owner, or nothing if this worker only joins the round."""
        present = round_.traffic[self._spec.name].present[self._transport.rank]
        return [array[part] for part in (self.parts if present else self._none)]
