"""Bottlenecks, documents and comparisons, from variations of one real record."""

import csv
import io
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from helpers import RECORD_1, invoke
from psbench.errors import InputError
from psbench.record import Check, Load, Record
from psbench.report import documents
from psbench.report.study import Study
from psbench.report.verdict import bottlenecks

RECORD = Record.read(RECORD_1)
HOGWILD, PS_SYNC = RECORD.results[2], RECORD.results[3]


def slowed(result, factors):
    """Each repeat takes its factor times as long."""
    repeats = [
        replace(
            repeat,
            seconds=repeat.seconds * factor,
            samples_per_s=repeat.samples_per_s / factor,
            time_to_target_s=repeat.time_to_target_s * factor,
            curve=[replace(point, seconds=point.seconds * factor) for point in repeat.curve],
        )
        for repeat, factor in zip(result.repeats, factors, strict=False)
    ]
    return replace(
        result,
        repeats=repeats,
        samples_per_s=result.samples_per_s / factors[0],
        time_to_target_s=result.time_to_target_s * factors[0],
    )


def missing(result):
    repeats = [
        replace(repeat, time_to_target_s=None, curve=[replace(p, score=0.6) for p in repeat.curve])
        for repeat in result.repeats
    ]
    return replace(result, repeats=repeats, time_to_target_s=None)


def server(busy_s):
    return Load(rank=7, samples=0, sent_bytes=1, compute_s=0, wait_s=0, busy_s=busy_s)


# A run of about 10 s, of which a worker waits 9.
WAITING = replace(
    slowed(PS_SYNC, [4, 4, 4]),
    phases_s={"compute": 1, "wait": 9},
    exchange_s=9,
    straggling_s=0.1,
    server_loads=[server(1), server(1)],
)


@pytest.mark.parametrize(
    ("loser", "cause"),
    [
        (WAITING, "network"),
        (replace(WAITING, server_loads=[server(1), server(8)]), "hot server"),
        (replace(WAITING, straggling_s=7), "waiting for the slowest"),
        (replace(WAITING, phases_s={"compute": 9, "wait": 1}, exchange_s=1), "compute"),
        (replace(WAITING, phases_cpu_s={"compute": 3}), "too few cores"),
        (missing(RECORD.results[4]), "staleness"),
        (missing(PS_SYNC), "few updates"),
    ],
)
def test_the_bottleneck_follows_the_measurements(loser, cause):
    record = replace(RECORD, cluster=replace(RECORD.cluster, nodes=2), results=[HOGWILD, loser])
    assert [found[:2] for found in bottlenecks(record)] == [(loser.strategy, cause)]


def test_a_server_that_fills_its_link_is_named():
    loads = {"server_loads": [replace(server(1), sent_bytes=3)], "worker_loads": [server(0)]}
    [found] = bottlenecks(replace(RECORD, results=[HOGWILD, replace(WAITING, **loads)]))
    assert "busiest server sends 3.0× as much" in found.evidence


def test_records_are_mapped_by_what_tells_them_apart():
    slow = replace(RECORD.cluster, network="200mbit")
    study = Study(
        [
            replace(RECORD, cluster=slow, results=[PS_SYNC, slowed(HOGWILD, [9, 9, 9])]),
            replace(
                RECORD, data=replace(RECORD.data, name="dense"), config=RECORD.config | {"lr": 1}
            ),
            replace(RECORD, config=RECORD.config | {"straggler": "1:4"}, target=None),
            RECORD,
        ]
    )
    columns, rows = study.grid()
    assert columns == ["shared memory", "shared memory, straggler 1:4", "200mbit"]
    assert {name: [run is not None for run in row] for name, row in rows.items()} == {
        "ctr": [True, True, True],
        "dense": [True, False, False],
    }
    assert "| **ps-sync** 0.83 s" in documents.markdown(study)


def test_a_straggler_is_named_where_the_network_would_tell_runs_apart():
    cluster, config = replace(RECORD.cluster, network="1gbit"), RECORD.config | {"straggler": "1:4"}
    study = Study([RECORD, replace(RECORD, cluster=cluster, config=config)])
    assert [run.label() for run in study.runs] == ["shared memory", "1gbit, straggler 1:4"]


def test_a_long_name_folds_and_a_short_one_stays_whole_beside_wide_figures(tmp_path, capsys):
    def printed(**changes):
        replace(RECORD, results=[replace(PS_SYNC, **changes)]).write(tmp_path / "r.json")
        invoke("report", tmp_path / "r.json")
        [table] = [part for part in capsys.readouterr().out.split("\n\n") if "─" in part]
        return table

    assert max(map(len, printed(strategy="mine:" + "Long" * 9).splitlines())) <= 100
    assert "\nallreduce " in printed(strategy="allreduce", samples_per_s=1e15)


