"""What to buy: the hours and the cost of a real job on each cluster, and which is best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np

from psbench.errors import InputError
from psbench.predict import Calibration, Forecast, Prediction, batch_of
from psbench.record import Record, Result, crossing
from psbench.traffic import Site

_HOUR_S = 3600


@dataclass(frozen=True, kw_only=True)
class RealJob:
    samples: float  # that one worker would need to reach the target
    rows: float | None = None  # of all sparse tables
    node_bytes: float | None = None
    price: float | None = None  # of a node for an hour
    deadline_s: float | None = None


class Growth(NamedTuple):
    factor: float  # on the samples that one worker needs; infinite where the target was missed
    extrapolated: bool


class SampleNeeds:
    """How the samples that each strategy needs for the target grow with its workers."""

    def __init__(self, records: Sequence[Record], batch: float) -> None:
        """A worker with another batch counts as that share of a worker with this one."""
        metric, targets = records[0].metric, [r.target for r in records if r.target is not None]
        if not targets:
            raise InputError("no record has a target, so none says how many samples are needed.")
        self.target = min(targets, key=metric.merit)  # every race got at least this far
        needs: dict[str, dict[float, list[float]]] = {}
        for record in records:
            for result in filter(_is_sound, record.results):
                curves = (crossing(repeat.curve, self.target, metric) for repeat in result.repeats)
                need = median(reached[1] if reached else math.inf for reached in curves)
                workers = result.workers * batch_of(result) / batch
                needs.setdefault(result.strategy, {}).setdefault(workers, []).append(need)
        self._needs = {
            name: {workers: geometric_mean(own) for workers, own in sorted(by_workers.items())}
            for name, by_workers in needs.items()
        }
        reached = [p for own in self._needs.values() for p in own.items() if p[1] < math.inf]
        if not reached:
            raise InputError("no strategy reached the target. Run again with an easier --target.")
        self.fewest_workers, self.least_samples = min(reached)

    def growth(self, strategy: str, workers: int) -> Growth | None:
        """Between runs, a power law. Past the last, each worker adds as much as the last did."""
        if strategy not in self._needs:
            return None
        points = {self.fewest_workers: self.least_samples} | self._needs[strategy]
        x, y = np.array(sorted(points.items())).T
        beyond = bool(workers > x[-1])
        if np.isinf(y[min(np.searchsorted(x, workers), len(x) - 1)]):
            return Growth(math.inf, beyond)
        x, y = x[np.isfinite(y)], y[np.isfinite(y)]
        need = math.exp(np.interp(math.log(workers), np.log(x), np.log(y)))
        if beyond and len(x) > 1:
            need += max(0, (y[-1] - y[-2]) / (x[-1] - x[-2])) * (workers - x[-1])
        return Growth(max(1.0, float(need / self.least_samples)), beyond)


def _is_sound(result: Result) -> bool:
    passed = result.check and result.check.passed
    return bool(passed and result.repeats and result.global_batch and not result.diverged)


@dataclass(frozen=True, kw_only=True)
class Offer:
    """One strategy on one cluster."""

    site: Site
    prediction: Prediction
    nodes: int  # that are paid for
    least_hours: float  # if more workers needed no more samples
    # None where no run shows how many samples it needs, or where a run missed the target.
    samples_factor: float | None
    hours: float | None
    cost: float | None  # in node-hours, if there is no price
    measured: bool
    extrapolated: bool  # to more workers than any run had
    fits: bool
    in_time: bool


class Advice:
    def __init__(
        self, job: RealJob, calibration: Calibration, forecasts: Sequence[Forecast]
    ) -> None:
        self.job, self.calibration = job, calibration
        self.needs = SampleNeeds(calibration.records, calibration.batch)
        self.offers = [
            self._offer(forecast.site, prediction)
            for forecast in forecasts
            for prediction in forecast.predictions
        ]
        self.known = [offer for offer in self.offers if offer.fits and offer.hours]
        in_time = [offer for offer in self.known if offer.in_time]
        self.cheapest = min(in_time, key=lambda offer: (offer.cost, offer.hours), default=None)
        self.fastest = min(self.known, key=lambda offer: (offer.hours, offer.cost), default=None)

    def shortlist(self) -> list[Offer]:
        """Each cluster's soonest strategy, and then the best case of each that has no hours."""
        by_site: dict[Site, Offer] = {}
        for offer in sorted(self.known, key=lambda offer: offer.hours or 0):
            by_site.setdefault(offer.site, offer)
        unmeasured: dict[str, Offer] = {}
        for offer in sorted(self.offers, key=lambda offer: offer.least_hours * offer.nodes):
            if offer.fits and not offer.measured:
                unmeasured.setdefault(offer.prediction.strategy, offer)
        named = [*by_site.values(), self.cheapest]
        return [*(offer for offer in self.known if offer in named), *unmeasured.values()]

    def _offer(self, site: Site, prediction: Prediction) -> Offer:
        job, growth = self.job, self.needs.growth(prediction.strategy, prediction.workers)
        nodes = site.nodes + (site.server_nodes if prediction.servers else 0)
        least_hours = job.samples / prediction.samples_per_s / _HOUR_S
        factor = growth.factor if growth and growth.factor < math.inf else None
        hours = factor and factor * least_hours
        return Offer(
            site=site,
            prediction=prediction,
            nodes=nodes,
            least_hours=least_hours,
            samples_factor=factor,
            hours=hours,
            cost=hours and hours * nodes * (job.price or 1),
            measured=growth is not None,
            extrapolated=bool(growth and growth.extrapolated),
            fits=prediction.node_bytes <= (job.node_bytes or math.inf),
            in_time=bool(hours and hours * _HOUR_S <= (job.deadline_s or math.inf)),
        )
