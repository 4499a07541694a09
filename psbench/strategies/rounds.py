"""Workers that do everything together, in rounds.

A round opens with each worker saying what it wants to do and how many rows it has for whom. The
most urgent wish is carried out, and workers that wanted something else take part with no data.
So a worker whose data ends early, or that pulls less often, stalls nobody.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from psbench.cluster.transport import Transport
from psbench.tables.spec import Push
from psbench_kernels import Array

_ABSENT = -1
NO_PUSH = Push({}, samples=0, lr_scale=1.0, steps=0)


class Wish(IntEnum):
    """In rising urgency."""

    FLUSH = 0
    STEP = 1
    PEEK = 2  # a pull that makes no rows
    PULL = 3
    TURN = 4
    PASS = 5


class Traffic(NamedTuple):
    """Of one table in one round, by worker: whether it takes part, and its rows for this one."""

    present: list[bool]
    counts: list[int]


class Round(NamedTuple):
    wish: Wish
    traffic: dict[str, Traffic]  # of the tables that anyone named
    samples: list[int]
    steps: int
    lr_scale: float
    terms: tuple[float, ...]
    own: Push  # this worker's gradients, if this is the step that it asked for


class Rounds:
    def __init__(
        self,
        transport: Transport,
        tables: Sequence[str],
        terms: int,
        carry_out: Callable[[Round], None],
    ) -> None:
        self._counted = 4 + len(tables)  # the columns before the terms
        self._columns = self._counted + terms
        self._transport, self._tables, self._carry_out = transport, tables, carry_out

    def hold(self, wish: Wish, parts: Mapping[str, Sequence[slice]], push: Push = NO_PUSH) -> None:
        """Take part in rounds until this wish has had its own. `parts` has a slice a worker."""
        said = np.full((self._transport.size, self._columns), float(_ABSENT))
        said[:, :4] = wish, push.samples, push.steps, push.lr_scale
        if push.terms:
            said[:, self._counted :] = push.terms
        for column, name in enumerate(self._tables, start=4):
            if name in parts:
                said[:, column] = [part.stop - part.start for part in parts[name]]
        while True:
            self._transport.meter.switch("wait")
            round_ = self._agreed(self._transport.swap_counts(said), wish, push)
            if round_.wish != Wish.FLUSH:
                self._carry_out(round_)
            if round_.wish == wish:
                return

    def _agreed(self, heard: Array, wish: Wish, push: Push) -> Round:
        urgent = Wish(int(heard[:, 0].max()))
        first = heard[heard[:, 0].argmax()].tolist()
        lr_scale, terms, heard = first[3], tuple(first[self._counted :]), heard[:, : self._counted]
        heard[heard[:, 0] != urgent, 1:] = _ABSENT
        samples, steps, _, *counts = np.maximum(heard[:, 1:], 0).astype(int).T.tolist()
        presence = (heard[:, 4:] != _ABSENT).T.tolist()
        traffic = {
            name: Traffic(present, sizes)
            for name, present, sizes in zip(self._tables, presence, counts, strict=True)
            if any(present)
        }
        return Round(
            urgent,
            traffic,
            samples,
            sum(steps),
            lr_scale,
            terms,
            push if urgent == wish else NO_PUSH,
        )
