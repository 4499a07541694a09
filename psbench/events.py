"""What a job tells `psbench supervise`: lines on standard error, which every launcher forwards."""

import os
import re
from contextlib import suppress

from psbench.errors import DivergedError, InputError, StalledError

ALIVE = "alive"
SAVED = "saved"  # a checkpoint or a sweep's point, so the job has got further
PREEMPTED = "preempted"
FINAL = "final"  # a failure that would only repeat
FAILED = "failed"  # one that may
STALLED = "stalled"

# Open MPI passes only variables with its prefix to other hosts.
ATTEMPT_VARIABLES = ("PSBENCH_ATTEMPT", "OMPI_PSBENCH_ATTEMPT")
START = b"\x1e"
LINE = re.compile(START + rb"psbench event (\w+) ([^\n]*)\n")


def attempt() -> int:
    """From 1, or 0 without a supervisor."""
    return max(int(os.environ.get(name) or 0) for name in ATTEMPT_VARIABLES)


def tell(event: str, detail: str = "") -> None:
    if attempt():
        with suppress(OSError):
            os.write(2, START + f"psbench event {event} {ascii(detail)[:300]}\n".encode())


def tell_of(error: BaseException) -> None:
    if isinstance(error, InputError | DivergedError):
        tell(FINAL)
    elif isinstance(error, StalledError):
        tell(STALLED)
    else:
        tell(FAILED, f"{type(error).__name__}: {error}")
