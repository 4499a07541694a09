"""Synchronous parameter servers (Li et al., OSDI 2014).

A server averages all workers' gradients, applies them once, and only then replies. So every step
waits for the slowest worker. While a worker computes, the servers find the rows of its next step.
"""

from psbench.ps import piece_count, row_piece_count
from psbench.strategies.base import Job, Pull, Stage
from psbench.strategies.parameter_server import ParameterServer
from psbench.traffic import (
    Amounts,
    Layout,
    Sizes,
    Work,
    computing,
    overlapped,
    round_trip,
    with_buffers,
)


class SynchronousServer(ParameterServer):
    synchronous = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.backend.on_host and self._sparse_tables:  # routing would wait for a GPU
            self.lookahead, self.ahead = 2, Stage.FOUND

    def find(self, pull: Pull) -> None:
        self.client.find(pull.state)

    @staticmethod
    def amounts(sizes: Sizes, at: Layout, dense: bool = True) -> Amounts:
        own, workers = sizes.rows(1), at.workers
        dense_bytes, held = (sizes.dense_bytes, sizes.dense_held_bytes) if dense else (0, 0)
        merge = workers * (own.merge_bytes + dense_bytes) if workers > 1 else 0
        serve = merge + sizes.rows(workers).held_bytes + held + workers * own.weight_bytes
        finding = Work(touched_bytes=workers * (own.lookup_bytes - own.weight_bytes) / at.servers)
        stages = round_trip(
            sizes, at, own.keyed_bytes + dense_bytes, serve, own.weight_bytes + dense_bytes
        )
        early_bytes = dense_bytes * (1 - 1 / piece_count(dense_bytes / at.servers))
        if len(at.workers_on) > 1:
            wire_s = 8 * own.weight_bytes / at.servers / at.site.bits_per_s
            early_bytes += own.weight_bytes * (1 - 1 / row_piece_count(wire_s, sizes.sparse_tables))
        stages = overlapped(stages, early_bytes / max(own.weight_bytes + dense_bytes, 1))
        stages = [computing(sizes)._replace(server=finding), *stages]
        return with_buffers(sizes, at, stages, own.keyed_bytes, dense_copies=int(dense))
