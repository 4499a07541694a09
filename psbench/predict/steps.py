"""What each strategy does in a round, in which every worker makes one step.

Only amounts are here: samples, bytes and messages. docs/predicting.md has them as a table.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from psbench.predict.layout import Layout, link_bytes
from psbench.predict.sizes import KEY_BYTES, Rows, Sizes
from psbench_kernels import Array

# Work on tables is counted in bytes of memory touched, and work on messages in bytes moved.
# These only weigh one kind of work against another: a record sets the price of a byte.
_HASH_BYTES, _LOOKUP_BYTES, _MESSAGE_BYTES = 32, 128, 16_384
# Where ranks are no power of two, MPICH's allreduce has the odd ones send their whole array
# first, across the others' first half, and get the whole sum last.
_ODD_RANK_ARRAYS = 2.5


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


class Round(NamedTuple):
    stages: list[Stage]
    worker_bytes: float  # of memory: tables, and buffers for messages
    server_bytes: float = 0.0


def allreduce(sizes: Sizes, at: Layout) -> Round:
    own, union, workers = sizes.rows(1), sizes.rows(at.workers), at.workers
    update = _looked_up(union) + union.held_bytes + sizes.dense_held_bytes
    stages = [
        _compute(sizes, _looked_up(own)),
        _dense_sum(sizes, at),
        _all_to_all(at, _keyed(own) / workers, arrays=2, touched=_merged(own)),
        _all_to_all(at, _keyed(union) / workers, arrays=3),
        Stage(Work(touched_bytes=update)),
    ]
    return Round(stages, sizes.all_rows().held_bytes + _dense_copy(sizes) + _keyed(union))


def sharded(sizes: Sizes, at: Layout) -> Round:
    own, union, workers = sizes.rows(1), sizes.rows(at.workers), at.workers
    update = (_looked_up(union) + union.held_bytes) / workers + sizes.dense_held_bytes
    stages = [
        _all_to_all(at, own.key_bytes / workers, arrays=2),
        Stage(Work(touched_bytes=_looked_up(own))),
        _all_to_all(at, own.weight_bytes / workers, arrays=1),
        _compute(sizes),
        _dense_sum(sizes, at),
        _all_to_all(at, own.weight_bytes / workers, arrays=1, touched=_merged(own)),
        Stage(Work(touched_bytes=update)),
    ]
    return Round(stages, sizes.all_rows().held_bytes / workers + _dense_copy(sizes) + _keyed(own))


def heter(sizes: Sizes, at: Layout) -> Round:
    local, nodes = at.workers // at.worker_nodes, at.worker_nodes
    own, node, union = sizes.rows(1), sizes.rows(local), sizes.rows(at.workers)
    # A pass's keys go to every node, duplicates and all; here, one step's share of them.
    pass_keys = sizes.occurrences * nodes * _HASH_BYTES
    in_node = 2 * (own.key_bytes + 2 * own.weight_bytes) * (local - 1) / local
    merge = _merged(node) * nodes / local if nodes > 1 else 0
    update = merge + (_looked_up(union) + union.held_bytes) / local + sizes.dense_held_bytes
    stages = [
        _all_to_all(at, sizes.occurrences * KEY_BYTES / local, arrays=0, touched=pass_keys),
        Stage(Work(touched_bytes=_looked_up(own) + _merged(own), moved_bytes=in_node)),
        _compute(sizes),
        _dense_sum(sizes, at),
        _all_to_all(at, _keyed(node) / local**2, arrays=2 + 2 / local),
        Stage(Work(touched_bytes=update)),
    ]
    tables = sizes.all_rows().held_bytes + _keyed(node) * nodes
    return Round(stages, tables / local + _dense_copy(sizes))


def ps_sync(sizes: Sizes, at: Layout, dense: bool = True) -> Round:
    own, workers = sizes.rows(1), at.workers
    dense_bytes, held = (sizes.dense_bytes, sizes.dense_held_bytes) if dense else (0, 0)
    merge = workers * (_merged(own) + dense_bytes) if workers > 1 else 0
    serve = merge + sizes.rows(workers).held_bytes + held + workers * _looked_up(own)
    stages = _trip(at, _keyed(own) + dense_bytes, serve, own.weight_bytes + dense_bytes)
    return _served(sizes, at, [_compute(sizes), *stages], _keyed(own), dense_copies=int(dense))


def hybrid(sizes: Sizes, at: Layout) -> Round:
    sparse = ps_sync(sizes, at, dense=False)
    dense = [_dense_sum(sizes, at), Stage(Work(touched_bytes=sizes.dense_held_bytes))]
    worker_bytes = sparse.worker_bytes + _dense_copy(sizes)
    return Round([*sparse.stages, *dense], worker_bytes, sparse.server_bytes)


def ps_async(sizes: Sizes, at: Layout, pushes: float = 1, pulls: float = 1) -> Round:
    """The dense table is pushed and pulled in these shares of the steps."""
    own, pushed, pulled = sizes.rows(1), pushes * sizes.dense_bytes, pulls * sizes.dense_bytes
    serve = own.held_bytes + pushes * sizes.dense_held_bytes + _looked_up(own) + pulled
    stages = _trip(at, _keyed(own) + pushed, at.workers * serve, own.weight_bytes + pulled)
    summing = sizes.dense_bytes if pushes < 1 else 0
    return _served(sizes, at, [_compute(sizes, summing), *stages], _keyed(own), dense_copies=2)


def downpour(sizes: Sizes, at: Layout) -> Round:
    return ps_async(sizes, at, 1 / sizes.merge_steps, 1 / sizes.merge_steps / sizes.pull_every)


def geo(sizes: Sizes, at: Layout) -> Round:
    """An exchange is spread over the steps between two."""
    steps, workers, dense = sizes.geo_steps, at.workers, sizes.dense_bytes
    own, sent, changed = sizes.rows(1), sizes.rows(steps), sizes.rows(steps * workers)
    trade = _looked_up(sent) + _looked_up(changed) + 2 * dense
    local = _looked_up(own) + own.held_bytes + sizes.dense_held_bytes + 3 * trade / steps
    serve = workers * (trade + workers * sent.keys * _HASH_BYTES) / steps
    up, down = (_keyed(sent) + dense) / steps, (_keyed(changed) + dense) / steps
    stages = [_compute(sizes, local), *_trip(at, up, serve, down, 1 / steps)]
    round_, whole = _served(sizes, at, stages, _keyed(changed), dense_copies=2), sizes.all_rows()
    copies = 2 * whole.held_bytes + _dense_copy(sizes)  # its own weights, and their base
    return round_._replace(worker_bytes=round_.worker_bytes + copies)


class Scheme(NamedTuple):
    round: Callable[[Sizes, Layout], Round]
    synchronous: bool
    has_servers: bool


SCHEMES = {
    "allreduce": Scheme(allreduce, synchronous=True, has_servers=False),
    "sharded": Scheme(sharded, synchronous=True, has_servers=False),
    "heter": Scheme(heter, synchronous=True, has_servers=False),
    "hybrid": Scheme(hybrid, synchronous=True, has_servers=True),
    "ps-sync": Scheme(ps_sync, synchronous=True, has_servers=True),
    # Equal workers never reach the bound on staleness.
    "ps-ssp": Scheme(ps_async, synchronous=False, has_servers=True),
    "ps-async": Scheme(ps_async, synchronous=False, has_servers=True),
    "downpour": Scheme(downpour, synchronous=False, has_servers=True),
    "geo": Scheme(geo, synchronous=False, has_servers=True),
}


def _keyed(rows: Rows) -> float:
    return rows.key_bytes + rows.weight_bytes


def _looked_up(rows: Rows) -> float:
    return rows.keys * _LOOKUP_BYTES + rows.weight_bytes


def _merged(rows: Rows) -> float:
    return rows.keys * _HASH_BYTES + rows.weight_bytes


def _dense_copy(sizes: Sizes) -> float:
    """Weights, state and a gradient."""
    return sizes.dense_held_bytes + sizes.dense_bytes


def _compute(sizes: Sizes, touched: float = 0) -> Stage:
    """Deduplicate a batch's keys, and run the model."""
    return Stage(Work(sizes.batch, sizes.occurrences * _HASH_BYTES + touched))


def _all_to_all(at: Layout, pair_bytes: float, arrays: float, touched: float = 0) -> Stage:
    if not pair_bytes:
        return Stage()
    moved = 2 * (at.workers - 1) * (pair_bytes + arrays * _MESSAGE_BYTES)
    links = link_bytes(at.workers_on, at.workers_on, pair_bytes)
    return Stage(Work(0, touched, moved), links=links, hops=min(arrays, 2))


def _dense_sum(sizes: Sizes, at: Layout) -> Stage:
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


def _trip(at: Layout, up: float, touched: float, down: float, trips: float = 1) -> list[Stage]:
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


def _served(
    sizes: Sizes, at: Layout, stages: list[Stage], row_bytes: float, dense_copies: int
) -> Round:
    """A server keeps buffers for every worker: for its rows, and copies of its dense shard."""
    buffers = 2 * row_bytes + dense_copies * sizes.dense_bytes
    tables = sizes.all_rows().held_bytes + (sizes.dense_held_bytes if dense_copies else 0)
    worker_bytes = 2 * row_bytes + (2 * sizes.dense_bytes if dense_copies else 0)
    return Round(stages, worker_bytes, (tables + at.workers * buffers) / at.servers)
