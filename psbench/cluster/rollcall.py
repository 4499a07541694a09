"""Finding out which rank has stopped answering."""

import time

from mpi4py import MPI

_CALL, _HERE = 1, 2
_LISTEN_EVERY_S = 0.1
_PATIENCE_S = 3.0


class RollCall:
    """Ranks answer whenever they wait, and at each pull, so only one that is stuck stays silent."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm.Dup()
        self._next_listen = 0.0

    def answer(self) -> None:
        if (now := time.perf_counter()) >= self._next_listen:
            self._next_listen = now + _LISTEN_EVERY_S
            for caller in self._senders(_CALL):
                self._comm.Isend(b"", caller, _HERE).Free()

    def silent_ranks(self) -> list[int]:
        silent = set(range(self._comm.size)) - {self._comm.rank}
        for rank in silent:
            self._comm.Isend(b"", rank, _CALL).Free()
        deadline = time.perf_counter() + _PATIENCE_S
        while silent and time.perf_counter() < deadline:
            self.answer()
            silent -= set(self._senders(_HERE))
            time.sleep(0.005)
        return sorted(silent)

    def _senders(self, tag: int) -> list[int]:
        senders, status = [], MPI.Status()
        while message := self._comm.Improbe(tag=tag, status=status):  # two threads may listen
            message.Recv(bytearray())
            senders.append(status.source)
        return senders
