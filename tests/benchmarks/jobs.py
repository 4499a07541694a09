"""A long training as a user starts it, and its ranks' processes."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

PSBENCH = sys.executable, "-m", "psbench"


def started(ranks, *flags, log, restarts=None):
    """With `restarts`, under supervise."""
    around = (*PSBENCH, "supervise", "--restarts", restarts, "--") if restarts else ()
    command = *around, "mpirun", "-n", ranks, *PSBENCH, "train", *flags
    with log.open("w") as file:
        return subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env=os.environ | {"MPIEXEC_TIMEOUT": "1800"},
        )


def ranks_of(process):
    """Process ids, by rank."""
    found, parents = {}, [str(process.pid)]
    while parents:
        children = subprocess.run(["pgrep", "-P", parents.pop()], capture_output=True, text=True)
        for child in children.stdout.split():
            with contextlib.suppress(OSError):
                variables = Path("/proc", child, "environ").read_bytes()
                if rank := re.search(rb"\0PMI_RANK=(\d+)", b"\0" + variables):
                    found[int(rank[1])] = int(child)
                else:
                    parents.append(child)
    return found


def has_ended(process, within_s):
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(max(within_s, 0))
    return process.returncode is not None
