"""Tuning, stragglers, traces, memory and sweeps, through whole runs on a small file."""

from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from helpers import invoke, quiet, random_rows, small_plan, strict_json, write_table
from psbench import machine
from psbench.bench import (
    RunSettings,
    budget,
    measure,
    recording,
    runner,
    stragglers,
    tuning,
)
from psbench.bench.sweeping import sweep
from psbench.cluster.meter import Meter
from psbench.errors import InputError, PsbenchError
from psbench.record import Record
from psbench.runtime import footprint
from psbench.strategies import STRATEGIES

SMALL = {"model": "logistic", "batch_size": 32, "samples": 1024, "repeats": 1, "threads": 1}


@pytest.fixture
def folder(cluster, tmp_path):
    """The same on every rank, with a table in it."""
    write_table(tmp_path / "table.csv", 1000)
    return Path(cluster.everyone.broadcast(str(tmp_path)))


def given(folder, **changes):
    return SMALL | {"data": str(folder / "table.csv"), "device": "cpu"} | changes


def run(cluster, folder, **changes):
    settings = RunSettings.of(
        **given(folder, out=str(folder / "r.json"), simulate="none", **changes)
    )
    return runner.run(cluster, settings, quiet)


def test_tuning_scores_validation_rows_only_and_goes_past_a_bad_start(cluster, folder, monkeypatch):
    scored = set()

    def watched(plan, *rest, **more):
        scored.add((len(plan.dataset.test), len(plan.dataset.validation)))
        return measure.measure(plan, *rest, **more)

    monkeypatch.setattr(tuning, "measure", watched)
    record = run(cluster, folder, strategies="single,single", model="deepfm", tune=True, lr=1e-4)
    assert (record.data.validation_rows, record.data.test_rows, scored) == (80, 200, {(80, 0)})
    first, twin = record.results
    assert (first.strategy, twin.strategy) == ("single", "single#2")
    [best] = [trial for trial in first.tuning if trial.chosen]
    assert first.lr == twin.lr == best.lr > 20 * 1e-4
    rates = [trial.lr for trial in first.tuning]
    assert min(rates) < best.lr < max(rates)
    assert {trial.batch_size for trial in first.tuning} == {32}  # it was given
    assert all(trial.samples < 1024 for trial in first.tuning[1:])  # they arrived, or were dropped
    assert not any("search" in warning for warning in record.warnings)


def test_tuning_reaches_a_given_target_on_validation_rows_that_are_harder(cluster, folder):
    lines = (folder / "table.csv").read_text().splitlines()
    for row in range(1, 801, 4):  # only the test rows keep all their labels
        lines[row] = f"{1 - int(lines[row][0])}{lines[row][1:]}"
    (folder / "table.csv").write_text("\n".join(lines))
    [result] = run(cluster, folder, strategies="single", tune=True, target=0.85, lr=0.1).results
    [best] = [trial for trial in result.tuning if trial.chosen]
    assert result.time_to_target_s
    assert best.samples_to_goal
    assert best.validation_score < 0.8


@pytest.mark.mpi(min_size=4)
@pytest.mark.parametrize(("name", "option"), [("ps-ssp", "staleness"), ("geo", "geo_steps")])
def test_tuning_tries_what_decides_a_strategy_and_runs_the_best(cluster, folder, name, option):
    flags = {"tune": True, "samples": 4096, "batch_size": None, "lr": 0.1}
    [result] = run(cluster, folder, strategies=name, **flags).results
    tried = [(t.servers, t.lr, t.batch_size, t.options[option]) for t in result.tuning]
    assert all(len(set(values)) > 1 for values in zip(*tried, strict=True))
    ran = result.servers, result.lr, result.global_batch, result.options[option]
    assert [own for own, trial in zip(tried, result.tuning, strict=True) if trial.chosen] == [ran]
    assert result.check.passed


@pytest.mark.mpi(min_size=3)
def test_a_strategy_with_few_large_updates_is_late_and_not_a_miss(cluster, folder):
    flags = {
        "strategies": "single,allreduce",
        "lr": 0.02,
        "samples": 512,
        "optimizer": "sgd",
        "model": "fm",
    }
    fixed, raced = (run(cluster, folder, **flags, cap=cap) for cap in (None, 20_000))
    assert [bool(result.time_to_target_s) for result in fixed.results] == [True, False]
    single, late = raced.results
    assert late.time_to_target_s
    assert single.samples <= 512 < late.samples < 20_000
    assert late.samples == pytest.approx(cluster.size * single.samples, rel=0.25)  # as many updates
    assert raced.target > fixed.target > 0.5
    assert all(result.check.passed and result.steady_samples_per_s for result in raced.results)


