"""Starting MPI, and ending it: a failure on any rank is one message, and then every rank ends.

Importing psbench does not load MPI.
"""

from __future__ import annotations

import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from psbench.errors import InputError, InterruptedRunError, PsbenchError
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
_ELECTION_S = 0.5
_SPEAKER_S = 10.0  # how long a silent rank gives the speaker before it speaks after all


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


@contextmanager
def ending_all_ranks(world: MPI.Intracomm) -> Iterator[None]:
    """Bad input passes through, since `Group.together` has raised it on every rank."""
    notices = world.Dup()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except InputError:
        raise
    except KeyboardInterrupt:
        for interruption in (signal.SIGINT, signal.SIGTERM):
            signal.signal(interruption, signal.SIG_IGN)
        # Launchers signal every rank, and kill soon after: there is no time for an election.
        time.sleep(_SPEAKER_S / 5 if world.rank else 0)
        _end(world, str(InterruptedRunError()), InterruptedRunError.exit_code)
    except Exception as error:
        _fail(world, notices, explained(error), 1)


def end_all_ranks_when_uncaught(world: MPI.Intracomm) -> None:
    """For a user's program, whose other ranks would wait for ever for one that has failed."""
    notices = world.Dup()

    def hook(kind: object, error: BaseException, frames: object) -> None:
        if isinstance(error, PsbenchError):
            _fail(world, notices, str(error), error.exit_code)
        _fail(world, notices, "\n" + "".join(traceback.format_exception(error)), 1)

    if world.size > 1:
        sys.excepthook = hook


def _fail(world: MPI.Intracomm, notices: MPI.Intracomm, cause: str, exit_code: int) -> None:
    if not _is_speaker(notices):
        time.sleep(_SPEAKER_S)
    _end(world, f"rank {world.rank} failed: {cause}", exit_code)


def _end(world: MPI.Intracomm, message: str, exit_code: int) -> None:
    print(f"\npsbench: {message}", file=sys.stderr, flush=True)
    if world.size == 1:
        raise SystemExit(exit_code)
    time.sleep(0.2)  # the launcher forwards the message before it kills
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # MPI would add its own
    world.Abort(exit_code)


def _is_speaker(notices: MPI.Intracomm) -> bool:
    """Of ranks that fail at about the same time, only the first or the lowest speaks."""

    def heard(ranks: range) -> bool:
        return any(notices.Iprobe(rank) or notices.Iprobe(rank) for rank in ranks)

    if heard(range(notices.size)):
        return False
    for rank in set(range(notices.size)) - {notices.rank}:
        notices.Isend(b"", rank).Free()
    deadline = time.monotonic() + (_ELECTION_S if notices.size > 1 else 0)
    while time.monotonic() < deadline:
        if heard(range(notices.rank)):
            return False
        notices.Iprobe()  # moves our own notices along
        time.sleep(0.01)
    return True


def explained(error: Exception) -> str:
    if isinstance(error, PsbenchError):
        return str(error)
    if os.environ.get("PSBENCH_TRACEBACK"):
        return "".join(traceback.format_exception(error))
    where = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{type(error).__name__}: {error} ({Path(where.filename).name}, line {where.lineno}). "
        "Set PSBENCH_TRACEBACK=1 to see the calls that led there."
    )
