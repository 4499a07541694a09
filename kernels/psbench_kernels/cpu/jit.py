"""Compiling kernels once for a machine.

Numba's disk cache takes no lock, and notices only changes to a kernel's own file. So the cache
lies on a local disk, in a folder named by a hash of all kernel sources, and a file lock lets the
first process compile while the others wait and then load.
"""

import fcntl
import functools
import hashlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core.runtime import rtsys

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts.
_OPTIONS = {"error_model": "numpy", "nogil": True, "_nrt": False}
_LONGEST_TURN_S = 120  # no kernel compiles so long, so its process was killed
_this_thread = threading.local()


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


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    """Where files have no locks, whoever makes a subfolder has the turn."""
    with (folder / "lock").open("w") as lock, ExitStack() as turn:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            while not _made(folder / "turn"):
                time.sleep(0.02)
            turn.callback(shutil.rmtree, folder / "turn", ignore_errors=True)
        yield


def _made(turn: Path) -> bool:
    try:
        turn.mkdir()
    except FileExistsError:
        with suppress(FileNotFoundError):
            if time.time() - turn.stat().st_mtime > _LONGEST_TURN_S:
                turn.rmdir()
        return False
    return True


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, on first use, through the locked cache."""
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_folder())
    try:
        dispatcher = numba.njit(function, cache=True, **_OPTIONS)
    finally:
        numba.config.CACHE_DIR = users_folder
    # Before a load, Numba would import all that it can compile, and SciPy too. That takes longer
    # than all the loads, and a compilation does it anyway.
    with suppress(AttributeError):
        dispatcher._cache.load_overload = dispatcher._cache._load_overload
    load_or_compile = dispatcher.compile

    def compile_alone(signature: Any) -> Any:
        rtsys.initialize(dispatcher.targetctx)  # loaded code may call Numba's runtime
        if getattr(_this_thread, "has_turn", False):  # one kernel calls another
            return load_or_compile(signature)
        with alone_in(cache_folder()):
            _this_thread.has_turn = True
            try:
                return load_or_compile(signature)
            finally:
                _this_thread.has_turn = False

    dispatcher.compile = compile_alone
    return dispatcher


def inlined(function: Function) -> Function:
    """Compile a function into the kernels that call it."""
    return numba.njit(
        function, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS
    )
