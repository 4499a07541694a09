"""A strategy on a cluster: each rank's role and device, and the session in which they run a job."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from psbench import machine
from psbench.cluster.codecs import compression
from psbench.cluster.devices import Devices
from psbench.cluster.topology import Cluster, RoleOptions, Team, on_gpus
from psbench.config import choose, listed
from psbench.errors import CannotRunError, InputError
from psbench.runtime import shrinking
from psbench.runtime.settings import Settings
from psbench.runtime.state import put_rows
from psbench.strategies import FLAGS, STRATEGIES, declared, require_strategy
from psbench.strategies.base import Job, Strategy, TableNames
from psbench.strategies.trainers import TrainerGroup, leaders_job
from psbench.strategies.wrappers import TopK, started
from psbench.tables.backend import Backend, cpu_backend
from psbench.tables.bounds import Bounds
from psbench.tables.spec import Contents, TableSpec
from psbench_kernels import Array

Outcome = TypeVar("Outcome")

_BOUNDS = ("admit_after", "capacity", "expire_after", "show_decay")
_KEYWORDS = (*RoleOptions.declared(), *FLAGS, "compress", "seed", *_BOUNDS)
_LIBRARY_TIMEOUT_S = 1800.0  # a user's program may do much between two steps


@dataclass(frozen=True, kw_only=True)
class Placement:
    name: str
    kind: type[Strategy]
    options: Mapping[str, Any]  # the strategy's own
    compress: str | None
    bounds: Bounds  # of every table that has a row for any key
    seed: int
    cluster: Cluster
    team: Team
    backend: Backend  # this rank's, in its role
    devices: Devices
    batch_size: int  # per worker, at most
    global_batch: int  # of a turn: all workers' batches, or else one worker's or trainer's

    @property
    def update_batch(self) -> int:
        """The samples in an update."""
        return self.global_batch * self.kind.pushes_per_update(self.options)

    @property
    def is_first_worker(self) -> bool:
        return self.cluster.rank == self.team.roles.workers[0]

    def job(self, tables: Sequence[TableSpec], initial: Mapping[str, Array], **more: Any) -> Job:
        """`more` are further fields of the job. It refuses what the strategy cannot do."""
        open_ended = [table.name for table in tables if table.sparse and not table.members]
        if self.bounds.any and tables and not open_ended:
            raise InputError(
                "this model has no table that grows with its keys. Drop --admit-after, --capacity "
                "and --expire-after."
            )
        tables = [replace(t, bounds=self.bounds) if t.name in open_ended else t for t in tables]
        job = Job(
            team=self.team,
            tables=[replace(table, seed=self.seed) for table in tables],
            initial=initial,
            backend=self.backend,
            devices=self.devices,
            options=self.options,
            compress=self.compress,
            **more,
        )
        names = [table.name for table in tables]
        for option, kind in declared(self.kind).items():
            chosen = listed(self.options[option] or "") if isinstance(kind, TableNames) else []
            if unknown := [name for name in chosen if name not in names]:
                raise InputError(
                    f"the model has no table {unknown[0]!r}. Its tables: {', '.join(names)}."
                )
        if self.compress and any(table.dtype != "float32" for table in tables):
            raise InputError("compress needs float32 parameters: convert them, or drop it.")
        # Top-k needs all of a gradient, so none can leave before.
        overlap = job.overlap and self.kind.synchronous and not self.devices.gpu_of
        overlap = overlap and compression(self.compress)[0] != "topk"
        return replace(job, overlap=overlap and self.cluster.everyone.allows_threads)


def place(
    cluster: Cluster,
    settings: Settings,
    name: str,
    kind: type[Strategy],
    devices: Devices,
    backend: Backend,
    absent: Collection[int] = (),
) -> Placement:
    """Collective. Raises CannotRunError where the strategy does not suit the cluster.

    `absent` ranks can serve, but cannot be workers.
    """
    obstacle = kind.obstacle_to(settings.bounds)
    if kind.sends_gradients and compression(settings.compress)[1]:
        obstacle = "top-k compression keeps a row for every key on each worker"
    if settings.bounds.any and obstacle:
        raise CannotRunError(f"it cannot bound its tables, since {obstacle}")
    roles = kind.roles(cluster, settings)
    roles = replace(roles, workers=tuple(rank for rank in roles.workers if rank not in absent))
    devices = devices if kind.runs_on_gpus else Devices()
    if devices.gpu_of:
        servers_stay = roles.servers and (settings.server_nodes or settings.server_device == "cuda")
        roles = on_gpus(roles, devices.gpu_of, range(cluster.size) if servers_stay else absent)
    if settings.server_device == "cuda" and not devices.gpu_of.keys() >= set(roles.servers):
        raise CannotRunError("a server has no GPU. Use --server-device auto, or --share-gpus on")
    if roles.servers and settings.ranks_per_trainer > 1:
        roles = replace(roles, ranks_per_trainer=settings.ranks_per_trainer)
    team = cluster.team(roles)
    team = replace(team, threads=settings.threads or team.threads)
    sharers = min(roles.ranks_per_trainer, max(map(len, team.worker_nodes)))
    if kind.synchronous:
        sharers = len(roles.workers)
    options = kind.options_for(settings.options_of(kind), len((team.leaders or team).roles.workers))
    global_batch = math.ceil((settings.global_batch or 0) / kind.pushes_per_update(options))
    global_batch = global_batch or sharers * (settings.batch_size or 0)
    on_cpu = not kind.runs_on_gpus or (
        cluster.rank in roles.servers and settings.server_device == "cpu"
    )
    return Placement(
        name=name,
        kind=kind,
        options=options,
        compress=settings.compress,
        bounds=settings.bounds,
        seed=settings.seed,
        cluster=cluster,
        team=team,
        batch_size=math.ceil(global_batch / sharers),
        global_batch=global_batch,
        backend=cpu_backend() if on_cpu else backend,
        devices=devices,
    )


@contextmanager
def required(what: str) -> Iterator[None]:
    """For a user who chose one strategy: it cannot be skipped."""
    try:
        yield
    except CannotRunError as error:
        raise InputError(f"{what} cannot run here: {error}.") from error


def from_keywords(
    strategy: str | type[Strategy], keywords: Mapping[str, Any]
) -> tuple[str, type[Strategy], Settings]:
    """The name, the class and the settings that a user's program asks for."""
    if isinstance(strategy, str):
        kind = STRATEGIES[name := STRATEGIES.spelled(strategy)]
    else:
        kind = require_strategy(strategy, name := getattr(strategy, "__name__", repr(strategy)))
    own = [option for option, value in declared(kind).items() if value is not FLAGS.get(option)]
    ours: dict[str, Any] = {"timeout": _LIBRARY_TIMEOUT_S}
    for option in keywords.keys() - own:
        ours[choose("option", option, [*_KEYWORDS, *own])] = keywords[option]
    options = {option: keywords[option] for option in own if keywords.get(option) is not None}
    return name, kind, Settings(options=options, device="cpu", **ours).for_strategies([kind])


