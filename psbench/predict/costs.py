"""The price of each kind of work, from the CPU time that a run measured."""

from statistics import median
from typing import NamedTuple

import numpy as np

from psbench.errors import InputError
from psbench.predict.layout import Layout, Site
from psbench.predict.sizes import Sizes
from psbench.predict.steps import SCHEMES, Work
from psbench.record import Record, Result

# Strategies whose tables are served alike.
_NEAREST = {"ps-ssp": "ps-async", "downpour": "ps-async", "hybrid": "ps-sync"}


class Costs(NamedTuple):
    """CPU seconds for each unit of a `Work`."""

    sample_s: float
    touched_byte_s: float
    moved_byte_s: float

    def of(self, work: Work) -> float:
        return float(np.dot(self, work))


class Calibration:
    def __init__(self, record: Record) -> None:
        _require_usable(record)
        results = [r for r in record.results if r.strategy in SCHEMES and _is_plain(r)]
        if not results:
            raise InputError(
                "the record has no built-in strategy that crosses nodes, measured on 2 ranks or "
                "more. Make one with: mpirun -n 4 python -m psbench"
            )
        self.measured = {result.strategy: _measured(record, result) for result in results}
        self.batch = record.config.get("batch_size") or min(map(_batch, results))
        self.sizes = Sizes(record, self.batch)
        own = self.measured.values()
        # A waiting rank polls, which looks like moving bytes; the cheapest waited least.
        moved_byte_s = min(costs.moved_byte_s for costs in own)
        # BLAS threads spin too.
        plain = [self.measured[r.strategy] for r in results if r.threads == 1] or own
        self._usual = Costs(
            median(costs.sample_s for costs in plain),
            median(costs.touched_byte_s for costs in own),
            moved_byte_s,
        )

    def costs(self, strategy: str) -> Costs:
        """Work on tables has a price for each strategy that the record holds."""
        own = self.measured.get(strategy) or self.measured.get(
            _NEAREST.get(strategy, ""), self._usual
        )
        return self._usual._replace(touched_byte_s=own.touched_byte_s)


def _require_usable(record: Record) -> None:
    config = record.config
    if ":" in str(config.get("model")):
        raise InputError(
            f"the keys of your own model {config['model']} are not counted, so its traffic is "
            "unknown. Predict from a run of a built-in --model of like size."
        )
    if not record.tables:
        cause = "was made by an earlier psbench" if record.complete else "is of an unfinished run"
        raise InputError(f"the record has no table sizes or key overlap: it {cause}. Run again.")
    if record.cluster.device != "cpu":
        raise InputError("predict models CPU costs, and this run used a GPU. Use --device cpu.")
    if config.get("straggler") or config.get("ranks_per_trainer", 1) != 1:
        raise InputError(
            "predict models equal, ungrouped workers. Run again without --straggler and "
            "--ranks-per-trainer."
        )
    for name in ("merge_steps", "pull_every", "geo_steps"):
        if type(config.get(name)) is not int or config[name] < 1:
            raise InputError(f"the record is damaged: its {name} is no count. Run again.")


def _is_plain(result: Result) -> bool:
    measured = result.phases_cpu_s and result.samples and result.global_batch and result.workers
    return bool(measured) and result.workers + result.servers > 1 and not result.diverged


def _batch(result: Result) -> float:
    sharers = result.workers if SCHEMES[result.strategy].synchronous else 1
    return (result.global_batch or 0) / sharers


def _measured(record: Record, result: Result) -> Costs:
    """The run's CPU time in each kind of work, over how much of it the model counts there."""
    ranks, batch = result.workers + result.servers, _batch(result)
    nodes = record.cluster.nodes if ranks % max(record.cluster.nodes, 1) == 0 else 1
    site = Site(nodes=nodes, ranks_per_node=ranks // nodes, bits_per_s=1, latency_s=0)
    stages = (
        SCHEMES[result.strategy].round(Sizes(record, batch), Layout(site, result.servers)).stages
    )
    rounds = (result.samples or 0) / batch / result.workers
    worker = Work(*rounds * np.sum([stage.worker for stage in stages], axis=0))
    server = Work(*rounds * np.sum([stage.server for stage in stages], axis=0))

    def spent_s(phases: dict[str, float] | None, *names: str) -> float:
        return sum((phases or {}).get(name, 0) for name in names)

    tables_s = result.workers * spent_s(result.phases_cpu_s, "pull", "update")
    tables_s += result.servers * spent_s(result.server_phases_cpu_s, "pull", "update")
    touched = result.workers * worker.touched_bytes + result.servers * server.touched_bytes
    # Workers in lockstep wait for each other first, and only then move their bytes.
    moving = ("push", "wait") if result.servers else ("push",)
    return Costs(
        spent_s(result.phases_cpu_s, "compute") / worker.samples,
        tables_s / max(touched, 1),
        spent_s(result.phases_cpu_s, *moving) / max(worker.moved_bytes, 1),
    )
