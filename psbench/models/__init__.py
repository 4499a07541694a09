"""Models: they compute gradients, and know nothing of where weights live."""

from dataclasses import dataclass
from typing import Protocol

from psbench.config import COMMON, Options, option
from psbench.data.batch import Batch
from psbench.models.additive import Additive, FusedDeepFm
from psbench.models.base import Model
from psbench.models.dlrm import Dlrm
from psbench.tables.backend import Backend
from psbench.tables.ctr import Ctr
from psbench_kernels.reference.deepfm import HIDDEN, TOP


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    title = "Model"
    model: str | None = option(
        None, "logistic, fm, deepfm, dlrm, mlp, or your module:function.", group=COMMON
    )
    width: int = option(16, "Embedding width.", least=1, most=4096)


class Maker(Protocol):
    def __call__(
        self, example: Batch, backend: Backend, dtype: str, width: int, ctr: Ctr | None = None
    ) -> Model:
        """A model for batches like `example`, with embeddings this wide, in a CTR table or not."""


def logistic(
    example: Batch, backend: Backend, dtype: str, width: int, ctr: Ctr | None = None
) -> Model:
    return Additive(example, backend, dtype, ctr, linear=True)


def fm(example: Batch, backend: Backend, dtype: str, width: int, ctr: Ctr | None = None) -> Model:
    return Additive(example, backend, dtype, ctr, width=width, linear=True, pairs=True)


def deepfm(
    example: Batch, backend: Backend, dtype: str, width: int, ctr: Ctr | None = None
) -> Model:
    if backend.fuses and example.slots > 1:
        return FusedDeepFm(example, backend, dtype, ctr, width)
    return Additive(
        example, backend, dtype, ctr, width=width, linear=True, pairs=True, hidden=(HIDDEN, TOP)
    )


def mlp(example: Batch, backend: Backend, dtype: str, width: int, ctr: Ctr | None = None) -> Model:
    """About 4 million dense weights."""
    return Additive(example, backend, dtype, ctr, width=width, hidden=(2048, 1536, 512))


MODELS: dict[str, Maker] = {
    "logistic": logistic,
    "fm": fm,
    "deepfm": deepfm,
    "dlrm": Dlrm,
    "mlp": mlp,
}
