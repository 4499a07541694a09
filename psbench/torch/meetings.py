"""Where synchronous workers find out what to do together next.

Each says what it wants. The most urgent wish is carried out, and workers that had another take
part with no data. So a worker that skips a backward pass, or whose data ends, stalls nobody.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from psbench.cluster.transport import Lane, Parts, Transport
from psbench.errors import InputError
from psbench.strategies.base import Strategy
from psbench.strategies.collectives import counts_from
from psbench_kernels import Array


class Want(IntEnum):
    """In rising urgency."""

    STOP = 0  # for a call that all workers make together
    CATCH_UP = 1
    STEP = 2
    LOSS = 3
    MEAN = 4
    ROWS = 5
    SUM = 6  # within a pass that leads to a gradient
    SUM_WITHOUT_GRAD = 7


class Meeting(NamedTuple):
    """What each worker said."""

    wants: Array
    samples: Array
    facts: Array  # `[workers, facts]`, with zeros for those that only join

    @property
    def want(self) -> Want:
        return Want(int(self.wants.max()))

    @property
    def askers(self) -> Array:
        return self.wants == self.wants.max()

    @property
    def weights(self) -> Array:
        """Of each worker in a mean. All are 0 if no asker has samples."""
        samples = self.samples * self.askers
        return samples / max(samples.sum(), 1)


class Meetings:
    def __init__(self, strategy: Strategy, subjects: Sequence[str], facts: int) -> None:
        """`subjects` name what may be summed, and `facts` is the most that a wish comes with."""
        self._strategy, self._subjects = strategy, subjects
        self._transport = Transport(strategy.workers, strategy.meter)
        self._shape, self.rank = (strategy.workers.size, 2 + max(facts, 2)), strategy.workers.rank
        self.actions: dict[Want, Callable[[Meeting], Any]] = {}  # what every worker then does

    def hold(self, want: Want, samples: int = 0, facts: Sequence[float] = ()) -> Meeting:
        """Take part in meetings until this wish has been carried out."""
        said = np.zeros(self._shape)
        said[:, : 2 + len(facts)] = [want, samples, *facts]
        while True:
            with self._strategy.meter.during("wait"):
                self._strategy.stand_by()
                heard = self._transport.swap_counts(said)
            meeting = Meeting(heard[:, 0], heard[:, 1], heard[:, 2:])
            meeting.facts[~meeting.askers] = 0
            urgent = meeting.want
            if urgent >= Want.SUM or urgent == Want.LOSS:
                size = self._require_one_subject(meeting)
                if urgent != want:
                    self.summed(np.zeros(size))
            elif urgent in self.actions:
                self.actions[urgent](meeting)
            if urgent == want:
                return meeting

    def sum(self, want: Want, subject: int, samples: int, values: Array, mean: bool) -> float:
        """Sum flat float64 values in place, or take their `mean`. Returns this worker's weight."""
        weight = self.hold(want, samples, [subject, len(values)]).weights[self.rank]
        if not weight:
            values.fill(0)
        elif mean:
            values *= weight
        with self._strategy.meter.during("push"):
            self.summed(values)
        return float(weight)

    def summed(self, values: Array) -> Array:
        """Within a meeting."""
        self._transport.start_allreduce(values)()
        return values

    def gathered(self, rows: Array) -> Array:
        """Within a meeting: all workers' rows, end to end."""
        outgoing = Parts.to_all(rows, self._shape[0])
        [counts] = counts_from(self._transport, [outgoing])
        everyones = np.empty((counts.sum(), *rows.shape[1:]), rows.dtype)
        self._transport.exchange(Lane(outgoing, Parts.end_to_end(everyones, counts)))
        return everyones

    def _require_one_subject(self, meeting: Meeting) -> int:
        """Returns the size of the sum."""
        first = int(meeting.askers.argmax())
        subject, size = meeting.facts[first, :2]
        others = (meeting.facts[:, :2] != (subject, size)).any(axis=1)
        skipped = (meeting.wants == Want.MEAN) & (meeting.samples > 0) & (meeting.want == Want.SUM)
        if (apart := others & (meeting.askers | skipped)).any():
            raise InputError(
                f"worker {first} reached {self._subjects[int(subject)]}, which needs all workers' "
                f"batches, and worker {int(apart.argmax())} did not. Run it on every worker alike."
            )
        return int(size)
