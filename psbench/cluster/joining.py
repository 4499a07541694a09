"""The cluster of a communicator that a user's program gives, or of all ranks."""

from functools import cache

from psbench.cluster.launch import start_mpi

start_mpi()  # before mpi4py is imported in the ordinary way, which would not check the launcher

from mpi4py import MPI  # noqa: E402

from psbench.cluster.failing import end_all_ranks_when_uncaught  # noqa: E402
from psbench.cluster.topology import Cluster  # noqa: E402
from psbench.errors import InputError  # noqa: E402


def cluster_of(comm: object, timeout_s: float) -> Cluster:
    """Collective. The communicator keeps it, so that many trainings use up no more of MPI's."""
    comm = MPI.COMM_WORLD if comm is None else comm
    if not isinstance(comm, MPI.Intracomm):
        raise InputError(f"comm must be an mpi4py communicator, not a {type(comm).__name__}.")
    clusters = comm.Get_attr(_key())
    if not isinstance(clusters, dict):
        comm.Set_attr(_key(), clusters := {})
        end_all_ranks_when_uncaught(comm)
    if timeout_s not in clusters:
        clusters[timeout_s] = Cluster(comm, timeout_s)
    return clusters[timeout_s]


def allows_threads() -> bool:
    return MPI.Query_thread() == MPI.THREAD_MULTIPLE


@cache
def _key() -> int:
    return MPI.Comm.Create_keyval()
