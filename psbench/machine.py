"""What this machine offers a process. Every Linux-only call is here."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import platform
import re
import resource
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from threadpoolctl import ThreadpoolController

from psbench_kernels import Array

_LINUX = sys.platform == "linux"
# A small table gains nothing from huge pages. The first touch of one can take milliseconds on a
# virtual machine, and among many synchronous workers, one of them would hold up every step.
_SMALL_PAGES_BYTES = 2**24
_LIBC = ctypes.CDLL(None)
_MADV_POPULATE_READ, _MADV_COLLAPSE = 22, 25  # from Linux 5.14 and 6.1; older ones refuse them
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MREMAP_TO = 3  # MAYMOVE | FIXED
_HUGE_BYTES = 2**21
_PR_SET_CHILD_SUBREAPER = 36
_SHELLS = ("sh", "ash", "bash", "busybox", "csh", "dash", "ksh", "tcsh", "zsh")
# For control groups of version 2 and 1: the limit's file, the usage's, and the statistics' prefix.
_CGROUP_MEMORY = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def allowed_cores(process: int = 0) -> list[int]:
    """The cores that the launcher's binding leaves a process; by default, this one."""
    return sorted(os.sched_getaffinity(process)) if _LINUX else list(range(os.cpu_count() or 1))


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """Hold this thread, and those that it starts, to the core that it is on."""
    if not _LINUX:
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [_LIBC.sched_getcpu()])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def limit_pools(threads: int) -> contextlib.AbstractContextManager[object]:
    """Give BLAS and OpenMP so many threads, for a `with` block."""
    return _pools(len(sys.modules)).limit(limits=threads)


@functools.lru_cache(1)
def _pools(modules: int) -> ThreadpoolController:
    """Finding them reads the whole map of memory, so that is done again only after an import."""
    return ThreadpoolController()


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


def boot_id() -> str:
    """It tells apart machines whose containers have one hostname. Empty where there is none."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def start_writing(descriptor: int, start_bytes: int, size_bytes: int) -> None:
    """Start the disk on this part of a file now. Being dirty, it stays in memory."""
    if _LINUX:
        os.posix_fadvise(descriptor, start_bytes, size_bytes, os.POSIX_FADV_DONTNEED)


def has_nvidia_device() -> bool:
    """Whether the kernel offers one, whatever libraries there are to use it."""
    return any(Path("/dev").glob("nvidia[0-9]*"))


def memory_bytes() -> int:
    """Physical memory, or the container's or job's limit where that is lower."""
    limits = _cgroup_values("memory.max") + _cgroup_values("memory.limit_in_bytes")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def free_memory_bytes() -> int:
    """What this process can still take, beside all that the machine and its container hold."""
    if not _LINUX:
        return memory_bytes() - peak_memory_bytes()
    free = [1024 * _number_after("MemAvailable:", Path("/proc/meminfo").read_text())]
    for limit_name, usage_name, prefix in _CGROUP_MEMORY:
        for file in _cgroup_files(limit_name):
            if (limit := file.read_text().strip()).isdigit():
                # Cached files count as used, but make way.
                stats = file.with_name("memory.stat").read_text()
                cached = sum(
                    _number_after(f"{prefix}{kind}_file", stats) for kind in ("active", "inactive")
                )
                free.append(int(limit) - int(file.with_name(usage_name).read_text()) + cached)
    if (address_bytes := free_address_bytes()) is not None:
        free.append(address_bytes)
    return max(min(free), 0)


def free_address_bytes() -> int | None:
    """What `ulimit -v` still leaves this process, if it sets a limit."""
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit_bytes == resource.RLIM_INFINITY or not _LINUX:
        return None
    used_bytes = 1024 * _number_after("VmSize:", Path("/proc/self/status").read_text())
    return max(limit_bytes - used_bytes, 0)


def or_address_limit() -> str:
    """The end of a remedy for a lack of memory."""
    return "" if free_address_bytes() is None else ", or raise ulimit -v"


def _number_after(label: str, text: str) -> int:
    found = re.search(rf"^{label}\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0


def free_shared_bytes() -> int:
    """Room left for files of shared memory."""
    return shutil.disk_usage("/dev/shm").free if _LINUX else memory_bytes()


def new_shared_file(size_bytes: int) -> str:
    """Of zeros, which take memory only once touched."""
    descriptor, name = tempfile.mkstemp(prefix="psbench-", dir="/dev/shm" if _LINUX else None)
    os.ftruncate(descriptor, size_bytes)
    os.close(descriptor)
    return name


def adopt_orphans() -> None:
    """Descendants whose parent dies become this process's children, so none is lost from sight."""
    if _LINUX:
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def children(parent: int) -> list[int]:
    """Empty where the system does not tell."""
    found = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(status.read_bytes().rpartition(b")")[2].split()[1]) == parent:
                found.append(int(status.parent.name))
    return found


