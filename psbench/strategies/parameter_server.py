"""Parameters are sharded over server ranks. In each step a worker makes one round trip to each:
its gradients and next keys go out, and the weights come back."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from psbench.ps import Flag, piece_count, row_piece_count
from psbench.ps.client import Client, Reply
from psbench.ps.server import Server
from psbench.strategies.base import Job, Pull, Steps, Strategy, Turn
from psbench.tables.spec import Params, Push, TableSpec
from psbench.traffic import (
    Amounts,
    Layout,
    Sizes,
    Work,
    computing,
    overlapped,
    round_trip,
    with_buffers,
)
from psbench_kernels import Array

# Pulling ahead doubles the staleness. With many workers, that costs more than the time it saves.
_FEW_WORKERS = 4
MOST_AHEAD = 3  # one hides the wait, unless a round trip takes longer than a step


class ParameterServer(Strategy):
    uses_servers = True
    server_class: ClassVar[type[Server]] = Server

    @classmethod
    def server(cls, job: Job) -> Server:
        assert job.team.members is not None
        assert job.team.servers is not None
        bound = cls.lead_bound(job.options)
        return cls.server_class(
            job.tables,
            job.backend,
            job.team.members,
            job.team.servers,
            job.transport(job.team.members),
            job.codecs() if cls.sends_gradients else {},
            synchronous=cls.synchronous,
            bound=math.inf if bound is None else bound,
            hyperparameters=job.hyperparameters,
            clip_norm=job.clip_norm if cls.synchronous else None,
        )

    @classmethod
    def clips_mean(cls, tables: Sequence[TableSpec]) -> bool:
        return cls.synchronous

    @classmethod
    def steps_ahead(cls, options: Mapping[str, Any]) -> int:
        """How many steps compute between the start of a pull and its use."""
        return 0

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        codecs = job.codecs() if self.sends_gradients else {}
        self._transport = transport = job.transport(job.team.members)
        self.client = Client(
            *(job.tables, job.backend, transport, codecs, job.team),
            *(job.hyperparameters, self.synchronous),
        )
        self._ahead = self.steps_ahead(self.options)
        self._announces = self.synchronous and job.backend.on_host and bool(self._sparse_tables)
        self.lookahead = 1 + (self._ahead or self._announces)
        # Ranks that share the cores of one node have nothing to gain from moving bytes sooner.
        worthwhile = job.team.link_bytes_per_s < math.inf or self.workers.waiter.spin
        if self.lookahead > 1 and worthwhile and job.backend.on_host:
            transport.progress = self.workers.progress()
        dense = [table for table in job.tables if not table.sparse]
        self.dense = {table.name: job.backend.xp.empty(table.width, table.dtype) for table in dense}
        if self.workers.rank == 0:
            for name, own in self.dense.items():
                own[:] = job.backend.to_device(job.initial[name].astype(own.dtype))
            self.client.initialise(self.dense)
        self.unsent: Push | None = None  # it travels with the next request
        self.stale = set(self.dense)  # the dense tables that the next pull must fetch
        self._spares: dict[str, list[Array]] = {name: [] for name in self.dense}
        self._replies: dict[Pull, Reply] = {}  # of pulls under way, oldest first
        self._arrived: dict[Pull, Params] = {}
        self._unasked: dict[Pull, bool] = {}  # synchronous ones, and whether they were announced
        self._partial_steps, self._pushed_early = job.partial_steps, set[str]()
        self._cancelled = False
        self._coming_turns = self._first_turns()
        self._dense_pull = 0  # the id of the pull that brought the dense weights

    def next_turn(self) -> Turn:
        if self.synchronous:
            return super().next_turn()
        # The first server deals out batches, so a slow worker simply gets fewer. Each pull
        # fetches a later turn, which therefore costs no message.
        assert self._coming_turns, "each turn needs a pull"
        turn = self._coming_turns.popleft()
        if isinstance(turn, Reply):
            turn = self.client.wait(turn).turn + self._ahead * self.workers.size
        return Turn(turn)

    def start_pull(self, pull: Pull) -> None:
        # Under a synchronous strategy, a step might end before the wait, and outdate the rows.
        if not (self.synchronous or self._joins(pull)):
            self._request(pull)
        elif self._announces and pull.train and pull.keys:
            self._unasked[pull] = False

    def finish_pull(self, pull: Pull) -> Params:
        if pull not in self._replies and pull not in self._arrived:
            if not self._joins(pull):
                self._request(pull)
            else:
                if not self._arrived:
                    self._receive_oldest()
                self._arrived[pull] = Params({}, {}, {})
        while pull not in self._arrived:
            self._receive_oldest()
        if pull.keys:
            self._announce_next()
        self._keep_moving()
        return self._arrived.pop(pull)._replace(dense=self.dense)

    def start_push(self, name: str, grads: Array, samples: int) -> None:
        if not self.delays_dense:
            self.send_unsent()
            self.client.push_early(name, grads)
            self._pushed_early.add(name)

    def cancel_pushes(self) -> None:
        self._pushed_early.clear()
        self._cancelled = True

    def commit(self, push: Push) -> None:
        self.stale |= self.dense.keys() & (push.grads if self._partial_steps else self.dense)
        rest = {name: grad for name, grad in push.grads.items() if name not in self._pushed_early}
        self._pushed_early.clear()
        pulls = push.pulls or dict.fromkeys(self.dense, self._dense_pull)  # for their staleness
        self.send_later(push._replace(grads=rest, pulls=pulls, replaces_early=self._cancelled))
        self._cancelled = False

    def flush(self) -> None:
        self.finish(Flag.FLUSH)

    def pause(self) -> None:
        self.finish(Flag.FLUSH | Flag.STOP)

    def finish(self, flags: Flag) -> None:
        """Send the last request before a flush or a pause."""
        super().flush()
        self.client.wait(self.client.request(flags, self.unsent))
        while self._replies:
            self._receive_oldest()
        self._unasked.clear()  # the servers may renumber their rows now
        self.unsent, self.stale, self._coming_turns = None, set(self.dense), self._first_turns()

    def send_later(self, push: Push) -> None:
        self.send_unsent()  # after a step without a pull
        if self._replies or self._arrived:  # the next wait may return before this push has left
            push = push._replace(grads={name: grad.copy() for name, grad in push.grads.items()})
        self.unsent = push

    def send_unsent(self) -> None:
        if self.unsent:
            self.client.wait(self.client.request(Flag(0), self.unsent))
            self.unsent = None

    def spares(self, names: Iterable[str]) -> dict[str, Array]:
        """Arrays in which dense weights can arrive while the present ones are in use."""
        empty_like, spares = self.backend.xp.empty_like, self._spares
        return {n: spares[n].pop() if spares[n] else empty_like(self.dense[n]) for n in names}

    def take_up(self, reply: Reply) -> None:
        for name, weights in reply.params.dense.items():
            if weights is not self.dense[name]:
                if not any(own is self.dense[name] for own in self._arriving(name)):
                    self._spares[name].append(self.dense[name])
                self.dense[name] = weights

    def keys_to_fetch(self, pull: Pull, ahead: int) -> Mapping[str, Array]:
        return pull.keys

    def close(self) -> None:
        if self._transport.progress:
            self._transport.progress.close()

    def _first_turns(self) -> deque[int | Reply]:
        return deque(self.workers.rank + n * self.workers.size for n in range(1 + self._ahead))

    def _joins(self, pull: Pull) -> bool:
        """Whether it takes the dense weights of a pull that was opened ahead, and asks nothing."""
        return pull.joins and bool(self._ahead and self._replies)

    def _arriving(self, name: str) -> list[Array]:
        """Where this dense table's weights are on their way to, oldest first."""
        return [r.params.dense[name] for r in self._replies.values() if name in r.params.dense]

    def _superseded(self, name: str) -> bool:
        arriving = self._arriving(name)
        every_reply = len(arriving) == len(self._replies) > 0
        return every_reply and not any(own is self.dense[name] for own in arriving)

    def _announce_next(self) -> None:
        self._unasked = {pull: told for pull, told in self._unasked.items() if pull.open}
        if self._unasked and not any(self._unasked.values()):
            pull = next(iter(self._unasked))
            self.meter.switch("pull")
            self.client.announce(pull.id, pull.keys)
            self._unasked[pull] = True

    def _keep_moving(self) -> None:
        if self._replies:
            self._transport.keep_moving(next(reversed(self._replies.values())).transfers)

    def _request(self, pull: Pull) -> None:
        flags = Flag.TRAIN if pull.train else Flag(0)
        if self._unasked.pop(pull, False):
            flags |= Flag.ANNOUNCED
        if len(self._coming_turns) <= self._ahead:
            flags |= Flag.TURN
        alone = all(other in self._unasked for other in pull.others())
        # The present weights have served if others will take their place before the next use.
        served = {n for n in self.stale if alone or (self._superseded(n) and not self._arrived)}
        dense = {n: self.dense[n] for n in served} | self.spares(self.stale - served)
        ahead = min(self._ahead, len(self._replies) + len(self._arrived))
        keys = self.keys_to_fetch(pull, ahead)
        self._replies[pull] = self.client.request(flags, self.unsent, pull.id, keys, dense, ahead)
        self.unsent, self.stale = None, set()
        if Flag.TURN in flags:
            self._coming_turns.append(self._replies[pull])
        if ahead:
            self._keep_moving()

    def _receive_oldest(self) -> None:
        pull = next(iter(self._replies))
        reply = self.client.wait(self._replies.pop(pull))
        self.take_up(reply)
        self._arrived[pull] = reply.params
        if reply.params.dense:
            self._dense_pull = pull.id


