"""The terms in which a strategy tells `predict` what it does when every worker makes one step.

Only amounts are here: samples, bytes and messages. docs/predicting.md has them as a table.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from psbench.record import Record, TableFacts
from psbench_kernels import Array

KEY_BYTES = 8
# Work on tables is counted in bytes of memory touched, and work on messages in bytes moved.
# These only weigh one kind of work against another: a record sets the price of a byte.
HASH_BYTES, _LOOKUP_BYTES, _MESSAGE_BYTES = 32, 128, 16_384
# Where ranks are no power of two, MPICH's allreduce has the odd ones send their whole array
# first, across the others' first half, and get the whole sum last.
_ODD_RANK_ARRAYS = 2.5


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
    def __init__(self, record: Record, batch: float) -> None:
        self.batch, self.train_rows = batch, record.data.train_rows
        self._sparse = [table for table in record.tables if table.sparse and table.samples]
        dense = [table for table in record.tables if not table.sparse]
        self.dense_bytes = sum(table.row_bytes for table in dense)
        self.dense_held_bytes = sum(table.held_row_bytes for table in dense)
        self.occurrences = batch * sum(table.keys_per_sample for table in self._sparse)
        self.dense_copy_bytes = self.dense_held_bytes + self.dense_bytes  # with a gradient
        self.options = record.config

    def rows(self, batches: float) -> RowCounts:
        counts = [(distinct_keys(table, batches * self.batch), table) for table in self._sparse]
        return RowCounts(
            sum(count for count, _ in counts),
            sum(count * table.row_bytes for count, table in counts),
            sum(count * table.held_row_bytes for count, table in counts),
        )

    def all_rows(self) -> RowCounts:
        """Of one epoch."""
        return self.rows(self.train_rows / self.batch)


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
    moved_bytes: float = 0.0  # sent and received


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


def computing(sizes: Sizes, touched: float = 0) -> Stage:
    """Deduplicate a batch's keys, and run the model."""
    return Stage(Work(sizes.batch, sizes.occurrences * HASH_BYTES + touched))


def all_to_all(at: Layout, pair_bytes: float, arrays: float, touched: float = 0) -> Stage:
    if not pair_bytes:
        return Stage()
    moved = 2 * (at.workers - 1) * (pair_bytes + arrays * _MESSAGE_BYTES)
    links = link_bytes(at.workers_on, at.workers_on, pair_bytes)
    return Stage(Work(0, touched, moved), links=links, hops=min(arrays, 2))


def dense_sum(sizes: Sizes, at: Layout) -> Stage:
    """The all-to-all of counts that opens a step, then a reduce-scatter and an allgather."""
    nodes, workers, hops = at.worker_nodes, at.workers, math.ceil(math.log2(at.workers))
    whole = 1 << (nodes.bit_length() - 1)
    arrays = 2 * (whole - 1) / whole + (_ODD_RANK_ARRAYS if whole < nodes else 0)
    if workers == nodes:  # psbench then sums by parts itself
        arrays = 2 * (nodes - 1) / nodes
    # Netlab deals ranks to hosts in turn, so each sends across, and not one for its node.
    senders = at.workers_on if at.site.shared_cores else np.sign(at.workers_on)
    moved = 4 * (workers - 1) / workers * sizes.dense_bytes + 6 * hops * _MESSAGE_BYTES
    links = np.stack([senders, senders]) * arrays * sizes.dense_bytes
    return Stage(Work(moved_bytes=moved), links=links, hops=3 * hops)


def round_trip(at: Layout, up: float, touched: float, down: float, trips: float = 1) -> list[Stage]:
    """Each worker's bytes to the servers, the work of all servers, and the bytes back."""

    def one_way(size: float, senders: Array, receivers: Array, messages: int) -> Stage:
        pair = size / at.servers + trips * messages * _MESSAGE_BYTES
        return Stage(
            Work(moved_bytes=pair * at.servers),
            Work(moved_bytes=pair * at.workers),
            link_bytes(senders, receivers, size / at.servers),
            hops=2 * trips,  # a long message waits for its receiver's word
            own_link_bytes=size * (1 - at.servers_on[at.workers_on > 0].min() / at.servers),
        )

    return [
        one_way(up, at.workers_on, at.servers_on, messages=4),
        Stage(server=Work(touched_bytes=touched / at.servers)),
        one_way(down, at.servers_on, at.workers_on, messages=3),
    ]


def with_buffers(
    sizes: Sizes, at: Layout, stages: list[Stage], row_bytes: float, dense_copies: int
) -> Amounts:
    """A server keeps buffers for every worker: for its rows, and copies of its dense shard."""
    buffers = 2 * row_bytes + dense_copies * sizes.dense_bytes
    tables = sizes.all_rows().held_bytes + (sizes.dense_held_bytes if dense_copies else 0)
    worker_bytes = 2 * row_bytes + (2 * sizes.dense_bytes if dense_copies else 0)
    return Amounts(stages, worker_bytes, (tables + at.workers * buffers) / at.servers)
