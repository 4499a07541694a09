"""Running psbench: its strategies on ranks that stay alive, and `psbench comm`."""

import json
import os
import select
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

from job import Job, Setting
from outcome import Outcome, Stopped

from psbench.data.prepare import prepared
from psbench.data.source import DataOptions

_PATIENCE_S = 300  # for a measurement, compilation included
_LIFETIME_S = 4 * 3600
launches = ExitStack()  # closing it ends all ranks
_links: dict[tuple[int, int], list[socket.socket]] = {}


def train(strategy: str, job: Job, settings: list[Setting]) -> list[Outcome]:
    return [_train(strategy, job, **setting) for setting in settings]


def convert_and_train(job: Job, settings: list[Setting]) -> list[Outcome]:
    """`single`, from LIBSVM text that it has not seen before."""
    (setting,), cache = settings, job.folder / "cache"
    files = {"test_data": str(job.folder / "test.svm"), "cache_dir": str(cache)}
    shutil.rmtree(cache, ignore_errors=True)
    with prepared(DataOptions(data=files["test_data"], **files)):
        started = time.perf_counter()  # its kernels are loaded
    with prepared(DataOptions(data=str(job.folder / "train.svm"), **files)) as folder:
        seconds = time.perf_counter() - started
        trained = _train("single", replace(job, folder=folder), **setting)
    assert trained.samples_per_s
    seconds += job.samples / trained.samples_per_s
    return [replace(trained, samples_per_s=job.samples / seconds)]


def _train(
    strategy: str,
    job: Job,
    ranks: int,
    servers: int | None = None,
    cores: int = 2,
    model: str = "deepfm",
) -> Outcome:
    entrant = str(job.folder), model, strategy, servers
    request = json.dumps([*entrant, job.samples, job.seed]).encode() + b"\n"
    try:
        if (ranks, cores) not in _links:
            _links[ranks, cores] = _launch(job.folder, ranks, cores)
        for link in _links[ranks, cores]:
            link.sendall(request)
        replies = [link.makefile().readline() for link in _links[ranks, cores]]
        return Outcome(**json.loads(replies[0]))
    except (OSError, ValueError) as error:
        _links.pop((ranks, cores), None)
        raise Stopped(f"{strategy} on {ranks} ranks gave no answer") from error


def _launch(folder: Path, ranks: int, cores: int) -> list[socket.socket]:
    address = folder / "ranks.socket"
    address.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen(ranks)
        program = [Path(__file__).with_name("rank.py"), address]
        command = [*_mpirun(ranks, cores, _LIFETIME_S), *program]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
        launches.callback(_end, process)
        links: list[socket.socket] = []
        while len(links) < ranks:
            if process.poll() is not None:
                raise Stopped(f"psbench did not start on {ranks} ranks")
            if select.select([listener], [], [], 1)[0]:
                links.append(launches.enter_context(listener.accept()[0]))
                links[-1].settimeout(_PATIENCE_S)
    return links


def _end(process: subprocess.Popen[bytes]) -> None:
    """Idle ranks end by themselves once their sockets close."""
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.terminate()


def _mpirun(ranks: int, cores: int, limit_s: int) -> list[str]:
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    launcher = ["timeout", str(limit_s), "taskset", "-c", allowed, "mpirun", "-n", str(ranks)]
    return [*launcher, sys.executable]


def push_and_pull(way: str, job: Job, settings: list[Setting]) -> list[Outcome]:
    """`psbench comm` interleaves the ways `psbench` and `mpi` itself, so they share its launch."""
    (setting,) = settings
    out = job.folder / f"comm-{job.seed}.json"
    if not out.exists():
        flags = ["--device", "cpu", "--operations", "push+pull", "--sizes", "16MB", "--out", out]
        command = [*_mpirun(setting["ranks"], 2, _PATIENCE_S), "-m", "psbench", "comm", *flags]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode:
            out.unlink(missing_ok=True)
            raise Stopped(run.stderr.strip().rpartition("\n")[2] or "psbench comm failed")
    (result,) = json.loads(out.read_text())["results"]
    moved_bytes = 2 * result["size_bytes"] * result["workers"]
    return [Outcome(bytes_per_s=moved_bytes / median(result["trials_s"][way]))]
