"""The statistics, on thousands of made-up races whose truth is known."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

from helpers import made_up_result as result
from psbench.evidence import Judge, anytime_radius, in_order, student_radius

SEQUENTIAL = Judge(sequential=True)
NOISES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "long tails": lambda rng, size: rng.standard_t(3, size),
    "rare stalls": lambda rng, size: rng.normal(size=size) + 8 * (rng.random(size) < 0.1),
}


def outcomes(slowness, noise, rounds, races, judge=SEQUENTIAL, shape="normal"):
    rng, counts = np.random.default_rng(0), Counter()
    for _ in range(races):
        drift = rng.normal(0, 0.3, rounds)  # of the machine, which both sides feel
        times = np.exp(drift + noise * NOISES[shape](rng, (2, rounds))) * [[1], [slowness]]
        a, b = (result(name, own) for name, own in zip("ab", times.tolist(), strict=True))
        ours = judge.margin(a, b)
        behind = not ours.ahead and not ours.equal and judge.margin(b, a).ahead
        counts[
            "ahead" if ours.ahead else "equal" if ours.equal else "behind" * behind or "open"
        ] += 1
    return {outcome: counts[outcome] / races for outcome in ("ahead", "behind", "equal", "open")}


@pytest.mark.parametrize("repeats", [3, 4, 5, 6, 9, 20, 80])
def test_the_interval_of_fixed_repeats_is_students(repeats):
    values = np.random.default_rng(repeats).normal(size=repeats)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert student_radius(values.tolist()) == pytest.approx((high - low) / 2, abs=0.01)


def test_looking_after_every_round_would_break_students_interval_but_not_ours():
    series = np.random.default_rng(0).normal(size=(2000, 40))

    def ever_wrong(radius):
        return np.mean(
            [any(abs(own[:n].mean()) > radius(own[:n]) for n in range(3, 41)) for own in series]
        )

    assert ever_wrong(anytime_radius) <= 0.05
    assert ever_wrong(student_radius) > 0.2


@pytest.mark.parametrize("shape", NOISES)
def test_a_strategy_is_ahead_of_itself_in_at_most_one_race_of_twenty(shape):
    found = outcomes(1, 0.1, rounds=25, races=1000, shape=shape)
    assert found["ahead"] + found["behind"] <= 0.05


def test_fixed_repeats_keep_that_risk_too():
    found = outcomes(1, 0.1, rounds=3, races=4000, judge=Judge(sequential=False))
    assert found["ahead"] + found["behind"] == pytest.approx(0.05, abs=0.012)


def test_fifteen_percent_is_found_in_nine_races_of_ten():
    found = outcomes(1.15, 0.08, rounds=25, races=1000)
    assert found["ahead"] >= 0.9
    assert found["behind"] == found["equal"] == 0


def test_equal_is_earned_by_steady_times_and_never_by_noise():
    assert outcomes(1, 0.02, rounds=25, races=300)["equal"] >= 0.9
    assert outcomes(1, 0.3, rounds=25, races=300)["equal"] == 0
    assert outcomes(1.06, 0.02, rounds=25, races=1000)["equal"] <= 0.025


def test_further_rounds_go_to_the_leaders_and_then_to_those_across_nodes():
    steady, noisy = np.array([1, 1.01, 0.99, 1, 1.02]), np.array([0.7, 1.4, 1, 1.3, 0.8])
    slow = [
        result(name, 3 * own, crosses_nodes=True)
        for name, own in (("c", steady), ("d", steady**-9))
    ]
    assert SEQUENTIAL.undecided([result("a", steady), result("b", noisy), *slow]) == ["a", "b"]
    assert SEQUENTIAL.undecided([result("a", steady), result("b", 2 * steady), *slow]) == ["c", "d"]
    assert SEQUENTIAL.undecided([result("a", steady), result("b", steady), slow[0]]) == []


def test_only_the_same_rounds_are_paired():
    first = result("a", [1, 50, 1.01, 0.99, 1], seeds=[0, 1, 2, 3, 4])
    found = SEQUENTIAL.margin(first, result("b", [2, 2, 2, 2], seeds=[0, 2, 3, 4]))
    assert (found.ahead, found.rounds, found.ratio) == (True, 4, pytest.approx(2, rel=0.01))


def test_a_noisy_strategy_that_another_loser_beats_is_no_leader():
    times = {"a": [1, 1.3, 0.8], "b": [1.1, 1.1, 1.1], "c": [1.5, 1.52, 1.48]}
    ranked = in_order([result(name, own) for name, own in times.items()])
    assert [r.strategy for r in Judge(sequential=False).leaders(ranked)] == ["a", "b"]
