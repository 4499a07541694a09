"""What a worker can do in every framework."""

import atexit
import math
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from psbench.checkpoint.folder import Manifest, Training, has_checkpoint
from psbench.errors import DivergedError, InputError, Preempted, SaveError, ServerDone
from psbench.library import encodings
from psbench.library.barriers import LAST_PAUSE, PAUSE
from psbench.library.order import GlobalStates
from psbench.library.rank import before_exit, guarded, serving_other_wrappers
from psbench.library.rendezvous import Blueprint, Ranks
from psbench.library.resumable import Loop
from psbench.library.sharing import Batches, Share, Sharing
from psbench.record import Census
from psbench.runtime.bundles import Bundle
from psbench.runtime.checkpointer import Checkpointer, Position, claim, interval
from psbench.runtime.growing import VOCABULARY, grown, vocabulary_in
from psbench.runtime.saving import from_newest
from psbench.runtime.state import State, batches_done, read_state, require_registered_fit
from psbench.runtime.trees import decoded, encoded
from psbench.strategies.base import Job
from psbench_kernels import Array

Item = TypeVar("Item")

_RANDOM = "psbench.random"  # among what is registered: the generators of `resumable`


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def checked_samples(samples: Any) -> int:
    if not isinstance(samples, Integral) or samples < 0:
        raise InputError(f"samples is {samples!r}, but must be a whole number from 0.")
    return int(samples)


