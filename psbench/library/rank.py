"""What all ranks of a training share, and the life of one that is no worker."""

import gc
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from psbench.checkpoint.folder import Training
from psbench.cluster.group import Group
from psbench.cluster.preemption import heeded
from psbench.cluster.program import AFTER, BESIDE, Program
from psbench.errors import DivergedError, InputError
from psbench.importing import imported
from psbench.library.rendezvous import BLUEPRINT, Ranks, assign_roles
from psbench.record import Census
from psbench.runtime.bundles import Bundle
from psbench.runtime.placement import Session
from psbench.runtime.shrinking import census
from psbench.runtime.state import ModelState, Replica
from psbench.runtime.trees import decoded, encoded
from psbench.strategies.base import Job, Strategy

# From the first worker's description of a model that has changed, or from None at the start.
Arrange = Callable[[Any], tuple[Sequence[Bundle], Job]]


class Rank:
    _ranks: Ranks
    _bundles: Sequence[Bundle]
    _job: Job
    _replica: Replica | None = None

    @property
    def _members(self) -> Group:
        assert self._job.team.members is not None
        return self._job.team.members

    def _attach(self, strategy: Strategy | None) -> None:
        """A session has begun, or is about to end."""

    def _rearrange(self, description: Any) -> None:
        """Set `_bundles` and `_job` anew, for a model whose parameters or groups have changed."""
        raise NotImplementedError

    def _begin(self) -> None:
        gc.collect()  # Python counts objects and not bytes, so earlier tables could linger for long
        self._session = session = Session(self._ranks.placement.kind, self._job)
        self._attach(session.strategy)
        if self._job.team.members:
            self._state = ModelState(
                self._job, session.holding, session.first_on_node, self._bundles, self._replica
            )

    def _leave(self) -> None:
        if self._job.team.members:
            self._state.wait_for_save()
        self._attach(None)
        self._session.close()

    def _end(self, preempted: bool) -> bool:
        """Collective. Returns whether a signal has ended the training."""
        self._leave()
        self._ranks.program.closed(self._ranks.channel)
        return any(self._ranks.placement.cluster.everyone.allgather(preempted))

    def _renew(self, description: Any = None) -> None:
        description = decoded(self._members.broadcast_bytes(encoded(description)))
        self._leave()
        del self._session, self._state
        if description:
            self._rearrange(description)
        self._begin()

    def _shrink(self) -> dict[str, Census]:
        self._session.shrink()
        return census(self._job, self._session.holding)

    def _serve(self) -> bool:
        """Until the workers close. Returns whether a signal made them."""
        self._begin()
        while self._job.team.members and self._obey():
            pass
        return self._end(preempted=False)

    def _obey(self) -> bool:
        """A server serves until the workers pause, and then does its part of their command."""
        assert self._session.server is not None
        self._session.server.serve()
        command, argument = self._members.broadcast(("", ""))
        actions: dict[str, Callable[[], object]] = {
            "get": self._state.get,
            "rows": lambda: list(self._state.rows(argument)),
            "put": lambda: self._state.put({}),
            "save": lambda: self._state.save(Path(argument), Training(ranks=0), {}),
            "load": lambda: self._state.load(Path(argument), None, {}),
            "shrink": self._shrink,
            "restart": self._renew,
        }
        with suppress(DivergedError, InputError):  # the workers have it too, and may go on
            actions.get(command, tuple)()
        return command != "close"


class _AbsentRank(Rank):
    """A rank that has left the user's program, in a later training."""

    def __init__(self, ranks: Ranks, blueprint: Any) -> None:
        self._ranks, placement = ranks, ranks.placement
        ranks.program.opened(ranks.channel, placement.team.roles.workers)
        if placement.team.members:
            self._arrange: Arrange = imported("blueprint", blueprint[0])(placement, blueprint[1])
            self._rearrange(None)
        else:
            self._bundles, self._job = [], placement.job([], {})

    def _rearrange(self, description: Any) -> None:
        self._bundles, self._job = self._arrange(description)

    def _serve(self) -> bool:
        self._ranks.placement.devices.enter()
        return super()._serve()


def _serve_invitations(program: Program, tags: Sequence[int], until: Callable[[], bool]) -> None:
    """Serve in each training that this rank is invited to."""
    threads, ranks = list[threading.Thread](), None
    while message := program.message(
        tags, lambda: until() and not any(thread.is_alive() for thread in threads)
    ):
        if not message.startswith(BLUEPRINT):
            with suppress(InputError):  # the workers have it too, and may go on
                ranks = assign_roles(program, **json.loads(message))
            continue
        assert ranks is not None
        everyone, rank = ranks.placement.cluster.everyone, _AbsentRank(ranks, decoded(message[1:]))
        everyone.barrier()
        if everyone.allows_threads:
            threads.append(_started(rank._serve))
        else:
            rank._serve()


@contextmanager
def serving_other_wrappers(program: Program) -> Iterator[None]:
    """Around a rank's serving: it also serves the wrappers beside this one, and those after it."""
    before_exit()[program] = partial(_serve_to_the_end, program)
    done, thread = threading.Event(), None
    if program.threads:
        thread = _started(lambda: _serve_invitations(program, [BESIDE], done.is_set))
    with heeded():
        yield
        done.set()
        if thread:
            thread.join()


def _serve_to_the_end(program: Program) -> None:
    if not program.is_over and program.is_away:
        with heeded():
            _serve_invitations(program, [BESIDE, AFTER], lambda: program.is_over)


@cache
def before_exit() -> dict[object, Callable[[], object]]:
    """By owner, what to call when the program ends, while threads can still be started.

    Serving and saving need threads, for which `atexit` comes too late. Python has no public hook
    that comes sooner.
    """
    calls: dict[object, Callable[[], object]] = {}

    def call_all() -> None:
        while calls:
            guarded(calls.popitem()[1])

    os.register_at_fork(after_in_child=calls.clear)  # a loader's process must not use MPI
    threading._register_atexit(call_all)  # type: ignore[attr-defined]
    return calls


def _started(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=guarded, args=(work,), daemon=True)
    thread.start()
    return thread


def guarded(work: Callable[[], object]) -> None:
    try:
        work()
    except Exception:
        sys.excepthook(*sys.exc_info())
