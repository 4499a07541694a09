"""A worker's loop over its share of batches that all workers have."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain, islice, repeat
from typing import Any, Generic, TypeVar

from psbench.errors import InputError
from psbench.library.barriers import FIRST_BATCH, LAST_BATCH, Barriers
from psbench.library.dealing import Deal, Part
from psbench.library.loaders import Loader
from psbench.library.order import Order, fingerprint, generators
from psbench.runtime.checkpointer import Position

Item = TypeVar("Item")
Batches = Iterable[Item] | Callable[[int], Iterable[Item]]


class Sharing(Barriers):
    """The part of a worker that deals batches."""

    _steps = 0
    _deal: Deal | None = None  # of a loop in which faster workers take more
    _counts_steps = False  # whether the program has shown that it needs equally many on all workers

    def _progress(self) -> object:
        """It changes whenever this worker trains."""
        return self._steps

    def _weigh(self, weight: int, changed: bool = False) -> bool:
        """Give the next batch this weight in its step's mean. Returns whether that can be done."""
        return bool(weight)

    def _ahead(self, parts: Iterator[Part], inputs: Any) -> Iterator[Part]:
        raise InputError("only psbench.torch can ask for a batch's rows early: drop inputs=.")

    def _after_flush(self, by_user: bool) -> None:
        if deal := self._deal:
            by_user = by_user and not all(self._running.workers.allgather(deal.is_left))
            self._counts_steps |= by_user
            deal.go_on(None if by_user else lambda: self._running.next_turn())
            if by_user or all(self._running.workers.allgather(deal.is_left)):
                self._deal = None

    def _first_states(self, batches: object) -> list[Any]:
        """Of the generators that these are drawn with, on the first worker."""
        loader = Loader.of(batches)
        return self._from_first([g.get() for g in generators(loader.generators if loader else ())])

    def _shared(
        self,
        batches: Batches[Item],
        states: list[Any],
        *,
        evenly: bool,
        inputs: Any,
        position: Position | None = None,
        epochs: int = 1,
    ) -> Iterator[Part]:
        """After a barrier. With a `position`, it is all of a training but what that has."""
        workers, loader = self._running.workers, Loader.of(batches)
        order = Order(generators(loader.generators if loader else ()), states)
        is_list = isinstance(batches, Sequence)
        done, beyond = position or Position()
        with order.drawing():
            if callable(batches) and not isinstance(batches, Iterable):
                rest = iter(batches(done))
            else:
                rest = islice(chain.from_iterable(repeat(loader or batches, epochs)), done, None)
            first = list(islice(rest, 1))
        own = fingerprint([batches if is_list else first, loader and loader.identity()])
        fingerprints, wishes = zip(*workers.allgather([own, evenly]), strict=True)
        if len(set(fingerprints)) > 1:
            raise InputError(
                "the workers have different batches, so some rows would be left out and others "
                "repeated. Give all the same: seed any split or shuffle that comes before, and do "
                "not cut the data by worker as well."
            )
        trained = {number for bounds in beyond for number in range(*bounds)}
        parts: Iterator[Part] = (
            Part(*pair) for pair in enumerate(chain(first, rest), done) if pair[0] not in trained
        )
        if loader and self._placement.kind.synchronous:
            parts = loader.weighed(parts, workers.size, recut=position is None)
        deal = Deal(workers)
        parts = deal.own(parts, nullcontext if is_list else order.drawing)
        parts = loader.loaded(parts, workers.rank) if loader else parts
        parts = self._ahead(parts, inputs) if inputs else parts
        return self._trained_on(parts, deal, any(wishes), is_epoch=position is None)

    def _trained_on(
        self, parts: Iterator[Part], deal: Deal, evenly: bool, is_epoch: bool
    ) -> Iterator[Part]:
        """Only a loop that trains on a batch before it takes the next is told apart by this."""
        before, is_live = self._progress(), None
        try:
            for part in parts:
                if not (part.weight or (is_live and is_epoch)):
                    continue
                if is_live is not False and not self._weigh(part.weight, part.reweighs):
                    continue
                yield part
                if is_live is None:
                    is_live = self._progress() != before and threading.get_ident() == self._thread
                    self._after_first_batch(deal, is_live, evenly)
            if is_epoch and (is_live or (deal.total or 0) < self.workers):
                deal.is_left = True
                self._barrier(LAST_BATCH)
                self._refresh(not self._validating)
        finally:
            deal.is_left = True
            if is_live is not False:
                self._weigh(1)

    def _after_first_batch(self, deal: Deal, is_live: bool, evenly: bool) -> None:
        placement = self._placement
        if not is_live:
            self._weigh(1)
        kind, grouped = placement.kind, placement.team.roles.ranks_per_trainer > 1
        evenly = evenly or self._counts_steps or kind.synchronous or grouped or not kind.turns_rise
        if is_live and self.workers > 1 and not evenly:
            if self._barrier(FIRST_BATCH) and not self._deal:
                self._deal = deal
                self._after_flush(by_user=False)
            self._refresh()


class Share(Generic[Item]):
    """Each loop over it is an epoch. Any other attribute is that of the batches."""

    def __init__(self, worker: Sharing, batches: Iterable[Item], evenly: bool, inputs: Any) -> None:
        self._worker, self._batches, self._evenly, self._inputs = worker, batches, evenly, inputs
        self._begun: Iterator[Item] | None = None

    def with_inputs(self, inputs: Any) -> "Share[Item]":
        return Share(self._worker, self._batches, self._evenly, inputs)

    def __iter__(self) -> Iterator[Item]:
        if self._begun is None and isinstance(self._batches, Iterator):
            self._begun = self._epoch()
        return self._begun or self._epoch()

    def __next__(self) -> Item:
        self._begun = iter(self)
        return next(self._begun)

    def __len__(self) -> int:
        """The steps of an epoch. Whoever asks may stop after so many, so they are dealt evenly."""
        steps = -(-len(self._batches) // self._worker.workers)  # type: ignore[arg-type]
        self._evenly = True
        return steps

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)

    def _epoch(self) -> Iterator[Item]:
        worker = self._worker
        if worker.workers == 1:
            parts = (Part(*pair) for pair in enumerate(self._batches))
            own = worker._ahead(parts, self._inputs) if self._inputs else parts
        else:
            worker._barrier("share")
            worker._refresh(not worker._validating)
            states = worker._first_states(self._batches)
            own = worker._shared(self._batches, states, evenly=self._evenly, inputs=self._inputs)
        for part in own:
            yield part.batch
