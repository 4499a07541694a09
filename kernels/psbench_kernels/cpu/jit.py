"""Compiling kernels once for a machine.

Numba's disk cache takes no lock, and notices only changes to a kernel's own file. So the cache
lies on a local disk, in a folder named by a hash of all kernel sources, and a file lock lets the
first process compile while the others wait and then load.
"""

import fcntl
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts.
_OPTIONS = {"error_model": "numpy", "nogil": True, "_nrt": False}


@functools.cache
def cache_folder() -> Path:
    base = Path(os.environ.get("NUMBA_CACHE_DIR") or tempfile.gettempdir())
    private = base / f"psbench-{os.getuid()}"
    private.mkdir(mode=0o700, parents=True, exist_ok=True)
    if private.lstat().st_uid != os.getuid():
        # The cache holds code that we would run.
        raise PermissionError(
            f"{private} belongs to another user. Set NUMBA_CACHE_DIR to a local folder of your own."
        )
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    folder = private / f"kernels-{digest[:16]}"
    folder.mkdir(exist_ok=True)
    return folder


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, on first use, through the locked cache."""
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_folder())
    try:
        dispatcher = numba.njit(function, cache=True, **_OPTIONS)
    finally:
        numba.config.CACHE_DIR = users_folder
    load_or_compile = dispatcher.compile

    def compile_alone(signature: Any) -> Any:
        dispatcher.targetctx.refresh()  # slow the first time, and needs no lock
        with (cache_folder() / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return load_or_compile(signature)

    dispatcher.compile = compile_alone
    return dispatcher


def inlined(function: Function) -> Function:
    """Compile a function into the kernels that call it."""
    return numba.njit(
        function, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS
    )
