"""Containers, limits, file systems, processors and systems that differ from the usual."""

import errno
import json
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import psbench
import psbench_kernels
from helpers import invoke, launch, random_rows, strict_json, write_table
from psbench import machine
from psbench.cluster.ending import explained
from psbench.cluster.hardware import Hardware
from psbench.cluster.simulated import simulate
from psbench.cluster.topology import host_names
from psbench.data import dataset
from psbench.runtime import plan
from psbench_kernels.cpu import jit, threads

SMALL = "--samples", 640, "--repeats", 1, "--threads", 1, "--device", "cpu", "--model", "logistic"
LINUX_ONLY = re.compile(
    r"os\.(posix_f|sched_[gs]et|memfd|pidfd|O_DIRECT|O_TMPFILE|fdatasync|eventfd|pipe2|[gs]etxattr)"
    r"|signal\.(sigtimedwait|sigwaitinfo|SIGRT)|select\.epoll|MADV_HUGE|MAP_POPULATE"
    r"""|["']/(proc|sys|dev/shm)"""
)


@pytest.mark.parametrize(
    ("containers", "makers"), [("aaaa", [0]), ("aabb", [0, 2]), ("abcd", [0, 1, 2, 3])]
)
def test_ranks_with_one_hostname_need_not_see_the_same_files(
    tmp_path, monkeypatch, containers, makers
):
    here, made, identity, opened = threading.local(), [], plan._identity, dataset.Dataset.open

    def sees(folder):
        return folder.name[0] == containers[here.rank]

    @contextmanager
    def provide(progress):
        made.append(here.rank)
        (folder := tmp_path / f"{containers[here.rank]}{here.rank}").mkdir()
        for part in ("train", "test"):
            dataset.write_rows(folder / part, [random_rows(20)])
        dataset.describe(folder)
        yield folder

    def work(cluster):
        here.rank = cluster.rank
        return len(plan.share_dataset(cluster, "rows", provide).train)

    def as_seen(folder):
        return folder if sees(folder) else tmp_path / "nothing"

    monkeypatch.setattr(plan, "_identity", lambda folder: identity(as_seen(folder)))
    monkeypatch.setattr(dataset.Dataset, "open", lambda folder: opened(as_seen(folder)))
    assert simulate(Hardware(nodes=2, ranks_per_node=2), work) == [20] * 4
    assert sorted(made) == makers


def test_machines_with_one_hostname_are_told_apart():
    ranks = [("pod", "x"), ("pod", "y"), ("pod", "x"), ("head", "x")]
    assert host_names(ranks) == ["pod#1", "pod#2", "pod#1", "head"]


def test_linux_only_calls_stay_where_they_are_guarded():
    roots = Path(psbench.__file__).parent, Path(psbench_kernels.__file__).parent / "cpu"
    sources = (source for root in roots for source in root.rglob("*.py"))
    users = {source.name for source in sources if LINUX_ONLY.search(source.read_text())}
    assert users == {"machine.py", "threads.py"}


def test_a_file_is_compared_on_a_system_that_is_not_linux(tmp_path, monkeypatch):
    for name in ("posix_fadvise", "sched_getaffinity", "sched_setaffinity"):
        monkeypatch.delattr(os, name, raising=False)
    for module in (machine, threads):
        monkeypatch.setattr(module, "_LINUX", False)
    monkeypatch.setattr(dataset, "_CHUNK_BYTES", 1024)  # so that this file counts as large
    flags = "--data", write_table(tmp_path / "t.csv", 600), "--strategies", "single,hogwild"
    assert invoke("run", *flags, *SMALL, "--html", "none", "--out", tmp_path / "r.json") == 0
    assert all(result["repeats"] for result in strict_json(tmp_path / "r.json")["results"])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_tables_leave_room_under_a_limit_on_address_space(tmp_path):
    limited = "bash", "-c", 'ulimit -v 5000000 && exec "$@"', "-"
    flags = "--data", write_table(tmp_path / "t.csv", 200), "--strategies", "single,hogwild"
    done = launch(*flags, *SMALL, "--out", tmp_path / "r.json", prefix=limited)
    assert done.returncode == 0, done.stderr
    assert all(result["repeats"] for result in strict_json(tmp_path / "r.json")["results"])


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOMEM, "Cannot allocate memory")])
def test_a_lack_of_memory_names_that_limit_if_there_is_one(monkeypatch, error):
    for free_bytes in (None, 0):
        monkeypatch.setattr(machine, "free_address_bytes", lambda own=free_bytes: own)
        assert ("ulimit -v" in explained(error)) == (free_bytes is not None)


def test_kernels_compile_in_turn_in_a_folder_without_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def compile_(number):
        with jit.alone_in(tmp_path):
            order.append(number)
            time.sleep(0.03)
            order.append(number)

    monkeypatch.setattr("fcntl.flock", refuse)
    order = []
    (tmp_path / "turn").mkdir()  # of a process that was killed long ago
    os.utime(tmp_path / "turn", (0, 0))
    compile_(0)
    with ThreadPoolExecutor(3) as ranks:
        list(ranks.map(compile_, (1, 2, 3)))
    assert order[::2] == order[1::2]
    assert jit.kernel(doubled)(2) == 4


def doubled(number):
    return 2 * number


def test_a_cached_kernel_loads_without_numbas_compiler():
    """That rests on a private name of Numba's, and saves each rank a third of its start."""
    program = """
import sys, numpy as np
from psbench_kernels.cpu import decode_bf16
decode_bf16(np.zeros(2, np.uint8), np.ones(1, np.float32))
print("numba.np.arraymath" in sys.modules)"""
    if launch("", program=("-c", program)).stdout != "False\n":  # that one had to compile
        assert launch("", program=("-c", program)).stdout == "False\n"


def test_a_library_that_loads_late_is_limited_too():
    program = """
from psbench import machine
with machine.limit_pools(1):
    import scipy.linalg, threadpoolctl
with machine.limit_pools(3):
    print([pool["num_threads"] for pool in threadpoolctl.threadpool_info()])"""
    counts = json.loads(launch("", program=("-c", program)).stdout)
    assert len(counts) > 1
    assert set(counts) == {3}


def test_fp16_needs_no_instruction_for_it(tmp_path):
    program = """
import numpy as np
from psbench_kernels.cpu.compression import decode_fp16, encode_fp16
values, payload, out = np.float32([1, -0.5, 1 / 3]), np.zeros(16, np.uint8), np.empty(3, "f4")
encode_fp16(values, None, payload)
decode_fp16(payload, out)
assert out.tolist() == values.astype("f2").tolist(), out
"""
    env = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=env, check=True, timeout=120)


def test_the_last_of_many_helpers_starts_no_later_than_the_last_of_few(monkeypatch):
    def longest_lingering(count):
        lingered, meeting = [], threading.Barrier(count, timeout=60)
        monkeypatch.setattr(threads, "_poll", lambda *arguments: lingered.append(arguments[-1]))
        with threads.limited_to(count):
            for _ in range(2):
                threads.together([meeting.wait] * count)
                time.sleep(0.05)
        return np.max(lingered)

    with ThreadPoolExecutor(1) as own_crew:
        few, many = own_crew.map(longest_lingering, (8, 64))
    assert many == few
