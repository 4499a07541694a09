"""What a worker can do in every framework."""

import atexit
import math
import os
import sys
import weakref
from array import array
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from psbench.checkpoint.folder import Manifest, Training, has_checkpoint
from psbench.cluster.group import Group
from psbench.cluster.preemption import announce_preemption
from psbench.errors import DivergedError, InputError, Preempted, SaveError, ServerDone
from psbench.library.rank import Rank, before_exit, serving_other_wrappers
from psbench.library.rendezvous import Blueprint, Ranks
from psbench.runtime.bundles import Bundle
from psbench.runtime.checkpointer import Checkpointer, Pause, Position, claim, interval
from psbench.runtime.saving import from_newest
from psbench.runtime.state import State, batches_done, read_state
from psbench.runtime.trees import decoded, encoded
from psbench.strategies.base import Job, Strategy
from psbench_kernels import Array

Item = TypeVar("Item")

# Why a worker is at a barrier, if not for a call of the user's.
_PAUSE, _LAST_PAUSE = "paused to save", "left the loop over its batches"


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def checked_samples(samples: Any) -> int:
    if not isinstance(samples, Integral) or samples < 0:
        raise InputError(f"samples is {samples!r}, but must be a whole number from 0.")
    return int(samples)


@dataclass(kw_only=True)
class _Loop:
    """A loop over `resumable`, from that call until its last save."""

    folder: Path
    token: str
    checkpointer: Checkpointer
    resources: ExitStack  # the folder's claim and the checkpointer
    pause: Pause
    every_steps: float
    pushes: int  # of this worker, when it last counted a step
    steps: int = 0  # since the last save
    pending: list[int] = field(default_factory=list)  # batches since the last step
    trained: "array[int]" = field(default_factory=lambda: array("q"))  # bounds, since a merge
    is_left: bool = False

    def count_step(self, pushes: int) -> bool:
        """False if none has ended since the last call, as while gradients accumulate."""
        if pushes == self.pushes:
            return False
        self.steps, self.pushes = self.steps + 1, pushes
        self.count_pending()
        return True

    def count_pending(self) -> None:
        for number in self.pending:
            self.trained.extend((number, number + 1))
        self.pending.clear()


