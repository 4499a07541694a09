"""One update from the pushes of some workers."""

from collections.abc import Sequence

import numpy as np

from psbench.cluster.meter import Meter
from psbench.ps import in_table_order
from psbench.ps.peer import Peer, Pushed, share
from psbench.tables.backend import Buffer
from psbench.tables.keys import Merger, joined, slices
from psbench.tables.optimizers import Step
from psbench.tables.store import Store
from psbench_kernels.buffers import Padded


class Averager:
    """Applies the mean of pushes, weighted by samples."""

    def __init__(self, store: Store, meter: Meter) -> None:
        self._meter, backend = meter, store.backend
        self._store, self._backend = store, backend
        self._mergers = {name: Merger(table.spec, backend) for name, table in store.sparse.items()}
        self._tables = in_table_order(table.spec for table in store.tables.values())
        self._numbers = Buffer(backend, np.int64)
        self._first_row = backend.xp.zeros(1, np.int64)
        self._updated: dict[str, int] = {}  # by sparse table, the last step that it had a part in

    def apply(self, pushes: Sequence[Pushed], streams: Sequence[Peer]) -> None:
        """The pushes of `streams` may still be arriving, and each of those will get a reply."""
        requests = [push.request for push in pushes]
        # A worker that only joins a step may be behind in its schedule.
        first = next((request for request in requests if request.samples), requests[0])
        terms = sum(r.samples for r in requests), first.lr_scale, tuple(first.hyperparameters)
        if any(request.steps for request in requests):
            step, self._updated = self._store.next_step(*terms), {}
        else:  # sums that a worker held back: Adam must not count their steps again
            step = Step(int(self._store.updates[0]), *terms)
        for name in self._tables:
            counts = [len(push.grads[name].pieces) for push in pushes if name in push.grads]
            counts += filter(None, (peer.pieces_owed(name) for peer in streams))
            pushers = [push for push in pushes if push.request.samples and name in push.grads]
            for part in range(parts := min(counts, default=0)):
                self._take_part(name, part, parts, pushers, streams, step)

    def _take_part(
        self,
        name: str,
        part: int,
        parts: int,
        pushers: list[Pushed],
        streams: Sequence[Peer],
        step: Step,
    ) -> None:
        if streams:
            with self._meter.paused():
                for peer in streams:
                    peer.await_part(name, part, parts)
        places = [joined(share(push.grads[name].pieces, part, parts)) for push in pushers]
        if pushers and name in self._mergers:
            self._apply_sparse(name, places, pushers, step)
        elif pushers:
            self._apply_dense(name, places[0], pushers, step)
        if streams:
            self._meter.enter("pull")
            for peer in streams:
                peer.return_part(name, parts - part)
            self._meter.enter("update")

    def _apply_dense(self, name: str, piece: slice, pushers: list[Pushed], step: Step) -> None:
        # Summing into the first push spares a pass over the weights.
        first, *others = pushers
        total = first.grads[name].values[piece]
        with self._backend.graph():
            for push in others:
                grads = push.grads[name].values[piece]
                weight = push.request.samples / first.request.samples
                self._backend.kernels.sgd(total[None], self._first_row, grads[None], weight, -1.0)
            scale = first.request.samples / step.samples
            self._store.dense[name].update(total, scale, step, piece.start)

    def _apply_sparse(
        self, name: str, places: list[slice], pushers: list[Pushed], step: Step
    ) -> None:
        table, own = self._store.sparse[name], list(zip(pushers, places, strict=True))
        grads = [push.grads[name].values[place] for push, place in own]
        rows = [push.grads[name].rows[place] for push, place in own]
        weights = [push.request.samples / step.samples for push in pushers]
        continues, self._updated[name] = self._updated.get(name) == step.number, step.number
        if len(pushers) == 1:
            table.update(rows[0], grads[0], weights[0], step, continues)
            return
        # Row numbers identify rows as well as keys do, and spare a second lookup.
        numbers = self._numbers.empty(sum(map(len, rows)))
        for part, place in zip(rows, slices(list(map(len, rows))), strict=True):
            numbers[place] = part
        merger, keys = self._mergers[name], numbers.view(np.uint64)
        if self._backend.on_host:
            distinct, sums = merger.merge(keys, grads, weights)
            table.update(distinct.view(np.int64), sums, 1.0, step, continues)
            return
        with self._backend.graph():
            padded, sums = merger.merge_padded(keys, grads, weights)
            table.update(
                Padded(padded.array.view(np.int64), padded.count), sums, 1.0, step, continues
            )
