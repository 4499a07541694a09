"""A scheduler's warning that the job is about to be ended: SIGTERM or SIGUSR1, to any rank."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from psbench import events


class _Warning:
    here = False  # this process has had a signal
    anywhere = False  # some rank has: each roll call passes it on


warning = _Warning()


@contextmanager
def heeded() -> Iterator[None]:
    """Note these signals, in place of ending. Python lets only the main thread do that."""

    def note(number: int, frame: object) -> None:
        warning.here = warning.anywhere = True

    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGUSR1) if main else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            # A second signal must not spoil the exit code of a job that is ending anyway.
            if not warning.anywhere and handler is not None:
                signal.signal(number, handler)


def announce_preemption(position: str, folder: object) -> None:
    events.tell(events.PREEMPTED)
    message = f"psbench: stopped by a signal, and saved in {folder} after {position}."
    print(message, file=sys.stderr, flush=True)
