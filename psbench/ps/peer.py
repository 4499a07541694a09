"""A server's side of the conversation with one worker."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from psbench.cluster.codecs import Codecs
from psbench.cluster.transport import Transfers, Transport
from psbench.ps import NO_REQUEST, Headers, Kind, Request, blank_replies
from psbench.tables.backend import Buffer
from psbench.tables.keys import slices
from psbench.tables.spec import NO_PULL
from psbench.tables.store import Store, readers_of
from psbench_kernels import Array

Item = TypeVar("Item")
Keys = tuple[Array, list[slice]]  # and their pieces


class Located(NamedTuple):
    """A pull's row numbers, and the pieces in which its rows and their gradients travel."""

    numbers: Array
    pieces: list[slice]


class Gradient(NamedTuple):
    values: Array
    pieces: list[slice]
    rows: Array  # the numbers of a sparse table's rows that it belongs to


class Pushed(NamedTuple):
    """A push on a server. Its arrays last until the worker's next request."""

    worker: int
    request: Request
    version: int  # how many of the server's updates its weights included
    grads: dict[str, Gradient]

    def copy(self) -> "Pushed":
        grads = {
            n: Gradient(g.values.copy(), g.pieces, g.rows.copy()) for n, g in self.grads.items()
        }
        return self._replace(grads=grads)


class Due:
    """The arrays of a synchronous step, from all workers. Each is awaited only when it is needed:
    the keys together, and each table's gradients piece by piece."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self.keys = transport, Transfers()
        self._grads: dict[str, dict[int, list[Transfers]]] = defaultdict(dict)

    def pieces(self, name: str, count: int) -> list[Transfers]:
        if count not in self._grads[name]:
            self._grads[name][count] = [Transfers() for _ in range(count)]
        return self._grads[name][count]

    def await_keys(self) -> None:
        self._transport.wait(self.keys, "the workers' keys")

    def await_part(self, name: str, part: int, parts: int) -> None:
        """For one of so many equal shares of each gradient's pieces."""
        for pieces in self._grads[name].values():
            for due in share(pieces, part, parts):
                self._transport.wait(due, "the workers' gradients")

    def await_all(self) -> None:
        self.await_keys()
        for name in self._grads:
            self.await_part(name, 0, 1)


class Peer:
    def __init__(
        self,
        rank: int,
        store: Store,
        transport: Transport,
        codecs: Codecs,
        headers: Headers,
        dense_pieces: Mapping[str, list[slice]],
        due: Due | None,
    ) -> None:
        """A synchronous server has what is `due`."""
        self.rank, self._store, self._transport, self._codecs = rank, store, transport, codecs
        self._headers, self._due, backend = headers, due, store.backend
        self._dense_pieces = dense_pieces
        self._readers = readers_of(store.sparse, backend)
        self._grads = {name: Buffer(backend, t.spec.dtype) for name, t in store.tables.items()}
        self._pulled_keys, self._pushed_keys = (
            defaultdict[str, Buffer](partial(Buffer, backend, np.uint64)) for _ in range(2)
        )
        self.header, self._reply = np.zeros(headers.most_values), blank_replies(len(self._grads), 1)
        self.transfers = Transfers()  # what must end before its request is handled

        self.clock = 0  # steps since the last flush
        self.versions = {0: 0}  # by pull id, the server's updates that its weights include
        self.located: dict[tuple[str, int], Located] = {}  # by table and pull id
        self.request = NO_REQUEST
        self.grads: dict[str, Gradient] = {}
        self.pushed_keys: dict[str, Array] = {}  # of gradients that belong to no pull
        self.unfound: dict[str, Keys] = {}  # of its pull
        self.is_owed = False  # whether the weights that it asks for have yet to leave

    def begin(self) -> None:
        """Start receiving the arrays that the header announces."""
        if self.request.ends_step:  # otherwise some may have come ahead of their step
            self.grads = {}
        request, sizes = self._headers.read(self.header)
        self.request = request
        due, asked = self._due if request.ends_step else None, request.asked
        keys_due, counts = due.keys if due else self.transfers, map(int, sizes)
        self.pushed_keys, self.is_owed = {}, bool(asked.tables)
        for name in request.pushed:
            if request.pushed_pulls[name] == NO_PULL and name not in self._dense_pieces:
                self.pushed_keys[name] = keys = self._pushed_keys[name].empty(next(counts))
                self._transport.receive(keys, self.rank, keys_due)
        for name in () if request.found else asked.tables:
            if name not in self._dense_pieces:
                pieces = slices(list(islice(counts, asked.pieces)))
                keys = self._pulled_keys[name].empty(pieces[-1].stop)
                self.unfound[name] = keys, pieces
                self._transport.receive(keys, self.rank, keys_due)
        for name in request.pushed:
            self._receive_grads(name, due)

    def pushed(self) -> Pushed:
        """Under a synchronous server, each part of a gradient must still be awaited."""
        for name, keys in self.pushed_keys.items():
            (reader := self._readers[name, NO_PULL]).locate(keys)
            self.grads[name] = self.grads[name]._replace(rows=reader.numbers)
        version = self.versions.get(max([0, *self.request.pushed_pulls.values()]), 0)
        return Pushed(self.rank, self.request, version, self.grads)

    def reply(self, turn: int, changed: Mapping[str, Array]) -> None:
        """`changed` holds the keys that a trade sends back, in table order."""
        transport, self._reply[0, 0] = self._transport, turn
        if self.request.kind == Kind.TRADE:
            self._reply[0, 1:] = [len(changed.get(name, ())) for name in self._headers.tables]
        transport.send_headers(self._reply, (self.rank,), self.transfers)
        for name, keys in changed.items():
            for array in keys, self._readers[name, NO_PULL].read(keys, create=False):
                transport.send(array, self.rank, self.transfers)

    def _receive_grads(self, name: str, due: Due | None) -> None:
        if pieces := self._dense_pieces.get(name):
            values = self._grads[name].empty(pieces[-1].stop)
            rows = values[:0]
        else:
            if name in self.pushed_keys:  # they stand in for the rows until those are found
                rows, pieces = self.pushed_keys[name], [slice(0, len(self.pushed_keys[name]))]
            else:
                rows, pieces = self.located[name, self.request.pushed_pulls[name]]
            values = self._grads[name].empty(len(rows), self._store.sparse[name].spec.width)
        self.grads[name], codec = Gradient(values, pieces, rows), self._codecs.grads.get(name)
        dues = due.pieces(name, len(pieces)) if due else [self.transfers] * len(pieces)
        for piece, transfers in zip(pieces, dues, strict=True):
            self._transport.receive(values[piece], self.rank, transfers, codec)


def share(pieces: Sequence[Item], part: int, parts: int) -> Sequence[Item]:
    return pieces[len(pieces) * part // parts : len(pieces) * (part + 1) // parts]
