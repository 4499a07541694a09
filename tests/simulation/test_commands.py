"""`--simulate`, as users give it."""

import csv
import os
import re
from pathlib import Path

import pytest

from helpers import invoke, launch, strict_json, the_message, write_table
from psbench.cluster.simulated import measured_error
from psbench.errors import InputError
from psbench.record import Record

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def quick(tmp_path):
    return "--data", write_table(tmp_path / "t.csv", 1000), "--samples", 4000, "--repeats", 1


def said(capsys):
    return " ".join(capsys.readouterr().out.split())


def test_every_output_says_simulated_with_the_error(tmp_path, quick, capsys):
    out, trace = tmp_path / "r.json", tmp_path / "trace.json"
    flags = "--simulate", "nodes=3,spare-nodes=2", "--strategies", "allreduce,ps-async"
    assert invoke("run", *quick, *flags, "--out", out, "--trace", trace) == 0
    texts, record = [said(capsys)], strict_json(out)
    assert [(r["workers"], r["servers"]) for r in record["results"]] == [(3, 0), (3, 2)]
    assert all(result["check"]["passed"] for result in record["results"])
    assert record["results"][1]["staleness"]["mean"] > 1
    invoke("report", out, "--markdown", tmp_path / "r.md", "--csv", tmp_path / "r.csv")
    texts += [(tmp_path / name).read_text() for name in ("r.md", "r.html")]
    invoke("run", *quick, *flags, "--dry-run")
    for text in [*texts, said(capsys)]:
        assert f"simulated speeds were off by {measured_error().median:.0%}" in text
    assert "simulated" in trace.read_text()
    with (tmp_path / "r.csv").open() as file:
        assert all(row["simulated"] for row in csv.DictReader(file))


def test_a_sweep_varies_the_hardware(tmp_path, quick, capsys):
    flags = "--simulate", "nodes=2", "--strategies", "allreduce", "--html", "none"
    invoke("sweep", *quick, *flags, "--over", "latency=1us,1000ms", "--out", tmp_path)
    assert "All runs are simulated" in said(capsys)
    slow, fast = (strict_json(path)["results"][0] for path in sorted(tmp_path.glob("*.json")))
    assert slow["repeats"][0]["seconds"] > slow["updates"]
    assert slow["score"] == fast["score"]


def test_a_strategy_from_outside_runs_and_is_checked(tmp_path, quick, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    flags = "--simulate", "nodes=3", "--strategies", "allreduce,own_strategy:AllToAll"
    assert invoke("run", *quick, *flags, "--out", tmp_path / "r.json", "--html", "none") == 0
    ours, theirs = strict_json(tmp_path / "r.json")["results"]
    assert theirs["check"]["passed"]
    assert theirs["score"] == pytest.approx(ours["score"], abs=1e-3)


def test_ranks_that_share_a_core_get_a_time_with_one_each(tmp_path, quick):
    one_core = "taskset", "-c", str(min(os.sched_getaffinity(0)))
    flags = "--strategies", "single,allreduce", "--out", tmp_path / "r.json"
    done = launch(*quick, *flags, ranks=2, prefix=one_core, core_each=True)
    assert "core each: the time to target" in done.stdout, done.stderr
    for result in Record.read(tmp_path / "r.json").results:
        assert result.core_each.score == pytest.approx(result.score, abs=1e-4)


def test_a_simulated_training_equals_a_real_one(tmp_path, quick):
    flags = *quick, "--strategies", "sharded", "--threads", 1, "--out", tmp_path / "r.json"
    assert launch(*flags, ranks=2).returncode == 0
    [real] = strict_json(tmp_path / "r.json")["results"]
    invoke("run", *flags, "--simulate", "ranks-per-node=2", "--html", "none")
    [simulated] = strict_json(tmp_path / "r.json")["results"]
    for figure in ("loss", "bytes_per_sample", "updates"):
        assert simulated[figure] == pytest.approx(real[figure], rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["run", "--simulate", "nodes=2", "--threads", "2"], "drop --threads"),
        (["run", "--simulate", "nodes=2", "--device", "cuda"], "no GPUs"),
        (["run", "--simulate", "nodes=2", "--data", "missing.csv"], "missing.csv"),
        (["sweep", "--simulate", "nodes=2", "--over", "ranks=1,2"], "--over nodes=2,4,8"),
        (["sweep", "--simulate", "nodes=2", "--over", "jitter=1us,much"], "jitter has 'much'"),
    ],
)
def test_bad_input_is_refused(tmp_path, monkeypatch, flags, expected):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=re.escape(expected)):
        invoke(*flags)


def test_a_launcher_is_refused():
    assert "without mpirun" in the_message(launch("--simulate", "nodes=2", ranks=2), 2)
