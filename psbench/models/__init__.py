"""Models: they compute gradients, and know nothing of where weights live."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from psbench.config import COMMON, Options, option
from psbench.data.batch import Batch
from psbench.data.objectives import Objective
from psbench.models.additive import Additive
from psbench.models.base import Design, Model
from psbench.models.deepfm import CpuDeepFm, GpuDeepFm
from psbench.models.dlrm import Dlrm
from psbench.models.saved import Saved
from psbench.models.task import Task
from psbench_kernels import Array
from psbench_kernels.reference.deepfm import HIDDEN, TOP


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    title = "Model"
    model: str | None = option(
        None, "logistic, fm, deepfm, dlrm, mlp, or your module:function.", group=COMMON
    )
    width: int = option(16, "Embedding width.", least=1, most=4096)


def logistic(design: Design) -> Model:
    return Additive(replace(design, width=0), linear=True)


def fm(design: Design) -> Model:
    return Additive(design, linear=True, pairs=True)


def deepfm(design: Design) -> Model:
    if design.backend.fuses and design.example.slots > 1 and not design.objective.shape:
        return (CpuDeepFm if design.backend.on_host else GpuDeepFm)(design)
    return Additive(design, linear=True, pairs=True, hidden=(HIDDEN, TOP))


def mlp(design: Design) -> Model:
    """About 4 million dense weights."""
    return Additive(design, hidden=(2048, 1536, 512))


def _built(make: Callable[[Design], Model], design: Design) -> Model:
    if design.backend.on_host:
        return make(design)
    from psbench.models.replayed import Replayed  # it needs CUDA

    return Replayed(make(design), design)


MODELS: dict[str, Callable[[Design], Model]] = {
    make.__name__.lower(): partial(_built, make) for make in (logistic, fm, deepfm, Dlrm, mlp)
}


class BuiltIn(Task):
    """The task of each of `MODELS`: the label's own loss and metric, under `--optimizer`."""

    _pure = True

    @property
    def _can_be_saved(self) -> bool:
        return True

    def _predicting(self, label: Objective) -> Objective:
        return label

    def _model(self, design: Design) -> Model:
        return MODELS[design.name](design)

    def _served(self, design: Design, saved: Saved) -> Callable[[Batch], Array]:
        model = self._model(design)
        shapes = {t.name: ("rows", t.width) if t.sparse else (t.width,) for t in model.tables}
        saved.require_fit(shapes, saved.weights)
        return lambda batch: model.logits(saved.params(model.keys(batch)), batch)
