"""The terms in which a strategy tells `predict` what it does when every worker makes one step.

Only amounts are here: samples, bytes and messages. docs/simulating.md has them as a table.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from psbench.cluster.hardware import PROTOCOLS, SHARED_MEMORY, Handling
from psbench.record import Record, TableFacts
from psbench_kernels import Array

KEY_BYTES = 8
# psbench's own work is counted in bytes of memory touched. These only weigh one kind of work
# against another: a record sets the price of a byte.
HASH_BYTES, _LOOKUP_BYTES = 32, 128
_MESSAGE_BYTES = 16_384  # for Python to send or receive one message
_PEER_BYTES = 1_024  # for it to lay out one rank's part of an exchange
# Where ranks are no power of two, MPICH's allreduce has the odd ones send their whole array
# first, across the others' first half, and get the whole sum last.
_ODD_RANK_ARRAYS = 2


@dataclass(frozen=True, kw_only=True)
class Site:
    """Equal nodes, each with one full-duplex link to a switch that never limits."""

    nodes: int
    bits_per_s: float
    latency_s: float
    ranks_per_node: int = 1
    cores_per_node: int = 1
    server_nodes: int = 0  # further nodes, which only servers can use
    shared_cores: int | None = None  # if the nodes are netlab's: the cores that all of them share
    protocol: str = "tcp"

    @property
    def most_servers(self) -> int:
        return self.server_nodes * self.ranks_per_node or self.nodes * self.ranks_per_node - 1


class Layout:
    """Servers are spread evenly from the last node back, as in a run."""

    def __init__(self, site: Site, servers: int) -> None:
        self.site, hosts = site, site.server_nodes or site.nodes
        self.servers_on = np.zeros(site.nodes + site.server_nodes)
        self.servers_on[-hosts:] = (servers + np.arange(hosts)) // hosts
        self.workers_on = site.ranks_per_node - self.servers_on
        self.workers_on[site.nodes :] = 0
        self.workers, self.servers = int(self.workers_on.sum()), servers
        self.worker_nodes = int(np.count_nonzero(self.workers_on))

    def handling(self, peers_on: Array) -> Handling:
        """What MPI takes for a worker's mean message, with so many peers on each node."""
        near = self.workers_on @ peers_on / self.workers / peers_on.sum()
        far = PROTOCOLS[self.site.protocol]
        return Handling(*(near * np.array(SHARED_MEMORY) + (1 - near) * np.array(far)))


def link_bytes(senders: Array, receivers: Array, pair_bytes: float) -> Array:
    """What leaves and what enters each node, when every sender sends this to every receiver."""
    leaving = senders * (receivers.sum() - receivers)
    entering = receivers * (senders.sum() - senders)
    return pair_bytes * np.stack([leaving, entering])


class RowCounts(NamedTuple):
    """Distinct rows, over all sparse tables."""

    keys: float
    weight_bytes: float
    held_bytes: float

    @property
    def key_bytes(self) -> float:
        return KEY_BYTES * self.keys

    @property
    def keyed_bytes(self) -> float:
        return self.key_bytes + self.weight_bytes

    @property
    def lookup_bytes(self) -> float:
        return self.keys * _LOOKUP_BYTES + self.weight_bytes

    @property
    def merge_bytes(self) -> float:
        return self.keys * HASH_BYTES + self.weight_bytes


class Sizes:
    def __init__(self, record: Record, batch: float, rows: float | None = None) -> None:
        """With `rows`, the sparse tables together have so many in the end."""
        self.batch, self.train_rows = batch, record.data.train_rows
        self._sparse = [table for table in record.tables if table.sparse and table.samples]
        dense = [table for table in record.tables if not table.sparse]
        self.dense_bytes = sum(table.row_bytes for table in dense)
        self.dense_held_bytes = sum(table.held_row_bytes for table in dense)
        self.occurrences = batch * sum(table.keys_per_sample for table in self._sparse)
        self.dense_copy_bytes = self.dense_held_bytes + self.dense_bytes  # with a gradient
        self.options, self._rows = record.config, rows
        self.sparse_tables, self.dense_tables = len(self._sparse), len(dense)

    def rows(self, batches: float) -> RowCounts:
        return self._counted([distinct_keys(table, batches * self.batch) for table in self._sparse])

    def _counted(self, rows: list[float]) -> RowCounts:
        counts = list(zip(rows, self._sparse, strict=True))
        return RowCounts(
            sum(count for count, _ in counts),
            sum(count * table.row_bytes for count, table in counts),
            sum(count * table.held_row_bytes for count, table in counts),
        )

    def all_rows(self) -> RowCounts:
        """Those of one epoch, unless a table's size is fixed or the user said otherwise."""
        rows = [table.rows or distinct_keys(table, self.train_rows) for table in self._sparse]
        return self._counted([own * (self._rows or sum(rows)) / sum(rows) for own in rows])


def distinct_keys(table: TableFacts, samples: float) -> float:
    """Between the measured counts and beyond the last, a power law (Heaps' law)."""
    x, y = np.log(table.samples), np.log1p(table.distinct_keys)
    at = math.log(max(samples, 1))
    # Over a factor of four, since the last two counts may lie too close for a slope.
    slope = (y[-1] - np.interp(x[-1] - math.log(4), x, y)) / math.log(4)
    return math.expm1(np.interp(at, x, y) + np.clip(slope, 0, 1) * max(0, at - x[-1]))


class Work(NamedTuple):
    """Of one rank."""

    samples: float = 0.0
    touched_bytes: float = 0.0
    mpi_s: float = 0.0  # of its CPU time, for the messages that it sends and receives


