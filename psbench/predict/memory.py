"""The memory that a job's ranks take at their peak, once its tables have all their rows."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from psbench.cluster.simulated.counting import CountingBackend
from psbench.predict.calibration import Calibration
from psbench.runtime.footprint import INDEX_ENTRY_BYTES, Held, held_row_bytes
from psbench.runtime.placement import Placement
from psbench.tables.sparse import MAX_LOAD, capacity_for

# Python, NumPy, Numba and MPI; a framework besides; and CUDA's context with its libraries.
_RANK_BYTES, _FRAMEWORK_BYTES, _CONTEXT_BYTES = 0.21e9, 0.2e9, 1e9
_GPU_GROWTH = 2.5  # a table on a GPU grows by half, and is copied
_DENSE_COPIES = 4  # in a framework: weights, gradients and an optimizer's state


class Memory(NamedTuple):
    """In bytes. Tables are apart, since only they shrink as nodes are added."""

    node_tables: float = 0
    node_rest: float = 0
    spare_tables: float = 0  # of a spare node
    spare_rest: float = 0
    gpu_tables: float = 0
    gpu_rest: float = 0

    @classmethod
    def fullest(cls, ranks_by_node: Sequence[Sequence["Memory"]], nodes: int) -> "Memory":
        """Those after the first `nodes` are spare."""
        hosts = [
            (sum(own.node_tables for own in node), sum(own.node_rest for own in node))
            for node in ranks_by_node
        ]
        gpus = [(own.gpu_tables, own.gpu_rest) for node in ranks_by_node for own in node]
        kinds = hosts[:nodes], hosts[nodes:], gpus
        return cls(*(part for kind in kinds for part in max(kind, key=sum, default=(0, 0))))


def memory_of(job: Calibration, placement: Placement, held: Sequence[Held], scale: int) -> Memory:
    """Of a rank that has rehearsed in a miniature of this scale, and holds these sparse tables."""
    if not placement.team.members:
        return Memory()
    facts, tables = {table.name: table for table in job.tables}, {False: 0.0, True: 0.0}
    index_bytes = INDEX_ENTRY_BYTES / MAX_LOAD
    for spec, share, on_gpu in held:
        row_bytes = held_row_bytes(spec)
        if spec.row_width > spec.width:  # the user's optimizer may have more state than ours
            row_bytes = facts[spec.name].held_row_bytes
        row_bytes = (row_bytes - index_bytes) * (_GPU_GROWTH if on_gpu else 1)
        tables[on_gpu] += _peak_bytes(share * job.rows[spec.name], row_bytes)
    host, own = cast(CountingBackend, placement.devices.host), placement.backend
    rest = {
        False: _RANK_BYTES + job.own_model * _FRAMEWORK_BYTES,
        True: own.is_gpu * _CONTEXT_BYTES,
    }
    for backend in {host, own}:
        rest[backend.is_gpu] += scale * backend.xp.held_bytes()
    if placement.team.workers:
        dense_bytes = sum(table.row_bytes for table in job.tables if not table.sparse)
        rest[own.is_gpu] += job.own_model * _DENSE_COPIES * dense_bytes
    return Memory(tables[False], rest[False], 0, 0, tables[True], rest[True])


def _peak_bytes(rows: float, row_bytes: float) -> float:
    """At the end, or else when the index last doubled, while the old one was still there."""
    entries = capacity_for(int(rows))
    doubling = MAX_LOAD * entries / 2 * row_bytes + 1.5 * entries * INDEX_ENTRY_BYTES
    return max(rows * row_bytes + entries * INDEX_ENTRY_BYTES, doubling)
