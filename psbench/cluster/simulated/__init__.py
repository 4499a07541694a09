"""A cluster in one process: each rank runs its real code in a thread, on a virtual clock.

`scheduler` has the threads and their clocks, `network` the links, `communicator` MPI's calls, and
`collectives` what those take. `gpus` and `counting` stand in for cards.
"""

import json
import math
import mmap
import random
import sys
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Any, TypeVar, cast

import msgspec
import numpy as np

from psbench import machine
from psbench.cluster.ending import explained
from psbench.cluster.group import Group, Waiter
from psbench.cluster.hardware import MOST_RANKS, Hardware
from psbench.cluster.rollcall import RollCall
from psbench.cluster.simulated.collectives import Load
from psbench.cluster.simulated.communicator import Communicator, Members
from psbench.cluster.simulated.network import Network, Request, wait_until
from psbench.cluster.simulated.scheduler import Actor, Scheduler, local
from psbench.cluster.topology import Cluster, Place
from psbench.errors import InputError, PsbenchError
from psbench.record import SimulationError
from psbench_kernels import Array

Outcome = TypeVar("Outcome")


def simulate(
    hardware: Hardware, work: Callable[[Cluster], Outcome], timeout_s: float = math.inf
) -> list[Outcome]:
    """What `work` returns on each rank. The first failure on any ends all, and is raised here."""
    if hardware.ranks > MOST_RANKS:
        raise InputError(
            f"--simulate asks for {hardware.ranks:,} ranks, and takes at most {MOST_RANKS:,}. For "
            "more, simulate fewer and give the records to psbench predict."
        )
    scheduler, actors, outcomes = Scheduler(hardware), list[Actor](), dict[int, Outcome]()
    world = Members(Network(hardware, scheduler, actors), range(hardware.ranks))
    places = [
        Place(
            node=rank - rank % hardware.ranks_per_node,
            host="simulation",  # all have this machine's memory and files
            cores=list(range(hardware.pooled_cores)) if hardware.pooled_cores else [rank],
            launcher_cores=0,
            quota=None,
        )
        for rank in range(hardware.ranks)
    ]

    def live(rank: int) -> None:
        waiter = _Waiter(roll_call=_NoRollCall(), timeout_s=timeout_s)
        everyone = _Group(cast(Any, Communicator(world, rank)), waiter)
        outcomes[rank] = work(Cluster(everyone, places, hardware))

    # On one core, a thread finds the code and data that the last one left in its caches.
    with machine.on_one_core(), machine.limit_pools(1):
        actors += [scheduler.spawn(rank, 0, partial(live, rank)) for rank in range(hardware.ranks)]
        scheduler.run()
    if (error := scheduler.failure) is None:
        return [outcomes[rank] for rank in range(hardware.ranks)]
    blameless = scheduler.failed_rank is None or hardware.ranks == 1
    if isinstance(error, PsbenchError if blameless else InputError):
        raise error
    if not isinstance(error, Exception | SystemExit):
        raise error
    raise PsbenchError(
        f"simulated rank {scheduler.failed_rank} failed: {explained(error)}"
    ) from error


def network_busy_s(cluster: Cluster) -> tuple[float, float]:
    """`Network.busy_s` of a simulated cluster."""
    return cast(Communicator, cluster.everyone.comm).members.network.busy_s()


def measured_error() -> SimulationError:
    """As scripts/simulation-check last found it."""
    stored = json.loads(files(__package__).joinpath("measured_error.json").read_text())
    return msgspec.convert(stored["summary"], SimulationError)


class _NoRollCall(RollCall):
    """The scheduler sees a deadlock itself."""

    def __init__(self) -> None:
        self._blocked = {}

    def answer(self) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class _Waiter(Waiter):
    def until(self, ready: Callable[[], Any], what: str) -> Any:
        return wait_until(ready, what, self.timeout_s)


class _Group(Group):
    @property
    def request_class(self) -> Any:
        return Request

    @property
    def allows_threads(self) -> bool:
        return True

    def allgather(self, value: Any) -> list[Any]:
        """Decoded once for all ranks, which would otherwise cost their number squared."""

        def combine(given: list[str]) -> tuple[list[Any], Load]:
            load = self._own.costs.gathering(sum(map(len, given)))
            return [list(map(json.loads, given))] * self.size, load

        return list(self._own.meet("allgather", json.dumps(value), combine).Wait())

    def shared_memory(self, size_bytes: int) -> tuple[Array, Callable[[], None]]:
        load = self._own.costs.passing()

        def combine(_: object) -> tuple[list[Array], Load]:
            return [np.frombuffer(mmap.mmap(-1, size_bytes), np.uint8)] * self.size, load

        def free() -> None:
            local.actor.shares_memory -= 1

        local.actor.shares_memory += 1
        shared = self._own.meet("Allocate_shared", None, combine).Wait()
        # Like a real rank, each maps the pages for itself, and so pays for its own page faults.
        return machine.aligned_alias(shared), free

    def helper(self) -> Executor:
        return _Helper()

    def separate_generators(self) -> None:
        generators: list[Any] = [(random.getstate, random.setstate)]
        generators.append((np.random.get_state, np.random.set_state))
        if torch := sys.modules.get("torch"):
            generators.append((torch.get_rng_state, torch.set_rng_state))
        local.actor.scheduler.generators = generators

    def _duplicate(self) -> Any:
        return self._own.Dup()

    @property
    def _own(self) -> Communicator:
        return cast(Communicator, self.comm)


class _Helper(Executor):
    """A rank's second thread. Each call runs once the one before it has ended."""

    def __init__(self) -> None:
        self._last = Request()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        actor, earlier, future = local.actor, self._last, _Future()
        self._last = ended = Request(math.inf)  # a request can wake only one thread

        def work() -> None:
            earlier.Wait()
            future.request.outcome = fn(*args, **kwargs)
            future.request.finish(at_s := local.actor.now_s())
            ended.finish(at_s)

        actor.tick()
        actor.scheduler.spawn(actor.rank, actor.at_s, work)
        actor.mark()
        return future


class _Future(Future[Any]):
    def __init__(self) -> None:
        super().__init__()
        self.request = Request(math.inf)

    def result(self, timeout: float | None = None) -> Any:
        return self.request.Wait()
