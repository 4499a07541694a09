"""Threads that take turns on one core, each with a virtual clock.

A thread runs until it must wait, and its clock advances by the CPU time that this took. It then
works through the events in their order in virtual time, until one of them resumes a thread.
"""

import gc
import math
import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from heapq import heappop, heappush, heapreplace
from itertools import count
from typing import Any

from psbench.cluster.clock import clock
from psbench.cluster.hardware import Hardware
from psbench.errors import PsbenchError

_NAMED = 4  # ranks, in the message about a deadlock
# Under a schedule: a usual cost or delay, and how often it is 30 and 1,000 times as long.
_USUAL_S, _STRETCHES, _STRETCH_WEIGHTS = 20e-6, (1, 30, 1000), (90, 8, 2)


class _Stopped(BaseException):
    """Unwinds a thread, after another has failed."""


class _Local(threading.local):
    actor: "Actor"


local = _Local()


class Actor:
    """One thread of a simulated rank. Only its own thread calls it, but for `wake` and `spend`."""

    def __init__(self, scheduler: "Scheduler", rank: int, at_s: float) -> None:
        self.scheduler, self.rank = scheduler, rank
        self.at_s, self.busy_s = at_s, 0.0
        self.outbox: list[Any] = []  # what it has asked of MPI since the last tick
        self.awaited: str | None = None  # what it waits for, while it does
        self.watching = False  # whether an event will tell it when to look again
        self.alarm_s = math.inf  # when it resumes
        self.shares_memory = 0  # how many blocks
        self.baton = threading.Lock()
        self.baton.acquire()
        self.slowness = scheduler.slowness()
        self.most_work_s = math.inf  # that one tick can put on its clock
        self._cpu = time.thread_time
        self._marked_cpu_s = self.marked_s = self.excused_s = 0.0
        self.random_states: list[Any] = []

    def mark(self) -> None:
        """Its own work starts here."""
        # JAX computes in threads of its own. Their sum is too slow to read otherwise.
        self._cpu = time.process_time if "jax" in sys.modules else time.thread_time
        self.excused_s, self._marked_cpu_s, self.marked_s = 0.0, self._cpu(), time.perf_counter()

    def tick(self) -> None:
        """Its own work ends here, and goes on its clock."""
        scheduler = self.scheduler
        worked_s = min(max(self._cpu() - self._marked_cpu_s - self.excused_s, 0), self.most_work_s)
        if scheduler.failure:
            raise _Stopped
        if scheduler.schedule:
            worked_s = scheduler.drawn_s()
        before_s = self.at_s
        self.at_s += worked_s * self.slowness
        if self.outbox:
            scheduler.dispatch(self, before_s)
        self.busy_s += self.at_s - before_s

    def instead(self, seconds: float) -> None:
        """Its work since the last tick takes this long."""
        self.at_s += seconds
        self.busy_s += seconds
        self.mark()

    def charge(self, seconds: float) -> None:
        """It works for this long."""
        self.tick()
        self.instead(seconds)

    def now_s(self) -> float:
        self.tick()
        if self.shares_memory:  # others may have written by now, and no message would say so
            self.pause(self.at_s)
        self.mark()
        return self.at_s

    def cpu_s(self) -> float:
        self.tick()
        self.mark()
        return self.busy_s

    def sleep(self, seconds: float) -> None:
        self.tick()
        self.pause(self.at_s + seconds)
        self.mark()

    def pause(self, until_s: float) -> None:
        """Between a tick and a mark. `wake` may end it sooner."""
        self.wake(until_s)
        self.scheduler.give_way(self)

    def wake(self, at_s: float) -> None:
        if at_s < self.alarm_s:
            self.alarm_s = at_s
            self.scheduler.at(at_s, None, self)

    def spend(self, at_s: float, seconds: float) -> None:
        """MPI takes this much of its CPU time, from then on or once it is free."""
        seconds *= self.slowness
        if cores := self.scheduler.cores_free_s:
            at_s = max(at_s, cores[0])
            heapreplace(cores, at_s + seconds)
        self.at_s = max(self.at_s, at_s) + seconds
        self.busy_s += seconds


