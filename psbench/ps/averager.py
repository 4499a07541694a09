"""One update from the pushes of some workers."""

from collections.abc import Sequence

import numpy as np

from psbench.cluster.group import Group
from psbench.cluster.meter import Meter
from psbench.ps.peer import Peer
from psbench.tables.backend import Buffer
from psbench.tables.keys import Merger, slices
from psbench.tables.optimizers import Step, agreed_scale, clipping
from psbench.tables.store import Store


class Averager:
    """Applies the mean of pushes, weighted by samples."""

    def __init__(
        self, store: Store, meter: Meter, clip_norm: float | None, servers: Group, streams: bool
    ) -> None:
        """If it `streams`, the pushes may still be arriving, and all of them will get a reply."""
        self._meter, self._streams, backend = meter, streams, store.backend
        self._clip_norm, self._servers = clip_norm, servers
        self._store, self._kernels = store, backend.kernels
        self._mergers = {name: Merger(table.spec, backend) for name, table in store.sparse.items()}
        self._numbers = Buffer(backend, np.int64)
        self._first_row = backend.xp.zeros(1, np.int32)

    def apply(self, peers: Sequence[Peer]) -> None:
        # A worker that only joins a step may be behind in its schedule.
        first = next((peer for peer in peers if peer.request.samples), peers[0]).request
        samples = sum(peer.request.samples for peer in peers)
        lr_scale = agreed_scale(first.lr_scale, (peer.request.lr_scale for peer in peers))
        step = self._store.next_step(samples, lr_scale, tuple(first.hyperparameters))
        with clipping(step, self._clip_norm, self._total_squares) as step:
            for name, pieces in peers[0].pieces.items():
                for piece in pieces:
                    self._take_piece(name, piece, peers, step)
            if self._streams:
                with self._meter.paused():
                    for peer in peers:
                        peer.await_request()
            for name in self._mergers:
                if pushers := _pushers(name, peers):
                    self._apply_sparse(name, pushers, step)

    def _take_piece(self, name: str, piece: slice, peers: Sequence[Peer], step: Step) -> None:
        if self._streams:
            with self._meter.paused():
                for peer in peers:
                    peer.await_piece(name, piece.start)
        if pushers := _pushers(name, peers):
            self._apply_dense(name, piece, pushers, step)
        if self._streams and step.held is None:  # or else the update waits to be clipped
            self._meter.enter("pull")
            for peer in peers:
                peer.return_piece(name, piece)
            self._meter.enter("update")

    def _total_squares(self, dense: float, sparse: float) -> float:
        return sum(self._servers.allgather(dense + sparse))

    def _apply_dense(self, name: str, piece: slice, pushers: list[Peer], step: Step) -> None:
        # Summing into the first push spares a pass over the weights.
        first, *others = pushers
        total = first.grads[name][piece]
        for peer in others:
            grads = peer.grads[name][piece].reshape(1, 1, len(total))
            out = total.reshape(1, len(total))
            self._kernels.merge(
                grads,
                self._first_row,
                None,
                None,
                peer.request.samples / first.request.samples,
                out,
            )
        scale = first.request.samples / step.samples
        self._store.dense[name].update(total, scale, step, piece.start)

    def _apply_sparse(self, name: str, pushers: list[Peer], step: Step) -> None:
        grads = [peer.grads[name] for peer in pushers]
        weights = [peer.request.samples / step.samples for peer in pushers]
        if len(pushers) == 1:
            pushers[0].pushed_rows(name).update(grads[0], weights[0], step)
            return
        # Row numbers identify rows as well as keys do, and spare a second lookup.
        places = slices([len(part) for part in grads])
        numbers = self._numbers.empty(places[-1].stop)
        for peer, place in zip(pushers, places, strict=True):
            numbers[place] = peer.pushed_rows(name).numbers
        distinct, sums = self._mergers[name].merge(
            numbers.view(np.uint64), grads, weights, padded=True
        )
        self._store.sparse[name].update(distinct.view(np.int64), sums, 1.0, step)


def _pushers(name: str, peers: Sequence[Peer]) -> list[Peer]:
    return [peer for peer in peers if peer.request.samples and name in peer.grads]