class SynchronousServer(ParameterServer):
    """A server averages all workers' gradients, applies them once, and only then replies."""

    synchronous = True

    @staticmethod
    def amounts(sizes: Sizes, at: Layout, dense: bool = True) -> Amounts:
        own, workers = sizes.rows(1), at.workers
        dense_bytes, held = (sizes.dense_bytes, sizes.dense_held_bytes) if dense else (0, 0)
        merge = workers * (own.merge_bytes + dense_bytes) if workers > 1 else 0
        serve = merge + sizes.rows(workers).held_bytes + held + workers * own.weight_bytes
        finding = Work(touched_bytes=workers * (own.lookup_bytes - own.weight_bytes) / at.servers)
        stages = round_trip(
            sizes, at, own.keyed_bytes + dense_bytes, serve, own.weight_bytes + dense_bytes
        )
        early_bytes = dense_bytes * (1 - 1 / piece_count(dense_bytes / at.servers))
        if len(at.workers_on) > 1:
            wire_s = 8 * own.weight_bytes / at.servers / at.site.bits_per_s
            early_bytes += own.weight_bytes * (1 - 1 / row_piece_count(wire_s, sizes.sparse_tables))
        stages = overlapped(stages, early_bytes / max(own.weight_bytes + dense_bytes, 1))
        stages = [computing(sizes)._replace(server=finding), *stages]
        return with_buffers(sizes, at, stages, own.keyed_bytes, dense_copies=int(dense))


