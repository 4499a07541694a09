"""When a message arrives, and what it costs the ranks at its ends.

A message between nodes queues for its sender's link, the switch and its receiver's link. Long ones
go in chunks, so that connections share a link, and unevenly, as under TCP.
"""

import math
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from psbench.cluster.hardware import PROTOCOLS, SHARED_MEMORY, Hardware
from psbench.cluster.simulated.collectives import ENVELOPE_BYTES, NODE_LATENCY_S, Load, Profile
from psbench.cluster.simulated.scheduler import Actor, Scheduler, local
from psbench.errors import PsbenchError

_CHUNK_BYTES, _CHUNKS_AT_MOST = 2**16, 32
_EAGER_BYTES = 2**13  # a longer send ends only once it is received, as MPI allows


class Request:
    """As mpi4py's. One that was made by hand is null."""

    __slots__ = ("done_s", "outcome", "watch")

    def __init__(self, done_s: float | None = None) -> None:
        self.done_s = done_s  # infinite until it is known
        self.outcome: Any = None
        self.watch: tuple[Actor, list[Request], float] | None = None

    def finish(self, at_s: float) -> None:
        self.done_s = at_s
        if self.watch:
            _watch(*self.watch, at_s)

    def Test(self) -> bool:
        return Request.Testall([self])

    def Wait(self) -> Any:
        wait_until(self.Test, "the other ranks")
        return self.outcome

    wait = Wait

    @staticmethod
    def Waitall(requests: Sequence["Request"]) -> None:
        wait_until(lambda: Request.Testall(requests), "the other ranks")

    @staticmethod
    def Testall(requests: Sequence["Request"]) -> bool:
        actor, began_s = _up_to_date()
        at_s = actor.at_s
        pending = [request for request in requests if (request.done_s or 0) > at_s]
        done = not pending
        if pending and actor.awaited:
            actor.watching = True
            _watch(actor, pending, at_s, at_s)
        actor.excused_s += time.perf_counter() - began_s
        return done

    @staticmethod
    def Testsome(requests: Sequence["Request"]) -> list[int]:
        actor, began_s = _up_to_date()
        done, soonest_s, watch = [], math.inf, (actor, list[Request](), 0.0)
        for place, request in enumerate(requests):
            if (done_s := request.done_s) == math.inf:
                request.watch = watch
            elif done_s is not None and done_s > actor.at_s:
                soonest_s = min(soonest_s, done_s)
            elif done_s is not None:
                request.done_s = None
                done.append(place)
        actor.watching = True
        actor.wake(soonest_s)
        actor.excused_s += time.perf_counter() - began_s
        return done


def _watch(actor: Actor, pending: list[Request], latest_s: float, done_s: float) -> None:
    """Wake the actor when the last of these is done."""
    latest_s = max(latest_s, done_s)
    while pending:
        request = pending.pop()
        if request.done_s == math.inf:
            request.watch = actor, pending, latest_s
            return
        latest_s = max(latest_s, request.done_s or 0)
    actor.wake(latest_s)


def _up_to_date() -> tuple[Actor, float]:
    """A rank that waits need not let earlier ones go first: if it finds nothing, it will."""
    actor = local.actor
    if not actor.awaited:
        actor.sleep(0)
    elif actor.outbox:
        actor.cpu_s()
    return actor, time.perf_counter()


def wait_until(ready: Callable[[], Any], what: str, timeout_s: float = math.inf) -> Any:
    """The first true result of `ready`, which is asked again when a request that it tested ends."""
    actor = local.actor
    outer, actor.awaited, started_s = actor.awaited, what, actor.at_s
    try:
        while True:
            actor.watching = False
            if found := ready():
                return found
            actor.tick()
            waited_s = actor.at_s - started_s
            if not actor.watching and waited_s > timeout_s:
                raise PsbenchError(
                    f"waited {waited_s:.0f} simulated seconds for {what}. If that is only slow, "
                    "raise --timeout."
                )
            # Nothing announces a change in shared memory.
            actor.pause(math.inf if actor.watching else actor.at_s + waited_s / 8 + 1e-6)
            actor.mark()
    finally:
        actor.awaited = outer