@pytest.mark.mpi
@pytest.mark.parametrize("budget_s", [1, 400])
def test_a_budget_repeats_the_leaders_until_it_ends(cluster, folder, monkeypatch, budget_s):
    now, said, rng = [0.0], [], np.random.default_rng(0)

    def scripted(plan, placement, *rest, **more):
        """Each run takes five seconds. The twins are noisy, and the third is far behind."""
        now[0] += 5
        found = measure.measure(plan, placement, *rest, **more)
        pace = 1000 if placement.name == "allreduce" else np.exp(rng.normal(0, 0.3))
        return replace(found, curve=[replace(p, seconds=pace * p.samples) for p in found.curve])

    monkeypatch.setattr(runner, "measure", scripted)
    for module in (runner, budget):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    flags = {"strategies": "single,single,allreduce", "budget": f"{budget_s}s", "search": "none"}
    settings = RunSettings.of(
        **given(folder, **flags, simulate="none", lr=0.1, cap=99_999, out=str(folder / "r.json"))
    )
    record = runner.run(cluster, settings, lambda doing, done: said.append(doing))
    assert said[1].startswith(f"the plan for the {budget_s} s left")
    first, twin, slow = (len(result.repeats) for result in record.results)
    if budget_s == 1:
        assert first == twin == slow == 1  # what --repeats asks for is always run
    else:
        assert slow < 10 < first == twin
        assert budget_s - 10 < now[0] <= budget_s


@pytest.mark.parametrize(
    ("text", "rank", "slept_s"), [("1,3-4:4", 4, 600), ("1,3-4:4", 2, 0), ("1:4:0.25", 1, 150)]
)
def test_a_straggler_sleeps_its_factor(backend, monkeypatch, text, rank, slept_s):
    def sleeps(seed):
        clock, naps = [0.0], []

        def spend(seconds):
            clock[0] += seconds

        def sleep(seconds):
            naps.append(clock[0])
            spend(seconds)

        fake = SimpleNamespace(now_s=lambda: clock[0], sleep=sleep)
        monkeypatch.setattr(stragglers, "clock", fake)
        model = SimpleNamespace(tables=[], hyperparameters=(), gradients=lambda *_: spend(1))
        slowed = stragglers.Straggler.parse(text, 5).slowing(model, backend, rank, seed)
        for _ in range(200):
            slowed.gradients(None, None)
        return clock[0] - 200, naps

    assert sleeps(0)[0] == pytest.approx(slept_s, rel=0.3 if slept_s == 150 else 0)
    assert sleeps(0) == sleeps(0)
    assert (sleeps(0) != sleeps(1)) == (slept_s == 150)


@pytest.mark.mpi(min_size=2)
def test_waiting_is_for_the_slowest_of_each_step(cluster, backend):
    plan, meter = small_plan(cluster, backend), Meter()
    # Each rank is slow in one step, so their totals are equal.
    meter.compute_s.extend(3 if step == cluster.rank else 1 for step in range(cluster.size))
    meter.tally.wall_s["compute"] = sum(meter.compute_s)
    lags = [
        measure._straggling_s(plan, plan.place(name, STRATEGIES[name]), meter)
        for name in ("allreduce", "ps-async")
    ]
    assert lags == pytest.approx([2 * (cluster.size - 1), 0])


def test_a_trace_is_bounded_and_a_straggler_sleeps_in_compute(cluster, folder, monkeypatch):
    meters, phases = [], set()
    monkeypatch.setattr(measure, "Meter", lambda *args: meters.append(Meter(*args)) or meters[-1])
    ticks = count()
    fake = SimpleNamespace(
        now_s=lambda: next(ticks), sleep=lambda seconds: phases.add(meters[-1].phase)
    )
    monkeypatch.setattr(stragglers, "clock", fake)
    monkeypatch.setattr(recording, "_MOST_SPANS", 10)
    run(cluster, folder, strategies="single", straggler="0:3", trace=str(folder / "t.json"))
    assert phases == {"compute"}
    _, thread, *spans = strict_json(folder / "t.json")["traceEvents"]
    assert thread["args"]["name"] == "rank 0: worker (cut short)"
    assert [span["name"] for span in spans[:8]] == ["pull", "compute", "push", "update"] * 2
    assert len(spans) == 10
    assert [s["ts"] + s["dur"] for s in spans[:3]] == [s["ts"] for s in spans[1:4]]


