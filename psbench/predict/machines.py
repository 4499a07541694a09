"""The machines that a team owns or is offered, from a TOML file, and the clusters they can make."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from psbench.cluster.cards import CARDS
from psbench.cluster.hardware import PROTOCOLS, Hardware
from psbench.cluster.simulated.collectives import Profile
from psbench.config import BITS_PER_S, BYTES, SECONDS, choose, quantity, read_toml
from psbench.errors import InputError
from psbench.predict.speed import MOST_PER_NODE, Site

SCHEMA, MOST_NODES = 1, 4096
_MOST_MACHINES, _USUALLY_OFFERED = 8, 64
_SERVER_NODES_A_NODE, _MOST_SERVERS_A_NODE, _ROOM = 2, 16, 1.5
_RANKS_A_GPU = 4  # all but one can serve

Nodes = Annotated[int, Meta(ge=1, le=MOST_NODES)]


class _Listed(msgspec.Struct, kw_only=True):
    """One [[machine]] of the file."""

    name: Annotated[str, Meta(min_length=1)]
    cores: Annotated[int, Meta(ge=1, le=MOST_PER_NODE)]
    memory: str
    price: Annotated[float, Meta(ge=0, le=1e12)] | None = None
    owned: Nodes | None = None
    most: Nodes | None = None
    gpus: Annotated[int, Meta(ge=0, le=64)] = 0
    gpu: str | None = None
    cuda_aware: bool = False
    bandwidth: str | None = None
    latency: str | None = None
    protocol: str = "tcp"
    profile: str | None = None
    speed: Annotated[float, Meta(ge=0.001, le=1000)] = 1.0
    batch_size: Annotated[int, Meta(ge=1, le=2**22)] | None = None


@dataclass(frozen=True, kw_only=True)
class Machine:
    name: str = ""
    price: float = 1.0  # for an hour
    memory_bytes: float = math.inf
    owned: bool = False
    available: int = MOST_NODES
    site: Site | None = None  # of one node


class Candidate(NamedTuple):
    """A cluster, and the machines of its nodes and its spare nodes."""

    site: Site
    machine: Machine
    spare: Machine


def read_machines(path: Path) -> list[Machine]:
    table = _spelled(read_toml(path))
    if (schema := table.pop("schema", SCHEMA)) != SCHEMA:
        raise InputError(f"{path} has schema {schema!r}; this psbench reads {SCHEMA}. Upgrade it.")
    listed = table.pop("machine", None)
    if table or not (isinstance(listed, list) and 0 < len(listed) <= _MOST_MACHINES):
        raise InputError(
            f"{path} must have from 1 to {_MOST_MACHINES} sections that each start with "
            "[[machine]], and nothing else."
        )
    machines = [_machine(own, path, place) for place, own in enumerate(listed, start=1)]
    if len({machine.name for machine in machines}) < len(machines):
        raise InputError(f"two machines of {path} have one name. Rename one.")
    return machines


def _spelled(table: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower().replace("-", "_"): value for key, value in table.items()}


def _machine(table: Any, path: Path, place: int) -> Machine:
    where, keys = f"machine {place} of {path}", _Listed.__struct_fields__
    try:
        table = _spelled(msgspec.convert(table, dict[str, Any]))
        table = {choose(f"key in {where}:", key, keys): value for key, value in table.items()}
        own = msgspec.convert(table, _Listed, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{where} is wrong: {error}. See docs/simulating.md.") from error
    faults = {
        "a price for one hour, or else owned = HOW_MANY": own.price is None and not own.owned,
        "both gpus and gpu, or neither": bool(own.gpus) != bool(own.gpu),
        "a core for each GPU": own.gpus > own.cores,
        "either owned or most": own.owned and own.most,
        "either a profile or a bandwidth and a latency": own.profile
        and (own.bandwidth or own.latency),
    }
    if needed := next((text for text, fault in faults.items() if fault), None):
        raise InputError(f"{where} needs {needed}.")
    hardware = Hardware(
        ranks_per_node=min(own.cores, _RANKS_A_GPU * own.gpus or own.cores),
        gpus_per_node=own.gpus,
        gpu=choose(f"GPU in {where}:", own.gpu or Hardware.gpu, CARDS),
        bandwidth=quantity(f"the bandwidth of {where}", own.bandwidth or "25gbit", BITS_PER_S),
        latency=quantity(f"the latency of {where}", own.latency or "20us", SECONDS),
        protocol=choose(f"protocol in {where}:", own.protocol, PROTOCOLS),
        profile=own.profile and str(path.parent / own.profile),
        speed=own.speed,
    )
    return Machine(
        name=own.name,
        price=own.price or 0,
        memory_bytes=quantity(f"the memory of {where}", own.memory, BYTES),
        owned=bool(own.owned),
        available=own.owned or own.most or _USUALLY_OFFERED,
        site=Site(hardware=hardware, batch_size=own.batch_size, cuda_aware=own.cuda_aware),
    )


def candidates(machines: Sequence[Machine], table_bytes: float) -> Iterator[Candidate]:
    """Each machine by itself, and each one with GPUs beside each without, which then serves."""
    sites = {machine: machine.site for machine in machines if machine.site}
    for machine, site in sites.items():
        hardware, most = site.hardware, machine.available
        for nodes in sorted({2**power for power in range(most.bit_length())} | {most}):
            sized = replace(hardware, nodes=nodes)
            yield Candidate(replace(site, hardware=sized), machine, machine)
            for spare, other in sites.items():
                if hardware.gpus_per_node and not other.hardware.gpus_per_node:
                    enough = math.ceil(_ROOM * table_bytes / max(spare.memory_bytes, 1))
                    count = min(max(enough, _SERVER_NODES_A_NODE * nodes), spare.available)
                    mixed = _with_servers(sized, other.hardware, count)
                    yield Candidate(replace(site, hardware=mixed), machine, spare)


def _with_servers(workers: Hardware, servers: Hardware, count: int) -> Hardware:
    """All links are then like the slower of the two machines'."""
    links = [
        (profile.applied_to(own) if (profile := Profile.of(own)) else own)
        for own in (servers, workers)
    ]
    slower = min(links, key=lambda link: link.bandwidth)
    ranks = max(workers.gpus_per_node, min(servers.ranks_per_node, _MOST_SERVERS_A_NODE))
    return replace(
        workers,
        spare_nodes=count,
        ranks_per_node=ranks,
        bandwidth=slower.bandwidth,
        latency=max(link.latency for link in links),
        protocol="tcp" if any(link.protocol == "tcp" for link in links) else "rdma",
        profile=slower.profile,
    )
