"""A worker's connection to all servers."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType

import numpy as np

from psbench.cluster.codecs import Codec
from psbench.cluster.transport import Transfers, Transport
from psbench.ps.wire import ABSENT, Flag, Request, blank_reply
from psbench.tables.backend import Backend, Buffer
from psbench.tables.keys import Deduplicator, dense_parts, slices
from psbench.tables.spec import Params, Push, Rows, TableSpec
from psbench_kernels import Array

ByServer = dict[str, list[Array]]  # for each table, an array for each server


class Client:
    def __init__(
        self,
        tables: Sequence[TableSpec],
        backend: Backend,
        transport: Transport,
        codecs: Mapping[str, Codec],
        workers: int,
        terms: int,
    ) -> None:
        self._tables, self._backend = {table.name: table for table in tables}, backend
        self._transport, self._codecs = transport, codecs
        self._servers = range(workers, transport.size)
        self._headers = [Request.blank(len(tables), terms) for _ in self._servers]
        self._ahead: list[Array] = []  # headers, kept until they have left
        self._replies = [blank_reply(len(tables)) for _ in self._servers]
        self.dense = {t.name: backend.xp.empty(t.width, t.dtype) for t in tables if not t.sparse}
        self._values = {t.name: Buffer(backend, t.dtype) for t in tables if t.sparse}
        self._changed_keys = {name: Buffer(backend, np.uint64) for name in self._values}
        self._deduplicators = {name: Deduplicator(backend) for name in self._values}
        # Each server's part of a dense table, or of a sparse table's last pull.
        self._parts = {n: dense_parts(self._tables[n], len(self._servers)) for n in self.dense}
        self._transfers, self._background = Transfers(), Transfers()
        self._spares: dict[str, Array] = {}  # where dense weights arrive in the background
        self._due: list[str] = []  # dense tables to ask for in the background
        self._arriving: dict[str, Array] = {}

    @property
    def turn(self) -> int:
        """The batch number that the first server handed out, if the last request asked."""
        return int(self._replies[0][0])

    def initialise(self, weights: Mapping[str, Array]) -> None:
        """Give the servers their first dense weights. They answer nobody before this."""
        for name, own in self.dense.items():
            own[:] = self._backend.to_device(weights[name].astype(own.dtype))
            for server, part in zip(self._servers, self._parts[name], strict=True):
                self._transport.send(own[part], server, self._transfers)
        self._transport.wait(self._transfers, "the servers to start")

    def deal(self, name: str, keys: Array) -> tuple[Array, Array]:
        """The distinct keys, server by server, and each key's place among them."""
        distinct, inverse, self._parts[name] = self._deduplicators[name].by_shard(
            keys, len(self._servers)
        )
        return distinct, inverse

    def exchange(
        self,
        flags: Flag,
        push: Push | None,
        keys: Mapping[str, Array] = MappingProxyType({}),
        dense: Iterable[str] = (),
    ) -> Params:
        """One round trip to every server: push, then pull these keys and dense tables."""
        grads = self._cut(push.grads if push else {})
        params = Params(self.dense, {}, {})
        for name, wanted in keys.items():
            params.keys[name], inverse = self.deal(name, wanted)
            values = self._values[name].empty(len(params.keys[name]), self._tables[name].width)
            params.rows[name] = Rows(values, inverse)
        answers = {name: self.dense[name] for name in dense}
        answers |= {name: rows.values for name, rows in params.rows.items()}
        late = {}
        if push and self._due and not self._arriving and Flag.FLUSH not in flags:
            late = {name: self._spares[name] for name in self._due}
            self._due = []
        self._round_trip(
            flags, push, grads, self._cut(params.keys), self._cut(answers), self._cut(late)
        )
        if Flag.FLUSH in flags:
            self._due = []
            self._transport.wait(self._background, "dense weights from the servers")
        self._arriving |= late
        # Only between steps, so that weights never change under a running one.
        if (
            (push or Flag.FLUSH in flags)
            and self._arriving
            and self._transport.done(self._background)
        ):
            for name, weights in self._arriving.items():
                self.dense[name], self._spares[name] = weights, self.dense[name]
            self._arriving = {}
        return params

    def send_ahead(self, name: str, grads: Array) -> None:
        """Start a dense gradient on its way. The next push counts it in."""
        absent = [ABSENT] * len(self._tables)
        for server, part in zip(self._servers, self._cut({name: grads})[name], strict=True):
            if len(part):
                self._ahead.append(header := np.zeros_like(self._headers[0]))
                pushed = [len(part) if other == name else ABSENT for other in self._tables]
                Request(Flag.AHEAD, 0, 0, 1.0, pushed, absent).write(header)
                self._transport.send_header(header, server, self._transfers)
                self._transport.send(part, server, self._transfers, self._codecs.get(name))

    def pull_in_background(self, dense: Collection[str]) -> None:
        """Have the next push ask for these tables too, without waiting for them."""
        self._due = list(dense)
        for name in set(dense) - self._spares.keys():
            self._spares[name] = self._backend.xp.empty_like(self.dense[name])

    def trade(
        self, flags: Flag, push: Push | None, keys: Mapping[str, Array]
    ) -> list[tuple[str, Array, Array]]:
        """Push rows with their keys, which `deal` gave, and pull the dense weights.

        Returns each sparse table's name, and the keys and weights of the rows that changed.
        """
        grads = self._cut(push.grads if push else {})
        self._round_trip(
            flags | Flag.TRADE, push, grads, self._cut(keys), self._cut(self.dense), {}
        )
        changed = []
        for column, (name, table) in enumerate(self._tables.items(), start=1):
            if table.sparse:
                parts = slices([int(reply[column]) for reply in self._replies])
                changed_keys = self._changed_keys[name].empty(parts[-1].stop)
                weights = self._values[name].empty(parts[-1].stop, table.width)
                for server, part in zip(self._servers, parts, strict=True):
                    self._transport.receive(changed_keys[part], server, self._transfers)
                    self._transport.receive(weights[part], server, self._transfers)
                changed.append((name, changed_keys, weights))
        self._transport.wait(self._transfers, "changed rows from the servers")
        return changed

    def _cut(self, arrays: Mapping[str, Array]) -> ByServer:
        named = filter(arrays.__contains__, self._tables)
        return {name: [arrays[name][part] for part in self._parts[name]] for name in named}

    def _round_trip(
        self,
        flags: Flag,
        push: Push | None,
        grads: ByServer,
        keys: ByServer,
        answers: ByServer,
        late: ByServer,
    ) -> None:
        transport, transfers, pulled = self._transport, self._transfers, answers | late | keys
        transport.meter.switch("push")
        # Workers start at different servers, so that they do not all queue at the first.
        for turn in range(len(self._servers)):
            shard = (transport.rank + turn) % len(self._servers)
            server = self._servers[shard]
            Request(
                flags | Flag.STEP if push else flags,
                *((push.samples, push.steps, push.lr_scale) if push else (0, 0, 1.0)),
                [len(grads[name][shard]) if name in grads else ABSENT for name in self._tables],
                [len(pulled[name][shard]) if name in pulled else ABSENT for name in self._tables],
                push.terms if push else (),
            ).write(self._headers[shard])
            transport.receive_header(self._replies[shard], server, transfers)
            for name in sorted(answers | late, key=self._reply_order):
                if name in late:
                    transport.receive(late[name][shard], server, self._background)
                else:
                    transport.receive(answers[name][shard], server, transfers)
            transport.send_header(self._headers[shard], server, transfers)
            for name, parts in grads.items():
                transport.send(parts[shard], server, transfers, self._codecs.get(name))
            for parts in keys.values():
                transport.send(parts[shard], server, transfers)
        transport.meter.switch("wait")
        transport.wait(transfers, "the servers' reply")
        self._ahead.clear()

    def _reply_order(self, name: str) -> tuple[bool, str]:
        return name in self.dense, name
