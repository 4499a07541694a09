"""What a run will measure: the same data, model and samples under each strategy."""

import math
from dataclasses import dataclass, replace

from psbench.bench import defaults
from psbench.cluster.topology import Cluster, Team
from psbench.config import Settings
from psbench.data.dataset import Dataset
from psbench.models import MODELS
from psbench.models.base import Model
from psbench.strategies.base import Job, Strategy
from psbench.tables.backend import Backend
from psbench.tables.optimizers import Optimizer

# Where accuracy is measured, in 16ths of the run: densest early, where it changes fastest.
_MARKS = (1, 2, 3, 4, 6, 8, 10, 13, 16)


@dataclass(frozen=True, kw_only=True)
class Entrant:
    name: str
    kind: type[Strategy]
    team: Team
    global_batch: int

    @property
    def batch_size(self) -> int:
        workers = len(self.team.roles.workers) if self.kind.synchronous else 1
        return math.ceil(self.global_batch / workers)


@dataclass(frozen=True, kw_only=True)
class Plan:
    cluster: Cluster
    settings: Settings  # resolved
    dataset: Dataset
    backend: Backend

    def entrant(self, name: str, kind: type[Strategy]) -> Entrant:
        """Collective. Raises CannotRunError where the strategy does not suit the cluster."""
        roles = kind.roles(self.cluster, self.settings)
        workers = len(roles.workers) if kind.synchronous else 1
        global_batch = self.settings.global_batch or workers * (self.settings.batch_size or 0)
        return Entrant(
            name=name, kind=kind, team=self.cluster.team(roles), global_batch=global_batch
        )

    def model(self, backend: Backend | None = None, dtype: str = "float32") -> Model:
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
        return Job(
            team=entrant.team,
            tables=[
                replace(t, optimizer=sparse if t.sparse else dense, seed=seed, ctr=t.ctr and ctr)
                for t in model.tables
            ],
            initial=model.initial_weights(seed)
            if self.cluster.rank == entrant.team.roles.workers[0]
            else {},
            backend=self.backend,
            settings=settings,
        )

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
