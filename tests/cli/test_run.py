"""The command, run as users run it."""

import json
import os
import re

import pytest

from helpers import RECORD_1, invoke, launch, strict_json, the_message, write_table
from psbench.errors import InputError
from psbench.strategies import STRATEGIES

QUICK = ("--epochs", 3, "--repeats", 1)
FIVE = ("--strategies", "single,allreduce,hogwild,ps-sync,ps-async")


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "[red]clicks.csv", 1000)


def compare(table, *flags, ranks=None, **options):
    out = table.parent / "record.json"
    done = launch("--data", table, "--out", out, *flags, ranks=ranks, **options)
    assert done.returncode == 0, done.stderr
    return done, strict_json(out)


def test_a_whole_comparison(table):
    trace = table.parent / "trace.json"
    flags = ("--strategies", "all", "--samples", 8000, "--trace", trace)
    done, record = compare(table, *flags, ranks=4, page=True, env={"PSBENCH_NETWORK": "<slow>"})
    assert [result["strategy"] for result in record["results"]] == list(STRATEGIES)
    for result in record["results"]:
        assert re.search(rf"^{result['strategy']} .* ok$", done.stdout, re.MULTILINE)
        assert result["samples"] == 8000
        assert result["score"] > 0.85
        assert [repeat["seed"] for repeat in result["repeats"]] == [0, 1, 2]
        for repeat in result["repeats"]:
            assert repeat["samples_per_s"] == pytest.approx(8000 / repeat["seconds"])
        assert sum(result["phases_s"].values()) <= max(r["seconds"] for r in result["repeats"])
        assert (result["bytes_per_sample"] > 0) == result["crosses_nodes"]
        assert len(result["server_loads"]) == result["servers"]
        assert sum(result["staleness_histogram"]) > 0
    page = (table.parent / "record.html").read_text()
    assert "network: &lt;slow&gt;" in page
    assert "Load per server" in page
    names = [e["args"]["name"] for e in strict_json(trace)["traceEvents"] if e["ph"] == "M"]
    assert set(names) >= {*STRATEGIES, "rank 0: worker", "rank 2: worker", "rank 3: server"}
    assert (record["schema"], record["complete"], record["cluster"]["ranks"]) == (3, True, 4)
    assert done.stdout.count("Verdict:") == 1
    assert "[red]clicks.csv" in done.stdout
    assert (
        max(len(line) for line in done.stdout.splitlines() if str(table.parent) not in line) <= 100
    )
    rounds = re.findall(r"(\S+): round (\d)", done.stderr)
    assert rounds == [(name, repeat) for repeat in "123" for name in STRATEGIES]


def test_one_process_skips_servers_and_its_config_runs_again(table):
    # BLAS rounds by its number of threads, which a timed trial would otherwise choose.
    flags = ("--repeats", 1, "--batch-size", 256, "--threads", 1, "--strategies", "single,ps-sync")
    done, record = compare(table, *flags)
    assert "2 ranks or more" in record["results"][1]["skipped"]
    assert "ps-sync was skipped" in done.stderr
    assert record["data"]["validation_rows"] == 80
    config = table.parent / "again.toml"
    settings = {name: value for name, value in record["config"].items() if value is not None}
    config.write_text(
        "\n".join(f"{name} = {json.dumps(value)}" for name, value in settings.items())
    )
    assert invoke("run", "--config", config) == 0
    again = strict_json(table.parent / "record.json")
    assert again["results"][0]["repeats"] != record["results"][0]["repeats"]
    assert (again["config"], again["results"][0]["score"]) == (
        record["config"],
        record["results"][0]["score"],
    )


def test_hogwild_is_skipped_across_nodes(table):
    _, record = compare(
        table, *QUICK, "--strategies", "single,hogwild", ranks=2, env={"MPIR_CVAR_NUM_CLIQUES": "2"}
    )
    if record["cluster"]["nodes"] == 1:
        pytest.skip("only MPICH can pose as two nodes")
    assert [r["strategy"] for r in record["results"] if r["skipped"]] == ["hogwild"]


def test_epochs_count_exactly_with_test_data(tmp_path):
    train, test = write_table(tmp_path / "a.csv", 3), write_table(tmp_path / "b.csv", 9, seed=1)
    flags = "--test-data", test, "--batch-size", 100, "--epochs", 2, "--repeats", 1
    _, record = compare(train, *flags, *FIVE, ranks=4)
    assert {result["samples"] for result in record["results"]} == {6}


def test_no_learning_names_no_winner(table, capsys):
    flags = ("--lr", 0, "--epochs", 2, "--html", "none", "--out", table.parent / "r.json")
    assert invoke("run", "--data", table, *flags, *FIVE) == 0
    assert "Verdict: No winner: no strategy measurably learned" in capsys.readouterr().out


def test_divergence_is_reported_and_the_record_stays_strict(table):
    done, record = compare(table, "--lr", 1e30, "--optimizer", "sgd", *QUICK, *FIVE, ranks=3)
    assert all(result["diverged"] and result["score"] is None for result in record["results"])
    assert "Verdict: No winner" in done.stdout
    assert "RuntimeWarning" not in done.stderr


def test_purchases_without_their_package_say_where_to_put_it(tmp_path):
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_CONFIG_FILE": os.devnull}
    flags = "--workload", "purchases", "--cache-dir", tmp_path
    assert "PIP_FIND_LINKS" in the_message(launch(*flags, cwd=tmp_path, env=offline), 2)