class AsynchronousServer(ParameterServer):
    """A server applies each push as it arrives, and replies at once."""

    synchronous = False
    defaults: ClassVar = {
        "pull_ahead": Steps(
            None,
            "Steps that an asynchronous worker computes while a pull travels. Default: 1 for up "
            f"to {_FEW_WORKERS} workers, and else 0.",
            type=int | None,
            least=0,
            most=MOST_AHEAD,
        )
    }

    @classmethod
    def options_for(cls, options: Mapping[str, Any], workers: int) -> Mapping[str, Any]:
        if options.get("pull_ahead") is not None:
            return options
        return {**options, "pull_ahead": int(workers <= _FEW_WORKERS)}

    @classmethod
    def steps_ahead(cls, options: Mapping[str, Any]) -> int:
        bound = cls.lead_bound(options)  # which a pull from further ahead could never meet
        return options["pull_ahead"] if bound is None else min(options["pull_ahead"], bound)

    @staticmethod
    def amounts(sizes: Sizes, at: Layout) -> Amounts:
        return asynchronous_amounts(sizes, at, pushes=1, pulls=1)


class BoundedServer(AsynchronousServer):
    """As asynchronous, but a worker too far ahead of the slowest waits for its reply."""

    defaults: ClassVar = {
        "staleness": Steps(3, "Steps by which a ps-ssp worker may lead the slowest.", least=0)
    }
    priced_like = "ps-async"  # and takes as much, since equal workers never reach the bound

    @classmethod
    def lead_bound(cls, options: Mapping[str, Any]) -> int | None:
        return options["staleness"]


def asynchronous_amounts(sizes: Sizes, at: Layout, pushes: float, pulls: float) -> Amounts:
    """The dense table is pushed and pulled in these shares of the steps."""
    own, pushed, pulled = sizes.rows(1), pushes * sizes.dense_bytes, pulls * sizes.dense_bytes
    serve = own.held_bytes + pushes * sizes.dense_held_bytes + own.lookup_bytes + pulled
    stages = round_trip(
        sizes, at, own.keyed_bytes + pushed, at.workers * serve, own.weight_bytes + pulled
    )
    summing = sizes.dense_bytes if pushes < 1 else 0
    ahead = AsynchronousServer.options_for(sizes.options, at.workers)["pull_ahead"]
    return with_buffers(
        sizes, at, [computing(sizes, summing), *stages], own.keyed_bytes, dense_copies=2
    )._replace(steps_in_flight=1 + ahead)
