"""What the checks share: above all, putting together the tables that a job left on its ranks."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from psbench.runtime.placement import Placement
from psbench.strategies import declared
from psbench.strategies.base import Interval, Job, TableNames
from psbench.tables.bounds import Bounds
from psbench.tables.spec import Contents

_SMALLER = 16


class Mismatch(Exception):
    """A check failed. It is raised on the first worker, once the others have no more to do."""


def assemble(job: Job, held: dict[str, Contents]) -> dict[str, Contents]:
    """Collective. The first worker gets whole tables, with identical replicas counted once."""
    members, whole = job.team.members, {}
    if members is None:
        return {}
    for spec in job.tables:
        own = held.get(spec.name)
        digest = own and hashlib.blake2b(b"".join(part.tobytes() for part in own)).hexdigest()
        sends = members.allgather(digest).index(digest) == members.rank
        columns = [members.gather(own[i] if own and sends else np.empty(0)) for i in range(3)]
        holders = [parts for parts in zip(*columns, strict=True) if parts[1].ndim == 2]
        if holders:
            keys, weights, state = map(np.concatenate, zip(*holders, strict=True))
            order = np.argsort(keys, kind="stable")
            whole[spec.name] = _once(Contents(keys[order], weights[order], state[order]))
    return whole


def _once(table: Contents) -> Contents:
    """Nodes of unequal size hold the same rows in different shards."""
    copies = int(np.count_nonzero(table.keys == table.keys[:1])) if len(table.keys) else 1
    first = Contents(*(part[::copies] for part in table))
    repeated = (np.repeat(part, copies, axis=0) for part in first)
    return first if all(map(np.array_equal, repeated, table)) else table


def require_same_keys(actual: dict[str, Contents], expected: dict[str, Contents]) -> None:
    for name, table in expected.items():
        keys = actual[name].keys if name in actual else table.keys[:0]
        if repeated := np.count_nonzero(keys[1:] == keys[:-1]):
            raise Mismatch(
                f"table {name!r}: replicas differ, or keys are doubled ({repeated} of them)"
            )
        if not np.array_equal(keys, table.keys):
            lost, extra = len(np.setdiff1d(table.keys, keys)), len(np.setdiff1d(keys, table.keys))
            raise Mismatch(f"table {name!r}: {lost} keys are lost and {extra} are extra")


def for_checking(placement: Placement, interval: int) -> Placement:
    """With every table in use, and intervals so short that a few steps see several.

    Its batches are small, so the link passes for slower, and rows still travel in pieces.
    """
    options = dict(placement.options)
    for name, option in declared(placement.kind).items():
        if isinstance(option, Interval | TableNames):
            options[name] = interval if isinstance(option, Interval) else None
    team = replace(placement.team, link_bytes_per_s=placement.team.link_bytes_per_s / _SMALLER)
    return replace(placement, options=options, team=team, bounds=Bounds())


def add_withheld(tables: dict[str, Contents], withheld: Mapping[str, Contents]) -> None:
    for name, changes in withheld.items():
        places = np.searchsorted(tables[name].keys, changes.keys)
        tables[name].weights[places] += changes.weights
