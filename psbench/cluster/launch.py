"""What the launcher told this process, and starting MPI. Importing psbench does not load MPI."""

import os
import sys
import time
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

from psbench.errors import InputError
from psbench.importing import Lazy

if TYPE_CHECKING:
    from mpi4py import MPI as MPI
else:
    MPI = Lazy("mpi4py.MPI")  # only `start_mpi` loads it

# mpirun comes before srun: inside a Slurm job it inherits Slurm's variables.
_LAUNCHERS = (
    ("Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("an MPICH-style launcher (mpirun or srun --mpi=pmi2)", "PMI_RANK", "PMI_SIZE"),
    ("Slurm's srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


@dataclass(frozen=True)
class Launch:
    launcher: str
    rank: int
    ranks: int


def launch() -> Launch:
    for launcher, rank, ranks in _LAUNCHERS:
        if rank in os.environ and ranks in os.environ:
            return Launch(launcher, int(os.environ[rank]), int(os.environ[ranks]))
    return Launch("no launcher", 0, 1)


def library_name() -> str:
    return " ".join(
        MPI.Get_library_version().splitlines()[0].split(",")[0].replace("Version:", "").split()
    )


def start_mpi() -> "MPI.Intracomm":
    """All ranks, once it is certain that they know of each other."""
    # Open MPI's UCX component prints an error for each shared window, which it cannot make anyway.
    os.environ.setdefault("OMPI_MCA_osc", "^ucx")
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        with warnings.catch_warnings():
            # Every rank would warn of a foreign launcher; below, one explains it.
            warnings.filterwarnings("ignore", "suspicious MPI execution environment")
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"no MPI library could be loaded ({str(error).splitlines()[0]}). Load your cluster's "
            f"MPI, or install one: {sys.executable} -m pip install mpich"
        ) from error
    launched = launch()
    if not MPI.Is_initialized() and not _would_abort(MPI.Get_library_version()):
        MPI.Init_thread()
    if not MPI.Is_initialized() or launched.ranks > MPI.COMM_WORLD.size == 1:
        raise InputError(
            f"{launched.launcher} started {launched.ranks} processes, but they cannot find each "
            f"other: the loaded library, {library_name()}, does not work with that launcher. Use "
            "the library's own mpirun (a pip-installed MPI has it beside python), or make mpi4py "
            "load the launcher's library: pip uninstall the other, or set MPI4PY_LIBMPI to its "
            "libmpi. Under srun, try --mpi=pmix or --mpi=pmi2."
        )
    return MPI.COMM_WORLD


def _would_abort(library: str) -> bool:
    """MPICH aborts in every rank, with no remedy, under a PMIx launcher unless built for one."""
    only_pmix = "PMIX_RANK" in os.environ and "PMI_RANK" not in os.environ
    return only_pmix and library.startswith("MPICH Version") and "pmix" not in library.lower()


def wait_for_first_rank() -> None:
    """Before exiting with an error: launchers kill all ranks when one does, message or not."""
    if launch().ranks > 1:
        try:
            start_mpi().Barrier()
        except InputError:  # the ranks cannot meet, so they can only give the first some time
            time.sleep(2 if launch().rank else 0)


def allows_threads() -> bool:
    return MPI.Query_thread() == MPI.THREAD_MULTIPLE
