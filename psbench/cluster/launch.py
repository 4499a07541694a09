"""Starting MPI. Importing psbench does not load it."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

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
_THREAD_LEVELS = ("single", "funneled", "serialized", "multiple")
# MPI's start holds the interpreter, so only another process can end one that waits for ever.
_TIMER = """
import os, select, sys
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr, flush=True)
    os.kill(os.getppid(), 9)
"""


class Launch(NamedTuple):
    launcher: str
    rank: int
    ranks: int


def launch() -> Launch:
    for launcher, rank, ranks in _LAUNCHERS:
        if rank in os.environ and ranks in os.environ:
            return Launch(launcher, int(os.environ[rank]), int(os.environ[ranks]))
    return Launch("no launcher", 0, 1)


def library_name() -> str:
    name = MPI.Get_library_version().splitlines()[0].split(",")[0]
    return " ".join(name.replace("Version:", "").split())


def start_mpi() -> MPI.Intracomm:
    """All ranks, once it is certain that they know of each other."""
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
        MPI.Init_thread(getattr(MPI, f"THREAD_{_thread_level().upper()}"))
    if not MPI.Is_initialized() or launched.ranks > MPI.COMM_WORLD.size == 1:
        raise InputError(
            f"{launched.launcher} started {launched.ranks} processes, but they cannot find each "
            f"other: the loaded library, {library_name()}, does not work with that launcher. Use "
            "the library's own mpirun (a pip-installed MPI has it beside python), or make mpi4py "
            "load the launcher's library: pip uninstall the other, or set MPI4PY_LIBMPI to its "
            "libmpi. Under srun, try --mpi=pmix or --mpi=pmi2."
        )
    return MPI.COMM_WORLD


def _thread_level() -> str:
    """Open MPI gives up UCX, and with it the fast network, for threads that its UCX lacks."""
    if (asked := os.environ.get("MPI4PY_RC_THREAD_LEVEL", "").lower()) in _THREAD_LEVELS:
        return asked
    if MPI.Get_library_version().startswith("Open MPI") and shutil.which("ucx_info"):
        build = subprocess.run(["ucx_info", "-b"], capture_output=True, text=True).stdout
        if any(line.split()[1:] == ["ENABLE_MT", "0"] for line in build.splitlines()):
            return "serialized"
    return "multiple"


@contextmanager
def killed_after(seconds: float, message: str) -> Iterator[None]:
    """Under a launcher: end this process, and so the job, if the block takes longer."""
    _, rank, ranks = launch()
    if ranks == 1:
        yield
        return
    seconds = min(seconds, 1e8) + min(rank, 4)  # the first rank to give up silences the others
    command = [sys.executable, "-I", "-S", "-c", _TIMER, str(seconds), f"psbench: {message}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as timer:
        try:
            yield
        finally:
            timer.kill()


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
