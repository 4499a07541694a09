"""A worker's connection to all servers."""

from collections.abc import Mapping, Sequence

import numpy as np

from psbench.cluster.codecs import Codec
from psbench.cluster.transport import Transfers, Transport
from psbench.ps import ABSENT, Flag, Request, blank_reply, in_table_order, pieces_of
from psbench.tables.backend import Backend, Buffer
from psbench.tables.keys import dense_parts, slices
from psbench.tables.spec import NO_PULL, ByPull, Params, Push, TableSpec
from psbench.tables.store import Dealt
from psbench_kernels import Array

ByServer = dict[str, list[Array]]  # for each table, an array for each server

_WHOLE = [slice(None)]
_NO_PUSH = Push({}, samples=0, lr_scale=1.0, steps=0)


class Reply:
    """What the servers answer to one request. It is whole once `Client.wait` has returned."""

    def __init__(self) -> None:
        self.params = Params({}, {}, {})
        self.transfers = Transfers()
        self.headers: list[Array] = []  # one from each server
        self.sent: list[Array] = []  # the request's arrays, kept until they have left

    @property
    def turn(self) -> int:
        """The batch number that the first server handed out, if the request asked."""
        return int(self.headers[0][0])


class Client:
    def __init__(
        self,
        tables: Sequence[TableSpec],
        backend: Backend,
        transport: Transport,
        codecs: Mapping[str, Codec],
        workers: int,
        synchronous: bool,
    ) -> None:
        self._tables = specs = in_table_order(tables)
        self._transport, self._codecs = transport, codecs
        self._servers = range(workers, transport.size)
        self._dense_parts = {
            t.name: dense_parts(t, len(self._servers)) for t in tables if not t.sparse
        }
        self._pieces = {
            (name, shard): pieces_of(specs[name], part.stop - part.start, synchronous)
            for name, parts in self._dense_parts.items()
            for shard, part in enumerate(parts)
        }
        self._pulls = ByPull(lambda name: Dealt(specs[name], backend))
        self._changed = {
            t.name: (Buffer(backend, np.uint64), Buffer(backend, t.dtype))
            for t in tables
            if t.sparse
        }
        self._next = Reply()

    def initialise(self, weights: Mapping[str, Array]) -> None:
        """Give the servers their first dense weights. They answer nobody before this."""
        for parts in self._cut(weights, {}).values():
            for server, part in zip(self._servers, parts, strict=True):
                self._transport.send(part, server, self._next.transfers)
        self._transport.wait(self._next.transfers, "the servers to start")

    def deal(self, name: str, pull: int, keys: Array) -> Dealt:
        return self._pulls[name, pull].deal(keys, len(self._servers))

    def request(
        self,
        flags: Flag,
        push: Push | None = None,
        pull: int = NO_PULL,
        keys: Mapping[str, Array] = {},
        dense: Mapping[str, Array] = {},
    ) -> Reply:
        """Push, and then pull these keys' rows, and dense tables into these arrays."""
        grads = self._cut(push.grads, push.pulls) if push else {}  # before the id is dealt anew
        dealt = {name: self.deal(name, pull, wanted) for name, wanted in keys.items()}
        rows, keys = {n: d.rows for n, d in dealt.items()}, {n: d.keys for n, d in dealt.items()}
        self._next.params = Params(dict(dense), rows, keys)
        ids = dict.fromkeys(keys, pull)
        answers = self._cut({**dense, **{name: own.values for name, own in rows.items()}}, ids)
        return self._send(flags, push, pull, grads, self._cut(keys, ids), answers)

    def wait(self, reply: Reply) -> Reply:
        self._transport.meter.switch("wait")
        self._transport.wait(reply.transfers, "the servers' reply")
        return reply

    def done(self, reply: Reply) -> bool:
        return self._transport.done(reply.transfers)

    def push_early(self, name: str, grads: Array) -> None:
        """Start a dense gradient on its way. The next push counts it in."""
        for shard, part in enumerate(self._cut({name: grads}, {})[name]):
            if len(part):
                self._send_to(shard, Flag.EARLY, _NO_PUSH, NO_PULL, {name: part}, {}, {})
        self._transport.post()

    def trade(
        self, flags: Flag, push: Push | None, keys: Mapping[str, Array], dense: Mapping[str, Array]
    ) -> tuple[Reply, list[tuple[str, Array, Array]]]:
        """Push rows with their keys, which `deal` gave for NO_PULL, and pull the dense weights.

        Returns each sparse table's name, and the keys and weights of the rows that changed.
        """
        ids = dict.fromkeys(keys, NO_PULL)
        arrays = (self._cut(part, ids) for part in (push.grads if push else {}, keys, dense))
        reply, changed = self.wait(self._send(flags | Flag.TRADE, push, 0, *arrays)), []
        for column, (name, table) in enumerate(self._tables.items(), start=1):
            if table.sparse:
                parts = slices([int(header[column]) for header in reply.headers])
                changed_keys = self._changed[name][0].empty(parts[-1].stop)
                weights = self._changed[name][1].empty(parts[-1].stop, table.width)
                for server, part in zip(self._servers, parts, strict=True):
                    self._transport.receive(changed_keys[part], server, reply.transfers)
                    self._transport.receive(weights[part], server, reply.transfers)
                changed.append((name, changed_keys, weights))
        return self.wait(reply), changed

    def _cut(self, arrays: Mapping[str, Array], pulls: Mapping[str, int]) -> ByServer:
        cut = {}
        for name in filter(arrays.__contains__, self._tables):
            parts = self._dense_parts.get(name) or self._pulls[name, pulls.get(name, 0)].parts
            cut[name] = [arrays[name][part] for part in parts]
        return cut

    def _send(self, flags: Flag, push: Push | None, pull: int, *arrays: ByServer) -> Reply:
        transport, reply = self._transport, self._next
        transport.meter.switch("push")
        reply.headers = [blank_reply(len(self._tables)) for _ in self._servers]
        if push:
            flags |= Flag.STEP | Flag.REPLACE if push.replaces_early else Flag.STEP
        # Workers start at different servers, so that they do not all queue at the first.
        for turn in range(len(self._servers)):
            shard = (transport.rank + turn) % len(self._servers)
            transport.receive_header(reply.headers[shard], self._servers[shard], reply.transfers)
            own = ({name: parts[shard] for name, parts in named.items()} for named in arrays)
            self._send_to(shard, flags, push or _NO_PUSH, pull, *own)
        transport.post()
        self._next = Reply()
        return reply

    def _send_to(
        self,
        shard: int,
        flags: Flag,
        push: Push,
        pull: int,
        grads: dict[str, Array],
        keys: dict[str, Array],
        answers: dict[str, Array],
    ) -> None:
        transport, server, transfers = self._transport, self._servers[shard], self._next.transfers
        pulled = answers | keys
        header = Request(
            *(flags, push.samples, push.steps, pull),
            [len(grads[name]) if name in grads else ABSENT for name in self._tables],
            [push.pulls.get(name, 0) for name in self._tables],
            [len(pulled[name]) if name in pulled else ABSENT for name in self._tables],
            *(push.lr_scale, push.hyperparameters),
        ).header()
        self._next.sent += header, *grads.values()
        for name, answer in answers.items():
            for piece in self._pieces.get((name, shard), _WHOLE):
                transport.receive(answer[piece], server, transfers)
        transport.send_header(header, server, transfers)
        for name, part in grads.items():
            for piece in self._pieces.get((name, shard), _WHOLE):
                transport.send(part[piece], server, transfers, self._codecs.get(name))
        for part in keys.values():
            transport.send(part, server, transfers)
