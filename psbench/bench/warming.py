"""Getting a strategy ready to be timed."""

from dataclasses import replace
from statistics import median

from psbench.bench.measure import measure
from psbench.bench.plan import Entrant, Plan

_WARM_UP_STEPS = 4
_THREAD_TRIALS, _TRIAL_STEPS = 3, 24


def warmed_up(plan: Plan, entrant: Entrant) -> Entrant:
    """Compiles all that will be timed. Where workers have cores to spare, it also finds out
    whether BLAS threads help: on small batches or a busy machine, they do harm."""
    trial_speed(plan, entrant, _WARM_UP_STEPS)
    threaded = entrant.team.workers and entrant.team.threads > 1 and entrant.backend.on_host
    if plan.settings.threads or not any(plan.cluster.everyone.allgather(bool(threaded))):
        return entrant
    plain = replace(entrant, team=replace(entrant.team, threads=1))
    gains = [trial_speed(plan, entrant) / trial_speed(plan, plain) for _ in range(_THREAD_TRIALS)]
    return entrant if median(gains) > 1 else plain


def trial_speed(plan: Plan, entrant: Entrant, steps: int = _TRIAL_STEPS) -> float:
    """Collective. Samples per second over the first few steps of each worker."""
    step_samples = len(entrant.team.roles.workers) * entrant.batch_size
    samples = min(steps * step_samples, plan.settings.samples or 0)
    model = plan.model(entrant.backend)
    return samples / measure(plan.for_warm_up(), entrant, model, [samples], repeat=0).seconds
