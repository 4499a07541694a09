"""What a run will measure: the same data, model and samples under each strategy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from psbench.bench import defaults
from psbench.cluster.devices import Devices
from psbench.cluster.topology import Cluster, Team
from psbench.config import Settings
from psbench.data.dataset import Dataset
from psbench.errors import CannotRunError
from psbench.models import MODELS
from psbench.models.base import Model
from psbench.models.task import Task
from psbench.strategies.base import Job, Strategy
from psbench.strategies.trainers import in_trainer_groups
from psbench.tables.backend import Backend, cpu_backend
from psbench.tables.optimizers import Optimizer
from psbench.tables.spec import TableSpec
from psbench_kernels import Array

# Where accuracy is measured, in 16ths of the run: densest early, where it changes fastest.
_MARKS = (1, 2, 3, 4, 6, 8, 10, 13, 16)


@dataclass(frozen=True, kw_only=True)
class Entrant:
    name: str
    kind: type[Strategy]
    team: Team
    batch_size: int  # per worker, at most
    global_batch: int
    backend: Backend  # this rank's, in its role
    devices: Devices

    def whole_steps(self, marks: Sequence[int]) -> list[int]:
        """The marks, moved to where an update ends: a stop within one would cost a step more."""
        inner = {round(mark / self.global_batch) * self.global_batch for mark in marks[:-1]}
        return [*sorted(mark for mark in inner if 0 < mark < marks[-1]), marks[-1]]

    def job(
        self, tables: Sequence[TableSpec], initial: Mapping[str, Array], settings: Settings
    ) -> Job:
        return Job(
            team=self.team,
            tables=tables,
            initial=initial,
            backend=self.backend,
            devices=self.devices,
            settings=settings,
        )


def enter(
    cluster: Cluster,
    settings: Settings,
    devices: Devices,
    backend: Backend,
    name: str,
    kind: type[Strategy],
) -> Entrant:
    """Collective. Raises CannotRunError where the strategy does not suit the cluster."""
    roles = kind.roles(cluster, settings)
    devices = devices if kind.runs_on_gpus else Devices()
    if devices.gpu_of:  # ranks without a GPU serve, or sleep
        roles = replace(roles, workers=tuple(r for r in roles.workers if r in devices.gpu_of))
    if settings.server_device == "cuda" and not devices.gpu_of.keys() >= set(roles.servers):
        raise CannotRunError("a server has no GPU. Use --server-device auto, or --share-gpus on")
    if roles.servers and settings.ranks_per_trainer > 1:
        kind, roles = (
            in_trainer_groups(kind),
            replace(roles, ranks_per_trainer=settings.ranks_per_trainer),
        )
    team = cluster.team(roles)
    team = replace(team, threads=settings.threads or team.threads)
    sharers = min(roles.ranks_per_trainer, max(map(len, team.worker_nodes)))
    if kind.synchronous:
        sharers = len(roles.workers)
    global_batch = settings.global_batch or sharers * (settings.batch_size or 0)
    on_cpu = not kind.runs_on_gpus or (
        cluster.rank in roles.servers and settings.server_device == "cpu"
    )
    return Entrant(
        name=name,
        kind=kind,
        team=team,
        batch_size=math.ceil(global_batch / sharers),
        global_batch=global_batch,
        backend=cpu_backend() if on_cpu else backend,
        devices=devices,
    )


@dataclass(frozen=True, kw_only=True)
class Plan:
    cluster: Cluster
    settings: Settings  # resolved
    dataset: Dataset
    backend: Backend  # this rank's GPU, if it has one
    devices: Devices = field(default_factory=Devices)
    task: Task | None = None  # the user's own model
    checking: bool = False

    def entrant(self, name: str, kind: type[Strategy]) -> Entrant:
        return enter(self.cluster, self.settings, self.devices, self.backend, name, kind)

    def model(self, backend: Backend | None = None, dtype: str = "float32") -> Model:
        if self.task:
            return self.task._model(self.dataset.train, dtype, self.checking)
        assert self.settings.model is not None
        make = MODELS[self.settings.model]
        ctr = defaults.ctr_rule(self.settings)
        return make(self.dataset.train, backend or self.backend, dtype, self.settings.width, ctr)

    def job(
        self, entrant: Entrant, model: Model, seed: int, settings: Settings | None = None
    ) -> Job:
        """A fresh training of `model`, under these settings if not the plan's own."""
        settings = settings or self.settings
        dense, sparse = (
            Optimizer(name=name or settings.optimizer, lr=lr, l1=settings.l1, l2=settings.l2)
            for name, lr in zip(
                (settings.optimizer, settings.sparse_optimizer),
                defaults.learning_rates(settings, entrant.global_batch),
                strict=True,
            )
        )
        ctr = defaults.ctr_rule(settings, sparse.lr)
        return entrant.job(
            tables=[
                replace(t, optimizer=sparse if t.sparse else dense, seed=seed, ctr=t.ctr and ctr)
                for t in model.tables
            ],
            initial=model.initial_weights(seed)
            if self.cluster.rank == entrant.team.roles.workers[0]
            else {},
            settings=settings,
        )

    def compressing(self, method: str | None) -> "Plan":
        return replace(self, settings=replace(self.settings, compress=method))

    def for_warm_up(self) -> "Plan":
        """The same, with little to evaluate on."""
        test, validation = self.dataset.test, self.dataset.validation
        few = test.slice(0, min(len(test), self.cluster.size * 8))
        return replace(
            self, dataset=replace(self.dataset, test=few, validation=validation.slice(0, 0))
        )

    def marks(self, entrants: list[Entrant]) -> list[int]:
        """The sample counts at which every strategy stops to be evaluated."""
        samples, batches = self.settings.samples or 0, [e.global_batch for e in entrants] or [1]
        # Where they can, marks fall between the updates of every strategy.
        unit = math.lcm(*batches)
        if unit > samples // _MARKS[-1]:
            unit = max(batches)
        inner = {samples * mark // _MARKS[-1] // unit * unit for mark in _MARKS[:-1]}
        return sorted(inner - {0} | {samples})
