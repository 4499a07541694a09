"""What to buy, from records whose curves are made up so that the right answer is known."""

import json
from dataclasses import replace

import pytest

from helpers import invoke
from predict.test_predict import RECORD
from psbench.errors import InputError
from psbench.predict import Calibration, forecast
from psbench.predict.buying import Advice, RealJob
from psbench.record import Point
from psbench.traffic import Site

[ALLREDUCE] = [result for result in RECORD.results if result.strategy == "allreduce"]
JOB = RealJob(samples=5e9, price=2.0)


def needing(workers, samples, **changes):
    """A record in which allreduce reaches the target after so many samples. None is a miss."""
    blank = {"loss": 0.5, "validation_score": None, "validation_loss": None}
    last = Point(samples=samples or 10**7, seconds=1, score=0.75 if samples else 0.6, **blank)
    curve = [Point(samples=0, seconds=0, score=0.5, **blank), last]
    result = replace(
        ALLREDUCE,
        **{"workers": workers, "global_batch": 1024 * workers} | changes,
        repeats=[replace(ALLREDUCE.repeats[0], curve=curve)],
    )
    cluster = replace(RECORD.cluster, ranks=workers)
    return replace(RECORD, target=0.75, results=[result], cluster=cluster)


RECORDS = [needing(8, 100_000), needing(32, 400_000)]


def advice(job=JOB, records=RECORDS, strategies=("allreduce",)):
    calibration = Calibration(*records, rows=job.rows)
    sites = [Site(nodes=nodes, bits_per_s=25e9, latency_s=2e-5) for nodes in (8, 16, 32, 64)]
    return Advice(job, calibration, [forecast(calibration, site, strategies) for site in sites])


def test_hours_and_cost_follow_the_samples_that_runs_needed():
    offers = advice().offers
    assert [offer.samples_factor for offer in offers] == pytest.approx([1, 2, 4, 8])
    assert [offer.extrapolated for offer in offers] == [False, False, False, True]
    for offer in offers:
        hours = offer.samples_factor * 5e9 / offer.prediction.samples_per_s / 3600
        assert (offer.hours, offer.cost) == pytest.approx((hours, hours * offer.site.nodes * 2))


def test_the_cheapest_is_in_time_and_the_fastest_is_soonest():
    flat = [needing(8, 100_000), needing(64, 100_000)]
    free = advice(records=flat)
    assert free.cheapest is free.offers[0]
    assert free.fastest.hours == min(offer.hours for offer in free.offers) < free.cheapest.hours
    hurried = advice(replace(JOB, deadline_s=3599 * free.cheapest.hours), flat)
    assert hurried.cheapest.hours < free.cheapest.hours
    assert hurried.cheapest.cost > free.cheapest.cost
    assert advice(replace(JOB, deadline_s=1), flat).cheapest is None


def test_only_shards_fit_a_table_larger_than_a_node():
    job = replace(JOB, rows=2e9, node_bytes=16e9)  # of 157 bytes each
    offers = advice(job, strategies=["allreduce", "sharded"]).offers
    fitting = [(offer.prediction.strategy, offer.nodes) for offer in offers if offer.fits]
    assert fitting == [("sharded", 32), ("sharded", 64)]


def test_a_miss_and_an_unmeasured_strategy_are_never_recommended():
    found = advice(records=[RECORDS[0], needing(32, None)], strategies=["sharded", "allreduce"])
    assert found.fastest is found.cheapest
    listed = [(offer.prediction.strategy, bool(offer.hours)) for offer in found.shortlist()]
    assert listed == [("allreduce", True), ("sharded", False)]


def test_records_of_two_jobs_are_refused():
    with pytest.raises(InputError, match="differ in --width"):
        Calibration(RECORD, replace(RECORD, config=RECORD.config | {"width": 8}))


def test_rows_are_refused_for_a_model_without_sparse_tables():
    dense = replace(RECORD, tables=[table for table in RECORD.tables if not table.sparse])
    with pytest.raises(InputError, match="this run had none"):
        Calibration(dense, rows=2e9)


def test_the_command_names_both_and_draws_a_page(tmp_path, capsys):
    for number, record in enumerate(RECORDS):
        replace(record, data=replace(record.data, name="<b>x")).write(tmp_path / f"{number}.json")
    flags = tmp_path, "--samples", "5e9", "--price", 2, "--deadline", "30d", "--ranks-per-node", 8
    invoke("predict", *flags, "--html", page := tmp_path / "buy.html")
    text = " ".join(capsys.readouterr().out.split())
    for words in ("Predicted, not measured", "Cheapest in time: allreduce on 1 node", "Fastest: "):
        assert words in text
    assert "extrapolated: no run" in text
    assert "hours to the target, predicted" in page.read_text()
    assert "<b>x" not in page.read_text()
    invoke("predict", *flags, "--json")
    printed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert printed["cheapest"]["nodes"] == 1
