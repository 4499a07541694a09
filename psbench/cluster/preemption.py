"""A scheduler's warning that the job is about to be ended: SIGTERM or SIGUSR1, to any rank."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from psbench import events

WARNINGS = (signal.SIGTERM, signal.SIGUSR1)


class _Warning:
    here = False  # this process has had a signal
    anywhere = False  # some rank has: each roll call passes it on


warning = _Warning()


@contextmanager
def handling(handler: Callable[[int, Any], object], *numbers: int) -> Iterator[None]:
    """The one place that sets signal handlers. Python lets only the main thread do that."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, usual in before.items():
            # A second signal must not spoil the exit code of a job that is ending anyway.
            if not warning.anywhere and usual not in (None, handler):
                signal.signal(number, usual)


def heeded() -> AbstractContextManager[None]:
    """Note these signals, in place of ending."""
    return handling(_note, *WARNINGS)


def _note(number: int, frame: object) -> None:
    warning.here = warning.anywhere = True


def announce_preemption(position: str, folder: object) -> None:
    events.tell(events.PREEMPTED)
    message = f"psbench: stopped by a signal, and saved in {folder} after {position}."
    print(message, file=sys.stderr, flush=True)
