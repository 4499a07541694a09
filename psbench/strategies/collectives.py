"""Workers that do everything together, in rounds, and send keys to the workers that own them.

A round opens with each worker saying what it wants to do and how many rows it has for whom. The
most urgent operation is carried out, and workers that wanted another take part with no data.
So a worker whose data ends early, or that pulls less often, stalls nobody.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from psbench.cluster.codecs import Codec
from psbench.cluster.transport import Lane, Parts, Transport
from psbench.strategies.base import Job, Pull
from psbench.tables.backend import Backend, Buffer
from psbench.tables.keys import Merger, slices
from psbench.tables.spec import Push, Rows, TableSpec
from psbench.tables.store import Dealt
from psbench_kernels import Array

NOTHING = slice(0, 0)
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


class Traffic(NamedTuple):
    """Of one table in one round."""

    counts: list[int]  # by worker, its rows for this one
    pulls: dict[int, int]  # by worker that takes part, its pull's id


class Round(NamedTuple):
    operation: Operation
    traffic: dict[str, Traffic]  # of the tables that anyone named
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
        # After five columns about the step, each table has one for rows and one for the pull's id.
        self._columns = {table.name: 5 + 2 * place for place, table in enumerate(job.tables)}
        self._whole_numbers = 5 + 2 * len(job.tables)
        self._shape = transport.size, self._whole_numbers + job.hyperparameters

    def hold(
        self,
        operation: Operation,
        parts: Mapping[str, Sequence[slice]] = {},
        pulls: Mapping[str, int] = {},
        push: Push = NO_PUSH,
        early: bool = False,
    ) -> None:
        """Take part in rounds until this operation is done. `parts` has a slice a worker."""
        said = np.full(self._shape, float(_ABSENT))
        said[:, :5] = operation, push.samples, push.steps, push.lr_scale, early
        if push.hyperparameters:
            said[:, self._whole_numbers :] = push.hyperparameters
        for name, own in parts.items():
            said[:, self._columns[name]] = [part.stop - part.start for part in own]
            said[:, self._columns[name] + 1] = pulls.get(name, 0)
        while True:
            self._transport.meter.switch("wait")
            round_ = self._agreed(self._transport.swap_counts(said), operation, push)
            if round_.operation != Operation.FLUSH:
                self._carry_out(round_)
            if round_.operation == operation:
                return

    def _agreed(self, heard: Array, wanted: Operation, push: Push) -> Round:
        first = heard[heard[:, 0].argmax()].tolist()
        urgent, heard = Operation(int(first[0])), heard[:, : self._whole_numbers]
        lr_scale, early = first[3], bool(heard[:, 4].any())
        heard[:, 3] = 0
        heard[heard[:, 0] != urgent, 1:] = _ABSENT
        signed, columns = (part.astype(int).T.tolist() for part in (heard, np.maximum(heard, 0)))
        traffic = {}
        for name, column in self._columns.items():
            counts, ids = signed[column : column + 2]
            if pulls := {rank: ids[rank] for rank, count in enumerate(counts) if count != _ABSENT}:
                traffic[name] = Traffic(columns[column], pulls)
        hyperparameters = tuple(first[self._whole_numbers :])
        own = push if urgent == wanted else NO_PUSH
        return Round(
            urgent, traffic, columns[1], sum(columns[2]), lr_scale, hyperparameters, own, early
        )


def counts_from(transport: Transport, outgoing: Parts) -> list[int]:
    """Tell each worker how many rows it will get. Returns how many each will send here."""
    return transport.swap_counts(np.array(outgoing.sizes())[:, None]).ravel().tolist()


class Inbox:
    """Arrays from every worker, end to end. Each result lasts until the next call."""

    def __init__(self, backend: Backend, dtype: str, codec: Codec | None = None) -> None:
        self._buffer, self._codec = Buffer(backend, dtype), codec

    def lane(self, outgoing: Parts, counts: Sequence[int]) -> tuple[Array, Lane]:
        """Where `counts[r]` rows from each worker `r` will lie, and the lane that brings them."""
        incoming = self._buffer.empty(sum(counts), *outgoing.array.shape[1:])
        return incoming, Lane(outgoing, Parts(incoming, slices(counts)), self._codec)


class Router:
    """One worker's traffic in one table, whose keys are dealt among `owners` (worker ranks)."""

    def __init__(
        self,
        spec: TableSpec,
        backend: Backend,
        transport: Transport,
        owners: Sequence[int],
        codec: Codec | None,
    ) -> None:
        self._name, self._transport, self._owners = spec.name, transport, owners
        self._xp, self._merger = backend.xp, Merger(spec, backend)
        self._keys_inbox = Inbox(backend, "uint64")
        self._grads_inbox = Inbox(backend, spec.dtype, codec)
        self._no_keys = backend.xp.empty(0, np.uint64)
        self._no_rows = backend.xp.empty((0, spec.width), spec.dtype)
        # This worker's pulls, by id; and the keys that it was asked for, by worker and pull id.
        self.pulls: dict[int, Dealt] = defaultdict(lambda: Dealt(spec, backend))
        self._asked: dict[tuple[int, int], Parts] = {}

    def parts(self, pull: int) -> list[slice]:
        """Each worker's part of a pull's keys."""
        if self._owners == range(self._transport.size):
            return self.pulls[pull].parts
        by_owner = dict(zip(self._owners, self.pulls[pull].parts, strict=True))
        return [by_owner.get(rank, NOTHING) for rank in range(self._transport.size)]

    def deal(self, pull: Pull) -> None:
        self.pulls[pull.id].deal(pull.keys[self._name], len(self._owners))

    def ask(self, round_: Round) -> Array:
        """Send the pull's keys to their owners. Returns the keys that were sent here."""
        counts, pulls = round_.traffic[self._name]
        incoming = Parts(self._xp.empty(sum(counts), np.uint64), slices(counts))
        self._asked |= dict.fromkeys(pulls.items(), incoming)
        self._transport.exchange(Lane(self._own_keys(round_), incoming))
        return incoming.array

    def answer(self, round_: Round, values: Array | None) -> None:
        """Send the weights of the keys that `ask` returned, and get those of this worker's pull."""
        values = self._no_rows if values is None else values
        outgoing = Parts(values, slices(round_.traffic[self._name].counts))
        own = self._cut(round_, lambda dealt: dealt.rows.values, self._no_rows)
        self._transport.exchange(Lane(outgoing, own))

    def collect(self, round_: Round, asked: bool = True) -> tuple[Array, Array]:
        """Send gradients to their owners. Returns the keys and rows sent here, worker by worker.

        If the owners were `asked` for these rows, they have the keys already.
        """
        counts, pulls = round_.traffic[self._name]
        outgoing = self._cut(round_, lambda _: round_.own.grads[self._name], self._no_rows)
        if not asked:
            return self._swap(self._own_keys(round_), outgoing, counts)
        received, lane = self._grads_inbox.lane(outgoing, counts)
        self._transport.exchange(lane)
        sources = [self._asked[asker] for asker in pulls.items()]
        if all(own is sources[0] for own in sources) and len(sources[0].array) == len(received):
            return sources[0].array, received  # the usual case: all asked in the same round
        return self._xp.concatenate(list(map(Parts.of, sources, pulls))), received

    def reduce(self, round_: Round, asked: bool = True) -> tuple[Array, Array]:
        """The keys that this worker owns, and the mean of all workers' gradients for each."""
        keys, grads = self.collect(round_, asked)
        return self._merger.merge_joined(
            keys, grads, round_.traffic[self._name].counts, round_.weights
        )

    def spread(self, keys: Parts, grads: Parts) -> tuple[Array, Array, list[int]]:
        """Send each worker these keys and gradients. Returns what came, and how much from whom."""
        counts = counts_from(self._transport, keys)
        return *self._swap(keys, grads, counts), counts

    def _swap(self, keys: Parts, grads: Parts, counts: Sequence[int]) -> tuple[Array, Array]:
        received, lane = self._grads_inbox.lane(grads, counts)
        incoming, keys_lane = self._keys_inbox.lane(keys, counts)
        self._transport.exchange(keys_lane, lane)
        return incoming, received

    def _own_keys(self, round_: Round) -> Parts:
        return self._cut(round_, lambda dealt: dealt.keys, self._no_keys)

    def _cut(self, round_: Round, array: Callable[[Dealt], Array], empty: Array) -> Parts:
        """An array of this worker's pull by owner, or nothing if it only joins the round."""
        pull = round_.traffic[self._name].pulls.get(self._transport.rank)
        if pull is None:
            return Parts.to_all(empty, self._transport.size)
        return Parts(array(self.pulls[pull]), self.parts(pull))


def pull_from_owners(
    rounds: Rounds, routers: Mapping[str, Router], pull: Pull
) -> tuple[dict[str, Rows], dict[str, Array]]:
    """A routed pull's rows, and their keys."""
    dealt = {name: routers[name].pulls[pull.id] for name in pull.keys}
    parts = {name: routers[name].parts(pull.id) for name in pull.keys}
    operation = Operation.PULL if pull.train else Operation.PEEK
    rounds.hold(operation, parts, dict.fromkeys(parts, pull.id))
    return {n: own.rows for n, own in dealt.items()}, {n: own.keys for n, own in dealt.items()}
