"""What a worker can do in every framework."""

import atexit
import gc
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from psbench.checkpoint.folder import claimed
from psbench.cluster.devices import DeviceOptions, Devices, choose_devices
from psbench.cluster.topology import cluster_of
from psbench.errors import CannotRunError, InputError, PsbenchError, ServerDone
from psbench.runtime.bundles import Bundle
from psbench.runtime.placement import Placement, Session, from_keywords, place, required
from psbench.runtime.state import ModelState, State, read_state
from psbench.runtime.trees import decoded, encoded
from psbench.strategies import STRATEGIES
from psbench.strategies.base import Job, Strategy
from psbench_kernels import Array

Item = TypeVar("Item")


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def placed(
    strategy: str | type[Strategy],
    comm: object,
    keywords: Mapping[str, Any],
    gpu: int | None = None,
) -> Placement:
    """Collective. `gpu` is the number of the GPU that this rank's model is on."""
    name, kind, settings = from_keywords(strategy, keywords)
    cluster = cluster_of(comm, settings.timeout)
    facts = {f"the option {option}": value for option, value in keywords.items()}
    cluster.everyone.require_same({"the strategy": name, **facts})
    devices = Devices()
    if any(cluster.everyone.allgather(gpu is not None)):
        if not kind.runs_on_gpus:
            raise InputError(
                f"the strategy {name} has no GPU path. Choose another, or train on the CPU."
            )
        devices = choose_devices(cluster, DeviceOptions(device="cuda", share_gpus="on"), gpu)
    backend = devices.backend(cluster.rank)
    with required(name):
        try:
            return place(cluster, settings, name, kind, devices, backend)
        except CannotRunError:
            if cluster.size > 1:
                raise
    # One process has no rank for a server, and nothing to distribute.
    return place(cluster, settings, name, STRATEGIES["single"], devices, backend)


def checked_samples(samples: Any) -> int:
    if not isinstance(samples, Integral) or samples < 0:
        raise InputError(f"samples is {samples!r}, but must be a whole number from 0.")
    return int(samples)


