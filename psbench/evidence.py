"""What the repeats prove: that a strategy is ahead, that two are equal within 5%, or neither."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

import numpy as np

from psbench.record import Repeat, Result

LEAST_REPEATS = 3
EQUAL_WITHIN = 0.05
_RISK = 0.05
# The precision of the prior on a difference, in units of the noise. Any value keeps the interval
# valid; this one makes it narrowest after the five to twenty rounds that a budget affords.
_PRIOR = 0.25
_ROUNDS_TO_TRUST_MISSES = 6  # a fair coin falls the same way so often once in 32 tries
# Student's t for a two-sided 95% interval, by degrees of freedom. It is near linear in 1 / df.
_T_95 = {math.inf: 1.960, 30: 2.042, 10: 2.228, 6: 2.447, 4: 2.776, 3: 3.182, 2: 4.303}


def t_95(freedom: float) -> float:
    return float(np.interp(1 / freedom, [1 / df for df in _T_95], list(_T_95.values())))


def student_radius(values: Sequence[float]) -> float:
    """Half of the mean's 95% interval, if the number of values was fixed beforehand."""
    if len(values) < LEAST_REPEATS:
        return math.inf
    return t_95(len(values) - 1) * _deviation(values) / math.sqrt(len(values) - 1)


def anytime_radius(values: Sequence[float]) -> float:
    """Half of an interval that holds the mean after every value at once, in 95% of all series.

    It is the Gaussian mixture's confidence sequence for a mean of unknown variance, from Wang and
    Ramdas, "Anytime-valid t-tests and confidence sequences for Gaussian means" (2023).
    """
    weight = len(values) + _PRIOR
    share = (_RISK**2 * _PRIOR / weight) ** (1 / max(len(values), 1))
    room = weight * share - _PRIOR
    return _deviation(values) * math.sqrt(weight * (1 - share) / room) if room > 0 else math.inf


def _deviation(values: Sequence[float]) -> float:
    mean = math.fsum(values) / len(values)
    return math.sqrt(math.fsum((value - mean) ** 2 for value in values) / len(values))


class Margin(NamedTuple):
    """How many times as long a rival takes: the geometric mean over rounds, and its interval."""

    ratio: float
    low: float
    high: float
    rounds: int
    missed: bool  # whether either side missed the target in one of them
    ahead: bool
    equal: bool


class Judge(NamedTuple):
    sequential: bool  # whether the number of rounds depended on what they showed

    def margin(self, first: Result, rival: Result) -> Margin:
        """A sequential race is decided at the first round that proves something."""
        theirs = {repeat.seed: repeat for repeat in rival.repeats}
        rounds = [(own, theirs[own.seed]) for own in first.repeats if own.seed in theirs]
        counts = range(LEAST_REPEATS, len(rounds)) if self.sequential else []
        for found in (self._after(rounds[:count]) for count in counts):
            if found.ahead or found.equal:
                return found
        return self._after(rounds)

    def leaders(self, ranked: Sequence[Result]) -> list[Result]:
        """The unbeaten, and any that arrives before one of those without being beaten by it.

        Or noise would keep a slow strategy in the lead, while a faster and steadier one fell out.
        """
        unbeaten = self.unbeaten(ranked)
        return [
            result
            for place, result in enumerate(ranked)
            if result in unbeaten
            or any(
                slower in unbeaten and not self.margin(slower, result).ahead
                for slower in ranked[place + 1 :]
            )
        ]

    def unbeaten(self, ranked: Sequence[Result]) -> list[Result]:
        """Those that nobody is ahead of. Nobody, if nobody reaches the target in most rounds."""
        arrived = [result for result in ranked if result.time_to_target_s]
        if not arrived:
            return []
        unbeaten = [
            result
            for result in ranked
            if not any(self.margin(other, result).ahead for other in arrived if other is not result)
        ]
        return unbeaten if unbeaten and unbeaten[0].time_to_target_s else list(ranked)

    def open_pairs(self, leaders: Sequence[Result]) -> list[tuple[Result, Result]]:
        """Those of the leaders that are not known to be equal. The undecided come first."""
        pairs = (pair for pair in combinations(leaders, 2) if not self.margin(*pair).equal)
        return sorted(pairs, key=lambda pair: self.margin(*pair).ahead)

    def undecided(self, results: Sequence[Result]) -> list[str]:
        """Who needs another round: the unbeaten or, once they are settled, those across nodes."""
        ranked = in_order(results)
        for field in (ranked, [result for result in ranked if result.crosses_nodes]):
            pairs = self.open_pairs(self.unbeaten(field))
            if names := {result.strategy for pair in pairs for result in pair}:
                return [result.strategy for result in results if result.strategy in names]
        return []

    def _after(self, rounds: Sequence[tuple[Repeat, Repeat]]) -> Margin:
        logs = [_log_ratio(*pair) for pair in rounds]
        centre = fmean(logs) if logs else 0.0
        radius = anytime_radius(logs) if self.sequential else student_radius(logs)
        missed = not all(repeat.time_to_target_s for pair in rounds for repeat in pair)
        equal = not missed and abs(centre) + radius < math.log1p(EQUAL_WITHIN)
        enough = len(rounds) >= (_ROUNDS_TO_TRUST_MISSES if self.sequential else LEAST_REPEATS)
        alone = enough and all(a.time_to_target_s and not b.time_to_target_s for a, b in rounds)
        low = math.exp(centre - radius)
        high = math.exp(2 * centre) / low if low else math.inf
        ahead = not equal and (alone or centre > radius)
        return Margin(math.exp(centre), low, high, len(rounds), missed, ahead, equal)


def _log_ratio(first: Repeat, rival: Repeat) -> float:
    """A miss counts as its whole run, and never wins the round for the first."""
    theirs = rival.time_to_target_s or rival.seconds
    return math.log(theirs / (first.time_to_target_s or max(first.seconds, theirs)))


def in_order(results: Sequence[Result]) -> list[Result]:
    """The strategies that can be trusted: first to the target first, then the fastest."""
    sound = [r for r in results if r.repeats and not r.diverged and r.check and r.check.passed]
    return sorted(sound, key=lambda r: (r.time_to_target_s or math.inf, -(r.samples_per_s or 0)))
