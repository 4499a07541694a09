"""Which ranks compute gradients, and which hold parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from psbench.config import Options, option
from psbench.errors import CannotRunError


@dataclass(frozen=True, kw_only=True)
class RoleOptions(Options):
    title = "Ranks"
    servers: int | None = option(None, "Server ranks. Default: a quarter of the ranks.", least=1)
    server_nodes: int | None = option(None, "Give servers the last N nodes.", least=1)
    ranks_per_trainer: int = option(1, "Workers of a node that servers see as one.", least=1)
    threads: int | None = option(
        None, "A worker's BLAS threads. Default: what is fastest.", least=1
    )
    timeout: float = option(300.0, "Seconds to wait for a rank before giving up.", least=1)


@dataclass(frozen=True)
class Roles:
    workers: tuple[int, ...]
    servers: tuple[int, ...] = ()
    ranks_per_trainer: int = 1


def all_workers(nodes: Sequence[Sequence[int]]) -> Roles:
    return Roles(tuple(sorted(rank for node in nodes for rank in node)))


def with_servers(
    nodes: Sequence[Sequence[int]], servers: int | None, server_nodes: int | None
) -> Roles:
    """Servers are the last ranks of each node, spread evenly, or all on the last nodes."""
    ranks = all_workers(nodes).workers
    if len(ranks) == 1:
        raise CannotRunError("it needs a server and a worker. Start 2 ranks or more (mpirun -n)")
    if server_nodes and server_nodes >= len(nodes):
        raise CannotRunError(
            f"--server-nodes {server_nodes} leaves none of the {len(nodes)} node(s) for workers"
        )
    hosts = nodes[-server_nodes:] if server_nodes else nodes
    in_turn = zip_longest(*(reversed(node) for node in reversed(hosts)))
    candidates = [rank for layer in in_turn for rank in layer if rank is not None]
    count = servers or (len(candidates) if server_nodes else max(1, len(ranks) // 4))
    most = min(len(candidates), len(ranks) - 1)
    if count > most:
        raise CannotRunError(f"--servers {count} is too many: these ranks allow at most {most}")
    no_workers = candidates if server_nodes else candidates[:count]
    workers = tuple(rank for rank in ranks if rank not in no_workers)
    return Roles(workers, tuple(sorted(candidates[:count])))
