"""The checks that every built-in strategy passes, for a strategy from elsewhere."""

from dataclasses import replace
from typing import Any

from psbench.bench.checks import audit, check
from psbench.bench.defaults import with_known_names
from psbench.bench.measure import measure
from psbench.bench.planning import make_plan
from psbench.cluster.joining import cluster_of
from psbench.data.dataset import Dataset
from psbench.data.generated import WORKLOADS, HiddenModel
from psbench.errors import CannotRunError
from psbench.library.placement import settings_for
from psbench.strategies.base import Strategy

_ROWS, _SAMPLES = 1001, 4004  # so that the last batches are unequal
_LEAST_AUC = 0.65  # the built-in strategies pass 0.75


def check_strategy(strategy: str | type[Strategy], comm: object = None, **options: Any) -> str:
    """Collective. Raises AssertionError on every rank if it fails; else says what it proved."""
    kind, settings = settings_for(strategy, options)
    small = replace(
        settings,
        strategies="single",
        strategy_options=None,
        batch_size=8,
        samples=_SAMPLES,
        width=4,
        lr=0.05,
    )
    workload = replace(
        WORKLOADS["sparse"], slots=3, ids_per_slot=20, mean_keys_per_slot=2, features=2
    )
    [(rows, _)] = HiddenModel(workload, seed=0).chunks(2 * _ROWS, stream=1)
    dataset = Dataset(
        train=rows.slice(0, _ROWS), validation=rows.slice(0, 0), test=rows.slice(_ROWS, len(rows))
    )
    plan = make_plan(cluster_of(comm, settings.timeout), with_known_names(small), dataset)
    plan = replace(
        plan, settings=replace(plan.settings, strategy_options=settings.strategy_options)
    )
    try:
        entrant = plan.entrant(settings.strategies, kind)
    except CannotRunError as error:
        raise AssertionError(f"it cannot run on these ranks: {error}") from error
    verdict = check(plan, entrant)
    if not verdict.passed:
        raise AssertionError(verdict.detail)
    run = measure(plan, entrant, plan.model(), [_SAMPLES // 2, _SAMPLES], repeat=0)
    if failure := audit(run, _SAMPLES):
        raise AssertionError(failure.detail)
    if not (auc := run.curve[-1].auc or 0) > _LEAST_AUC:
        raise AssertionError(f"it did not learn: AUC {auc:.2f}")
    return f"{verdict.detail}; it trains on each sample once, and learns"
