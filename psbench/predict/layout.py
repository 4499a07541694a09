"""A cluster on paper, and where a strategy's ranks lie on it."""

from dataclasses import dataclass

import numpy as np

from psbench_kernels import Array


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
