import pytest

from helpers import made_up_result as result
from psbench.metric import AUC, Metric
from psbench.record import Check, ClusterFacts, DataFacts, Point, Record, Result, crossing
from psbench.report.verdict import verdict

FAILED = Check(passed=False, detail="")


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
            target=target,
            warnings=[],
            results=list(results),
        )
    )


def test_a_clear_winner_is_named_with_its_scope_and_a_choice_for_many_nodes():
    text = said(result("b", [2, 2.1, 2.2], crosses_nodes=True), result("a", [1, 1.1, 1.1]))
    assert text.startswith(
        "a is ahead: it reaches AUC 0.7500 first, in 1.10 s, on one machine, with 8 ranks"
    )
    assert "can span nodes, b is ahead" in text
    assert "b takes 1.97 times as long (95% interval 1.84 to 2.11 after 3 rounds)" in text
    assert "quick look; learning rates are defaults, not tuned" in text


@pytest.mark.parametrize(
    ("results", "start"),
    [
        ([result("a", [1, 2, 1.5]), result("b", [1.9, 1.6, 1.7])], "Undecided between a and b"),
        ([result("a", [1] * 3), result("b", [1.02, 1.03, 1.02])], "a and b are equal within 5%"),
        ([result("a", [1, 1, None]), result("b", [5, 5, 5])], "Undecided between a and b"),
        ([result("a", [9, 3, 9]), result("b", [None] * 3)], "a is ahead"),
        ([result("a", [1, 1]), result("b", [5, 5])], "No winner is named from fewer than 3"),
        ([result("a", [None] * 3)], "No winner: no strategy reached"),
        ([result("a", [1] * 3, check=FAILED), result("b", [5] * 3)], "b is ahead"),
        ([result("a", [1] * 3, diverged=True), result("b", [5] * 3)], "b is ahead"),
        ([Result(strategy="a", skipped="why")], "No winner"),
    ],
)
def test_nothing_is_claimed_that_was_not_shown(results, start):
    assert said(*results).startswith(start)


@pytest.mark.parametrize(
    ("target", "seconds"), [(0.6, 1), (0.7, 2), (0.75, 5.5), (0.9, None), (0.5, None)]
)
@pytest.mark.parametrize(("metric", "sign"), [(AUC, 1), (Metric("error", False), -1)])
def test_time_to_target_is_the_first_crossing(target, seconds, metric, sign):
    curve = [
        Point(samples=0, seconds=2 * step, score=sign * score, loss=0)
        for step, score in enumerate([0.5, 0.7, 0.6, 0.8])
    ]
    reached = crossing(curve, sign * target, metric)
    assert (reached and reached[0]) == pytest.approx(seconds)


def test_a_run_with_one_worker_says_that_it_shows_nothing_of_a_fleet():
    alone, many = result("a", [1] * 3, workers=1), result("b", [2] * 3, workers=8)
    assert said(alone).endswith("Each strategy had one worker, so this shows nothing of a fleet.")
    assert "fleet" not in said(alone, many)


def test_a_strategy_is_not_beaten_while_a_slower_one_leads():
    times = {"a": [1, 1, 1], "b": [1.2, 1.21, 1.2], "noisy": [0.9, 3, 2], "last": [9, 9, 9.1]}
    text = said(*(result(name, own) for name, own in times.items()))
    assert text.startswith("Undecided between a, b and noisy: a reaches")
    assert "within the noise: beside a, noisy takes" in text
