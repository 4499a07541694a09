"""A failure on any rank is one message, and then every rank ends."""

from __future__ import annotations

import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import ENOMEM
from functools import cache
from pathlib import Path
from typing import Any

from psbench import events, machine
from psbench.cluster.launch import MPI, killed_after, launch, start_mpi
from psbench.cluster.preemption import WARNINGS, handling
from psbench.errors import InputError, InterruptedRunError, Preempted, PsbenchError, gist

_ELECTION_S = 0.5
_SPEAKER_S = 10.0  # how long a silent rank gives the speaker before it speaks after all
_JOINING_S = 5.0  # how long a rank that failed before MPI started waits for the others


def notices_of(comm: MPI.Intracomm) -> MPI.Intracomm:
    """Collective the first time. Where its failing ranks tell each other."""
    if (notices := comm.Get_attr(_key())) is None:
        comm.Set_attr(_key(), notices := comm.Dup())
    assert isinstance(notices, MPI.Intracomm)
    return notices


@cache
def _key() -> int:
    return MPI.Comm.Create_keyval()


@contextmanager
def ending_all_ranks(world: MPI.Intracomm) -> Iterator[None]:
    """Bad input passes through, since `Group.together` has raised it on every rank."""
    notices, exit_code = notices_of(world), InterruptedRunError.exit_code

    def interrupt(number: int, frame: object) -> None:
        nonlocal exit_code
        exit_code = Preempted.exit_code if number == signal.SIGUSR1 else exit_code
        raise KeyboardInterrupt

    with handling(interrupt, *WARNINGS):
        try:
            yield
        except (InputError, Preempted):
            raise
        except KeyboardInterrupt:
            with handling(lambda number, frame: None, signal.SIGINT, *WARNINGS):
                # Launchers signal every rank, and kill soon after: too soon for an election.
                time.sleep(_SPEAKER_S / 5 if world.rank else 0)
                _end(world, str(InterruptedRunError()), exit_code)
        except (Exception, SystemExit) as error:
            fail(notices, error, explained(error), 1)


def end_all_ranks_when_uncaught(comm: MPI.Intracomm) -> None:
    """For a user's program, whose other ranks would wait for ever for one that has failed."""
    notices = notices_of(comm)

    def hook(kind: object, error: BaseException, frames: object) -> None:
        if isinstance(error, PsbenchError):
            fail(notices, error, str(error), error.exit_code)
        fail(notices, error, "\n" + "".join(traceback.format_exception(error)), 1)

    if comm.size > 1:
        sys.excepthook = hook


def end_all_ranks_until_wrapped() -> None:
    """The same, before MPI has started. Not every launcher notices a rank that ends so early."""
    usual = sys.excepthook

    def hook(kind: Any, error: BaseException, frames: Any) -> None:
        usual(kind, error, frames)
        events.tell_of(error)
        _, rank, ranks = launch()
        if ranks > 1:
            message = f"rank {rank} failed before the training began."
            with suppress(InputError), killed_after(_JOINING_S, message):
                _end(start_mpi(), message, getattr(error, "exit_code", 1))

    if launch().ranks > 1 or events.attempt():
        sys.excepthook = hook


def fail(notices: MPI.Intracomm, error: BaseException, cause: str, exit_code: int) -> None:
    if not _is_speaker(notices):
        time.sleep(_SPEAKER_S)
    events.tell_of(error)
    _end(notices, f"rank {notices.rank} failed: {cause}", exit_code)


def _end(comm: MPI.Intracomm, message: str, exit_code: int) -> None:
    print(f"\npsbench: {message}", file=sys.stderr, flush=True)
    if comm.size == 1:
        raise SystemExit(exit_code)
    time.sleep(0.2)  # the launcher forwards the message before it kills
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # MPI would add its own
    MPI.COMM_WORLD.Abort(exit_code)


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


def explained(error: BaseException) -> str:
    if isinstance(error, PsbenchError):
        return str(error)
    if os.environ.get("PSBENCH_TRACEBACK"):
        return "".join(traceback.format_exception(error))
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == ENOMEM):
        remedy = f"Use a smaller model or batch{machine.or_address_limit()}"
        return f"it ran out of memory ({gist(error)}). {remedy}."
    last = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{Path(last.filename).name}, line {last.lineno}"
    if isinstance(error, SystemExit):
        return f"{where} called sys.exit({error.code!r}). Remove that call, or its cause."
    return (
        f"{type(error).__name__}: {error} ({where}). "
        "Set PSBENCH_TRACEBACK=1 to see the calls that led there."
    )
