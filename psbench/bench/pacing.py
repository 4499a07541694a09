"""Models whose step takes another time than it does here: on a simulated GPU, or on a straggler."""

from contextlib import AbstractContextManager
from typing import Any

from psbench.cluster.cards import CARDS
from psbench.cluster.simulated.gpus import MOST_HOST_S
from psbench.cluster.simulated.scheduler import local
from psbench.data.batch import Batch
from psbench.models.base import Model
from psbench.runtime.footprint import model_facts
from psbench.runtime.placement import Placement
from psbench.runtime.plan import Plan
from psbench.strategies.base import Pull, Strategy
from psbench.tables.spec import Params
from psbench_kernels import Array


class Paced(Model):
    """Passes all on to a model that is arranged already. A subclass changes `gradients`."""

    def __init__(self, model: Model) -> None:
        self._model, self.tables = model, model.tables

    def attached(self, strategy: Strategy) -> AbstractContextManager[None]:
        return self._model.attached(strategy)

    def pull(self, strategy: Strategy, batch: Batch) -> Pull:
        return self._model.pull(strategy, batch)

    def end_step(self, strategy: Strategy, lr_scale: float) -> None:
        self._model.end_step(strategy, lr_scale)

    def initial_weights(self, seed: int) -> dict[str, Array]:
        return self._model.initial_weights(seed)

    def keys(self, batch: Batch) -> dict[str, Array]:
        return self._model.keys(batch)

    def logits(self, params: Params, batch: Batch) -> Array:
        return self._model.logits(params, batch)

    def gradients(self, params: Params, batch: Batch) -> tuple[Any, dict[str, Array]]:
        return self._model.gradients(params, batch)


def gpu_sample_s(plan: Plan[Any], placement: Placement) -> float | None:
    """Collective. The model's time for each sample of a batch, if GPUs are simulated."""
    if not ((hardware := plan.cluster.simulated) and placement.devices.gpu_of):
        return None
    size = placement.batch_size
    return (hardware.step or CARDS[hardware.gpu].step_s(model_facts(plan)[1], size)) / size


class OnSimulatedGpu(Paced):
    def __init__(self, model: Model, sample_s: float) -> None:
        super().__init__(model)
        self._sample_s = sample_s

    def gradients(self, params: Params, batch: Batch) -> tuple[Any, dict[str, Array]]:
        actor = local.actor
        actor.charge(len(batch) * self._sample_s)
        actor.most_work_s = 0
        outcome = self._model.gradients(params, batch)
        actor.charge(0)
        actor.most_work_s = MOST_HOST_S
        return outcome