class Worker:
    """One worker of a distributed training. Each framework has a subclass.

    Every rank constructs one. On servers, and on ranks that the strategy leaves idle, the
    constructor does not return: it raises ServerDone once the workers have closed.

    Every worker must call `validate`, `get_state`, `save`, `load` and `close`, in the same order.
    Between them, workers may make unequally many steps.
    """

    index: int  # of this worker, from 0
    workers: int
    _open = False

    def share(self, batches: Iterable[Item]) -> Iterator[Item]:
        """This worker's share of batches that all workers have: every `workers`-th."""
        return islice(batches, self.index, None, self.workers)

    def validate(
        self, batches: Iterable[Item], score: Callable[[Item], tuple[Mapping[str, Any], int]]
    ) -> dict[str, float]:
        """Each metric's mean over all workers' batches, weighted by samples, at fresh weights.

        `score` returns a batch's metrics and its number of samples.
        """
        self._meet("validate")
        self._refresh(train=False)
        sums: dict[str, list[float]] = {}
        for batch in batches:
            metrics, samples = score(batch)
            for name, value in metrics.items() if samples else ():
                total, count = sums.get(name, (0.0, 0))
                sums[name] = [total + float(value) * samples, count + int(samples)]
        self._meet("validate")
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
        """Write a checkpoint. Sparse rows go from their holders straight to the disk."""
        self._meet("save")
        with ExitStack() as claim:
            self._running.workers.on_first(lambda: claim.enter_context(claimed(Path(folder))))
            self._command("save", str(Path(folder).absolute()))
            self._state.save(Path(folder), self._registered_state())
        self._refresh()

    def load(self, source: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        """Take up a checkpoint's folder, or what `get_state` returned, under any strategy."""
        self._meet("load")
        if isinstance(source, Mapping):
            state = self._checked(self._from_first(source))
            self._restart()
            self._command("put")
            self._state.put(state if self.index == 0 else {})
        else:
            folder, workers = Path(source).absolute(), self._running.workers
            state = self._checked(self._from_first(workers.on_first(lambda: read_state(folder))))
            self._restart()
            self._command("load", str(folder))
            self._state.load(folder, state if self.index == 0 else {})
        for name, stateful in self._registered.items():
            stateful.load_state_dict(state["registered"][name])
        self._refresh()

    def close(self) -> None:
        """Wait for the other workers, take the final weights, and let the servers end.

        It is called at the program's end, and at the end of a `with` block.
        """
        if self._open:
            self._meet("close")
            self._refresh(train=False)
            self._keep()
            self._detach()
            self._command("close")
            self._open = False
            atexit.unregister(self._close_at_exit)
            self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if error is None:
            self.close()

    def _refresh(self, train: bool = True) -> None:
        """Pull the dense weights, and hand them to the framework."""
        raise NotImplementedError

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

    def _attach(self, strategy: Strategy | None) -> None:
        """A session has begun, or is about to end."""

    def _rearrange(self, description: Any) -> None:
        """Set `_bundles` and `_job` anew, for a model whose parameters or groups have changed."""
        raise NotImplementedError

    def _shed(self) -> None:
        """On a rank that is no worker: free the model."""

    def _join(self, placement: Placement, bundles: Sequence[Bundle], job: Job) -> None:
        """Begin the job. Only workers return."""
        self._placement, self._bundles, self._job = placement, bundles, job
        self._registered: dict[str, Stateful] = {}
        if not job.team.workers:
            self._shed()
        self._begin()
        if not job.team.workers:
            while job.team.members and self._obey():
                pass
            self._end()
            raise ServerDone
        self.index, self.workers = job.team.workers.rank, job.team.workers.size
        self._open = True
        atexit.register(self._close_at_exit)

    def _begin(self) -> None:
        self._session = Session(self._placement.kind, self._job)
        self._attach(self._session.strategy)
        if self._job.team.members:
            self._state = ModelState(self._job, self._session.holding, self._bundles)

    def _leave(self) -> None:
        self._attach(None)
        self._session.close()

    def _end(self) -> None:
        self._leave()
        cluster, workers = self._placement.cluster, self._job.team.roles.workers
        cluster.everyone.barrier()
        if 0 in workers:
            cluster.dismiss([rank for rank in range(cluster.size) if rank not in workers])

    def _restart(self, description: Any = None) -> None:
        """Empty tables in place of the old ones, or those of the first worker's description."""
        self._detach()
        self._command("restart")
        self._renew(description)

    def _renew(self, description: Any = None) -> None:
        assert self._job.team.members is not None
        description = decoded(self._job.team.members.broadcast_bytes(encoded(description)))
        self._leave()
        del self._session, self._state
        if description:
            self._rearrange(description)
        gc.collect()
        self._begin()

    def _obey(self) -> bool:
        """A server serves until the workers pause, and then does its part of their command."""
        assert self._job.team.members is not None
        assert self._session.server is not None
        self._session.server.serve()
        command, argument = self._job.team.members.broadcast(("", ""))
        actions: dict[str, Callable[[], object]] = {
            "get": self._state.get,
            "rows": lambda: list(self._state.rows(argument)),
            "put": lambda: self._state.put({}),
            "save": lambda: self._state.save(Path(argument), {}),
            "load": lambda: self._state.load(Path(argument), {}),
            "restart": self._renew,
        }
        with suppress(PsbenchError):  # workers have it too, and may go on
            actions.get(command, tuple)()
        return command != "close"

    def _command(self, command: str, argument: object = "") -> None:
        assert self._job.team.members is not None
        self._running.pause()
        self._job.team.members.broadcast((command, argument))

    @property
    def _running(self) -> Strategy:
        if not self._open:
            raise InputError("this training is closed. Do that before close().")
        assert self._session.strategy is not None
        return self._session.strategy

    def _meet(self, call: str) -> None:
        self._meet_for(f"called {call}()")

    def _meet_for(self, deed: str) -> None:
        self._running.flush()
        deeds = self._running.workers.allgather(deed)
        if other := next((i for i, theirs in enumerate(deeds) if theirs != deeds[0]), 0):
            raise InputError(
                f"worker 0 {deeds[0]} where worker {other} {deeds[other]}. Every worker must do "
                "these things, in the same order."
            )

    def _get(self, call: str | None) -> State:
        """All but the sparse rows. Without a `call`, the workers have just met."""
        if call:
            self._meet(call)
        self._command("get")
        state = self._from_first(self._state.get())
        self._refresh()
        return state

    def _rows(self, names: Collection[str]) -> Iterator[tuple[str, Array, Array]]:
        """After a meeting: these embeddings' ids and whole rows, a few at a time."""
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
        """After a meeting: replace parts of the state with the first worker's.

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

    def _registered_state(self) -> State:
        return {name: stateful.state_dict() for name, stateful in self._registered.items()}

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
