"""Models: they compute gradients, and know nothing of where weights live."""

from collections.abc import Callable

from psbench.data.batch import Batch
from psbench.models.additive import Additive
from psbench.models.base import Model
from psbench.tables.backend import Backend


def logistic(example: Batch, backend: Backend, dtype: str, width: int) -> Model:
    return Additive(example, backend, dtype, linear=True)


def fm(example: Batch, backend: Backend, dtype: str, width: int) -> Model:
    return Additive(example, backend, dtype, width=width, linear=True, pairs=True)


def deepfm(example: Batch, backend: Backend, dtype: str, width: int) -> Model:
    return Additive(example, backend, dtype, width=width, linear=True, pairs=True, hidden=(64, 32))


def mlp(example: Batch, backend: Backend, dtype: str, width: int) -> Model:
    """About 4 million dense weights."""
    return Additive(example, backend, dtype, width=width, hidden=(2048, 1536, 512))


MODELS: dict[str, Callable[[Batch, Backend, str, int], Model]] = {
    "logistic": logistic,
    "fm": fm,
    "deepfm": deepfm,
    "mlp": mlp,
}
