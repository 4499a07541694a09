"""Dense allreduces that begin while the backward pass is still running."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from psbench.cluster.codecs import Codec
from psbench.cluster.transport import Transport
from psbench_kernels import Array


class EarlySums:
    """Sums each table's gradient, weighted by samples, on a communicator of its own.

    Nobody knows yet what the others will do, so every worker sums every dense table in every
    step, in the job's order. MPI moves nothing between calls: hence the thread.
    """

    def __init__(self, transport: Transport, codecs: Mapping[str, Codec]) -> None:
        self._transport, self._codecs = transport, codecs
        self._thread = ThreadPoolExecutor(1)
        self._begun: dict[str, Future[None]] = {}

    def begin(self, name: str, grads: Array, samples: int) -> None:
        self._begun[name] = self._thread.submit(self._sum, name, grads, samples)

    def finish(self, name: str, grads: Array, samples: int) -> None:
        if name in self._begun:
            self._begun.pop(name).result()
        else:
            self._sum(name, grads, samples)

    def close(self) -> None:
        self._thread.shutdown()
        self._transport.free()

    def _sum(self, name: str, grads: Array, samples: int) -> None:
        if samples > 1:
            grads *= samples
        self._transport.allreduce(grads, self._codecs.get(name))