def handles_signal(process: int, number: int) -> bool:
    """Whether a process catches it or waits for it. A shell does not count: it passes on none."""
    with contextlib.suppress(OSError):
        masks = re.findall(
            rb"Sig(?:Cgt|Blk):\s*(\w+)", Path(f"/proc/{process}/status").read_bytes()
        )
        if any(int(mask, 16) >> (number - 1) & 1 for mask in masks):
            return Path(f"/proc/{process}/exe").readlink().name not in _SHELLS
    return False


def reserve(size_bytes: int) -> mmap.mmap:
    """Zeroed address space that takes memory only once touched.

    It is smaller than asked where the system refuses so much, as without overcommit.
    """
    try:
        region = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    except OSError:
        if size_bytes < 2**20:
            raise
        return reserve(size_bytes // 4)
    if _LINUX and size_bytes > _SMALL_PAGES_BYTES:
        with contextlib.suppress(OSError):  # a kernel without huge pages
            region.madvise(mmap.MADV_HUGEPAGE, _SMALL_PAGES_BYTES)
    return region


def address_range(size_bytes: int) -> Array:
    """Bytes for `map_over`, in whole pages. They may be more than the memory."""
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE * _LINUX
    return np.frombuffer(mmap.mmap(-1, size_bytes + -size_bytes % mmap.PAGESIZE, flags), np.uint8)


def map_over(place: Array, descriptor: int) -> None:
    """Show a file there, for scattered reads. Python's own mmap would keep each file open."""
    where = ctypes.c_void_p(place.ctypes.data), ctypes.c_size_t(place.nbytes)
    flags = mmap.MAP_SHARED | _MAP_FIXED
    call = ctypes.CFUNCTYPE(ctypes.c_void_p, use_errno=True)(("mmap", _LIBC))
    if call(*where, mmap.PROT_READ, flags, descriptor, ctypes.c_int64(0)) != place.ctypes.data:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _LIBC.madvise(*where, mmap.MADV_RANDOM)


def aligned_alias(shared: Array) -> Array:
    """The same shared bytes, mapped again where huge pages can back them, if the system will."""
    if not _LINUX or free_address_bytes() is not None:  # it would take the address space twice
        return shared
    address = shared.ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, *_ = line.split()
        start, stop = (int(bound, 16) for bound in span.split("-"))
        if start <= address < stop:
            break
    region = np.frombuffer(mmap.mmap(-1, stop - start + _HUGE_BYTES, mmap.MAP_PRIVATE), np.uint8)
    # A huge page needs the address to agree with the offset in the file.
    shift = (int(offset, 16) - region.ctypes.data) % _HUGE_BYTES
    arguments = map(
        ctypes.c_size_t, (start, 0, stop - start, _MREMAP_TO, region.ctypes.data + shift)
    )
    if _LIBC.mremap(*arguments) == -1:
        return shared
    return region[shift + address - start :][: len(shared)]


def populate(shared: Array, start_bytes: int, stop_bytes: int) -> None:
    """Back part of a shared array now, with huge pages if possible. Faults would cost far more."""
    first = shared.ctypes.data
    start, stop = first + start_bytes, first + min(stop_bytes, shared.nbytes - _HUGE_BYTES)
    for page in range(start + -start % _HUGE_BYTES, stop, _HUGE_BYTES) if _LINUX else ():
        _advise(page, mmap.PAGESIZE, _MADV_POPULATE_READ)  # a collapse needs something to start on
        if _advise(page, _HUGE_BYTES, _MADV_COLLAPSE):
            _advise(page, _HUGE_BYTES, _MADV_POPULATE_READ)


def _advise(address: int, size_bytes: int, advice: int) -> int:
    return _LIBC.madvise(ctypes.c_size_t(address), ctypes.c_size_t(size_bytes), advice)


def unlink_mpich_segments() -> None:
    """MPICH names its queues' memory until it finalises, so a killed job would leave it behind.

    Call this once every rank has mapped it. It then lasts exactly as long as they do.
    """
    maps = Path("/proc/self/maps").read_text() if _LINUX else ""
    for segment in re.findall(r"/dev/shm/mpich_shm_\w+$", maps, re.MULTILINE):
        Path(segment).unlink(missing_ok=True)


def return_free_memory() -> None:
    """glibc keeps what was freed in the middle of its heap, until it is asked."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def reset_peak_memory() -> None:
    with contextlib.suppress(OSError):  # elsewhere the peak is the process's, not a measurement's
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory_bytes() -> int:
    if not _LINUX:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * _number_after("VmHWM:", Path("/proc/self/status").read_text())


def _cgroup_values(name: str) -> list[str]:
    """A setting of this process's control groups and their ancestors, version 1 or 2."""
    return [file.read_text().strip() for file in _cgroup_files(name)]


@functools.cache  # growing tables ask for the free memory while the clock runs
def _cgroup_files(name: str) -> list[Path]:
    if not _LINUX:
        return []
    files = set()
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        inner = Path(group.lstrip("/"))
        files |= {Path("/sys/fs/cgroup", controllers, up, name) for up in (inner, *inner.parents)}
    return [file for file in sorted(files) if file.is_file()]
