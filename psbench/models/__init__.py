"""Models: they compute gradients, and know nothing of where weights live."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from psbench.config import COMMON, Options, option
from psbench.models.additive import Additive, FusedDeepFm
from psbench.models.base import Design, Model
from psbench.models.dlrm import Dlrm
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
        return FusedDeepFm(design)
    return Additive(design, linear=True, pairs=True, hidden=(HIDDEN, TOP))


def mlp(design: Design) -> Model:
    """About 4 million dense weights."""
    return Additive(design, hidden=(2048, 1536, 512))


MODELS: dict[str, Callable[[Design], Model]] = {
    "logistic": logistic,
    "fm": fm,
    "deepfm": deepfm,
    "dlrm": Dlrm,
    "mlp": mlp,
}
