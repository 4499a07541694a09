"""Finding, reading and sending weights, at once for all the workers that ask alike."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from psbench.cluster.codecs import Codecs
from psbench.cluster.transport import Transfers, Transport
from psbench.ps import Asked
from psbench.ps.peer import Located, Peer, share
from psbench.tables.backend import Buffer
from psbench.tables.keys import slices
from psbench.tables.store import Store
from psbench_kernels import Array


class Alike(NamedTuple):
    """Workers that ask for the same tables in the same pieces."""

    asked: Asked
    peers: Sequence[Peer]
    ranks: Sequence[int]


class Room(NamedTuple):
    """Where weights lie until they have left, by table and piece."""

    buffers: dict[tuple[str, int], Buffer]
    sends: Transfers


def grouped(peers: Iterable[Peer]) -> list[Alike]:
    groups: dict[Asked, list[Peer]] = {}
    for peer in peers:
        groups.setdefault(peer.request.asked, []).append(peer)
    return [Alike(asked, own, [peer.rank for peer in own]) for asked, own in groups.items()]


class Answers:
    def __init__(
        self,
        store: Store,
        transport: Transport,
        codecs: Codecs,
        dense_pieces: Mapping[str, list[slice]],
        synchronous: bool,
    ) -> None:
        self._store, self._transport, self._codecs = store, transport, codecs
        self._synchronous, self._xp = synchronous, store.backend.xp
        self._dense_pieces = dense_pieces
        self._rooms: list[Room] = []

    def find(self, group: Alike) -> None:
        """The rows of the keys that have come."""
        asked, peers = group.asked, [peer for peer in group.peers if peer.unfound]
        for name in list(peers[0].unfound) if peers else ():
            keys, pieces = zip(*[peer.unfound.pop(name) for peer in peers], strict=True)
            table, places = self._store.sparse[name], slices(list(map(len, keys)))
            # A new array: a pull may take the id of one whose gradients have yet to be applied.
            numbers = self._xp.empty(places[-1].stop, np.int64)
            (table.find_or_insert if asked.train else table.find)(self._joined(keys), numbers)
            for peer, place, own in zip(peers, places, pieces, strict=True):
                peer.located[name, asked.pull] = Located(numbers[place], own)

    def send(self, group: Alike) -> None:
        """All that they ask for."""
        room = self._free_room()
        for name in group.asked.tables:
            self._send(group, name, range(self.pieces(group, name)), room)

    def pieces(self, group: Alike, name: str) -> int:
        """In how many pieces this table's weights go back, if they do."""
        if name not in group.asked.tables:
            return 0
        return len(self._dense_pieces[name]) if name in self._dense_pieces else group.asked.pieces

    def stream(self, groups: Sequence[Alike], name: str, part: int, parts: int) -> None:
        """Send one of so many equal shares of a table's weights, after `settle`."""
        self._rooms += [Room({}, Transfers()) for _ in groups[len(self._rooms) :]]
        for group, room in zip(groups, self._rooms, strict=False):
            self._send(group, name, share(range(self.pieces(group, name)), part, parts), room)
        self._transport.post()

    def settle(self) -> None:
        """Wait until all has left."""
        for room in self._rooms:
            self._transport.wait(room.sends, "the workers to take their weights")

    def _free_room(self) -> Room:
        for room in self._rooms:
            if self._transport.done(room.sends):
                return room
        self._rooms.append(Room({}, Transfers()))
        return self._rooms[-1]

    def _send(self, group: Alike, name: str, pieces: Iterable[int], room: Room) -> None:
        codec = self._codecs.rows.get(name) if group.asked.train else None
        read = self._dense if name in self._dense_pieces else self._rows
        for piece in pieces:
            if (name, piece) not in room.buffers:
                dtype = self._store.tables[name].spec.dtype
                room.buffers[name, piece] = Buffer(self._store.backend, dtype)
            weights, parts = read(group, name, piece, room.buffers[name, piece])
            self._transport.scatter(weights, parts, group.ranks, room.sends, codec)

    def _dense(
        self, group: Alike, name: str, piece: int, buffer: Buffer
    ) -> tuple[Array, list[slice]]:
        weights = self._store.dense[name].weights[self._dense_pieces[name][piece]]
        if not self._synchronous:  # a synchronous update waits until all has left
            weights, live = buffer.empty(len(weights)), weights
            weights[:] = live
        return weights, [slice(0, len(weights))] * len(group.peers)

    def _rows(
        self, group: Alike, name: str, piece: int, buffer: Buffer
    ) -> tuple[Array, list[slice]]:
        self.find(group)
        located = [peer.located[name, group.asked.pull] for peer in group.peers]
        numbers = [own.numbers[own.pieces[piece]] for own in located]
        table, parts = self._store.sparse[name], slices(list(map(len, numbers)))
        table.read(self._joined(numbers), weights := buffer.empty(parts[-1].stop, table.spec.width))
        return weights, parts

    def _joined(self, arrays: Sequence[Array]) -> Array:
        return arrays[0] if len(arrays) == 1 else self._xp.concatenate(arrays)