class Worker(Rank):
    """One worker of a distributed training. Each framework has a subclass.

    Every rank constructs one. On servers, and on ranks that the strategy leaves idle, the
    constructor does not return: it raises ServerDone once the workers have closed.

    Every worker must call `validate`, `get_state`, `save`, `load` and `close`, in the same order.
    Between them, workers may make unequally many steps.
    """

    index: int  # of this worker, from 0
    workers: int
    _open = False
    _position: Position | None = None  # in the batches of `resumable`, once that was called
    _loop: _Loop | None = None
    # Weak, so that a `break` closes the generator.
    _resumed: "weakref.ref[Generator[Any, None, None]] | None" = None

    def share(self, batches: Iterable[Item]) -> Iterator[Item]:
        """This worker's share of batches that all workers have: every `workers`-th."""
        return islice(batches, self.index, None, self.workers)

    def resumable(
        self,
        batches: Iterable[Item] | Callable[[int], Iterable[Item]],
        folder: str | os.PathLike[str],
        save_every: int | str = "10m",
        inputs: Callable[[Item], Any] | None = None,
    ) -> Iterator[Item]:
        """As `share`, for all batches of a training that may be ended and started again.

        It loads any checkpoint in `folder`, skips the batches that it holds, and saves after so
        many steps or so much time, and at the end. On SIGTERM or SIGUSR1 it saves and raises
        Preempted. `batches` may be a function that returns those from a given number on.

        After a `break`, the last save is made by the next call that all workers make together.
        """
        every_steps, every_s = interval("save_every", save_every)
        if self._position is not None:
            raise InputError("resumable() was called before. Give one call all epochs' batches.")
        folder, workers = Path(folder), self._running.workers
        self._barrier("resumable")
        with ExitStack() as resources:
            token, position = resources.enter_context(claim(workers, folder)), Position()
            if workers.broadcast(workers.on_first(lambda: has_checkpoint(folder))):
                position = from_newest(workers, folder, partial(self._load, folder, resuming=True))
            self._refresh()
            own = self.share(_remaining(batches, position))
            own = self._ahead(own, inputs) if inputs else own
            self._position, save = position, partial(self._start_saving, folder.absolute(), token)
            checkpointer = Checkpointer(workers, self._training(), every_s, save)
            self._loop = _Loop(
                folder=folder.absolute(),
                token=token,
                checkpointer=resources.enter_context(checkpointer),
                pause=checkpointer.next_pause(self._in_step),
                every_steps=every_steps or math.inf,
                pushes=self._pushes,
                resources=resources.pop_all(),
            )
        before_exit()[self] = self._end_loop_at_exit
        self._resumed = weakref.ref(resumed := self._pausing_between(own, self._loop))
        return resumed

    def validate(
        self, batches: Iterable[Item], score: Callable[[Item], tuple[Mapping[str, Any], int]]
    ) -> dict[str, float]:
        """Each metric's mean over all workers' batches, weighted by samples, at fresh weights.

        `score` returns a batch's metrics and its number of samples.
        """
        self._barrier("validate")
        self._refresh(train=False)
        sums: dict[str, list[float]] = {}
        for batch in batches:
            metrics, samples = score(batch)
            for name, value in metrics.items() if samples else ():
                total, count = sums.get(name, (0.0, 0))
                sums[name] = [total + float(value) * samples, count + int(samples)]
        self._barrier("validate")
        everyones = self._running.workers.allgather(sums)
        self._refresh()
        by_name = {n: [own[n] for own in everyones if n in own] for o in everyones for n in o}
        return {
            n: sum(s for s, _ in parts) / sum(c for _, c in parts) for n, parts in by_name.items()
        }

    def register(self, name: str, stateful: Stateful) -> None:
        """Save and load this object too, by its `state_dict` and `load_state_dict`."""
        if name in self._registered:
            raise InputError(f"{name!r} is registered already. Choose another name.")
        self._registered[name] = stateful

    def get_state(self) -> dict[str, Any]:
        """Weights, optimizer state, sparse rows and what is registered, whole on every worker."""
        state = self._get("get_state")
        rows = self._whole_rows(self._state.sparse)
        state["rows"] = {name: {"keys": own[0], "values": own[1]} for name, own in rows.items()}
        return state | {"registered": self._from_first(self._registered_state())}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a checkpoint. Of the last one in this folder, it replaces only what has changed."""
        self._barrier("save")
        folder, workers, loop = Path(folder), self._running.workers, self._loop
        self._merge_position()
        with ExitStack() as resources:
            if loop and workers.broadcast(workers.on_first(lambda: _same(folder, loop.folder))):
                token = loop.token
            else:
                token = resources.enter_context(claim(workers, folder))
            saving = self._start_saving(folder.absolute(), token, self._training())
            self._refresh()
            saving.result()

    def load(self, source: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        """Take up a checkpoint's folder, or what `get_state` returned, under any strategy."""
        self._barrier("load")
        if isinstance(source, Mapping):
            state = self._checked(self._from_first(source))
            self._restart()
            self._command("put")
            self._state.put(state if self.index == 0 else {})
            self._load_registered(state)
        else:
            self._state.wait_for_save()
            from_newest(self._running.workers, Path(source), partial(self._load, Path(source)))
        self._refresh()

    def close(self) -> None:
        """Wait for the other workers, take the final weights, and let the servers end.

        It is called at the program's end, and at the end of a `with` block.
        """
        try:
            self._end_loop()
        except (DivergedError, SaveError):  # all workers have it, so they can still close
            self.close()
            raise
        if self._open:
            self._barrier("close")
            self._refresh(train=False)
            self._keep()
            self._release(preempted=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if error is None:
            self.close()
        else:
            self._release_loop(error)

    def _pull_weights(self, train: bool) -> dict[str, Array]:
        dense = self._pull_dense(train)
        return {n: w for b in self._bundles for n, w in b.views(dense[b.name]).items()}

    def _pull_dense(self, train: bool) -> dict[str, Array]:
        with closing(self._running.pull_dense(train)) as pull:
            return pull.wait().dense

    def _step(
        self, grads: Mapping[str, Array], samples: int, hyperparameters: Sequence[float] = ()
    ) -> None:
        self._running.push(grads, None, checked_samples(samples))
        self._running.end_step(1.0, tuple(hyperparameters))
        self._refresh()

    def _keep(self) -> None:
        """Fetch whatever must outlast `close`."""

    def _detach(self) -> None:
        """Stop pointing into the strategy's memory."""

    def _shed(self) -> None:
        """On a rank that is no worker: free the model."""

    def _ahead(
        self, batches: Iterator[tuple[int, Item]], inputs: Any
    ) -> Iterator[tuple[int, Item]]:
        raise InputError("only psbench.torch can ask for a batch's rows early: drop inputs=.")

    def _join(
        self,
        ranks: Ranks,
        bundles: Sequence[Bundle],
        job: Job,
        blueprint: Callable[[], Blueprint] | None = None,
    ) -> None:
        """Begin the job. Only workers return."""
        ranks.start(blueprint)
        self._ranks, self._placement = ranks, ranks.placement
        self._bundles, self._job = bundles, job
        self._registered: dict[str, Stateful] = {}
        if not job.team.workers:
            self._shed()
            with serving_other_wrappers(ranks.program):
                preempted = self._serve()
            raise Preempted if preempted else ServerDone
        self._begin()
        self.index, self.workers = job.team.workers.rank, job.team.workers.size
        self._open = True
        atexit.register(self._close_at_exit)

    def _release(self, preempted: bool) -> None:
        self._detach()
        self._command("close")
        self._open = False
        atexit.unregister(self._close_at_exit)
        self._end(preempted)

    def _restart(self, description: Any = None) -> None:
        """Empty tables in place of the old ones, or those of the first worker's description."""
        self._detach()
        self._command("restart")
        self._renew(description)

    def _load(self, folder: Path, manifest: Manifest, resuming: bool = False) -> Position:
        """After a barrier. A checkpoint that does not fit is refused before anything is lost."""
        state = self._from_first(
            self._running.workers.on_first(lambda: read_state(folder, manifest))
        )
        if not state:
            raise InputError(
                f"{folder} holds one of psbench's own models: use `psbench infer` on it."
            )
        position = batches_done(manifest, self._checked(state))
        if resuming and position is None:
            raise InputError(
                "that checkpoint was not saved by resumable(), so it has no position in the "
                "batches. Call load() on it first, and give resumable() another folder."
            )
        self._restart()
        self._command("load", str(folder.absolute()))
        self._state.load(folder, manifest, state if self.index == 0 else {})
        self._load_registered(state)
        return position or Position()

    def _start_saving(self, folder: Path, token: str, training: Training) -> Future[None]:
        """After a barrier. The workers may refresh and go on while it is written."""
        registered = self._registered_state()
        self._command("save", str(folder))
        return self._state.save(folder, training, registered, token)

    def _training(self) -> Training:
        training = Training(unit=None, ranks=self._ranks.placement.cluster.size)
        if (position := self._position) is None:
            return training
        return replace(training, unit="batches", samples=position.done, beyond=position.beyond)

    def _pausing_between(
        self, batches: Iterator[tuple[int, Item]], loop: _Loop
    ) -> Generator[Item, None, None]:
        try:
            for number, batch in batches:
                loop.pending.append(number)
                yield batch
                stepped = loop.count_step(self._pushes)
                if stepped and (loop.pause.is_due() or loop.steps >= loop.every_steps):
                    if self._barrier(_PAUSE):
                        self._decide(loop, finished=False)
                    else:
                        self._refresh()
            loop.count_pending()
            self._pause_until_all_finish()
        finally:
            # A generator cannot tell a `break` from an exception, after which it must not save.
            if self._loop:
                loop.count_step(self._pushes)
                loop.pending.clear()
                loop.is_left = True
                loop.checkpointer.release_signals()

    def _decide(self, loop: _Loop, finished: bool) -> None:
        """Once all workers have paused."""
        loop.pause.settle()
        try:
            due = loop.steps >= loop.every_steps
            decision = loop.checkpointer.decide(position := self._merge_position(), finished, due)
        except Exception as error:
            self._release_loop(error)
            raise
        self._refresh()
        loop.pause = loop.checkpointer.next_pause(self._in_step)
        loop.steps = 0 if decision.saving else loop.steps
        if decision.finished or decision.preempted:
            self._release_loop()
        if decision.preempted:
            if self.index == 0:
                announce_preemption(f"{position.total:,} batches", loop.folder)
            self._release(preempted=True)
            raise Preempted

    def _merge_position(self) -> Position:
        """After a barrier."""
        if self._loop and self._position:
            self._loop.count_step(self._pushes)
            self._position = self._position.merged(self._running.workers, self._loop.trained)
            del self._loop.trained[:]
        return self._position or Position()

    def _pause_until_all_finish(self) -> None:
        while loop := self._loop:
            loop.pause.leave()
            self._barrier(_LAST_PAUSE)
            self._decide(loop, finished=True)

    def _end_loop(self) -> None:
        """Make the last save of a loop that was left early."""
        if self._loop and self._resumed and (resumed := self._resumed()):
            resumed.close()
        self._pause_until_all_finish()

    def _end_loop_at_exit(self) -> None:
        if not hasattr(sys, "last_value"):  # set by an uncaught exception
            with suppress(Preempted):
                self._end_loop()

    def _release_loop(self, error: BaseException | None = None) -> None:
        loop, self._loop = self._loop, None
        if loop:
            before_exit().pop(self, None)
            loop.resources.__exit__(type(error) if error else None, error, None)

    def _registered_state(self) -> State:
        return {name: stateful.state_dict() for name, stateful in self._registered.items()}

    def _load_registered(self, state: State) -> None:
        for name, stateful in self._registered.items():
            stateful.load_state_dict(state["registered"][name])

    def _checked(self, state: State) -> State:
        self._state.require_fit(state)
        for name in self._registered.keys() - state["registered"].keys():
            raise InputError(f"the saved state has no {name!r}. Register it after loading.")
        return state

    def _close_at_exit(self) -> None:
        if not hasattr(sys, "last_value"):  # set by an uncaught exception
            try:
                self.close()
            except Exception:
                sys.excepthook(*sys.exc_info())

    def _refresh(self, train: bool = True) -> None:
        """Pull the dense weights, and hand them to the framework."""
        raise NotImplementedError

    def _command(self, command: str, argument: object = "") -> None:
        assert self._job.team.members is not None
        self._running.pause()
        self._job.team.members.broadcast((command, argument))

    @property
    def _in_step(self) -> Group | None:
        return self._job.team.workers if self._placement.kind.synchronous else None

    @property
    def _pushes(self) -> int:
        return self._running.meter.tally.pushes_sent

    @property
    def _running(self) -> Strategy:
        if not self._open:
            raise InputError("this training is closed. Do that before close().")
        assert self._session.strategy is not None
        return self._session.strategy

    def _barrier(self, call: str) -> bool:
        """Wait until every push is applied, and all workers are here for the same call."""
        if call in (_PAUSE, _LAST_PAUSE):
            return self._barrier_for(call)
        if self._loop and self._loop.is_left:
            self._end_loop()
        return self._barrier_for(f"called {call}()")

    def _barrier_for(self, reason: str) -> bool:
        """False for a pause while others do something else, which this worker has yet to reach."""
        while True:
            self._running.flush()
            reasons = self._running.workers.allgather(reason)
            if set(reasons) <= {_PAUSE, _LAST_PAUSE}:
                return True
            if _PAUSE not in reasons:
                break
            if reason == _PAUSE:
                return False
        if other := next((i for i, theirs in enumerate(reasons) if theirs != reasons[0]), 0):
            raise InputError(
                f"worker 0 {reasons[0]} where worker {other} {reasons[other]}. Every worker must "
                "do these things, in the same order."
            )
        return True

    def _get(self, call: str | None) -> State:
        """All but the sparse rows. Without a `call`, the workers have just passed a barrier."""
        if call:
            self._barrier(call)
        self._command("get")
        state = self._from_first(self._state.get())
        self._refresh()
        return state

    def _rows(self, names: Collection[str]) -> Iterator[tuple[str, Array, Array]]:
        """After a barrier: these embeddings' ids and whole rows, a few at a time."""
        self._command("rows", list(names))
        yield from self._state.rows(list(names))
        self._refresh()

    def _whole_rows(self, names: Collection[str]) -> dict[str, tuple[Array, Array]]:
        """As `_rows`, but whole and by rising key."""
        tables = self._state.sparse
        blank = {n: np.empty((0, tables[n].row_width), tables[n].dtype) for n in names}
        chunks = {name: [(np.empty(0, np.uint64), blank[name])] for name in names}
        for name, keys, rows in self._rows(names):
            chunks[name].append((keys, rows))
        whole = {}
        for name, parts in chunks.items():
            keys, rows = map(np.concatenate, zip(*parts, strict=True))
            order = np.argsort(keys)
            whole[name] = keys[order], rows[order]
        return whole

    def _put(self, states: Iterable[State]) -> None:
        """After a barrier: replace parts of the state with the first worker's.

        All workers have as many parts.
        """
        for state in states:
            self._command("put")
            self._state.put(state if self.index == 0 else {})
        self._refresh()

    def _from_first(self, tree: Any) -> Any:
        workers = self._running.workers
        content = workers.together(lambda: encoded(tree) if self.index == 0 else b"")
        return decoded(workers.broadcast_bytes(content))


def _remaining(
    batches: Iterable[Item] | Callable[[int], Iterable[Item]], position: Position
) -> Iterator[tuple[int, Item]]:
    """Those that have not been trained on, with their numbers."""
    rest = batches(position.done) if callable(batches) else islice(batches, position.done, None)
    trained = {number for bounds in position.beyond for number in range(*bounds)}
    return (pair for pair in enumerate(rest, position.done) if pair[0] not in trained)


def _same(folder: Path, other: Path) -> bool:
    return folder.resolve() == other.resolve()
