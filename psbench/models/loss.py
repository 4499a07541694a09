"""Log loss of logits."""

from psbench.tables.backend import Backend, Buffer
from psbench_kernels import Array


class LogLoss:
    def __init__(self, backend: Backend, dtype: str) -> None:
        self._xp = backend.xp
        self._losses, self._grads = Buffer(backend, dtype), Buffer(backend, dtype)

    def __call__(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        """The mean loss, and its gradient by each logit."""
        xp, share = self._xp, 1 / max(len(logits), 1)
        losses, grads = self._losses.empty(len(logits)), self._grads.empty(len(logits))
        xp.logaddexp(logits, 0, out=losses)
        xp.exp(xp.subtract(logits, losses, out=grads), out=grads)  # the sigmoid, without overflow
        grads -= labels
        grads *= share
        logits *= labels
        losses -= logits
        return losses.sum() * share, grads
