"""A server for workers that train copies of their own: it adds up their changes to the weights,
and tells each worker which rows have changed since it last asked."""

from collections.abc import Sequence
from functools import cached_property

from psbench.ps.peer import Peer
from psbench.ps.server import Server
from psbench.ps.wire import Flag
from psbench.tables.keys import Deduplicator
from psbench_kernels import Array


class ChangesServer(Server):
    def update(self, peers: Sequence[Peer]) -> None:
        [peer] = peers
        # Each of the worker's steps was an update; the exchange has been counted as one.
        self.store.updates[0] += peer.request.steps
        self.meter.tally.updates += peer.request.steps - 1
        for name, delta in peer.grads.items():
            if name in self.store.dense:
                self.store.dense[name].weights += delta
                continue
            peer.readers[name].locate(peer.keys[name])
            peer.readers[name].add(delta)
            keys = peer.keys[name].copy()
            for unseen in self._unseen:
                unseen[name].append(keys)

    def changed_for(self, peer: Peer) -> dict[str, Array]:
        changed = {}
        for name, parts in (
            self._unseen[peer.rank].items() if Flag.TRADE in peer.request.flags else ()
        ):
            if parts:
                keys = self.backend.xp.concatenate(parts)
                changed[name] = self._deduplicator.distinct(keys)[0].copy()
                parts.clear()
        return changed

    @cached_property
    def _unseen(self) -> list[dict[str, list[Array]]]:
        """By worker and table. At first it is every row, which a checkpoint may have set."""
        rows = {name: self.backend.to_device(t.keys()) for name, t in self.store.sparse.items()}
        return [{name: [keys] for name, keys in rows.items()} for _ in self.peers]

    @cached_property
    def _deduplicator(self) -> Deduplicator:
        return Deduplicator(self.backend)
