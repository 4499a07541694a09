"""The default run's time and memory, on 8 ranks held to two cores. Linux only.

.venv/bin/python scripts/scaling.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MPIRUN = ["timeout", "600", str(Path(sys.executable).with_name("mpirun")), "-n", "8"]
PINNED = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))]


def memory_bytes(process: int, kind: str) -> int:
    """Of a process and its descendants. `Pss` counts a shared page once, `Rss` for each user."""
    try:
        own = int(
            Path(f"/proc/{process}/smaps_rollup").read_text().split(f"\n{kind}:")[1].split()[0]
        )
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    except (OSError, IndexError):  # it has just ended
        return 0
    return 1024 * own + sum(memory_bytes(int(child), kind) for child in children)


def default_run(title: str, out: Path, cache: Path) -> None:
    started, peaks = time.monotonic(), {"Pss": 0, "Rss": 0}
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    command = [*PINNED, *MPIRUN, sys.executable, "-m", "psbench", "--device", "cpu", "--out", out]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet) as run:
        while run.poll() is None:
            peaks = {kind: max(peak, memory_bytes(run.pid, kind)) for kind, peak in peaks.items()}
            time.sleep(0.5)
    print(
        f"default run, {title}: exit {run.returncode}, {time.monotonic() - started:.0f} s, "
        f"{peaks['Pss'] / 1e9:.1f} GB ({peaks['Rss'] / 1e9:.1f} GB as a sum of RSS)"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "record.json")
        default_run("first time", out, Path(folder))
        default_run("compiled", out, Path(folder))


if __name__ == "__main__":
    main()