class Stage(NamedTuple):
    worker: Work = Work()
    server: Work = Work()
    links: Array | None = None  # bytes out of and into each node
    hops: float = 0.0  # latencies, one after another
    own_link_bytes: float = 0.0  # through a worker's link, were it alone


class Amounts(NamedTuple):
    stages: list[Stage]
    worker_bytes: float  # of memory: tables, and buffers for messages
    server_bytes: float = 0.0
    steps_in_flight: int = 1  # of each worker


def computing(sizes: Sizes, touched: float = 0) -> Stage:
    """Deduplicate a batch's keys, and run the model."""
    return Stage(Work(sizes.batch, sizes.occurrences * HASH_BYTES + touched))


def all_to_all(
    sizes: Sizes, at: Layout, pair_bytes: float, arrays: float, touched: float = 0
) -> Stage:
    """So many arrays of each sparse table."""
    if not pair_bytes:
        return Stage()
    parts = 2 * (at.workers - 1) * arrays * sizes.sparse_tables
    mpi_s = at.handling(at.workers_on).of(2 * (at.workers - 1) * pair_bytes, parts)
    links = link_bytes(at.workers_on, at.workers_on, pair_bytes)
    return Stage(Work(0, touched + parts * _PEER_BYTES, mpi_s), links=links, hops=min(arrays, 2))


def among(sizes: Sizes, at: Layout, own_bytes: float, near: int, far: int, touched: float) -> Stage:
    """Each worker deals an array of each sparse table among itself and some in its node or not."""
    if not own_bytes:
        return Stage()
    sent, parts = (
        own_bytes * (near + far) / (near + far + 1),
        2 * (near + far) * sizes.sparse_tables,
    )
    mpi_s = (PROTOCOLS[at.site.protocol] if far else SHARED_MEMORY).of(2 * sent, parts)
    links = np.stack([at.workers_on] * 2) * sent if far else None
    return Stage(Work(0, touched + parts * _PEER_BYTES, mpi_s), links=links, hops=bool(far))


def dense_sum(sizes: Sizes, at: Layout) -> Stage:
    """The all-to-all of counts that opens a step, then a reduce-scatter and an allgather."""
    nodes, workers, hops = at.worker_nodes, at.workers, math.ceil(math.log2(at.workers))
    whole = 1 << (nodes.bit_length() - 1)
    arrays = 2 * (whole - 1) / whole + (_ODD_RANK_ARRAYS if whole < nodes else 0)
    if workers == nodes:  # psbench then sums by parts itself
        arrays = 2 * (nodes - 1) / nodes
    # Netlab deals ranks to hosts in turn, so each sends across, and not one for its node.
    senders = at.workers_on if at.site.shared_cores else np.sign(at.workers_on)
    moved = 4 * (workers - 1) / workers * sizes.dense_bytes
    mpi_s = at.handling(at.workers_on).of(moved, 2 * hops * (1 + 2 * sizes.dense_tables))
    links = np.stack([senders, senders]) * arrays * sizes.dense_bytes
    return Stage(Work(mpi_s=mpi_s), links=links, hops=3 * hops)


def round_trip(
    sizes: Sizes, at: Layout, up: float, touched: float, down: float, trips: float = 1
) -> list[Stage]:
    """Each worker's bytes to the servers, the work of all servers, and the bytes back."""

    def one_way(size: float, senders: Array, receivers: Array, messages: int) -> Stage:
        mpi_s = at.handling(at.servers_on).of(size / at.servers, trips * messages)
        pair = np.array(Work(0, trips * messages * _MESSAGE_BYTES, mpi_s))
        return Stage(
            Work(*pair * at.servers),
            Work(*pair * at.workers),
            link_bytes(senders, receivers, size / at.servers),
            hops=2 * trips,  # a long message waits for its receiver's word
            own_link_bytes=size * (1 - at.servers_on[at.workers_on > 0].min() / at.servers),
        )

    return [
        one_way(up, at.workers_on, at.servers_on, messages=2 + 2 * sizes.sparse_tables),
        Stage(server=Work(touched_bytes=touched / at.servers)),
        one_way(down, at.servers_on, at.workers_on, messages=2 + sizes.sparse_tables),
    ]


def overlapped(stages: list[Stage], share: float) -> list[Stage]:
    """With this share of the later stages' work and bytes done during the first."""

    def plus(stage: Stage, other: Stage, factor: float) -> Stage:
        links: Any = stage.links
        return stage._replace(
            worker=Work(*np.add(stage.worker, np.multiply(other.worker, factor))),
            server=Work(*np.add(stage.server, np.multiply(other.server, factor))),
            links=links if other.links is None else links + factor * other.links,
        )

    first, *later = stages
    for stage in later:
        first = plus(first, stage, share)
    return [first, *(plus(stage, stage, -share) for stage in later)]


def with_buffers(
    sizes: Sizes, at: Layout, stages: list[Stage], row_bytes: float, dense_copies: int
) -> Amounts:
    """A server keeps buffers for every worker: for its rows, and copies of its dense shard."""
    buffers = 2 * row_bytes + dense_copies * sizes.dense_bytes
    tables = sizes.all_rows().held_bytes + (sizes.dense_held_bytes if dense_copies else 0)
    worker_bytes = 2 * row_bytes + (2 * sizes.dense_bytes if dense_copies else 0)
    return Amounts(stages, worker_bytes, (tables + at.workers * buffers) / at.servers)
