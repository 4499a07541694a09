"""One update from the pushes of some workers."""

from collections.abc import Sequence

import numpy as np

from psbench.cluster.meter import Meter
from psbench.ps import in_table_order
from psbench.ps.answers import Alike, Answers
from psbench.ps.peer import Due, Pushed, share
from psbench.tables.backend import Buffer
from psbench.tables.keys import Merger, joined
from psbench.tables.optimizers import Step
from psbench.tables.store import Store
from psbench_kernels.buffers import Padded

_WHOLE = slice(0, None)


class Averager:
    """Applies the mean of pushes, weighted by samples."""

    def __init__(self, store: Store, meter: Meter, answers: Answers, due: Due | None) -> None:
        """What is `due` may still be arriving."""
        self._meter, self._answers, self._due, backend = meter, answers, due, store.backend
        self._store, self._backend = store, backend
        self._mergers = {name: Merger(table.spec, backend) for name, table in store.sparse.items()}
        self._tables = in_table_order(table.spec for table in store.tables.values())
        self._numbers = Buffer(backend, np.int64)
        self._first_row = backend.xp.zeros(1, np.int64)
        self._updated: dict[str, int] = {}  # by sparse table, the last step that it had a part in

    def apply(self, pushes: Sequence[Pushed], streams: Sequence[Alike]) -> None:
        """The `streams` get each part of the weights as soon as it is updated."""
        requests = [push.request for push in pushes]
        # A worker that only joins a step may be behind in its schedule.
        first = next((request for request in requests if request.samples), requests[0])
        terms = sum(r.samples for r in requests), first.lr_scale, tuple(first.hyperparameters)
        if any(request.steps for request in requests):
            step, self._updated = self._store.next_step(*terms), {}
        else:  # sums that a worker held back: Adam must not count their steps again
            step = Step(int(self._store.updates[0]), *terms)
        for name in self._tables:
            pushers = [push for push in pushes if push.request.samples and name in push.grads]
            if self._due:
                self._stream(name, pushers, streams, step, self._due)
            elif pushers:
                self._update(name, [_WHOLE] * len(pushers), pushers, step)

    def _stream(
        self, name: str, pushers: list[Pushed], streams: Sequence[Alike], step: Step, due: Due
    ) -> None:
        pieces = [push.grads[name].pieces for push in pushers]
        owed = filter(None, (self._answers.pieces(group, name) for group in streams))
        for part in range(parts := min([*map(len, pieces), *owed], default=0)):
            with self._meter.paused():
                if name in self._mergers:
                    due.await_keys()
                due.await_part(name, part, parts)
            if pushers:
                places = [
                    p[part] if len(p) == parts else joined(share(p, part, parts)) for p in pieces
                ]
                self._update(name, places, pushers, step)
            if streams:
                with self._meter.during("pull"):
                    self._answers.stream(streams, name, part, parts)

    def _update(self, name: str, places: list[slice], pushers: list[Pushed], step: Step) -> None:
        if name in self._mergers:
            self._apply_sparse(name, places, pushers, step)
        else:
            self._apply_dense(name, places[0], pushers, step)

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
        table = self._store.sparse[name]
        continues, self._updated[name] = self._updated.get(name) == step.number, step.number
        if len(pushers) == 1:
            [push], [place] = pushers, places
            (values, _, numbers), weight = push.grads[name], push.request.samples / step.samples
            table.update(numbers[place], values[place], weight, step, continues)
            return
        own = list(zip(pushers, places, strict=True))
        grads = [push.grads[name].values[place] for push, place in own]
        rows = [push.grads[name].rows[place] for push, place in own]
        weights = [push.request.samples / step.samples for push in pushers]
        # Row numbers identify rows as well as keys do, and spare a second lookup.
        numbers = self._backend.xp.concatenate(rows, out=self._numbers.empty(sum(map(len, rows))))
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
