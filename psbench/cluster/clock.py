"""The time as a rank sees it. A simulated rank's thread replaces these with its virtual clock."""

import threading
import time
from collections.abc import Callable


class Clock(threading.local):
    def __init__(self) -> None:
        self.now_s: Callable[[], float] = time.perf_counter
        self.cpu_s: Callable[[], float] = time.process_time
        self.sleep: Callable[[float], None] = time.sleep


clock = Clock()
