"""Asynchronous servers that make one update from any K pushes, as in GBA and FedBuff
(Nguyen et al., AISTATS 2022).

An update has a synchronous strategy's batch size, but nobody waits for the slowest worker: a fast
one simply supplies more of the pushes. A flush makes a smaller update of what is left.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from psbench.config import Option
from psbench.ps.peer import Peer, Pushed
from psbench.ps.server import Server
from psbench.strategies.ps_async import AsynchronousServer


class BufferingServer(Server):
    _buffer: Sequence[Pushed] = ()

    def update(self, peers: Sequence[Peer]) -> None:
        self._buffer = [*self._buffer, *(peer.pushed().copy() for peer in peers)]
        if len(self._buffer) == self.pushes_per_update:
            self.flush()

    def flush(self) -> None:
        pushes, self._buffer = self._buffer, ()
        if pushes:
            self.meter.enter("update")  # a flush may come with no push
            self.apply(pushes)


class Buffered(AsynchronousServer):
    server_class = BufferingServer
    defaults: ClassVar = {
        "buffer_pushes": Option(
            None,
            "ps-buffered: pushes in an update. Default: one for each worker.",
            type=int | None,
            least=1,
            most=4096,
        )
    }

    @classmethod
    def options_for(cls, options: Mapping[str, Any], workers: int) -> Mapping[str, Any]:
        pushes = options.get("buffer_pushes") or workers
        return {**super().options_for(options, workers), "buffer_pushes": pushes}

    @classmethod
    def pushes_per_update(cls, options: Mapping[str, Any]) -> int:
        return options["buffer_pushes"]
