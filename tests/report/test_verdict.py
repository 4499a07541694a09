import numpy as np
import pytest
from scipy import stats

from psbench.record import Check, ClusterFacts, DataFacts, Point, Record, Repeat, Result, crossing
from psbench.report.verdict import ratio_interval, verdict


def result(name, times, passed=True, **rest):
    repeats = [
        Repeat(
            seed=0,
            seconds=10,
            samples_per_s=1,
            auc=0.8,
            log_loss=0.4,
            time_to_target_s=time,
            curve=[],
        )
        for time in times
    ]
    middle = sorted(times, key=lambda time: time or np.inf)[len(times) // 2]
    check = Check(passed=passed, detail="")
    return Result(
        strategy=name,
        repeats=repeats,
        time_to_target_s=middle,
        samples_per_s=1,
        check=check,
        **rest,
    )


def said(*results, target=0.75):
    cluster = ClusterFacts(
        ranks=8,
        nodes=1,
        machines=1,
        cores=2,
        oversubscribed=True,
        processor="",
        device="cpu",
        mpi="",
        cuda_aware=False,
        versions={},
    )
    data = DataFacts(
        name="",
        train_rows=1,
        validation_rows=0,
        test_rows=1,
        dense_features=1,
        slots=1,
        best_auc=None,
    )
    return verdict(
        Record(
            started="",
            complete=True,
            config={"lr": None},
            cluster=cluster,
            data=data,
            target_auc=target,
            warnings=[],
            results=list(results),
        )
    )


@pytest.mark.parametrize("repeats", [3, 4, 5, 6, 9, 20, 80])
def test_the_interval_is_students(repeats):
    first, second = np.random.default_rng(repeats).lognormal(size=(2, repeats))
    expected = stats.ttest_rel(np.log(first), np.log(second)).confidence_interval()
    assert np.log(ratio_interval(first, second)[1:]) == pytest.approx(tuple(expected), abs=0.01)


def test_a_clear_winner_is_named_with_its_scope_and_a_choice_for_many_nodes():
    text = said(result("b", [2, 2.1, 2.2], crosses_nodes=True), result("a", [1, 1.1, 1.1]))
    assert text.startswith(
        "a reaches AUC 0.7500 first, in 1.10 s, on one machine, with 8 ranks sharing 2 cores"
    )
    assert "can span nodes, b leads" in text
    assert "b takes 1.97 times as long (95% interval 1.84 to 2.11)" in text
    assert "not tuned" in text


@pytest.mark.parametrize(
    ("results", "start"),
    [
        ([result("a", [1, 2, 1.5]), result("b", [1.9, 1.6, 1.7])], "a and b tie"),
        ([result("a", [1, 1, None]), result("b", [5, 5, 5])], "a and b tie"),
        ([result("a", [9, 3, 9]), result("b", [None] * 3)], "a reaches"),
        ([result("a", [1, 1]), result("b", [5, 5])], "No winner is named from fewer than 3"),
        ([result("a", [None] * 3)], "No winner: no strategy reached"),
        ([result("a", [1] * 3, passed=False), result("b", [5] * 3)], "b reaches"),
        ([result("a", [1] * 3, diverged=True), result("b", [5] * 3)], "b reaches"),
        ([Result(strategy="a", skipped="why")], "No winner"),
    ],
)
def test_nothing_is_claimed_that_was_not_shown(results, start):
    assert said(*results).startswith(start)


@pytest.mark.parametrize(
    ("target", "seconds"), [(0.6, 1), (0.7, 2), (0.75, 5.5), (0.9, None), (0.5, None)]
)
def test_time_to_target_is_the_first_crossing(target, seconds):
    curve = [
        Point(samples=0, seconds=2 * step, auc=auc, log_loss=0, validation_log_loss=None)
        for step, auc in enumerate([0.5, 0.7, 0.6, 0.8])
    ]
    reached = crossing(curve, target)
    assert (reached and reached[0]) == pytest.approx(seconds)
