"""Synchronous parameter servers (Li et al., OSDI 2014).

A server averages all workers' gradients, applies them once, and only then replies. So every step
waits for the slowest worker. While a worker computes, the servers find the rows of its next step.
"""

from psbench.strategies.base import Job, Pull, Stage
from psbench.strategies.parameter_server import ParameterServer


class SynchronousServer(ParameterServer):
    synchronous = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if self._sparse_tables and not job.backend.is_gpu:  # routing would wait for a GPU
            self.lookahead, self.ahead = 2, Stage.FOUND

    def find(self, pull: Pull) -> None:
        self.client.find(pull.state)
