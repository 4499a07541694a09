"""What this machine offers a process. Every Linux-only call is here."""

import contextlib
import ctypes
import math
import mmap
import os
import platform
import re
import resource
import shutil
import sys
from pathlib import Path

_LINUX = sys.platform == "linux"
_LIBC = ctypes.CDLL(None)
_MADV_POPULATE_READ = 22  # from Linux 5.14


def allowed_cores(process: int = 0) -> list[int]:
    """The cores that the launcher's binding leaves a process; by default, this one."""
    return sorted(os.sched_getaffinity(process)) if _LINUX else list(range(os.cpu_count() or 1))


def core_quota() -> int | None:
    """How many cores' worth of time a container or job may use, if that is limited."""
    limits = [text.split() for text in _cgroup_values("cpu.max")]
    quotas, periods = _cgroup_values("cpu.cfs_quota_us"), _cgroup_values("cpu.cfs_period_us")
    limits += [list(pair) for pair in zip(quotas, periods, strict=True)]
    cores = [int(quota) / int(period) for quota, period in limits if quota.isdigit()]
    return math.ceil(min(cores)) if cores else None


def processor_name() -> str:
    facts = Path("/proc/cpuinfo").read_text() if _LINUX else ""
    named = re.search(r"^model name\s*: (.+)$", facts, re.MULTILINE)
    return named[1] if named else platform.machine()


def memory_bytes() -> int:
    """Physical memory, or the container's or job's limit where that is lower."""
    limits = _cgroup_values("memory.max") + _cgroup_values("memory.limit_in_bytes")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def free_shared_bytes() -> int:
    """Room left where MPI keeps shared windows."""
    return shutil.disk_usage("/dev/shm").free if _LINUX else memory_bytes()


def reserve(size_bytes: int) -> mmap.mmap:
    """Zeroed address space that takes memory only once touched.

    It is smaller than asked where address space is rationed (`ulimit -v`, no overcommit).
    """
    try:
        region = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    except OSError:
        if size_bytes < 2**20:
            raise
        return reserve(size_bytes // 4)
    if _LINUX:
        with contextlib.suppress(OSError):  # a kernel without huge pages
            region.madvise(mmap.MADV_HUGEPAGE)
    return region


def populate(address: int, size_bytes: int) -> None:
    """Map shared pages in one call, which is far cheaper than a fault for each. Only a hint."""
    if _LINUX:
        start = address - address % mmap.PAGESIZE
        length = ctypes.c_size_t(address + size_bytes - start)
        _LIBC.madvise(ctypes.c_void_p(start), length, _MADV_POPULATE_READ)


def reset_peak_memory() -> None:
    with contextlib.suppress(OSError):  # elsewhere the peak is the process's, not a measurement's
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory_bytes() -> int:
    if not _LINUX:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _cgroup_values(name: str) -> list[str]:
    """A setting of this process's control groups and their ancestors, version 1 or 2."""
    if not _LINUX:
        return []
    files = set()
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        inner = Path(group.lstrip("/"))
        files |= {Path("/sys/fs/cgroup", controllers, up, name) for up in (inner, *inner.parents)}
    return [file.read_text().strip() for file in sorted(files) if file.is_file()]