@contextmanager
def threads_of(job: Job) -> Iterator[None]:
    """Give the kernels this rank's threads, and BLAS too if the model needs that."""
    from psbench_kernels.cpu.threads import limited_to  # Numba takes a while to import

    threads = job.team.threads if job.team.members else 1
    with machine.limit_pools(threads if job.uses_blas_threads else 1), limited_to(threads):
        yield


class Session:
    """One rank's role in a job. All is collective over the team's members.

    Between calls of `run`, every push is applied and each rank may read or change its `holding`.
    """

    def __init__(self, kind: type[Strategy], job: Job) -> None:
        self.job, team, self._limits = job, job.team, ExitStack()
        self._limits.enter_context(threads_of(job))
        self.strategy = _worker(kind, job) if team.workers else None
        self.server = kind.server(leaders_job(job)) if team.servers else None
        holder = self.strategy or self.server
        self.holding = holder.holding if holder else None
        # Whether it may change its holding: of the workers that share one, only the first does.
        firsts = [node[0] for node in team.worker_nodes]
        self.first_on_node = not team.workers or team.workers.rank in firsts
        self._is_bounded = any(table.is_bounded for table in job.tables)
        if job.initial_rows and team.members:
            if self.holding and (self.first_on_node or not self.holding.shared):
                for chunk in job.initial_rows():
                    put_rows(self.holding, *chunk)
            team.members.barrier()

    def run(self, work: Callable[[Strategy], Outcome]) -> Outcome | None:
        """Workers call `work`, while servers serve them."""
        # Overflow is reported once, as divergence, and not by NumPy on every rank.
        with np.errstate(all="ignore"):
            if self.server:
                self.server.serve()
                while self._is_interrupted(False):
                    self.shrink()
                    self.server.serve()
            if not self.strategy:
                return None
            outcome = work(self.strategy)
            self.strategy.pause()
            self._is_interrupted(False)
            return outcome

    def shrink(self) -> None:
        """Between calls of `run`."""
        shrinking.shrink(self.job, self.holding, self.first_on_node)

    def shrink_now(self) -> None:
        """All workers call it from their `work`, and the servers join them."""
        assert self.strategy is not None
        self.strategy.pause()
        if self._is_interrupted(True):
            self.shrink()

    def _is_interrupted(self, first_workers_word: bool) -> bool:
        assert self.job.team.members is not None
        return self._is_bounded and self.job.team.members.broadcast(first_workers_word)

    def close(self) -> None:
        self._limits.close()
        if self.strategy:
            self.strategy.close()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # CannotRunError is raised on all workers alike. After any other error they cannot meet.
        if error is None or isinstance(error, CannotRunError):
            self.close()


def run_job(
    kind: type[Strategy], job: Job, work: Callable[[Strategy], Outcome], keep: bool = False
) -> tuple[Outcome | None, dict[str, Contents]]:
    """What `work` returned and, if `keep`, the tables that this rank ended with."""
    with Session(kind, job) as session:
        outcome = session.run(work)
        return outcome, session.holding.store.contents() if keep and session.holding else {}


def _worker(kind: type[Strategy], job: Job) -> Strategy:
    strategy = TrainerGroup(job, kind) if job.team.trainer else started(kind, job)
    if (share := compression(job.compress)[1]) and kind.sends_gradients:
        strategy = TopK(job, strategy, share)
    return strategy
