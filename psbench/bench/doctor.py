"""Whether this cluster is fit for a run, and what to do where it is not."""

import textwrap
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from psbench import machine
from psbench.cluster.devices import Devices, choose_devices, nccl_obstacle
from psbench.cluster.gpu import replays_right
from psbench.cluster.launch import library_name
from psbench.cluster.meter import Meter
from psbench.cluster.topology import Cluster, RoleOptions, with_servers
from psbench.cluster.transport import Transfers
from psbench.cluster.windows import GpuWindows
from psbench.errors import CannotRunError, counted
from psbench.runtime.settings import Settings

_ENOUGH_SHARED_BYTES = 2**30
_MESSAGE_VALUES = 2**16  # long enough to leave MPI's path for short messages


class Finding(NamedTuple):
    topic: str
    fact: str
    remedy: str | None = None
    fatal: bool = False

    def __str__(self) -> str:
        remedy = textwrap.TextWrapper(100, " " * 16 + "-> ", " " * 19).wrap(self.remedy or "")
        return "\n".join([f"{self.topic:16}{self.fact}", *remedy])


def examine(cluster: Cluster, settings: Settings) -> Iterator[Finding]:
    """Collective."""
    devices = choose_devices(cluster, settings)
    remedy: str | None = (
        "It allows no threads, so gradients and checkpoints do not travel while ranks compute. "
        "Use an MPI, and a UCX, that were built for threads."
    )
    yield Finding("MPI", library_name(), None if cluster.everyone.allows_threads else remedy)

    sizes = ", ".join(str(len(node)) for node in cluster.nodes)
    machines = counted(len(cluster.hosts), "machine")
    fact = f"{len(cluster.nodes)}, with {sizes} rank{'s' * (cluster.size > 1)}, on {machines}"
    remedy = "Start it under mpirun to compare strategies." if cluster.size == 1 else None
    yield Finding("nodes", fact, remedy)

    remedy = None
    if cluster.oversubscribed:
        remedy = f"Ranks share cores. To see scaling, start {cluster.cores} or fewer."
    elif cluster.cores_of(cluster.hosts[0]) > cluster.cores_of([0]):
        remedy = "Ranks are bound, so single cannot use all cores. Use --bind-to none."
    yield Finding("cores", f"{cluster.cores} ({machine.processor_name()})", remedy)

    shared_bytes = min(cluster.everyone.allgather(machine.free_shared_bytes()))
    fact = f"{shared_bytes / 1e6:,.0f} MB free"
    remedy = "hogwild may run out. Enlarge /dev/shm (with Docker: --shm-size)."
    yield Finding("shared memory", fact, remedy if shared_bytes < _ENOUGH_SHARED_BYTES else None)

    yield from _gpus(cluster, devices)
    yield _messages(cluster, settings, devices)


def _gpus(cluster: Cluster, devices: Devices) -> Iterator[Finding]:
    unused = devices.unused_because and f"A GPU is not used: {devices.unused_because}."
    if not devices.gpu_of:
        yield Finding("GPUs", "none in use", unused)
        yield Finding("CUDA-aware MPI", "not needed")
        return
    fact = f"{devices.gpus} × {devices.model}, for {counted(len(devices.gpu_of), 'rank')}"
    shared = len(devices.gpu_of) > devices.gpus
    remedies = [unused, "Ranks take turns on a GPU. Give each worker its own." if shared else None]
    yield Finding("GPUs", fact, " ".join(filter(None, remedies)))

    remedy = (
        "Messages go through the host. Load a CUDA-aware MPI, and switch it on (Open MPI: "
        "OMPI_MCA_opal_cuda_support=true; Cray: MPICH_GPU_SUPPORT_ENABLED=1)."
    )
    aware = devices.mpi_says_aware
    yield Finding("CUDA-aware MPI", "yes") if aware else Finding("CUDA-aware MPI", "no", remedy)

    yield _nccl(cluster, devices)
    remedy = "For NCCL, give each rank a GPU of its own." if shared else ""
    yield Finding("collectives", "NCCL" if devices.nccl else "MPI", remedy)
    yield _ipc(cluster, devices)
    yield _graphs(cluster, devices)


