"""Running the parts of a kernel's work side by side, on a rank's cores.

Each result of a table's kernel has one thread that computes it, in the order that a lone thread
would. A model's sums round by the number of threads, and by nothing else.
"""

import ctypes
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar, cast

import numpy as np

from psbench_kernels import Array
from psbench_kernels.cpu.jit import kernel
from psbench_kernels.cpu.memory import address, load_acquire, yield_core

Function = TypeVar("Function", bound=Callable[..., None])
Task = Callable[[], object]

LEAST_VALUES = 2**16  # in a part: fewer take less time than handing them over
LOOKUP_VALUES = 8  # reaching a row in a table takes as long as working on so many of its values
_LEAST_PRODUCTS = 2**21  # the same, for the multiplications of a matrix product
# Waking a thread takes as long as a small kernel, so one that waits polls first, for about 1 ms.
_POLLS = 2000
_LINGERING_POLLS = 8  # meanwhile the sender lets go of the interpreter, which the reader needs
_STAGGERED = 4  # so many helpers each linger longer than the last; more would only start late
_LINUX = sys.platform == "linux"
_core: Callable[[], int] = ctypes.PyDLL(None).sched_getcpu if _LINUX else int


class _Mailbox:
    def __init__(self) -> None:
        self._queue: SimpleQueue[Any] = SimpleQueue()
        self.sent, self.taken = np.zeros(16, np.int64)[8:9], 0  # on a cache line of its own

    def put(self, item: Any) -> None:
        self._queue.put(item)
        self.sent[0] += 1

    def take(self, lingering: int) -> Any:
        if self._queue.empty():
            _poll(self.sent, self.taken, _POLLS, lingering)
        item = self._queue.get()
        self.taken += 1
        return item


class _Helper:
    def __init__(self, place: int) -> None:
        self._tasks, self._outcomes = _Mailbox(), _Mailbox()
        self._given = 0
        threading.Thread(target=self._serve, args=(place,), daemon=True).start()

    def start(self, task: Task) -> Callable[[], None]:
        """Calling the result waits for the task, and raises what it raised."""
        failures: list[Exception] = []
        self._given = number = self._given + 1
        self._tasks.put((task, failures, _core()))

        def finish() -> None:
            while self._outcomes.taken < number:
                self._outcomes.take(_LINGERING_POLLS)
            for failure in failures:
                raise failure

        return finish

    def _serve(self, place: int) -> None:
        np.seterr(all="ignore")  # as in a session: overflow is reported once, as divergence
        allowed = os.sched_getaffinity(0) if _LINUX else set()
        lingering = min(place, _STAGGERED) * _LINGERING_POLLS
        while True:
            task, failures, senders_core = self._tasks.take(lingering)
            # Linux often wakes a thread on its waker's core, and leaves two that poll there.
            if _core() == senders_core and allowed - {senders_core}:
                os.sched_setaffinity(0, allowed - {senders_core})
            try:
                task()
            except Exception as error:
                failures.append(error)
            del task  # and with it, the tables of a training that has ended
            self._outcomes.put(None)


class _Crew(threading.local):
    """Of the thread that calls kernels. Any other runs them alone."""

    def __init__(self) -> None:
        self.size = 1
        self.helpers: list[_Helper] = []

    def ready(self, count: int) -> list[_Helper]:
        count = min(count, self.size - 1)
        while len(self.helpers) < count:
            self.helpers.append(_Helper(len(self.helpers) + 1))
        return self.helpers[:count]


_crew = _Crew()


@contextmanager
def limited_to(threads: int) -> Iterator[None]:
    """Kernels that this thread calls may use so many threads, itself included."""
    before, _crew.size = _crew.size, threads
    if threads > 1:
        _poll(np.ones(1, np.int64), 0, 0, 0)  # compiled before any clock runs
    try:
        yield
    finally:
        _crew.size = before


def parts_for(work: int, least: int = LEAST_VALUES) -> int:
    return max(min(_crew.size, work // least), 1)


def cuts(size: int, parts: int) -> list[slice]:
    return [slice(size * part // parts, size * (part + 1) // parts) for part in range(parts)]


def together(tasks: Sequence[Task]) -> None:
    """Returns once all are done. A task's place decides its thread, which keeps its data cached."""
    helpers = _crew.ready(max(len(tasks) - 1, 0))
    own = len(tasks) - len(helpers)
    started = [helper.start(task) for helper, task in zip(helpers, tasks[own:], strict=True)]
    for task in (*tasks[:own], *started):
        task()


def by_rows(*names: str, each: int = 0) -> Callable[[Function], Function]:
    """For a kernel that treats each line of these arrays by itself. The last is the widest.

    A line costs as much as `each` values, besides its own.
    """

    def decorate(whole: Function) -> Function:
        plain = getattr(whole, "py_func", whole)
        places = [list(inspect.signature(plain).parameters).index(name) for name in names]

        @functools.wraps(plain)
        def split(*args: Any) -> None:
            widest = args[places[-1]]
            if (parts := min(parts_for(widest.size + each * len(widest)), len(widest) // 2)) < 2:
                return whole(*args)
            pieces = (
                [arg[cut] if place in places else arg for place, arg in enumerate(args)]
                for cut in cuts(len(widest), parts)
            )
            return together([functools.partial(whole, *piece) for piece in pieces])

        return cast(Function, split)

    return decorate


def matmul(first: Array, second: Array, out: Array) -> Array:
    """NumPy's, by parts of the result. BLAS's own threads would spin on the cores of ours."""
    parts = min(parts_for(first.size * second.shape[-1], _LEAST_PRODUCTS), len(out))
    if parts < 2 or second.ndim < 2 or first.ndim < 2:
        return np.matmul(first, second, out=out)
    if second.ndim > 2:
        shares = [(first[cut], second[cut], out[cut]) for cut in cuts(len(out), parts)]
    elif out.shape[1] > len(out):  # each thread reads the smaller factor whole
        shares = [(first, second[:, cut], out[:, cut]) for cut in cuts(out.shape[1], parts)]
    else:
        shares = [(first[cut], second, out[cut]) for cut in cuts(len(out), parts)]
    together([functools.partial(np.matmul, *share) for share in shares])
    return out


@kernel
def _poll(sent: Array, taken: int, polls: int, lingering: int) -> None:
    for _ in range(polls):
        if load_acquire(address(sent, 0)) > taken:
            for _ in range(lingering):
                yield_core()
            return
        yield_core()
