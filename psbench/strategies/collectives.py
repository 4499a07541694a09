"""Workers that do everything together, in rounds, and send keys to the workers that own them.

A round opens with each worker saying what it wants to do and how many rows it has for whom. The
most urgent operation is carried out, and workers that wanted another take part with no data.
So a worker whose data ends early, or that pulls less often, stalls nobody.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from itertools import count
from typing import NamedTuple

import numpy as np

from psbench.cluster.codecs import Codec
from psbench.cluster.transport import Lane, Parts, Transport
from psbench.strategies.base import Job, Pull
from psbench.tables.backend import Backend, Buffer
from psbench.tables.spec import Params, Push, TableSpec
from psbench.tables.store import Dealt
from psbench_kernels import Array

# Of one table: this worker's rows for each worker, or one number for all, and its pull's id.
Share = tuple[Array | int, int]

NO_PUSH = Push({}, samples=0, lr_scale=1.0, steps=0)
_ABSENT = -1


class Operation(IntEnum):
    """In rising urgency."""

    FLUSH = 0
    STEP = 1
    PEEK = 2  # a pull that makes no rows
    PULL = 3
    TURN = 4
    PASS = 5

    @classmethod
    def of(cls, pull: Pull) -> "Operation":
        return cls.PULL if pull.train else cls.PEEK


class Traffic(NamedTuple):
    """Of one table in one round, by worker."""

    counts: Array  # its rows for this one
    pulls: Array  # its pull's id, which is negative if it takes no part


class Round(NamedTuple):
    operation: Operation
    # Of the tables that anyone named. A step pulls only what all of its workers pull.
    pulled: dict[str, Traffic]
    pushed: dict[str, Traffic]
    samples: list[int]
    steps: int
    lr_scale: float
    hyperparameters: tuple[float, ...]
    own: Push  # this worker's gradients, if this is the step that it asked for
    early: bool  # whether any worker has begun its dense sums

    @property
    def weights(self) -> list[float]:
        """Of each worker's gradients in their mean."""
        return np.divide(self.samples, sum(self.samples)).tolist()


class Rounds:
    def __init__(self, job: Job, transport: Transport, carry_out: Callable[[Round], None]) -> None:
        self._transport, self._carry_out = transport, carry_out
        # After five columns about the step, each table that can be pulled or pushed has one for
        # rows and one for the pull's id.
        places = count(5, 2)
        self._pulled = {table.name: next(places) for table in job.tables if table.sparse}
        self._pushed = {table.name: next(places) for table in job.tables}
        self._whole_numbers = next(places)
        self._shape = transport.size, self._whole_numbers + job.hyperparameters

    def hold(
        self,
        operation: Operation,
        pulled: Mapping[str, Share] = {},
        pushed: Mapping[str, Share] = {},
        push: Push = NO_PUSH,
        early: bool = False,
    ) -> Round:
        """Take part in rounds until this operation is done. Returns the last."""
        said = np.full(self._shape, float(_ABSENT))
        said[:, :5] = operation, push.samples, push.steps, push.lr_scale, early
        if push.hyperparameters:
            said[:, self._whole_numbers :] = push.hyperparameters
        for columns, shares in ((self._pulled, pulled), (self._pushed, pushed)):
            for name, share in shares.items():
                said[:, columns[name]], said[:, columns[name] + 1] = share
        while True:
            self._transport.meter.switch("wait")
            round_ = self._agreed(self._transport.swap_counts(said), operation, push)
            if round_.operation != Operation.FLUSH:
                self._carry_out(round_)
            if round_.operation == operation:
                return round_

    def _agreed(self, heard: Array, wanted: Operation, push: Push) -> Round:
        first = heard[heard[:, 0].argmax()].tolist()
        urgent, early = Operation(int(first[0])), bool(heard[:, 4].any())
        heard[:, 3] = 0
        heard[heard[:, 0] != first[0]] = _ABSENT
        signed = heard[:, : self._whole_numbers].T.astype(int, order="C")
        counts, takers = np.maximum(signed, 0), (signed != _ABSENT).sum(axis=1).tolist()
        pulled, pushed = (
            {name: Traffic(counts[at], signed[at + 1]) for name, at in own.items() if takers[at]}
            for own in (self._pulled, self._pushed)
        )
        # Those without their next rows would wait for a round while the others computed.
        if urgent == Operation.STEP and any(takers[self._pulled[n]] < takers[0] for n in pulled):
            pulled = {}
        step = counts[1].tolist(), int(counts[2].sum()), first[3]
        own = push if urgent == wanted else NO_PUSH
        return Round(urgent, pulled, pushed, *step, tuple(first[self._whole_numbers :]), own, early)


