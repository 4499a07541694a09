"""Sparse rows between workers that each own a share of the keys."""

import numpy as np

from psbench.cluster.transport import Transport
from psbench.tables.backend import Backend, Buffer
from psbench.tables.keys import slices
from psbench_kernels import Array


class Inbox:
    """Arrays from every worker, end to end. Each result lasts until the next call."""

    def __init__(
        self, backend: Backend, transport: Transport, dtype: str | type[np.generic]
    ) -> None:
        self._transport, self._buffer = transport, Buffer(backend, dtype)
        self.sends: list[tuple[Array, int]] = []
        self.receives: list[tuple[Array, int]] = []

    def prepare(self, outgoing: list[Array], counts: list[int]) -> Array:
        """Plan to send `outgoing[r]` to worker `r` and to get `counts[r]` rows from it."""
        rank, size = self._transport.rank, self._transport.size
        parts = slices(counts)
        incoming = self._buffer.empty(parts[-1].stop, *outgoing[rank].shape[1:])
        incoming[parts[rank]] = outgoing[rank]
        # Each starts with its neighbour, so that no worker is everyone's first target.
        peers = [(rank + distance) % size for distance in range(1, size)]
        self.sends = [(outgoing[peer], peer) for peer in peers]
        self.receives = [(incoming[parts[peer]], peer) for peer in peers]
        return incoming


def deliver(transport: Transport, *inboxes: Inbox) -> None:
    """Carry out what these inboxes have prepared, in one round."""
    transport.exchange(
        [send for inbox in inboxes for send in inbox.sends],
        [receive for inbox in inboxes for receive in inbox.receives],
    )
