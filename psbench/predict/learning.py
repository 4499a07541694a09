"""How many samples a fleet needs, as a factor on those of one worker.

The *excess* of a run is its samples to some score, less one worker's. Between and beyond the runs
it follows a power of the batch or the staleness, and another of one worker's samples.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from statistics import median
from typing import NamedTuple

import numpy as np

from psbench.errors import InputError
from psbench.metric import Metric
from psbench.record import Point, Record, Result, crossing

# A batch and a delay say all about how these learn. The others keep copies, or withhold gradients.
_PLAIN = {"single", "allreduce", "sharded", "hybrid", "heter", "ps-sync", "hogwild"}
_PLAIN |= {"ps-async", "ps-ssp", "ps-buffered"}
_FITTED_SPAN = 8  # of one worker's samples, below the hardest target that a run reached
_USUAL_POWER, _ITS_WEIGHT = 1 / 3, 0.25  # it decides where a run reached few targets
_LONE = 2  # up to so many of one worker's batches, a run stands for one worker

Curves = list[list[Point]]


class Factor(NamedTuple):
    """On the samples that one worker needs."""

    low: float
    likely: float
    high: float
    extrapolated: bool  # to a batch or a staleness beyond all runs


class _Case(NamedTuple):
    """What the runs leave open."""

    noise: float  # on a measured excess
    power: Callable[[float], float]  # of one worker's samples beyond the runs, from the fitted one
    steeper: float  # added to the power of the batch or staleness, beyond the runs
    share: float  # one worker's, of the samples of the smallest run, if that had several


_CASES = (
    _Case(0.75, lambda fitted: 0, -0.25, 0.95),  # the excess is paid once
    _Case(1, lambda fitted: fitted, 0, 0.5),
    # It grows as it must to get from `ctr` to what large batches cost in MLPerf's DLRM.
    _Case(1.5, lambda fitted: max(0.75, (1 + fitted) / 2), 0.25, 0.125),
)


def is_of_learning(record: Record) -> bool:
    """Whether `learn` wrote it. Its times say nothing of any strategy."""
    return "delays" in record.config


class Learning:
    def __init__(self, records: Sequence[Record]) -> None:
        """Any records of one job. Those of `learn` replace what others show of plain strategies."""
        learned = [record for record in records if is_of_learning(record)]
        self._metric, self._learned = records[0].metric, bool(learned)
        self._batch = min(map(_batch_of, learned or records))
        # By samples in an update, by samples of delay, or for other strategies by both together.
        self._runs: dict[str, dict[float, Curves]] = {}
        for record in records:
            for result in filter(_is_sound, record.results):
                batch, staleness = result.global_batch or 0, (result.staleness or {}).get("mean", 0)
                if not (is_of_learning(record) or _is_plain(result.strategy)):
                    name, size = _name(result.strategy), batch * (1 + staleness)
                elif is_of_learning(record) or not learned:
                    name, size = ("delay", batch * staleness) if staleness else ("batch", batch)
                else:
                    continue
                curves = self._runs.setdefault(name, {}).setdefault(size, [])
                curves += (repeat.curve for repeat in result.repeats)
        names = [name for name in ("batch", "delay", *self._runs) if name in self._runs]
        smallest = self._runs[names[0]] if names else {0: []}
        self._is_lone = (size := min(smallest)) <= _LONE * self._batch
        self._targets = _targets(smallest[size], self._metric)
        if self._is_lone:
            del smallest[size]
            self._batch = max(self._batch, size)
        if not self._targets:
            raise InputError(
                "no run in these records learned anything, so they cannot say how many samples a "
                "fleet needs. Add a record of psbench learn, with the same data and model."
            )

    def factor(
        self, strategy: str, batch: float, staleness: float, samples: float
    ) -> Factor | None:
        """For updates of `batch` samples, in a job of which one worker would need `samples`.

        None if nothing shows how the strategy learns there.
        """
        # Each cause of an excess: its runs, its size among them, and a factor on their excess.
        causes = [(_name(strategy), batch * (1 + staleness), 1.0)]
        if _is_plain(strategy):
            causes = [("batch", batch, 1)] if batch > self._batch else []
            if staleness:  # a delay costs as many updates at any batch
                causes.append(("delay", self._batch * staleness, batch / self._batch))
        if not all(self._runs.get(name) for name, _, _ in causes):
            return None
        factors, beyond = [1.0] * len(_CASES), len(causes) > 1  # no run had both
        for (name, size, scale), (place, case) in product(causes, enumerate(_CASES)):
            excess, is_beyond = self._excess(self._runs[name], size, samples, case)
            factors[place] += case.noise * scale * excess / samples
            beyond |= is_beyond
        return Factor(min(factors), factors[1], max(factors), beyond)

    def basis(self, samples: float) -> str:
        """What the factors rest on, and how far they are carried."""
        score, reached = self._targets[-1]
        source = "psbench learn" if self._learned else "the benchmark's short runs"
        text = f"The extra samples of a fleet come from {source}, up to {self._metric.at(score)}"
        if (ratio := samples / reached) >= 2:
            text += f", and are carried to a job {float(f'{ratio:.2g}'):,.0f} times as long"
        if not self._is_lone:
            text += "; no run had one worker, so its samples are a guess"
        if not self._learned:
            text += " (psbench learn gives a surer figure)"
        return f"{text}. They must be fresh rows: further epochs may never reach the target."

    def _excess(
        self, runs: dict[float, Curves], size: float, samples: float, case: _Case
    ) -> tuple[float, bool]:
        """With whether the size is beyond every run that reached a target."""
        sizes, excesses, known = sorted(runs), list[float](), 0.0
        for place, own in enumerate(sizes):
            if excess := self._carried(runs[own], own, samples, case):
                known = own
            else:  # it wasted all its samples, and at least as many as its size suggests
                wasted = max(curve[-1].samples for curve in runs[own])
                excess = wasted * max(1, samples / self._targets[-1][1]) ** case.power(_USUAL_POWER)
                excess = max(excess, excesses[-1] * own / sizes[place - 1] if place else 0)
            excesses.append(excess)
        x, y = np.log(sizes), np.log(excesses)
        excess, power = math.exp(np.interp(math.log(size), x, y)), 1.0
        if size > sizes[-1]:
            power = (y[-1] - y[-2]) / (x[-1] - x[-2]) if len(x) > 1 else 1
            power = min(max(power, 1), 1.5) + case.steeper
        return excess * (size / min(max(size, sizes[0]), sizes[-1])) ** power, size > known

    def _carried(self, curves: Curves, size: float, samples: float, case: _Case) -> float | None:
        """One run's excess in a job of this length. None if it reached no target."""
        pairs = []
        for score, alone in self._targets:
            alone *= 1 if self._is_lone else case.share
            if (needed := _needed(curves, score, self._metric)) < math.inf:
                # Below one update, or one delay, an excess is noise.
                pairs.append((alone, max(needed - alone, size)))
        if not pairs:
            return None
        hardest = min(max(samples, pairs[0][0]), pairs[-1][0])
        x, y = np.log(
            [pair for pair in pairs if 1 / _FITTED_SPAN <= pair[0] / hardest <= 2] or pairs
        ).T
        x -= (middle := x.mean())
        fitted = (x @ y + _ITS_WEIGHT * _USUAL_POWER) / (x @ x + _ITS_WEIGHT)
        fitted = min(max(fitted, 0), 1)
        excess = math.exp(y.mean() + fitted * (math.log(hardest) - middle))
        # A guessed share is the same at each target, which says nothing of the power.
        return float(
            excess * (samples / hardest) ** case.power(fitted if self._is_lone else _USUAL_POWER)
        )