def test_ctr_is_learned_through_its_rows(tmp_path):
    def learned(*more):
        flags = ("--strategies", "single", "--repeats", 1, "--threads", 1, "--html", "none")
        invoke("run", *flags, "--out", tmp_path / "r.json", *more)
        record = strict_json(tmp_path / "r.json")
        result = record["results"][0]
        return (result["score"] - 0.5) / (record["data"]["best_auc"] - 0.5), result["samples"]

    share, samples = learned()
    assert share >= 0.7
    frozen_share, _ = learned("--sparse-lr", 0, "--samples", samples)
    assert frozen_share < 0.4


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--strategies", "single,ps-asinc"], "Did you mean ps-async?"),
        (["--lr", "nan"], "--lr is nan"),
        (["--repeats", "0"], "at least 1"),
        (["--samples", "9", "--epochs", "1"], "give only one"),
        (["--out", "table.csv"], "must name a .json file"),
        (["--config", "missing.toml"], "missing.toml"),
        (["--html", "page.json"], "must name a .html file"),
        (["--trace", "r.json", "--out", "r.json"], "the same file"),
        (["--straggler", "0"], "must be RANKS:FACTOR"),
        (["--straggler", "0:0.5"], "FACTOR from 1"),
        (["--straggler", "0-1:2"], "ranks from 0 up to 0"),
        (["--budget", "10"], "a number and a unit, such as 10m or 10h"),
        (["--search", "batch"], "Did you mean batch_size?"),
        (["--budget", "0m"], "above 0"),
        (["--workload", "purchases", "--skew", "1"], "drop --skew"),
        (["--tune", "--validation-rows", "0"], "chooses on validation rows"),
    ],
)
def test_bad_input_is_refused(tmp_path, monkeypatch, flags, expected):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=re.escape(expected)):
        invoke("run", *flags)


# One that every rank sees before MPI starts, and one that only the first rank finds.
@pytest.mark.parametrize(
    ("flags", "expected"),
    [(["--batchsize", "4"], "--batch-size"), (["--data", "missing.csv"], "missing.csv")],
)
def test_bad_input_is_one_message_before_training(tmp_path, flags, expected):
    done = launch(*flags, ranks=3, cwd=tmp_path)
    assert expected in the_message(done, 2)
    assert not done.stdout
    assert "round 1" not in done.stderr


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bach_size = 4", "Did you mean batch_size?"),
        ("batch-size = 4.5", "batch-size to 4.5, but it must be a whole number"),
        ("[run]\nlr = 1", "top level"),
        ("schema = 2", "Upgrade"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, text, expected):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError, match=re.escape(expected)):
        invoke("run", "--config", tmp_path / "c.toml")


def test_flags_override_a_config(table):
    config = table.parent / "c.toml"
    config.write_bytes(
        b'\xef\xbb\xbfstrategies = ["Single"]\r\nworkload = "ctr"\r\nsamples = 5\r\nWidth = 2\r\n'
    )
    out = table.parent / "r.json"
    invoke("run", "--config", config, "--data", table, "--out", out, "--html", "none", *QUICK)
    record = strict_json(out)
    assert [record["config"][name] for name in ("strategies", "samples", "width")] == [
        "single",
        2400,
        2,
    ]


@pytest.mark.parametrize(
    ("rank", "ranks", "launcher"),
    [
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "srun"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "Open MPI"),
    ],
)
def test_a_launcher_of_another_mpi_is_explained_once(rank, ranks, launcher):
    extra = {"PMIX_RANK": "0"} if launcher == "Open MPI" else {}
    first, other = (launch(env={rank: number, ranks: "8", **extra}) for number in "03")
    assert re.search(f"{launcher}.* started 8 processes.*MPI4PY_LIBMPI", the_message(first, 2))
    assert (other.returncode, other.stdout, other.stderr) == (2, "", "")


def test_without_mpi_help_data_and_report_work_and_run_says_what_to_install(table):
    no_mpi = {"MPI4PY_LIBMPI": str(table.parent / "none.so")}
    assert "--strategies" in launch("run", "--help", env=no_mpi).stdout
    assert json.loads(launch("data", table, "--json", env=no_mpi).stdout)["rows"] == 1000
    assert "Verdict:" in launch("report", RECORD_1, env=no_mpi).stdout
    assert "pip install mpich" in the_message(launch(env=no_mpi), 2)


def test_compression_is_shown_beside_its_plain_twin(table):
    flags = ("--strategies", "single,allreduce", "--compress", "fp16")
    done, record = compare(table, *flags, *QUICK, ranks=2)
    assert [r["compress"] for r in record["results"]] == [None, None, "fp16"]
    assert re.search(r"fp16 on allreduce: bytes -\d+%, AUC [-+]0\.00", done.stdout)


def test_a_full_disk_still_shows_the_table_and_names_the_record(table):
    program = (
        "import psbench.cli, psbench.record\n"
        "def full(path): raise OSError(28, 'No space left on device')\n"
        "psbench.record.replacing = full\n"
        "psbench.cli.main()"
    )
    flags = "--data", table, "--strategies", "single", "--samples", 64, "--out", "r.json"
    done = launch(*flags, cwd=table.parent, program=("-c", program))
    assert "cannot write r.json: No space left" in the_message(done, 1)
    assert re.search(r"^single .* ok$", done.stdout, re.MULTILINE)


def test_a_switch_may_be_false_a_timeout_endless_and_a_batch_short(table, capsys):
    config, out = table.with_name("c.toml"), table.with_name("r.json")
    config.write_text('table = "ctr"\ncvm = false\ntimeout = inf\nglobal-batch = 400')
    flags = "--data", table, "--strategies", "single", "--samples", 6, "--repeats", 1
    invoke("run", *flags, "--config", config, "--out", out, "--html", "none", "--simulate", "none")
    assert strict_json(out)["config"]["cvm"] == "off"
    assert "1 update of 6 " in capsys.readouterr().out
    with pytest.raises(InputError, match="--target is nan, which is not a number"):
        invoke("run", *flags, "--target", "nan")
