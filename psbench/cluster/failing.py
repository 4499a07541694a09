"""A failure on any rank is one message, and then every rank ends."""

from __future__ import annotations

import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from psbench.cluster.launch import MPI
from psbench.errors import InputError, PsbenchError

_INTERRUPTED = 130
_ELECTION_S = 0.5
_SPEAKER_S = 10.0  # how long a silent rank gives the speaker before it speaks after all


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
        _end(world, "interrupted. Whatever had finished is saved.", _INTERRUPTED)
    except Exception as error:
        _fail(world, notices, _explained(error), 1)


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


def _explained(error: Exception) -> str:
    if isinstance(error, PsbenchError):
        return str(error)
    if os.environ.get("PSBENCH_TRACEBACK"):
        return "".join(traceback.format_exception(error))
    where = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{type(error).__name__}: {error} ({Path(where.filename).name}, line {where.lineno}). "
        "Set PSBENCH_TRACEBACK=1 to see the calls that led there."
    )
