"""Which ranks get a GPU, and how device arrays travel between them."""

import ctypes
import os
import sys
from dataclasses import dataclass, field
from functools import cache, cached_property

from psbench.cluster.gpu import GpuError, ask_driver, gpu_device, is_simulated, take_gpu
from psbench.cluster.group import Group
from psbench.cluster.launch import MPI
from psbench.cluster.meter import Meter
from psbench.cluster.topology import Cluster
from psbench.cluster.transport import GpuStaging, Transport
from psbench.config import Options, option
from psbench.errors import InputError
from psbench.tables.backend import Backend, cpu_backend


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    title = "GPUs"
    device: str = option("auto", "Where workers compute.", choices=("auto", "cpu", "cuda"))
    server_device: str = option(
        "auto", "auto: a server's GPU, if it has one.", choices=("auto", "cpu", "cuda")
    )
    share_gpus: str = option(
        "off", "on: ranks take turns on GPUs where there are too few.", choices=("on", "off")
    )
    cuda_aware: str = option(
        "auto", "Hand GPU memory straight to MPI.", choices=("auto", "on", "off")
    )
    collectives: str = option("auto", "Between GPUs.", choices=("auto", "nccl", "mpi"))

    @property
    def needs_gpus(self) -> bool:
        return "cuda" in (self.device, self.server_device) or self.collectives == "nccl"


@dataclass(frozen=True, kw_only=True)
class Devices:
    """The default has no GPU."""

    kind: str = "cpu"  # or cuda, cuda-sim (Numba's simulator) or simulated-gpu (ours)
    model: str | None = None
    gpu_of: dict[int, str] = field(default_factory=dict)  # by rank; the same GPU has the same name
    number: int | None = None  # of this rank's GPU, among those that it sees
    direct: bool = False  # whether MPI is handed device memory
    mpi_says_aware: bool = False
    nccl: bool = False
    # Each is a cause and its remedy, without the last full stop.
    unused_because: str | None = None  # if a host has a GPU that the job does without
    no_nccl_because: str | None = None  # if each rank has a GPU of its own

    @property
    def warnings(self) -> list[str]:
        causes = {
            "A GPU is not used": self.unused_because,
            "Collectives go by MPI": self.no_nccl_because,
        }
        return [f"{what}: {cause}." for what, cause in causes.items() if cause]

    def announce(self, cluster: Cluster) -> None:
        """Now, since a long job should not have to end before the user learns of them."""
        for warning in self.warnings:
            _warn(cluster.rank, warning)

    def enter(self) -> None:
        """A new thread starts on GPU 0, whichever its rank has."""
        if self.number is not None:
            gpu_device().use_device(self.number)

    @property
    def real_number(self) -> int | None:
        """For PyTorch and JAX. In the simulator, their arrays on the host stand for a GPU's."""
        return self.number if self.kind == "cuda" else None

    @property
    def gpus(self) -> int:
        return len(set(self.gpu_of.values()))

    @cached_property
    def host(self) -> Backend:
        return cpu_backend()

    def backend(self, rank: int) -> Backend:
        if rank not in self.gpu_of:
            return self.host
        from psbench.tables.gpu import GpuBackend

        return GpuBackend()

    def room_for_data_bytes(self, rank: int) -> int:
        """This rank's part of a quarter of its GPU's free memory; the rest is for tables."""
        if rank not in self.gpu_of:
            return -1
        return gpu_device().free_bytes() // 4 // list(self.gpu_of.values()).count(self.gpu_of[rank])

    def transport(
        self, group: Group, meter: Meter, backend: Backend, collective: bool
    ) -> Transport:
        """If `collective`, all of the group calls this, and all or none of it is on GPUs."""
        if backend.on_host:
            return Transport(group, meter)
        if collective and self.nccl and group.size > 1:
            from psbench.cluster.nccl import NcclTransport

            return NcclTransport(group, meter, self._staging, self.direct)
        return Transport(group, meter, self._staging, self.direct)

    @cached_property
    def _staging(self) -> GpuStaging:
        return GpuStaging()


