"""Evicting rows from tables that are spread over ranks. All is collective over a job's members."""

from collections import Counter

import numpy as np

from psbench.record import Census
from psbench.runtime.saving import survey
from psbench.strategies.base import Job
from psbench.tables.store import Holding
from psbench_kernels import Array


def shrink(job: Job, holding: Holding | None, first_on_node: bool) -> None:
    """Age the rows of every bounded table, and evict those that have expired or have no room."""
    if not (members := job.team.members):
        return
    writers = survey(members, holding)[1]  # of replicas, one counts
    own = holding.store.sparse if holding and (first_on_node or not holding.shared) else {}

    def total(counts: Array) -> Array:
        return np.sum(members.allgather(counts.tolist()), axis=0)

    for spec in job.tables:
        if spec.is_bounded and spec.name in writers:
            worth = own[spec.name].age() if spec.name in own else np.empty(0, np.uint64)
            counted = worth if members.rank in writers[spec.name] else worth[:0]
            cutoff = spec.bounds.cutoff(counted, total)
            if spec.name in own:
                own[spec.name].evict(worth, cutoff)
    members.barrier()  # others may share the table


def census(job: Job, holding: Holding | None) -> dict[str, Census]:
    """What each bounded table holds, and what it has dropped in this session."""
    names = [spec.name for spec in job.tables if spec.is_bounded]
    if not (names and (members := job.team.members)):
        return {}
    writers, found = survey(members, holding)[1], {}
    for name in filter(writers.__contains__, names):
        counts = holding and members.rank in writers[name]
        own = holding.store.sparse[name].census() if holding and counts else {}
        found[name] = Census(**sum(map(Counter, members.allgather(own)), Counter[str]()))
    return found