def counts_from(transport: Transport, outgoing: Sequence[Parts]) -> Array:
    """Tell each worker how many rows of each array it will get. Returns how many will come."""
    if not outgoing:
        return np.empty(0, int)
    return transport.swap_counts(np.array([parts.sizes for parts in outgoing]).T.copy()).T


class Inbox:
    """Arrays from every worker, end to end. Each result lasts until the next call."""

    def __init__(self, backend: Backend, dtype: str, codec: Codec | None = None) -> None:
        self._buffer, self._codec = Buffer(backend, dtype), codec

    def lane(self, outgoing: Parts, counts: Array) -> Lane:
        """It brings `counts[r]` rows from each worker `r`."""
        incoming = self._buffer.empty(int(counts.sum()), *outgoing.array.shape[1:])
        return Lane(outgoing, Parts.end_to_end(incoming, counts), self._codec)


class Router:
    """One worker's traffic in one table, whose keys are dealt among `owners` (rising ranks).

    It only makes lanes, so that those of all tables can travel at once.
    """

    def __init__(
        self,
        spec: TableSpec,
        backend: Backend,
        transport: Transport,
        owners: Sequence[int],
        codec: Codec | None,
    ) -> None:
        self._name, self._rank, self._owners = spec.name, transport.rank, np.array(owners)
        self._keys_inbox = Inbox(backend, "uint64")
        self._spread_inbox = Inbox(backend, "uint64")  # the other may hold the next pull's keys
        self._grads_inbox = Inbox(backend, spec.dtype, codec)
        self._no_keys = Parts.to_all(backend.xp.empty(0, np.uint64), transport.size)
        self._no_rows = Parts.to_all(backend.xp.empty((0, spec.width), spec.dtype), transport.size)
        self.pulls: dict[int, Dealt] = defaultdict(lambda: Dealt(spec, backend))  # by id
        self._keys: dict[int, Parts] = {}

    def deal(self, pull: Pull) -> None:
        dealt = self.pulls[pull.id].deal(pull.keys[self._name], len(self._owners))
        sizes = self._no_keys.sizes.copy()
        sizes[self._owners] = dealt.sizes
        self._keys[pull.id] = Parts.end_to_end(dealt.keys, sizes)

    def share(self, pull: int) -> Share:
        return self._keys[pull].sizes, pull

    def keys(self, traffic: Traffic) -> Lane:
        """The pulls' keys go to their owners."""
        own = self._keys.get(traffic.pulls.item(self._rank), self._no_keys)
        return self._keys_inbox.lane(own, traffic.counts)

    def rows(self, traffic: Traffic, values: Array | None, codec: Codec | None = None) -> Lane:
        """The weights of the keys that came go back."""
        own, pull = self._no_rows, traffic.pulls.item(self._rank)
        if pull != _ABSENT:
            own = self._keys[pull]._replace(array=self.pulls[pull].rows.values)
        values = self._no_rows.array if values is None else values
        return Lane(Parts.end_to_end(values, traffic.counts), own, codec)

    def grads(self, traffic: Traffic, push: Push) -> Lane:
        """Gradients go to their owners, in the order of their pulls' keys."""
        own, pull = self._no_rows, traffic.pulls.item(self._rank)
        if pull != _ABSENT:
            own = self._keys[pull]._replace(array=push.grads[self._name])
        return self._grads_inbox.lane(own, traffic.counts)

    def keyed(self, keys: Parts, grads: Parts, counts: Array) -> tuple[Lane, Lane]:
        """Gradients that belong to no pull travel with their keys."""
        return self._spread_inbox.lane(keys, counts), self._grads_inbox.lane(grads, counts)


def shares_of(routers: Mapping[str, Router], pull: Pull) -> Mapping[str, Share]:
    return {name: routers[name].share(pull.id) for name in pull.keys}


def rows_of(routers: Mapping[str, Router], pull: Pull, dense: dict[str, Array]) -> Params:
    """A pull's weights, once they have come."""
    dealt = {name: routers[name].pulls[pull.id] for name in pull.keys}.items()
    return Params(dense, {n: own.rows for n, own in dealt}, {n: own.keys for n, own in dealt})


def are_same(traffic: Traffic, earlier: Traffic | None) -> bool:
    """Whether both are about the same pulls. All workers find the same."""
    return earlier is not None and traffic.pulls.tobytes() == earlier.pulls.tobytes()