def choose_devices(cluster: Cluster, settings: DeviceOptions, chosen: int | None = None) -> Devices:
    """Collective. Gives each rank its GPU, unless it has `chosen` one, if there are any."""
    if settings.device == "cpu":
        return Devices()
    driver, number, lack, own = ask_driver(), None, None, None
    try:
        if settings.device == "auto" and is_simulated():
            raise GpuError("NUMBA_ENABLE_CUDASIM is set. Unset it, or simulate with --device cuda")
        place = cluster.host.index(cluster.rank)
        number = take_gpu(driver, place, settings.share_gpus == "on", chosen)
    except GpuError as error:
        lack = str(error)
    if number is not None:
        name = f"{cluster.places[cluster.rank].host}/{gpu_device().bus_id()}"
        own = [name, gpu_device().device_name(), is_simulated(), mpi_is_cuda_aware()]
    facts, lacks, has_gpu = zip(
        *cluster.everyone.allgather([own, lack, driver.has_gpu]), strict=True
    )
    unused = next((rank for rank, lack in enumerate(lacks) if lack and has_gpu[rank]), None)
    cause = None if unused is None else lacks[unused]
    if cause and len(cluster.hosts) > 1:
        cause = f"on {cluster.places[unused or 0].host}, {cause}"
    if not any(facts):
        if settings.needs_gpus:
            raise InputError(f"there is no usable GPU: {cause or lacks[0]}.")
        return Devices(unused_because=cause)

    gpu_of = {rank: own[0] for rank, own in enumerate(facts) if own}
    _, models, simulated, aware = zip(*filter(None, facts), strict=True)
    own_gpus = len(set(gpu_of.values())) == len(gpu_of)
    if settings.collectives == "nccl" and not own_gpus:
        raise InputError("--collectives nccl cannot run: ranks share a GPU. Use --collectives mpi.")
    wants_nccl = own_gpus and len(gpu_of) > 1 and settings.collectives != "mpi"
    no_nccl = nccl_obstacle(cluster, list(gpu_of), number) if wants_nccl else None
    if settings.collectives == "nccl" and no_nccl:
        raise InputError(f"--collectives nccl cannot run: {no_nccl}, or use --collectives mpi.")
    if settings.cuda_aware == "on" and not all(aware):
        _warn(
            cluster.rank,
            "--cuda-aware on, but the MPI library does not say that it can take GPU memory. If the "
            "run crashes, use --cuda-aware off.",
        )
    return Devices(
        kind="cuda-sim" if simulated[0] else "cuda",
        model=models[0],
        gpu_of=gpu_of,
        number=number,
        direct=all(aware) if settings.cuda_aware == "auto" else settings.cuda_aware == "on",
        mpi_says_aware=all(aware),
        nccl=wants_nccl and not no_nccl,
        unused_because=cause,
        no_nccl_because=no_nccl,
    )


def nccl_obstacle(cluster: Cluster, ranks: list[int], number: int | None) -> str | None:
    """Collective. Why NCCL cannot make a sum among these ranks, which have a GPU each."""
    own = None
    if group := cluster.without([rank for rank in range(cluster.size) if rank not in ranks]):
        from psbench.cluster import nccl

        own = nccl.obstacle(group, number or 0)
    return cluster.everyone.allgather(own)[ranks[0]]


@cache  # a run chooses its devices several times
def _warn(rank: int, warning: str) -> None:
    if rank == 0:
        print(f"Warning: {warning}", file=sys.stderr, flush=True)


def mpi_is_cuda_aware() -> bool:
    """What the library says of itself. Where it says nothing, the answer is no."""
    symbols = ctypes.CDLL(MPI.__file__)
    if not (hasattr(symbols, "MPIX_Query_cuda_support") and symbols.MPIX_Query_cuda_support()):
        return False
    # Open MPI 4, MVAPICH and Cray answer for their build, and crash unless switched on as well.
    if hasattr(symbols, "opal_cuda_support"):
        return ctypes.c_bool.in_dll(symbols, "opal_cuda_support").value
    library = MPI.Get_library_version().upper()
    if "MVAPICH" in library:
        return "1" in (os.environ.get("MV2_USE_CUDA"), os.environ.get("MVP_USE_CUDA"))
    return "CRAY" not in library or os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1"
