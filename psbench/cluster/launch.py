"""What the launcher told this process, and starting MPI. Importing this does not load MPI."""

import os
import sys
import time
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

from psbench.errors import InputError

if TYPE_CHECKING:
    from mpi4py import MPI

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
    from mpi4py import MPI

    return " ".join(MPI.Get_library_version().splitlines()[0].split(",")[0].split())


def start_mpi() -> "MPI.Intracomm":
    """All ranks, once it is certain that they know of each other."""
    try:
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
    if launched.ranks > 1 and MPI.COMM_WORLD.size == 1:
        raise InputError(
            f"{launched.launcher} started {launched.ranks} processes, but each is alone: the "
            f"loaded library, {library_name()}, does not work with that launcher. Use the "
            "library's own mpirun (a pip-installed MPI has it beside python), or make mpi4py "
            "load the launcher's library: pip uninstall mpich, or set MPI4PY_LIBMPI to its "
            "libmpi. Under srun, try --mpi=pmix or --mpi=pmi2."
        )
    return MPI.COMM_WORLD


def wait_for_first_rank() -> None:
    """Before exiting with an error: launchers kill all ranks when one does, message or not."""
    if launch().ranks > 1:
        try:
            start_mpi().Barrier()
        except InputError:  # the ranks cannot meet, so they can only give the first some time
            time.sleep(2 if launch().rank else 0)