def _nccl(cluster: Cluster, devices: Devices) -> Finding:
    """One rank of each GPU takes part in a sum."""
    ranks = sorted({name: rank for rank, name in devices.gpu_of.items()}.values())
    if obstacle := nccl_obstacle(cluster, ranks, devices.number):
        return Finding("NCCL", "does not work", f"{obstacle}.")
    return Finding("NCCL", f"an allreduce works on {counted(len(ranks), 'GPU')}")


def _ipc(cluster: Cluster, devices: Devices) -> Finding:
    """The first rank of each GPU writes, and the others read, as they would under hogwild."""
    if len(devices.gpu_of) == devices.gpus:
        return Finding("CUDA IPC", "not tried, as no ranks share a GPU")
    own, backend = devices.gpu_of.get(cluster.rank), devices.backend(cluster.rank)
    sharers, problem = [rank for rank, name in devices.gpu_of.items() if name == own], None
    if group := cluster.everyone.subgroup(sharers, cluster.everyone.waiter):
        memory, pattern = GpuWindows(group), np.arange(_MESSAGE_VALUES)
        try:
            shared = memory.zeros(pattern.shape, pattern.dtype)
            if group.rank == 0:
                shared[:] = backend.to_device(pattern)
            backend.synchronize()
            group.barrier()
            if (backend.to_host(shared) != pattern).any():
                problem = "its workers do not see each other's writes. Try --device cpu"
        except CannotRunError as error:
            problem = str(error)
        memory.free()
    if problem := cluster.everyone.first_true(problem):
        return Finding("CUDA IPC", "does not work", f"hogwild cannot run: {problem}.")
    return Finding("CUDA IPC", "works between the ranks of a GPU")


def _graphs(cluster: Cluster, devices: Devices) -> Finding:
    """Each rank with a GPU captures one, and replays it twice."""
    right = cluster.rank not in devices.gpu_of or replays_right()
    own = [right, devices.backend(cluster.rank).graph_failure()]
    rights, failures = zip(*cluster.everyone.allgather(own), strict=True)
    if not all(rights):
        remedy = "Training would be wrong too. Update the NVIDIA driver, or use --device cpu."
        return Finding("CUDA graphs", "a replay gives wrong values", remedy, fatal=True)
    if failure := next(filter(None, failures), None):
        remedy = f"Capture fails ({failure}), so kernels are launched one by one, which is slower."
        return Finding("CUDA graphs", "do not work", f"{remedy} Update the NVIDIA driver.")
    return Finding("CUDA graphs", "a capture and its replays work")


def _messages(cluster: Cluster, settings: RoleOptions, devices: Devices) -> Finding:
    """Each worker and each server send each other an array, as a push and a pull would go."""
    try:
        roles = with_servers(cluster.nodes, settings.servers, settings.server_nodes)
    except CannotRunError as reason:
        return Finding("messages", "not tried", f"A parameter server cannot run: {reason}.")
    team, backend = cluster.team(roles), devices.backend(cluster.rank)
    wrong, ranks = [], roles.workers + roles.servers
    if team.members:
        transport, transfers = devices.transport(team.members, Meter(), backend, False), Transfers()
        peers = roles.servers if cluster.rank in roles.workers else roles.workers
        pattern = np.arange(_MESSAGE_VALUES)
        outgoing = backend.to_device(pattern + cluster.rank)
        incoming = {peer: backend.xp.zeros(_MESSAGE_VALUES, pattern.dtype) for peer in peers}
        for peer in peers:
            transport.receive(incoming[peer], ranks.index(peer), transfers)
            transport.send(outgoing, ranks.index(peer), transfers)
        awaited = "a test message (check the firewall, and MPI's network interface)"
        transport.wait(transfers, awaited)
        for peer in peers:
            if (backend.to_host(incoming[peer]) != pattern + peer).any():
                wrong.append(f"{peer} to {cluster.rank}")
    if damaged := [pair for pairs in cluster.everyone.allgather(wrong) for pair in pairs]:
        remedy = "Try --cuda-aware off, or another MPI library."
        return Finding("messages", f"damaged from rank {', '.join(damaged)}", remedy, fatal=True)
    workers, servers = counted(len(roles.workers), "worker"), counted(len(roles.servers), "server")
    fact = f"whole between {workers} and {servers}"
    return Finding("messages", fact)
