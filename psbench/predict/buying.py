"""What to buy: the hours and the cost of a real job on each cluster, and which is best."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from psbench.cluster.cards import CARDS
from psbench.predict.calibration import Calibration
from psbench.predict.learning import Learning
from psbench.predict.machines import Candidate
from psbench.predict.speed import Doubt, Forecast, Prediction

_HOUR_S, _TIE = 3600, 1.15


@dataclass(frozen=True, kw_only=True)
class RealJob:
    samples: float  # that one worker would need to reach the target
    rows: float | None = None  # of all sparse tables
    node_bytes: float | None = None
    price: float | None = None  # of a node for an hour
    deadline_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class Offer:
    """One strategy on one cluster."""

    cluster: Candidate
    prediction: Prediction
    spare_nodes: int  # that it uses
    hourly: float  # the price of its nodes
    least_hours: float  # if more workers needed no more samples
    samples_factor: float | None  # None where no run shows how many samples it needs
    doubts: dict[str, Doubt]  # on its hours and its cost, by their cause
    extrapolated: bool  # to a larger batch, or more staleness, than any run had
    fullness: float  # of the fullest memory
    deadline_h: float

    @property
    def nodes(self) -> int:
        return self.cluster.site.hardware.nodes + self.spare_nodes

    @property
    def hours(self) -> float:
        return (self.samples_factor or 1) * self.least_hours

    @property
    def cost(self) -> float:
        return self.hours * self.hourly

    @property
    def doubt(self) -> Doubt:
        return Doubt.together(list(self.doubts.values()))

    @property
    def fits(self) -> bool:
        return self.fullness <= 1

    @property
    def in_time(self) -> bool:
        return self.hours <= self.deadline_h

    @property
    def machines(self) -> tuple[str, ...]:
        return (self.cluster.machine.name, self.cluster.spare.name)[: 1 + bool(self.spare_nodes)]


class Advice:
    def __init__(
        self,
        job: RealJob,
        calibration: Calibration,
        learning: Learning,
        clusters: Sequence[Candidate],
        forecasts: Sequence[Forecast],
    ) -> None:
        self.job, self.calibration, self.learning = job, calibration, learning
        self.forecasts = {forecast.site: forecast for forecast in forecasts}
        self.offers = [
            self._offer(cluster, prediction)
            for cluster in clusters
            for prediction in self.forecasts[cluster.site].predictions
            if prediction.servers or cluster.spare is cluster.machine
        ]
        self.known = [offer for offer in self.offers if offer.fits and offer.samples_factor]
        self.cheapest = self.best(lambda offer: offer.in_time)
        self.fastest = min(self.known, key=lambda offer: (offer.hours, offer.cost), default=None)
        self.choice = self.cheapest or self.fastest

    def best(self, wanted: Callable[[Offer], object]) -> Offer | None:
        """Of such offers, the cheapest in time, or else the fastest."""
        return min(filter(wanted, self.known), key=_merit, default=None)

    def lines(self) -> list[list[Offer]]:
        """The offers that differ only in their size."""
        lines: dict[object, list[Offer]] = {}
        for own in self.known:
            size = {"nodes": 0, "spare_nodes": bool(own.spare_nodes)}
            shape = vars(own.cluster.site.hardware) | size
            lines.setdefault((own.prediction.strategy, own.machines, *shape.values()), []).append(
                own
            )
        return list(lines.values())

    def shortlist(self) -> list[Offer]:
        """The best size of each strategy on each machine, and then the fastest of all."""
        ranked = sorted((min(line, key=_merit) for line in self.lines()), key=_merit)
        return ranked + [own for own in [self.fastest] if own and own not in ranked]

    def ties_with(self, offer: Offer, other: Offer) -> bool:
        """Closer than predictions can be told apart, even on one kind of machine."""
        ours, theirs = (
            own.cost if offer.cost or other.cost else own.hours for own in (offer, other)
        )
        return offer.in_time == other.in_time and max(ours, theirs) <= _TIE * min(ours, theirs)

    def _offer(self, cluster: Candidate, prediction: Prediction) -> Offer:
        job, (site, machine, spare) = self.job, cluster
        factor = self.learning.factor(
            prediction.strategy, prediction.update_samples, prediction.staleness, job.samples
        )
        doubts = dict(prediction.doubts)
        if factor:
            doubts["learning"] = Doubt(factor.low / factor.likely, factor.high / factor.likely)
        spare_nodes = site.hardware.spare_nodes if prediction.servers else 0
        return Offer(
            cluster=cluster,
            prediction=prediction,
            spare_nodes=spare_nodes,
            hourly=site.hardware.nodes * machine.price + spare_nodes * spare.price,
            least_hours=job.samples / prediction.samples_per_s / _HOUR_S,
            samples_factor=factor and factor.likely,
            doubts=doubts,
            extrapolated=bool(factor and factor.extrapolated),
            fullness=max(
                prediction.node_bytes / max(machine.memory_bytes, 1),
                prediction.spare_node_bytes / max(spare.memory_bytes, 1),
                prediction.gpu_bytes / CARDS[site.hardware.gpu].memory_bytes,
            ),
            deadline_h=(job.deadline_s or math.inf) / _HOUR_S,
        )


def _merit(offer: Offer) -> tuple[float, ...]:
    return (0, offer.cost, offer.hours) if offer.in_time else (1, offer.hours, offer.cost)
