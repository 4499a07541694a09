"""One writer for a checkpoint's folder, on file systems with and without locks.

The writer makes the file `.lock`, with its host and a random token, and removes it at its end. A
lock on that file keeps others out at once. But many clusters have no locks, or none that other
nodes see, so the file is a lease too: its owner rewrites a heartbeat in it, and a file whose
heartbeat has stopped may be taken over. An owner that was only suspended then finds another token
there, and changes nothing any more.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from psbench import machine
from psbench.errors import InputError
from psbench.files import locked

_NAME = ".lock"
_HEARTBEAT_S, _LEASE_S = 2.0, 15.0


@contextmanager
def held(folder: Path) -> Iterator[str]:
    """Make the folder, and keep other writers out of it. It gives the token."""
    path, token = folder / _NAME, f"{_host()} {uuid.uuid4().hex}\n"
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _remove_if_abandoned(path)
            # Making a file exclusively is atomic even without locks.
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_SYNC, 0o666)
            stack.callback(_remove_own, path, token)
            stack.callback(os.close, descriptor)
            os.write(descriptor, token.encode())
            locked(descriptor, alone=True)
        except OSError as error:
            if isinstance(error, BlockingIOError | FileExistsError) and folder.is_dir():
                raise InputError(
                    f"another training is writing to {folder}. Wait, or give another --checkpoint."
                ) from None
            raise InputError(
                f"cannot use {folder} as a folder: {error.strerror}. Give another --checkpoint."
            ) from error
        stack.enter_context(_heartbeat(descriptor, len(token.encode())))
        yield token


def require_held(folder: Path, token: str) -> None:
    """Call it before each change to what the folder holds."""
    if not _content(folder / _NAME).startswith(token):
        raise InputError(f"this job has lost its {_NAME} there, as when another has taken over")


def _remove_if_abandoned(path: Path) -> None:
    """Raises BlockingIOError if its owner is alive."""
    mode = "r+b" if os.access(path, os.W_OK) else "rb"  # NFS locks only what is open for writing
    with suppress(FileNotFoundError), path.open(mode) as file:
        has_locks, seen = locked(file.fileno(), alone=True, wait=False), _content(path)
        # Only on the owner's own host does a free lock prove that it has ended.
        if not (has_locks and seen.startswith(f"{_host()} ")):
            deadline = time.monotonic() + _LEASE_S
            while time.monotonic() < deadline and _content(path) == seen:
                time.sleep(_HEARTBEAT_S / 4)
        if _content(path) not in (seen, ""):
            raise BlockingIOError
        path.unlink()


@contextmanager
def _heartbeat(descriptor: int, offset: int) -> Iterator[None]:
    """It counts, so that the hosts' clocks need not agree."""
    stopped = threading.Event()

    def beat() -> None:
        for number in count():
            if stopped.wait(_HEARTBEAT_S):
                return
            with suppress(OSError):  # a full disk is for the next save to report
                os.pwrite(descriptor, f"{number}\n".encode(), offset)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def _remove_own(path: Path, token: str) -> None:
    with suppress(OSError):
        if (content := _content(path)).startswith(token) or not content:
            path.unlink()


def _host() -> str:
    return f"{socket.gethostname()}/{machine.boot_id()}"


def _content(path: Path) -> str:
    """Opening a file afresh makes NFS ask its server."""
    try:
        return path.read_text(errors="replace")
    except FileNotFoundError:
        return ""
