"""A worker's connection to all servers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from psbench.cluster.meter import Meter
from psbench.cluster.transport import Transfers, Transport
from psbench.ps.wire import ABSENT, Flag, Header
from psbench.tables.backend import Backend, Buffer
from psbench.tables.keys import Deduplicator, even_slices
from psbench.tables.spec import Params, Rows, TableSpec
from psbench_kernels import Array


class Push(NamedTuple):
    grads: Mapping[str, Array]
    samples: int
    lr_scale: float


class Client:
    def __init__(
        self,
        tables: Sequence[TableSpec],
        backend: Backend,
        transport: Transport,
        workers: int,
        meter: Meter,
    ) -> None:
        self._tables, self._backend = tables, backend
        self._transport, self._meter = transport, meter
        self._servers = range(workers, transport.size)
        self._headers = [Header(len(tables)) for _ in self._servers]
        self._replies = np.zeros((len(self._servers), 1), np.int64)
        self._dense = {t.name: backend.xp.empty(t.width, t.dtype) for t in tables if not t.sparse}
        self._values = {t.name: Buffer(backend, t.dtype) for t in tables if t.sparse}
        self._deduplicators = {name: Deduplicator(backend) for name in self._values}
        # Each server's part of a dense table, or of a sparse table's last pull.
        self._parts = {
            name: even_slices(len(weights), len(self._servers))
            for name, weights in self._dense.items()
        }
        self._transfers = Transfers()

    @property
    def turn(self) -> int:
        """The batch number that the first server handed out, if the last request asked."""
        return int(self._replies[0, 0])

    def initialise(self, weights: Mapping[str, Array]) -> None:
        """Give the servers their first dense weights. They answer nobody before this."""
        for name, own in self._dense.items():
            own[:] = self._backend.to_device(weights[name].astype(own.dtype))
            for server, part in zip(self._servers, self._parts[name], strict=True):
                self._transport.send(own[part], server, self._transfers)
        self._transport.wait(self._transfers, "the servers to start")

    def exchange(
        self, flags: Flag, push: Push | None, keys: Mapping[str, Array], dense: bool
    ) -> Params:
        """One round trip to every server: push, then pull these keys and perhaps dense weights."""
        grads = push.grads if push else {}
        pushed = {name: [grad[part] for part in self._parts[name]] for name, grad in grads.items()}
        asked, rows = {}, {}
        answers = dict(self._dense) if dense else {}
        for spec in self._tables:
            if spec.name in keys:
                name, deduplicator = spec.name, self._deduplicators[spec.name]
                asked[name], inverse, self._parts[name] = deduplicator.by_shard(
                    keys[name], len(self._servers)
                )
                answers[name] = self._values[name].empty(len(asked[name]), spec.width)
                rows[name] = Rows(answers[name], inverse)

        self._meter.switch("push")
        # Workers start at different servers, so that they do not all queue at the first.
        for turn in range(len(self._servers)):
            shard = (self._transport.rank + turn) % len(self._servers)
            self._request(
                shard,
                flags | Flag.STEP if push else flags,
                push or Push({}, 0, 1.0),
                {name: parts[shard] for name, parts in pushed.items()},
                {name: array[self._parts[name][shard]] for name, array in asked.items()},
                {name: array[self._parts[name][shard]] for name, array in answers.items()},
            )
        self._meter.switch("wait")
        self._transport.wait(self._transfers, "the servers' reply")
        return Params(self._dense, rows)

    def _request(
        self,
        shard: int,
        flags: Flag,
        push: Push,
        grads: dict[str, Array],
        keys: dict[str, Array],
        answers: dict[str, Array],
    ) -> None:
        transport, transfers = self._transport, self._transfers
        server, header = self._servers[shard], self._headers[shard]
        names = [spec.name for spec in self._tables]
        header.write(
            flags,
            push.samples,
            push.lr_scale,
            [len(grads[name]) if name in grads else ABSENT for name in names],
            [len(answers[name]) if name in answers else ABSENT for name in names],
        )
        transport.receive(self._replies[shard], server, transfers, header=True)
        for name in filter(answers.__contains__, names):
            transport.receive(answers[name], server, transfers)
        transport.send(header.array, server, transfers, header=True)
        for arrays in (grads, keys):
            for name in filter(arrays.__contains__, names):
                transport.send(arrays[name], server, transfers)