def test_users_text_stays_text_and_a_miss_is_shown(tmp_path):
    text = "=<script>$\\x$|[a](b)\x1b"
    results = [replace(HOGWILD, strategy=text), missing(PS_SYNC), replace(PS_SYNC, repeats=[])]
    odd = replace(
        RECORD,
        data=replace(RECORD.data, name=text),
        cluster=replace(RECORD.cluster, network=text),
        warnings=[text],
        results=results,
    )
    odd.write(tmp_path / "1.json")
    replace(odd, cluster=replace(odd.cluster, ranks=16)).write(tmp_path / "2.json")
    files = {"html": "r.html", "markdown": "r.md", "csv": "r.csv", "picture": "r.svg"}
    assert invoke("report", tmp_path, *(f"--{k}={tmp_path / v}" for k, v in files.items())) == 0
    page, markdown, table, picture = ((tmp_path / name).read_text() for name in files.values())
    assert not any("\x1b" in content for content in (page, markdown, table, picture))
    assert "<script" not in page
    assert "&lt;script&gt;$\\x$" in page
    assert all(part in page for part in ("ps-sync (missed)", "Scaling", "16 ranks"))
    assert r"=\<script\>\$\\x\$\|\[a\](b)" in markdown
    assert "<script>" not in markdown
    rows = list(csv.DictReader(io.StringIO(table)))
    assert [row["ranks"] for row in rows] == ["8"] * 3 + ["16"] * 3
    assert rows[0]["strategy"].startswith("'=<script>")
    assert rows[1]["time_to_target_s"] == ""
    assert "<script>$\\x$" in "".join(ElementTree.fromstring(picture).itertext())


def test_another_target_is_decided_from_the_stored_curves(capsys):
    for target in (0.7, 0.99):
        invoke("report", RECORD_1, "--target", target)
    easier, harder = " ".join(capsys.readouterr().out.split()).split("Verdict: ")[1:]
    assert "AUC 0.7000 " in easier
    assert harder.startswith("No winner: no strategy reached AUC 0.9900")
    times = [RECORD.with_target(t).results[0].time_to_target_s for t in (0.7, RECORD.target)]
    assert times[0] < times[1]


def test_a_long_name_cuts_no_figure_short(tmp_path, capsys):
    name = "our_team.strategies:" + "VeryLong" * 6
    replace(RECORD, results=[replace(HOGWILD, strategy=name), PS_SYNC]).write(tmp_path / "r.json")
    invoke("report", tmp_path / "r.json")
    out = capsys.readouterr().out
    assert "…" not in out
    assert re.search(rf" {HOGWILD.samples_per_s:,.0f} .* {HOGWILD.score:.4f} .* ok\n", out)
    assert f"Cannot span nodes: {name}." in out
    assert f"Cannot span nodes: {name}." in documents.html(Study.read([tmp_path]))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--picture", "r.gif"], ".svg or .png"),
        (["--csv", RECORD_1.name], "could replace a record"),
        (["--csv", "."], "cannot write"),
        (["--target", "0.4"], "no better than chance"),
        (["."], "holds no .json record"),
    ],
)
def test_a_bad_report_is_refused(tmp_path, monkeypatch, flags, expected):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=expected):
        invoke("report", RECORD_1, *flags)


@pytest.mark.parametrize(
    ("new", "exit_code", "said"),
    [
        (PS_SYNC, 0, "within noise"),
        (slowed(PS_SYNC, [2, 2, 2]), 1, "-50%"),
        (slowed(PS_SYNC, [0.5, 0.5, 0.5]), 0, "better"),
        (slowed(PS_SYNC, [4, 0.7, 1.5]), 0, "within noise"),
        (slowed(PS_SYNC, [2]), 0, "too few repeats"),
        (missing(PS_SYNC), 1, "missed"),
        (replace(PS_SYNC, check=Check(passed=False, detail="")), 1, "failed its check"),
    ],
)
def test_compare_fails_only_beyond_noise(tmp_path, capsys, new, exit_code, said):
    replace(RECORD, results=[new]).write(tmp_path / "new.json")
    assert invoke("compare", RECORD_1, tmp_path / "new.json") == exit_code
    out = capsys.readouterr().out
    assert said in out
    assert "differ" not in out


def test_compare_names_other_settings_and_machines(tmp_path, capsys):
    config = RECORD.config | {"width": 8, "tune": False, "out": "elsewhere.json"}
    replace(RECORD, config=config, cluster=replace(RECORD.cluster, cores=4)).write(tmp_path / "n")
    invoke("compare", RECORD_1, tmp_path / "n")
    out = capsys.readouterr().out
    assert "The settings differ: --width 16 -> 8.\n" in out
    assert "The machines differ: cores 2 -> 4.\n" in out
