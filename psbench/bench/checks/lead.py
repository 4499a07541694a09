"""Bounded staleness: with one worker held back, the others reach the bound and never pass it.

Each worker counts its steps in a row of its own, so a pull shows how far everyone has got
without asking the server's own bookkeeping.
"""

import time
from dataclasses import replace

import numpy as np

from psbench.bench.checks.holdings import Mismatch
from psbench.bench.plan import Entrant, Plan
from psbench.strategies.base import Strategy
from psbench.strategies.session import run_job
from psbench.strategies.trainers import Trainer
from psbench.tables.spec import TableSpec
from psbench_kernels import Array

_LARGEST_BOUND = 16  # a larger one is the same code, and only takes longer to reach
_PATIENCE_S = 10.0
_TEMPTATION_S = 0.1  # time for a worker to pass the bound, if it can


def check_lead(plan: Plan, entrant: Entrant) -> str:
    settings = replace(plan.settings, staleness=min(plan.settings.staleness, _LARGEST_BOUND))
    bound = settings.staleness
    if entrant.team.leaders and issubclass(entrant.kind, Trainer):  # servers see only these
        entrant = replace(entrant, kind=entrant.kind.inner, team=entrant.team.leaders)
    job = entrant.job([TableSpec(name="steps", sparse=True, width=1)], {}, settings)

    def work(strategy: Strategy) -> int:
        rank, lead = strategy.workers.rank, 0
        if rank == 0:
            deadline = time.monotonic() + _PATIENCE_S
            while (_steps(strategy)[0][1:] <= bound).any() and time.monotonic() < deadline:
                time.sleep(0.005)
            time.sleep(_TEMPTATION_S)
        for step in range(bound + 3):
            steps, places = _steps(strategy)
            lead = max(lead, step - int(steps.min()))
            grads = np.zeros((len(steps), 1), np.float32)
            grads[places[rank]] = -1
            strategy.push({"steps": strategy.backend.to_device(grads)}, samples=1)
            strategy.end_step()
        strategy.flush()
        return max(strategy.workers.allgather(lead))

    lead, _ = run_job(entrant.kind, job, work)
    if len(entrant.team.roles.workers) == 1:
        return "a lone worker cannot lead"
    if lead is not None and lead != bound:
        raise Mismatch(f"a worker led the slowest by {lead} steps, where the bound is {bound}")
    return f"a worker reached the bound of {bound} steps and none passed it"


def _steps(strategy: Strategy) -> tuple[Array, Array]:
    """Each worker's applied steps, and where its row lies in the pull."""
    backend, keys = strategy.backend, np.arange(strategy.workers.size, dtype=np.uint64)
    values, places = map(
        backend.to_host, strategy.pull({"steps": backend.to_device(keys)}).rows["steps"]
    )
    return values[places, 0], places