class Scheduler:
    def __init__(self, hardware: Hardware) -> None:
        self._speed = hardware.speed
        self.schedule = None if hardware.schedule is None else random.Random(hardware.schedule)
        self.cores_free_s = [0.0] * (hardware.pooled_cores or 0)  # a heap
        self.failure: BaseException | None = None
        self.failed_rank: int | None = None
        # Carries out an actor's outbox, which it filled since this time.
        self.dispatch: Callable[[Actor, float], None] = lambda actor, since_s: None
        # Process-wide generators that each rank should have for itself: a getter and a setter.
        self.generators: list[tuple[Callable[[], Any], Callable[[Any], object]]] = []
        self._events: list[tuple[float, int, Any, Any]] = []
        self._order = count()
        self._threads: dict[Actor, threading.Thread] = {}
        self._over = threading.Event()
        self._collecting_since_s = 0.0

    def slowness(self) -> float:
        return self.schedule.choice((1, 1, 3, 20)) if self.schedule else 1 / self._speed

    def drawn_s(self) -> float:
        assert self.schedule is not None
        [stretch] = self.schedule.choices(_STRETCHES, _STRETCH_WEIGHTS)
        return 2 * _USUAL_S * stretch * self.schedule.random()

    def at(self, at_s: float, action: Callable[[float, Any], None] | None, subject: Any) -> None:
        """Call `action` with that time and the subject. With none, the subject resumes."""
        heappush(self._events, (at_s, next(self._order), action, subject))

    def spawn(self, rank: int, at_s: float, work: Callable[[], object]) -> Actor:
        actor = Actor(self, rank, at_s)
        thread = threading.Thread(target=self._live, args=(actor, work), daemon=True)
        thread.start()
        self._threads[actor] = thread
        actor.wake(at_s)
        return actor

    def run(self) -> None:
        """Until all have ended, or there is a `failure`."""
        gc.callbacks.append(self._excuse_collection)
        try:
            self._next().baton.release()
            self._over.wait()
        except KeyboardInterrupt as interruption:
            self.failure = interruption
            self._over.wait()
        finally:
            gc.callbacks.remove(self._excuse_collection)
        for actor, thread in list(self._threads.items()):
            if actor.baton.locked():
                actor.baton.release()
            thread.join()

    def give_way(self, actor: Actor) -> None:
        """Returns once it is this actor's turn again."""
        if (following := self._after(actor)) is not actor:
            actor.random_states = [get() for get, _ in self.generators]
            following.baton.release()
            actor.baton.acquire()
            if self.failure:
                raise _Stopped
            for (_, put), state in zip(self.generators, actor.random_states, strict=False):
                put(state)

    def _after(self, actor: Actor) -> Actor:
        if self.cores_free_s:
            heapreplace(self.cores_free_s, max(actor.at_s, self.cores_free_s[0]))
        return self._next()

    def _next(self) -> Actor:
        events, cores = self._events, self.cores_free_s
        while events:
            at_s, _, action, subject = heappop(events)
            if action:
                action(at_s, subject)
            elif subject.alarm_s == at_s:  # or it has been woken sooner
                subject.alarm_s = math.inf
                if (free_s := max(subject.at_s, cores[0]) if cores else subject.at_s) > at_s:
                    subject.wake(free_s)
                else:
                    subject.at_s = at_s
                    return subject
        raise self._deadlock()

    def _live(self, actor: Actor, work: Callable[[], object]) -> None:
        local.actor = actor
        clock.now_s, clock.cpu_s, clock.sleep = actor.now_s, actor.cpu_s, actor.sleep
        actor.baton.acquire()
        try:
            with suppress(_Stopped):
                actor.mark()
                actor.tick()
                actor.mark()
                work()
                actor.tick()
                actor.alarm_s = -math.inf  # nothing wakes it again
                del self._threads[actor]
                if self._threads:
                    self._after(actor).baton.release()
                    return
        except BaseException as error:
            if not self.failure:
                self.failure = error
                self.failed_rank = None if isinstance(error, Deadlock) else actor.rank
        self._over.set()

    def _deadlock(self) -> "Deadlock":
        ranks: dict[str | None, list[str]] = {}
        for actor in self._threads:
            ranks.setdefault(actor.awaited, []).append(str(actor.rank))
        waits = [
            f"rank {', '.join(own[:_NAMED])}{' and more' * (len(own) > _NAMED)} for {what}"
            for what, own in ranks.items()
        ]
        return Deadlock(
            f"the simulated ranks are in a deadlock, and wait: {'; '.join(waits)}. Look for a call "
            "that only some ranks make, or for sends that wait for each other's receives."
        )

    def _excuse_collection(self, phase: str, _: object) -> None:
        """One walks the objects of all ranks, where a real rank's would walk only its own."""
        if phase == "start":
            self._collecting_since_s = time.perf_counter()
        elif actor := getattr(local, "actor", None):
            actor.excused_s += time.perf_counter() - self._collecting_since_s


class Deadlock(PsbenchError):
    """Every rank waits, and nothing is on its way."""