def _targets(curves: Curves, metric: Metric) -> list[tuple[float, float]]:
    """Each score that these runs passed, the easiest first, with the samples that it took."""
    scores = {point.score for curve in curves for point in curve[1:] if point.score is not None}
    targets = (
        (score, _needed(curves, score, metric)) for score in sorted(scores, key=metric.merit)
    )
    return [target for target in targets if target[1] < math.inf]


def _needed(curves: Curves, score: float, metric: Metric) -> float:
    reached = (crossing(curve, score, metric) for curve in curves)
    return median(at[1] if at else math.inf for at in reached)


def _batch_of(record: Record) -> float:
    """One worker's, which tuning may have changed."""
    asked = record.config.get("batch_size") or record.config.get("global_batch") or 1
    return next((r.global_batch or asked for r in record.results if r.strategy == "single"), asked)


def _is_sound(result: Result) -> bool:
    failed = result.diverged or (result.check and not result.check.passed)
    return bool(result.repeats and result.global_batch and not failed)


def _name(strategy: str) -> str:
    """Without the number of a second entry, and without rounding, which changes too little."""
    name, _, compression = strategy.partition("+")
    name = name.partition("#")[0]
    return name if compression in ("", "fp16", "bf16") else f"{name}+{compression}"


def _is_plain(strategy: str) -> bool:
    return _name(strategy) in _PLAIN
