"""One update from several workers' pushes: their mean, weighted by samples."""

from collections.abc import Sequence

import numpy as np

from psbench.cluster.group import Group
from psbench.ps.peer import Peer
from psbench.tables.backend import Backend, Buffer
from psbench.tables.clipping import clipping
from psbench.tables.keys import Merger, slices
from psbench.tables.optimizers import Step
from psbench.tables.store import Store


class Averager:
    def __init__(
        self, store: Store, backend: Backend, clip_norm: float | None, servers: Group
    ) -> None:
        self._clip_norm, self._servers = clip_norm, servers
        self._store, self._kernels = store, backend.kernels
        self._mergers = {name: Merger(table.spec, backend) for name, table in store.sparse.items()}
        self._numbers = Buffer(backend, np.int64)
        self._first_row = backend.xp.zeros(1, np.int32)

    def apply(self, peers: Sequence[Peer]) -> None:
        # A worker that only joins a step may be behind in its schedule.
        first = next((peer for peer in peers if peer.request.samples), peers[0]).request
        samples = sum(peer.request.samples for peer in peers)
        step = self._store.next_step(samples, first.lr_scale, tuple(first.terms))
        with clipping(step, self._clip_norm, self._total_squares) as step:
            for name in self._store.tables:
                pushers = [peer for peer in peers if peer.request.samples and name in peer.grads]
                if pushers:
                    apply = self._apply_sparse if name in self._mergers else self._apply_dense
                    apply(name, pushers, step)

    def _total_squares(self, dense: float, sparse: float) -> float:
        return sum(self._servers.allgather(dense + sparse))

    def _apply_dense(self, name: str, pushers: list[Peer], step: Step) -> None:
        # Summing into the first push spares a pass over the weights.
        first, *others = pushers
        total = first.grads[name]
        for peer in others:
            grads, out = peer.grads[name].reshape(1, 1, len(total)), total.reshape(1, len(total))
            self._kernels.merge(
                grads,
                self._first_row,
                None,
                None,
                peer.request.samples / first.request.samples,
                out,
            )
        self._store.dense[name].update(total, first.request.samples / step.samples, step)

    def _apply_sparse(self, name: str, pushers: list[Peer], step: Step) -> None:
        grads = [peer.grads[name] for peer in pushers]
        weights = [peer.request.samples / step.samples for peer in pushers]
        if len(pushers) == 1:
            pushers[0].readers[name].update(grads[0], weights[0], step)
            return
        # Row numbers identify rows as well as keys do, and spare a second lookup.
        places = slices([len(part) for part in grads])
        numbers = self._numbers.empty(places[-1].stop)
        for peer, place in zip(pushers, places, strict=True):
            numbers[place] = peer.readers[name].numbers
        distinct, sums = self._mergers[name].merge(
            numbers.view(np.uint64), grads, weights, padded=True
        )
        self._store.sparse[name].update(distinct.view(np.int64), sums, 1.0, step)
