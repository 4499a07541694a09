"""One update from the pushes of some workers."""

from collections.abc import Sequence

import numpy as np

from psbench.cluster.group import Group
from psbench.cluster.meter import Meter
from psbench.ps import in_table_order
from psbench.ps.peer import Peer
from psbench.tables.backend import Buffer
from psbench.tables.keys import Merger, slices
from psbench.tables.optimizers import Step, agreed_scale, clipping
from psbench.tables.store import Store
from psbench_kernels.buffers import Padded


class Averager:
    """Applies the mean of pushes, weighted by samples."""

    def __init__(
        self, store: Store, meter: Meter, clip_norm: float | None, servers: Group, streams: bool
    ) -> None:
        """If it `streams`, the pushes may still be arriving, and all of them will get a reply."""
        self._meter, self._streams, backend = meter, streams, store.backend
        self._clip_norm, self._servers = clip_norm, servers
        self._store, self._backend = store, backend
        self._mergers = {name: Merger(table.spec, backend) for name, table in store.sparse.items()}
        self._tables = in_table_order(table.spec for table in store.tables.values())
        self._numbers = Buffer(backend, np.int64)
        self._first_row = backend.xp.zeros(1, np.int64)

    def apply(self, peers: Sequence[Peer]) -> None:
        # A worker that only joins a step may be behind in its schedule.
        first = next((peer for peer in peers if peer.request.samples), peers[0]).request
        samples = sum(peer.request.samples for peer in peers)
        lr_scale = agreed_scale(first.lr_scale, (peer.request.lr_scale for peer in peers))
        step = self._store.next_step(samples, lr_scale, tuple(first.hyperparameters))
        with clipping(self._backend, step, self._clip_norm, self._total_squares) as step:
            for name in self._tables:
                counts = [count for peer in peers for count in peer.piece_counts(name)]
                # An update that waits to be clipped gains nothing from pieces.
                parts = min(counts, default=0) if step.held is None else 1
                for part in range(parts):
                    self._take_part(name, part, parts, peers, step)

    def _take_part(
        self, name: str, part: int, parts: int, peers: Sequence[Peer], step: Step
    ) -> None:
        if self._streams:
            with self._meter.paused():
                for peer in peers:
                    peer.await_part(name, part, parts)
        if pushers := _pushers(name, peers):
            places = [peer.pushed_part(name, part, parts) for peer in pushers]
            if name in self._mergers:
                self._apply_sparse(name, places, pushers, step, continues=part > 0)
            else:
                self._apply_dense(name, places[0], pushers, step)
        if self._streams and step.held is None:
            self._meter.enter("pull")
            for peer in peers:
                peer.return_part(name, parts - part)
            self._meter.enter("update")

    def _total_squares(self, dense: float, sparse: float) -> float:
        return sum(self._servers.allgather(dense + sparse))

    def _apply_dense(self, name: str, piece: slice, pushers: list[Peer], step: Step) -> None:
        # Summing into the first push spares a pass over the weights.
        first, *others = pushers
        total = first.grads[name][piece]
        with self._backend.graph():
            for peer in others:
                grads, weight = (
                    peer.grads[name][piece],
                    peer.request.samples / first.request.samples,
                )
                self._backend.kernels.sgd(total[None], self._first_row, grads[None], weight, -1.0)
            scale = first.request.samples / step.samples
            self._store.dense[name].update(total, scale, step, piece.start)

    def _apply_sparse(
        self, name: str, places: list[slice], pushers: list[Peer], step: Step, continues: bool
    ) -> None:
        table, own = self._store.sparse[name], list(zip(pushers, places, strict=True))
        grads = [peer.grads[name][place] for peer, place in own]
        rows = [peer.pushed_rows(name)[place] for peer, place in own]
        weights = [peer.request.samples / step.samples for peer in pushers]
        if len(pushers) == 1:
            table.update(rows[0], grads[0], weights[0], step, continues)
            return
        # Row numbers identify rows as well as keys do, and spare a second lookup.
        numbers = self._numbers.empty(sum(map(len, rows)))
        for part, place in zip(rows, slices(list(map(len, rows))), strict=True):
            numbers[place] = part
        merger, keys = self._mergers[name], numbers.view(np.uint64)
        if self._backend.on_host or step.held is not None:  # a norm must not include padding
            distinct, sums = merger.merge(keys, grads, weights)
            table.update(distinct.view(np.int64), sums, 1.0, step, continues)
            return
        with self._backend.graph():
            padded, sums = merger.merge_padded(keys, grads, weights)
            table.update(
                Padded(padded.array.view(np.int64), padded.count), sums, 1.0, step, continues
            )


def _pushers(name: str, peers: Sequence[Peer]) -> list[Peer]:
    return [peer for peer in peers if peer.request.samples and name in peer.grads]