class Post(Request):
    """A send or a receive. `data` is its buffer's bytes, or else a Python object is the outcome."""

    __slots__ = ("channel", "data", "left_bytes", "mate", "posted_s", "route", "size_bytes")
    mate: "Post"

    def __init__(
        self,
        began_s: float,
        data: Any,
        channel: object,
        route: tuple[int, int] | None,
        scale: int = 1,
    ) -> None:
        """The time since `began_s` is the simulator's, and stays off the rank's clock."""
        self.done_s, self.outcome, self.watch, actor = math.inf, None, None, local.actor
        self.data, self.channel, self.route = data, channel, route  # a receive has no route
        self.size_bytes = self.left_bytes = scale * len(data or b"")
        self.posted_s = began_s - actor.marked_s - actor.excused_s
        actor.outbox.append(self)
        actor.excused_s += time.perf_counter() - began_s


class _Flow(deque[Post]):
    """The messages from one rank to another that have not left yet."""

    share: float  # of the link, beside other flows


class Network:
    def __init__(self, hardware: Hardware, scheduler: Scheduler, ranks: list[Actor]) -> None:
        self.profile = Profile.of(hardware)
        hardware = self.profile.applied_to(hardware) if self.profile else hardware
        self.hardware, self._scheduler, self._ranks = hardware, scheduler, ranks
        self._per_node, self.far = hardware.ranks_per_node, PROTOCOLS[hardware.protocol]
        self._byte_s, self._switch_byte_s = 8 / hardware.bandwidth, 8 / hardware.switch
        nodes = hardware.nodes + hardware.spare_nodes
        self._out_free_s, self._in_free_s, self._switch_free_s = [0.0] * nodes, [0.0] * nodes, 0.0
        self._random = random.Random(0)
        # For how long each node's link has carried something each way, and each rank was in MPI.
        self._out_s, self._in_s = [0.0] * nodes, [0.0] * nodes
        self._collectives_s, self._algorithms_s = [0.0] * hardware.ranks, [0.0] * hardware.ranks
        self._flows: dict[object, _Flow] = {}  # by route, while a long message is on it
        # By channel, the sends or else the receives that have no mate yet.
        self._unmatched: dict[object, list[Post]] = defaultdict(list)
        scheduler.dispatch = self._dispatch

    def node_of(self, rank: int) -> int:
        return rank // self._per_node

    def busy_s(self) -> tuple[float, float]:
        """So far: the time of the busiest link, or of one rank's collectives if that is more; and
        of those that depend on their algorithm."""
        return max(*self._out_s, *self._in_s, *self._collectives_s), max(self._algorithms_s)

    def collective_s(self, at_s: float, ranks: Sequence[int], load: Load) -> float:
        """When it ends, if the last of these ranks joins it then."""
        alone_s = load.alone_s(self.hardware)
        nodes, hardware = {self.node_of(rank) for rank in ranks}, self.hardware
        cpu_s = load.cpu_s / hardware.speed
        for rank in ranks:
            # Its wire time can overlap a rank's other work, but its CPU time cannot.
            actor = self._ranks[rank]
            actor.at_s, actor.busy_s = max(actor.at_s, at_s) + cpu_s, actor.busy_s + cpu_s
            self._collectives_s[rank] += alone_s
            self._algorithms_s[rank] += alone_s * load.by_algorithm
        end_s = at_s + cpu_s * max(1, len(ranks) / (hardware.pooled_cores or len(ranks)))
        if not load.hops:
            return end_s + NODE_LATENCY_S
        end_s = max(end_s, self._occupy(at_s, nodes, load.link_bytes + load.hops * ENVELOPE_BYTES))
        # A hop waits for the latest of as many messages as there are nodes.
        jitter_s = hardware.jitter * len(nodes) / (len(nodes) + 1)
        return end_s + load.hops * (hardware.latency + jitter_s)

    def _occupy(self, at_s: float, nodes: set[int], size_bytes: float) -> float:
        """Each node sends and receives so much. Returns when the last is through."""
        end_s = self._switch_free_s = (
            max(at_s, self._switch_free_s) + len(nodes) * size_bytes * self._switch_byte_s
        )
        for free_s in (self._out_free_s, self._in_free_s):
            for node in nodes:
                free_s[node] = max(at_s, free_s[node]) + size_bytes * self._byte_s
                end_s = max(end_s, free_s[node])
        return end_s

    def _dispatch(self, actor: Actor, since_s: float) -> None:
        scheduler, slowness, handled_s = self._scheduler, actor.slowness, 0.0
        per_node, far, unmatched = self._per_node, self.far, self._unmatched
        for post in actor.outbox:
            at_s = actor.at_s
            if not scheduler.schedule:
                at_s = min(at_s, since_s + post.posted_s * slowness)
            post.posted_s = at_s = at_s + handled_s
            if route := post.route:
                near = route[0] // per_node == route[1] // per_node
                message_s, byte_s = SHARED_MEMORY if near else far
                handled_s += (message_s + post.size_bytes * byte_s) * slowness
                at_s += message_s * slowness
                if scheduler.schedule:
                    at_s += scheduler.drawn_s()
                if near:
                    scheduler.at(at_s + NODE_LATENCY_S, self._copy, post)
                else:
                    scheduler.at(at_s, self._leave, post)
            queue = unmatched[post.channel]
            if not queue or bool(queue[0].route) == bool(route):
                queue.append(post)
                continue
            other = queue.pop(0)
            if not queue:
                del unmatched[post.channel]
            if route:
                post.mate = other
            elif other.left_bytes < 0:
                _deliver(other, post, other.posted_s)
            else:
                other.mate = post
        actor.outbox.clear()
        actor.at_s += handled_s

    def _copy(self, at_s: float, send: Post) -> None:
        assert send.route is not None
        receiver = self._ranks[send.route[1]]
        receiver.spend(at_s, SHARED_MEMORY.of(send.size_bytes))
        _arrive(send, at_s, receiver.at_s)

    def _leave(self, at_s: float, send: Post) -> None:
        if flow := self._flows.get(send.route):
            flow.append(send)
        elif send.size_bytes <= _CHUNK_BYTES:
            self._send_chunk(at_s, send, send.size_bytes)
        else:
            self._flows[send.route] = flow = _Flow([send])
            # Perfectly even shares would keep asynchronous workers in step for ever.
            flow.share = 2 ** self._random.uniform(-1, 1)
            self._go_on(at_s, flow)

    def _go_on(self, at_s: float, flow: _Flow) -> None:
        send = flow[0]
        size = round(flow.share * max(_CHUNK_BYTES, send.size_bytes / _CHUNKS_AT_MOST))
        free_s = self._send_chunk(at_s, send, min(size, send.left_bytes))
        if not send.left_bytes:
            flow.popleft()
        if flow:
            self._scheduler.at(free_s, self._go_on, flow)
        else:
            del self._flows[send.route]

    def _send_chunk(self, at_s: float, send: Post, size: int) -> float:
        """Returns when the chunk has left."""
        assert send.route is not None
        send.left_bytes -= size
        node, hardware = send.route[0] // self._per_node, self.hardware
        at_s = max(at_s, self._out_free_s[node])
        self._out_free_s[node] = left_s = at_s + (size + ENVELOPE_BYTES) * self._byte_s
        self._out_s[node] += left_s - at_s
        at_s += hardware.latency
        # A connection keeps its order, so what counts is how late its last chunk is.
        if hardware.jitter and not send.left_bytes:
            at_s += hardware.jitter * self._random.random()
        self._scheduler.at(at_s, self._enter, (send, size, not send.left_bytes))
        return left_s

    def _enter(self, at_s: float, chunk: tuple[Post, int, bool]) -> None:
        send, size, last = chunk
        assert send.route is not None
        receiver, node = self._ranks[send.route[1]], send.route[1] // self._per_node
        switched_s = max(at_s, self._switch_free_s)
        self._switch_free_s = switched_s + (size + ENVELOPE_BYTES) * self._switch_byte_s
        through_s = max(switched_s, self._in_free_s[node]) + (size + ENVELOPE_BYTES) * self._byte_s
        self._in_free_s[node] = through_s
        self._in_s[node] += (size + ENVELOPE_BYTES) * self._byte_s
        receiver.spend(at_s, self.far.of(size, last))
        if last:
            _arrive(send, at_s, max(through_s, self._switch_free_s, receiver.at_s))


def _arrive(send: Post, sent_s: float, arrived_s: float) -> None:
    send.left_bytes, send.posted_s = -1, arrived_s
    if receive := getattr(send, "mate", None):
        send.finish(sent_s)
        _deliver(send, receive, arrived_s)
    elif send.data is None or send.size_bytes <= _EAGER_BYTES:
        send.data = send.data and bytes(send.data)
        send.finish(sent_s)


def _deliver(send: Post, receive: Post, arrived_s: float) -> None:
    if send.data is None:
        receive.outcome = send.outcome
    elif len(send.data) > len(receive.data):
        raise PsbenchError(
            f"a message of {len(send.data):,} bytes met a receive for {len(receive.data):,}. "
            "Make the ranks agree on their sizes and order."
        )
    else:
        receive.data[: len(send.data)] = send.data
    receive.finish(max(arrived_s, receive.posted_s))
    if send.done_s == math.inf:
        send.finish(max(arrived_s, receive.posted_s))
