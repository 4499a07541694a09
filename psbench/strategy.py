"""For writing a strategy of your own. docs/library.md explains these names."""

from dataclasses import replace
from typing import Any

from psbench.bench import RunSettings
from psbench.bench.checks import audit, check
from psbench.bench.measure import measure
from psbench.cluster.program import Program
from psbench.config import Option
from psbench.data.dataset import Dataset
from psbench.data.generated import WORKLOADS, HiddenModel
from psbench.errors import CannotRunError
from psbench.runtime.placement import from_keywords
from psbench.runtime.plan import make_plan
from psbench.runtime.settings import with_known_names
from psbench.strategies import STRATEGIES
from psbench.strategies.base import Job, Strategy
from psbench.tables.spec import Contents, Params, Push
from psbench.tables.store import Holding, Store

__all__ = [
    "STRATEGIES",
    "CannotRunError",
    "Contents",
    "Holding",
    "Job",
    "Option",
    "Params",
    "Push",
    "Store",
    "Strategy",
    "check_strategy",
]

_ROWS, _SAMPLES = 1001, 4004  # so that the last batches are unequal
_LEAST_AUC = 0.65  # the built-in strategies pass 0.75


def check_strategy(strategy: str | type[Strategy], comm: object = None, **options: Any) -> str:
    """Collective. Raises AssertionError on every rank if it fails; else says what it proved."""
    name, kind, asked = from_keywords(strategy, options)
    small: dict[str, Any] = {"batch_size": 8, "samples": _SAMPLES, "width": 4, "lr": 0.05}
    settings = with_known_names(RunSettings(**vars(asked) | small))
    workload = replace(
        WORKLOADS["sparse"], slots=3, ids_per_slot=20, mean_keys_per_slot=2, features=2
    )
    [(rows, _)] = HiddenModel(workload, seed=0).chunks(2 * _ROWS, stream=1)
    dataset = Dataset(
        train=rows.slice(0, _ROWS), validation=rows.slice(0, 0), test=rows.slice(_ROWS, len(rows))
    )
    program = Program.of(comm, settings.timeout)
    plan = make_plan(program.cluster(settings.timeout, program.free_channel()), settings, dataset)
    try:
        placement = plan.place(name, kind)
    except CannotRunError as error:
        raise AssertionError(f"it cannot run on these ranks: {error}") from error
    verdict = check(plan, placement)
    if not verdict.passed:
        raise AssertionError(verdict.detail)
    run = measure(
        plan, placement, plan.model(placement.backend), [_SAMPLES // 2, _SAMPLES], repeat=0
    )
    if failure := audit(run, _SAMPLES):
        raise AssertionError(failure.detail)
    if not (auc := run.curve[-1].score or 0) > _LEAST_AUC:
        raise AssertionError(f"it did not learn: AUC {auc:.2f}")
    return f"{verdict.detail}; it trains on each sample once, and learns"
