"""Which ranks get a GPU, and how device arrays travel between them."""

import ctypes
import importlib
import os
import sys
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType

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


@dataclass(frozen=True, kw_only=True)
class Devices:
    """The default has no GPU."""

    kind: str = "cpu"  # or cuda, or cuda-sim
    model: str | None = None
    gpu_of: dict[int, str] = field(default_factory=dict)  # by rank; the same GPU has the same name
    direct: bool = False  # whether MPI is handed device memory
    mpi_says_aware: bool = False
    nccl: bool = False

    @property
    def gpus(self) -> int:
        return len(set(self.gpu_of.values()))

    def backend(self, rank: int) -> Backend:
        if rank not in self.gpu_of:
            return cpu_backend()
        from psbench.tables.gpu import GpuBackend

        return GpuBackend()

    def room_for_data_bytes(self, rank: int) -> int:
        """This rank's part of a quarter of its GPU's free memory; the rest is for tables."""
        if rank not in self.gpu_of:
            return -1
        from psbench_kernels.cuda import device

        return device.free_bytes() // 4 // list(self.gpu_of.values()).count(self.gpu_of[rank])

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
    if settings.device == "cpu" or cluster.simulated:
        return Devices()
    device, lack = load_device()
    if device and device.SIMULATED and settings.device == "auto":
        device = None
    own = None
    if device:
        place = cluster.host.index(cluster.rank)
        number = gpu_for(place, device.device_count(), settings.share_gpus == "on")
        number = number if chosen is None else chosen
        if number is not None:
            device.use_device(number)
            own = f"{cluster.places[cluster.rank].host}/{device.bus_id()}"
    names, lacks = zip(*cluster.everyone.allgather([own, lack]), strict=True)
    if names[0] is None:
        if "cuda" in (settings.device, settings.server_device) or settings.collectives == "nccl":
            raise InputError(
                f"there is no usable GPU: {lacks[0] or 'add --device cuda for the simulator'}."
            )
        return Devices()

    gpu_of = {rank: name for rank, name in enumerate(names) if name}
    own_gpus = len(set(gpu_of.values())) == len(gpu_of)
    wants_nccl = own_gpus and settings.collectives != "mpi"
    own_facts = [None, None, True, True]
    if device and own:
        nccl = wants_nccl and importlib.import_module("psbench.cluster.nccl").library() is not None
        own_facts = [device.SIMULATED, device.device_name(), mpi_is_cuda_aware(), nccl]
    simulated, models, aware, has_nccl = zip(*cluster.everyone.allgather(own_facts), strict=True)
    if settings.collectives == "nccl" and not all(has_nccl):
        cause = "NCCL is not installed beside CuPy" if own_gpus else "ranks share a GPU"
        raise InputError(f"--collectives nccl cannot run: {cause}. Use --collectives mpi.")
    if settings.cuda_aware == "on" and not all(aware) and cluster.rank == 0:
        print(
            "Warning: --cuda-aware on, but the MPI library does not say that it can take GPU "
            "memory. If the run crashes, use --cuda-aware off.",
            file=sys.stderr,
            flush=True,
        )
    return Devices(
        kind="cuda-sim" if simulated[0] else "cuda",
        model=models[0],
        gpu_of=gpu_of,
        direct=all(aware) if settings.cuda_aware == "auto" else settings.cuda_aware == "on",
        mpi_says_aware=all(aware),
        nccl=all(has_nccl),
    )


def gpu_for(place: int, gpus: int, share: bool) -> int | None:
    """The GPU of a machine's `place`-th rank. Ranks share only if asked to, or if there is one."""
    return place % gpus if place < gpus or gpus == 1 or share else None


def load_device() -> tuple[ModuleType | None, str | None]:
    """The module that drives GPUs, or else what is missing and its remedy."""
    import numba  # Commands that train nothing do not pay for it.

    try:
        if not numba.config.ENABLE_CUDASIM:
            importlib.import_module("cupy")  # first, as the kernels take a second to import
        device = importlib.import_module("psbench_kernels.cuda.device")
    except ImportError as error:
        return None, (
            f"{error.name or 'a CUDA library'} cannot be imported. Install psbench's extra cuda12 "
            "or cuda13, whichever your driver supports"
        )
    if device.device_count() == 0:
        return None, "CUDA sees no device. Check nvidia-smi, the driver and CUDA_VISIBLE_DEVICES"
    return device, None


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
