"""Made-up runs whose excess is known, and then the command on a small file."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from helpers import bare_job, invoke, step
from psbench.bench.learning.delayed import Delayed
from psbench.errors import InputError
from psbench.predict.learning import Learning, is_of_learning
from psbench.record import Check, Point, Record, Repeat, Result
from psbench.report.verdict import verdict
from psbench.tables.spec import TableSpec

ROOT = Path(__file__).parents[2]
RELEASED = Record.read(ROOT / "tests/released/v2/record.json")  # its batch is 8


def run(name, batch=8, staleness=0, excess=lambda alone: 0, targets=12, **rest):
    """One worker passes a further score each time that its samples double."""
    curve = [Point(samples=0, seconds=0, score=0.5, loss=1)]
    for n in range(targets):
        samples = round(1000 * 2**n + excess(1000 * 2**n))
        curve.append(Point(samples=samples, seconds=n + 1, score=0.6 + n / 100, loss=1))
    blank = dict.fromkeys(("score", "loss", "time_to_target_s"))
    repeat = Repeat(seed=0, seconds=1, samples_per_s=1, curve=curve, **blank)
    return Result(
        strategy=name, global_batch=batch, staleness={"mean": staleness}, repeats=[repeat], **rest
    )


def learning(*results):
    return Learning([replace(RELEASED, results=[run("single"), *results])])


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_the_excess_is_carried_on_as_it_grew(power):
    def excess(alone):
        return 4e6 * (alone / 2e6) ** power

    found = learning(run("ps-async", 8, 10, excess)).factor("ps-ssp", 8, 10, 2e7)
    assert found.likely == pytest.approx(1 + excess(2e7) / 2e7, rel=0.2)
    assert found.low < 1 + excess(2e7) / 2e7 < found.high
    assert not found.extrapolated


def test_batches_between_and_beyond_the_runs():
    known = learning(*(run("sharded", n, 0, lambda _, n=n: 100 * n) for n in (1000, 4000)))
    between, beyond = (known.factor("allreduce+fp16", n, 0, 1e6) for n in (2000, 16_000))
    assert (between.likely, beyond.likely) == pytest.approx((1.2, 2.6), rel=0.05)
    assert (between.extrapolated, beyond.extrapolated) == (False, True)
    assert known.factor("sharded", 8, 0, 1e6) == (1, 1, 1, False)
    assert known.factor("ps-async", 8, 5, 1e6) is None


def test_a_delay_costs_as_many_updates_at_a_larger_batch():
    delays = (run("ps-async", 8, n, lambda _, n=n: 1000 * n**2) for n in (4, 32))
    found = learning(run("sharded", 64), *delays).factor("ps-buffered", 64, 4, 1e6)
    assert found.likely == pytest.approx(1 + 8 * 16_000 / 1e6, rel=0.01)
    assert found.extrapolated


def test_a_run_that_reached_nothing_costs_at_least_all_its_samples():
    lost = run("ps-async", 8, 20, lambda _: 1e6, targets=1)
    lost.repeats[0].curve[-1] = replace(lost.repeats[0].curve[-1], score=0.5)
    found = learning(run("ps-async", 8, 10, lambda _: 100), lost).factor("ps-async", 8, 20, 1e6)
    assert found.likely >= 2
    assert found.extrapolated


@pytest.mark.parametrize("name", ["geo", "sharded+topk", "missing_module:Class"])
def test_other_strategies_are_known_only_by_their_own_sound_runs(name):
    plain, own = run("sharded", 64), run(name, 64, 0, lambda alone: alone)
    failed = replace(own, check=Check(passed=False, detail=""))
    assert learning(plain, failed).factor(name, 64, 0, 1e6) is None
    assert learning(plain, own).factor(name, 64, 0, 1e6).likely == pytest.approx(2, rel=0.1)
    assert learning(plain, own).factor("sharded", 64, 0, 1e6).likely < 1.01


def test_a_record_without_a_lone_worker_gives_a_wider_range_and_says_so():
    with_one, without = (
        Learning([Record.read(ROOT / f"results/published/study/ctr-{ranks}-ranks.json")])
        for ranks in (8, 32)
    )
    narrow, wide = (own.factor("ps-async", 1024, 5, 1e6) for own in (with_one, without))
    assert wide.low < narrow.likely < narrow.high < wide.high
    assert ["a guess" in own.basis(1e9) for own in (with_one, without)] == [False, True]
    assert Learning([RELEASED]).factor("ps-cached", 8, 2, 1e4).likely > 1


def test_records_that_show_no_learning_are_refused():
    with pytest.raises(InputError, match="Add a record of psbench learn"):
        Learning([replace(RELEASED, results=[run("single", diverged=True)])])


def test_a_delayed_gradient_reaches_its_own_rows_so_many_steps_later(cluster, backend):
    job = bare_job(cluster, backend, "single", [TableSpec(name="t", sparse=True, width=1)])
    strategy, keys = Delayed(replace(job, options={"delay": 2})), np.arange(5, dtype=np.uint64)
    grad = np.empty((1, 1), np.float32)  # a model reuses its buffer too
    for key in range(5):
        grad[:] = key + 1
        step(strategy, {"t": keys[key : key + 1]}, {"t": grad})
    values, inverse = strategy.fetch({"t": keys}, train=False).rows["t"]
    assert values[inverse].ravel().tolist() == [-1, -2, -3, 0, 0]


@pytest.fixture
def flags(tmp_path):
    """The label is a number, whose error shows a rate that is too low. An AUC would not."""
    cities = np.random.default_rng(0).integers(0, 50, 2000)
    (tmp_path / "t.csv").write_text("label,city\n" + "".join(f"{n / 7},c{n}\n" for n in cities))
    data = "--data", tmp_path / "t.csv", "--label-kind", "number", "--model", "logistic"
    return "learn", *data, "--batch-size", 8, "--samples", 640, "--threads", 1, "--device", "cpu"


def test_learn_finds_each_rate_and_replaces_what_short_runs_show(flags, tmp_path, capsys):
    out = tmp_path / "r.json"
    assert invoke(*flags, "--batches", 256, "--delays", 32, "--lr", 0.1, "--out", out) == 0
    record = Record.read(out)
    assert [(r.global_batch, r.staleness["mean"]) for r in record.results] == [
        (8, 0),
        (256, 0),
        (8, 32),
    ]
    assert record.results[1].lr > max(0.1, record.results[2].lr)
    table = capsys.readouterr().out
    invoke("report", out)
    assert "delay-32" in table
    assert capsys.readouterr().out == table
    assert (is_of_learning(record), is_of_learning(RELEASED)) == (True, False)
    assert "psbench learn wrote this record" in verdict(record)
    alone, both = (Learning([record, *more]) for more in ([], [RELEASED]))
    assert both.factor("sharded", 24, 0, 1e4) == alone.factor("sharded", 24, 0, 1e4)
    assert alone.factor("ps-async", 8, 32, 640).likely > 1.2


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (("--delays", "4,x"), "--delays has 'x'"),
        (("--batches", 8), "Give larger ones"),
        (("--lr", 1e-30), "one worker learned nothing"),
    ],
)
def test_learn_refuses_with_a_remedy(flags, tmp_path, more, message):
    with pytest.raises(InputError, match=message):
        invoke(*flags, *more, "--out", tmp_path / "r.json")