class Worker(Sharing):
    """One worker of a distributed training. Each framework has a subclass.

    Every rank constructs one. On servers, and on ranks that the strategy leaves idle, the
    constructor does not return: it raises ServerDone once the workers have closed.

    Every worker must loop over `share` and call `validate`, `shrink`, `get_state`, `save`, `load`
    and `close`, in the same order. Between them, workers may make unequally many steps.
    """

    _loop: Loop | None = None  # once `resumable` has been called

    def share(self, batches: Iterable[Item], *, evenly: bool = False) -> Share[Item]:
        """This worker's share of batches that all workers have. Each loop over it is an epoch.

        Under an asynchronous strategy a faster worker takes more, unless they are dealt `evenly`.
        """
        return Share(self, batches, evenly, None)

    def resumable(
        self,
        batches: Batches[Item],
        folder: str | os.PathLike[str],
        save_every: int | str = "10m",
        inputs: Callable[[Item], Any] | None = None,
        *,
        epochs: int = 1,
        evenly: bool = False,
    ) -> Iterator[Item]:
        """As `share`, for all batches of a training that may be ended and started again.

        It loads any checkpoint in `folder`, skips the batches that it holds, and saves after so
        many steps or so much time, and at the end. On SIGTERM or SIGUSR1 it saves and raises
        Preempted. `batches` may be a function that returns those from a given number on.

        After a `break`, the last save is made by the next call that all workers make together.
        """
        every_steps, every_s = interval("save_every", save_every)
        if self._loop:
            raise InputError("resumable() was called before. Give one call all epochs' batches.")
        if epochs != 1 and (epochs < 1 or callable(batches) or isinstance(batches, Iterator)):
            raise InputError("epochs must be from 1, and needs a list or a loader to go through.")
        self._barrier("resumable")
        folder, workers = Path(folder).absolute(), self._running.workers
        with ExitStack() as resources:
            token, position = resources.enter_context(claim(workers, folder)), Position()
            saved: State = {}
            if workers.broadcast(workers.on_first(lambda: has_checkpoint(folder))):
                load = partial(self._load, folder, resuming=True)
                position, saved = from_newest(workers, folder, load)
            self._refresh()
            order = saved.get("order") or self._first_states(batches)
            own = self._shared(
                batches, order, evenly=evenly, inputs=inputs, position=position, epochs=epochs
            )
            if len(saved.get("workers", ())) == self.workers:
                GlobalStates.set(saved["workers"][self.index])
            save = partial(self._start_saving, folder, token)
            checkpointer = Checkpointer(workers, self._training(position), every_s, save)
            self._loop = Loop(
                folder=folder,
                token=token,
                position=position,
                every_steps=every_steps or math.inf,
                checkpointer=resources.enter_context(checkpointer),
                resources=resources.pop_all(),
                workers=workers,
                in_step=workers if self._placement.kind.synchronous else None,
                order=order,
                steps=lambda: self._steps,
                barrier=self._barrier,
                refresh=self._refresh,
                end_preempted=partial(self._release, preempted=True),
            )
        before_exit()[self] = partial(_finish_at_exit, self._loop)
        return self._loop.over(own)

    def validate(
        self, batches: Iterable[Item], score: Callable[[Item], tuple[Mapping[str, Any], int]]
    ) -> dict[str, float]:
        """Each metric's mean over all workers' batches, weighted by samples, at fresh weights.

        `score` returns a batch's metrics and its number of samples.
        """
        self._barrier("validate")
        self._refresh(train=False)
        sums: dict[str, list[float]] = {}
        self._validating = True
        try:
            for batch in batches:
                metrics, samples = score(batch)
                for name, value in metrics.items() if samples else ():
                    total, count = sums.get(name, (0.0, 0))
                    sums[name] = [total + float(value) * samples, count + int(samples)]
        finally:
            self._validating = False
        self._barrier("validate")
        everyones = self._running.workers.allgather(sums)
        self._refresh()
        by_name = {n: [own[n] for own in everyones if n in own] for o in everyones for n in o}
        return {
            n: sum(s for s, _ in parts) / sum(c for _, c in parts) for n, parts in by_name.items()
        }

    def shrink(self) -> dict[str, Census]:
        """Evict the rows that have expired or exceed `capacity`. Says what each table has dropped.

        Call it between steps: rows that were looked up before it can get no gradient after it.
        """
        self._barrier("shrink")
        for pull in list(self._running.open_pulls):
            pull.restart()
        self._command("shrink")
        found = self._shrink()
        self._refresh()
        return found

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
        folder, loop = Path(folder).absolute(), self._loop
        with ExitStack() as resources:
            if loop and loop.is_open:
                loop.merge_position()
            if loop and loop.is_open and loop.folder == folder:
                token = loop.token
            else:
                token = resources.enter_context(claim(self._running.workers, folder))
            training = self._training(loop.position if loop else None)
            saving = self._start_saving(folder, token, training)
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
            if self._loop:
                self._loop.finish()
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
        elif self._loop:
            self._loop.release(error)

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
        self._steps += 1
        self._refresh()

    def _keep(self) -> None:
        """Fetch whatever must outlast `close`."""

    def _detach(self) -> None:
        """Stop pointing into the strategy's memory."""

    def _shed(self) -> None:
        """On a rank that is no worker: free the model."""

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
        self._thread = threading.get_ident()
        if not job.team.workers:
            self._shed()
            with serving_other_wrappers(ranks.program):
                preempted = self._serve()
            raise Preempted if preempted else ServerDone
        self._begin()
        self.index, self.workers = job.team.workers.rank, job.team.workers.size
        self._open, encodings.models[self] = True, None
        atexit.register(self._close_at_exit)
        before_exit()  # it cannot be set up once the program is ending

    def _release(self, preempted: bool) -> None:
        self._detach()
        self._command("close")
        self._open = False
        if encodings.models[self] is None:
            del encodings.models[self]
        atexit.unregister(self._close_at_exit)
        before_exit().pop(self, None)
        self._end(preempted)
        if preempted:
            raise Preempted

    def _restart(self, description: Any = None) -> None:
        """Empty tables in place of the old ones, or those of the first worker's description."""
        self._detach()
        self._command("restart")
        self._renew(description)

    def _load(
        self, folder: Path, manifest: Manifest, resuming: bool = False
    ) -> tuple[Position, State]:
        """After a barrier. A checkpoint that does not fit is refused before anything is lost."""
        state = self._from_first(
            self._running.workers.on_first(lambda: read_state(folder, manifest))
        )
        if not state:
            raise InputError(
                f"{folder} holds one of psbench's own models: use `psbench infer` on it."
            )
        state = self._checked(state, manifest.training)
        position = batches_done(manifest, state)
        if resuming and position is None:
            raise InputError(
                "that checkpoint was not saved by resumable(), so it has no position in the "
                "batches. Call load() on it first, and give resumable() another folder."
            )
        self._restart()
        self._command("load", str(folder.absolute()))
        self._state.load(folder, manifest, state if self.index == 0 else {})
        self._load_registered(state)
        return position or Position(), state["registered"].get(_RANDOM, {})

    def _start_saving(self, folder: Path, token: str, training: Training) -> Future[None]:
        """After a barrier. The workers may refresh and go on while it is written."""
        registered = self._registered_state()
        if self._loop:
            own = np.frombuffer(encoded(GlobalStates.get()), np.uint8)
            workers = [decoded(part.tobytes()) for part in self._running.workers.gather(own)]
            registered[_RANDOM] = {"order": self._loop.order, "workers": workers}
        self._command("save", str(folder))
        return self._state.save(folder, training, registered, token)

    def _training(self, position: Position | None) -> Training:
        ranks = self._placement.cluster.size
        if position is None:
            return Training(unit=None, ranks=ranks)
        return Training(unit="batches", samples=position.done, beyond=position.beyond, ranks=ranks)

    def _registered_state(self) -> State:
        registered = {**self._registered, VOCABULARY: encodings.vocabulary_of(self)}
        return {name: own.state_dict() for name, own in registered.items() if own is not None}

    def _load_registered(self, state: State) -> None:
        for name, stateful in self._registered.items():
            stateful.load_state_dict(state["registered"][name])

    def _checked(self, state: State, training: Training | None = None) -> State:
        saved = vocabulary_in(state, training)
        ours = encodings.meeting(saved)
        self._state.require_fit(state := grown(state, self._state, saved, ours))
        require_registered_fit(self._registered, state)
        encodings.models[self] = ours or encodings.models[self]
        return state

    def _close_at_exit(self) -> None:
        if not hasattr(sys, "last_value"):  # set by an uncaught exception
            guarded(self.close)

    def _command(self, command: str, argument: object = "") -> None:
        self._running.pause()
        self._members.broadcast((command, argument))

    def _barrier(self, call: str) -> bool:
        if call not in (PAUSE, LAST_PAUSE) and self._loop and self._loop.is_left:
            self._loop.finish()
        return super()._barrier(call)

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


def _finish_at_exit(loop: Loop) -> None:
    if error := getattr(sys, "last_value", None):  # set by an uncaught exception
        loop.release(error)
    with suppress(Preempted):
        loop.finish()
