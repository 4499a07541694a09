"""Speed ratios across rank counts, and the default run's time and memory. Linux only.

    .venv/bin/python scripts/scaling.py

The launches are interleaved, and held to two cores.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROUNDS = 4
MPIRUN = ["timeout", "600", str(Path(sys.executable).with_name("mpirun"))]
CORES = sorted(os.sched_getaffinity(0))[:2]


def command(cores: int, ranks: int, out: Path, *flags: str) -> list[str]:
    pinned = ["taskset", "-c", ",".join(map(str, CORES[:cores]))]
    psbench = [sys.executable, "-m", "psbench", "--device", "cpu", "--out", str(out)]
    return [*pinned, *MPIRUN, "-n", str(ranks), *psbench, *flags]


def speeds(cores: int, ranks: int, strategies: str, out: Path) -> dict[str, float]:
    flags = ("--strategies", strategies, "--repeats", "3")
    subprocess.run(command(cores, ranks, out, *flags), check=True, capture_output=True)
    return {r["strategy"]: r["samples_per_s"] for r in json.loads(out.read_text())["results"]}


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
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command(2, 8, out), env=environment, stdout=quiet, stderr=quiet) as run:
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
        ratios: dict[str, list[float]] = {}
        for _ in range(ROUNDS):
            single = speeds(1, 1, "single", out)["single"]
            hogwild = speeds(2, 2, "hogwild", out)["hogwild"]
            ratios.setdefault("hogwild, 2 ranks / single, one core", []).append(hogwild / single)
            served = speeds(2, 8, "ps-async,downpour,ps-sync", out)
            for name in ("ps-async", "ps-sync"):
                ratios.setdefault(f"{name}, 8 ranks / hogwild, 2 ranks", []).append(
                    served[name] / hogwild
                )
            ratios.setdefault("downpour / ps-async, 8 ranks", []).append(
                served["downpour"] / served["ps-async"]
            )
        for title, values in ratios.items():
            print(f"{title}: {median(values):.2f} ({min(values):.2f} to {max(values):.2f})")
        default_run("first time", out, Path(folder))
        default_run("compiled", out, Path(folder))


if __name__ == "__main__":
    main()