def test_without_room_for_single_a_synchronous_strategy_sets_the_target(
    cluster, folder, monkeypatch
):
    class Cramped(STRATEGIES["single"]):
        def commit(self, push):
            if self.meter.tally.pushes_sent > 8:  # later than any check or warm-up
                raise PsbenchError("table 'rows' needs 9 MB.")
            super().commit(push)

    monkeypatch.setitem(STRATEGIES, "single", Cramped)
    record = run(cluster, folder, strategies="single,allreduce", lr=0.3)
    single, other = record.results
    assert (single.skipped, single.repeats) == ("table 'rows' needs 9 MB", [])
    start = max(0.5, other.repeats[0].curve[0].score)
    assert record.target == pytest.approx(start + 0.9 * (other.score - start), abs=1e-4)


def test_tables_that_cannot_fit_are_skipped_before_they_are_filled(cluster, folder, monkeypatch):
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: 100)
    [single] = run(cluster, folder, strategies="single").results
    assert "its tables would take" in single.skipped


@pytest.mark.parametrize("ids", [40, 100_000])
def test_memory_is_estimated_from_the_distinct_keys(cluster, backend, ids):
    rows = random_rows(30_000, ids=ids)
    plan = small_plan(cluster, backend, rows, samples=20_000, model="logistic")
    keys = footprint.keys_held(plan)
    assert keys == {"rows": pytest.approx(len(np.unique(rows.slice(0, 20_000).keys)), rel=0.05)}


@pytest.mark.mpi(min_size=2)
def test_replicas_take_more_memory_than_shards(cluster, backend):
    plan = small_plan(cluster, backend)
    single, replicated, sharded, served = (
        footprint.table_bytes(plan, plan.place(name, STRATEGIES[name]), {"rows": 100_000})
        for name in ("single", "allreduce", "sharded", "ps-sync")
    )
    expected = [cluster.size * single, single, single]
    assert [replicated, sharded, served] == pytest.approx(expected, rel=0.05)


def test_a_dry_run_estimates_and_writes_nothing(folder, capsys):
    flags = ("--data", folder / "table.csv", "--model", "logistic", "--out", folder / "r.json")
    assert invoke("run", "--dry-run", "--tune", "--strategies", "single,ps-sync", *flags) == 0
    out = capsys.readouterr().out
    assert out.splitlines()[2].split()[::3] == ["single", "19"]
    assert "ps-sync would be skipped" in out
    assert "Estimate:" in out
    assert [path.name for path in folder.iterdir()] == ["table.csv"]


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize(("scaling", "samples"), [("strong", [192, 192]), ("weak", [64, 192])])
def test_a_sweep_over_ranks_uses_part_of_them(cluster, folder, scaling, samples):
    flags = given(folder, strategies="allreduce", samples=192)
    paths = sweep(cluster, flags, "ranks=1,3", scaling, folder / "sweep", quiet)
    results = [Record.read(path).results[0] for path in paths]
    assert [(r.workers, r.samples) for r in results] == list(zip([1, 3], samples, strict=True))


def test_a_sweep_resumes_and_refuses_other_settings(folder, capsys):
    flags = ("sweep", "--data", folder / "table.csv", "--model", "logistic", "--samples", 256)
    flags += ("--strategies", "single", "--repeats", 1, "--threads", 1, "--out", folder / "sweep")
    flags += ("--html", "none", "--over", "batch-size=16,32", "--over", "lr=0.1")
    assert invoke(*flags) == 0
    kept, cut = sorted((folder / "sweep").iterdir())
    before = Record.read(kept)
    assert (before.sweep.point, before.results[0].updates) == ({"batch_size": 16, "lr": 0.1}, 16)
    replace(Record.read(cut), complete=False).write(cut)
    assert invoke(*flags) == 0
    assert Record.read(kept) == before
    assert Record.read(cut).complete
    assert "batch size 32" in capsys.readouterr().out
    cut.write_bytes(cut.read_bytes()[:500])
    assert invoke(*flags) == 0
    assert Record.read(cut).complete
    with pytest.raises(InputError, match="other settings: seed was the default and is 5"):
        invoke(*flags, "--seed", 5)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--over", "widht=4"], "Did you mean width"),
        (["--over", "4,8"], "must be NAME=VALUE"),
        (["--over", "width=4,x"], "a whole number"),
        (["--over", "width=4,0"], "--width is 0"),
        (["--over", "model=fm,gpt"], "unknown model"),
        (["--over", "ranks=1,2"], "raise mpirun -n"),
        (["--over", "width=4", "--width", "8"], "both set and an axis"),
        (["--over", "width=4", "--scaling", "weak"], "needs ranks as an axis"),
    ],
)
def test_a_bad_sweep_is_refused_before_its_first_point(tmp_path, flags, expected):
    with pytest.raises(InputError, match=expected):
        invoke("sweep", "--out", tmp_path, *flags)
    assert not list(tmp_path.iterdir())
