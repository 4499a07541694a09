import json
import math
from dataclasses import replace

import numpy as np
import pytest

from helpers import RECORD_1, invoke, random_rows, small_plan
from psbench.errors import InputError
from psbench.predict import PREDICTABLE, Calibration, best_servers, crossovers, forecast, predict
from psbench.record import Record, TableFacts
from psbench.traffic import Layout, Site, distinct_keys

OLD = Record.read(RECORD_1)
# The tables of that record's workload.
ROWS = TableFacts(
    name="rows",
    sparse=True,
    row_bytes=68,
    held_row_bytes=157,
    keys_per_sample=26,
    samples=[1, 1024, 2048, 4096, 8192, 196_608],
    distinct_keys=[26, 12_746, 22_461, 39_632, 69_061, 704_202],
)
DENSE = TableFacts(name="dense", sparse=False, row_bytes=118_584, held_row_bytes=237_168)
INTERVALS = {"merge_steps": 4, "pull_every": 1, "geo_steps": 4}
RECORD = replace(OLD, tables=[DENSE, ROWS], config=OLD.config | INTERVALS)
CTR = Calibration(RECORD)
MLP = Calibration(replace(RECORD, tables=[replace(DENSE, row_bytes=16_000_000)]))


def slow(nodes, **more):
    """A byte a second, so that only the wire counts."""
    return Site(nodes=nodes, bits_per_s=8, latency_s=0, **more)


def test_a_record_counts_distinct_keys(cluster, backend):
    from psbench.runtime.footprint import table_facts

    rows = random_rows(40_000, ragged=False, ids=100_000)
    plan = small_plan(cluster, backend, rows)
    [table] = [table for table in table_facts(plan) if table.sparse]
    exact = [len(np.unique(rows.keys[: 3 * samples])) for samples in table.samples]
    assert (table.samples[-1], table.keys_per_sample, table.row_bytes) == (40_000, 3, 20)
    assert table.distinct_keys[:12] == exact[:12]
    assert table.distinct_keys == pytest.approx(exact, rel=0.03)


def test_overlap_is_extended_by_its_last_slope():
    root = replace(ROWS, samples=[100, 400, 1600], distinct_keys=[10_000, 20_000, 40_000])
    assert distinct_keys(root, 900) == pytest.approx(30_000, rel=1e-3)
    assert distinct_keys(root, 160_000) == pytest.approx(400_000, rel=1e-3)


@pytest.mark.parametrize("name", ["allreduce", "ps-sync", "ps-async"])
def test_the_modelled_bytes_are_those_that_a_run_sent(name):
    [result] = [result for result in OLD.results if result.strategy == name]
    at = Layout(slow(8), result.servers)
    stages = PREDICTABLE[name].amounts(CTR.sizes, at).stages
    sent = sum(stage.links[0].sum() for stage in stages if stage.links is not None)
    assert sent / (at.workers * 1024) == pytest.approx(result.bytes_per_sample, rel=0.04)


@pytest.mark.parametrize(
    ("name", "site", "servers", "arrays"),
    [
        ("allreduce", slow(8), 0, 2 * 7 / 8),
        ("allreduce", slow(8, ranks_per_node=4), 0, 2 * 7 / 8),
        ("ps-sync", slow(5), 1, 4 * (1 + 1 / 16)),  # only the last piece's way back adds time
        ("ps-sync", slow(8, server_nodes=8), 8, 1 + 1 / 15),
        ("ps-async", slow(2), 1, 2),
        ("ps-async", slow(4), 1, 4),  # three workers keep two equal links three quarters busy
    ],
)
def test_a_slow_wire_gives_the_textbook_times(name, site, servers, arrays):
    waiting = Calibration(replace(MLP.record, config={**MLP.record.config, "pull_ahead": 0}))
    found = predict(waiting, site, name, servers)
    assert found.workers * 1024 / found.samples_per_s == pytest.approx(arrays * 16e6, rel=1e-3)
    assert found.network_share > 0.999


@pytest.mark.parametrize("workers", [1, 3])
def test_workers_that_pull_ahead_keep_the_servers_link_full(workers):
    found = predict(MLP, slow(workers + 1), "ps-async", 1)
    assert 1024 / found.samples_per_s == pytest.approx(16e6, rel=1e-3)


def test_shared_cores_limit_simulated_hosts(monkeypatch):
    def gain(cores, spread):
        """Of eight ranks with a core each, over the same on so many cores."""
        monkeypatch.setattr("psbench.predict._SPREAD", spread)
        site = Site(nodes=8, bits_per_s=1e15, latency_s=0)
        own, shared = (
            predict(CTR, replace(site, shared_cores=n), "sharded", 0) for n in (0, cores)
        )
        return own.samples_per_s / shared.samples_per_s

    assert [gain(cores, 0) for cores in (1, 2, 4, 8)] == pytest.approx([8, 4, 2, 1])
    # With a core each, a step waits for the slowest of the eight. Of eight normal draws, the
    # largest lies 1.42 deviations above their mean, and the usual bound on that is sqrt(2 ln 8).
    assert 4 / (1 + 0.1 * math.sqrt(2 * math.log(8))) <= gain(2, 0.1) < 4 / (1 + 0.1 * 1.42)


def test_sharding_divides_memory_and_replicas_do_not():
    small, large = (forecast(CTR, slow(n), ["allreduce", "sharded"]).predictions for n in (2, 16))
    assert large[0].node_bytes > small[0].node_bytes > 704_202 * 157
    assert large[1].node_bytes < small[1].node_bytes / 6


@pytest.mark.parametrize("name", ["ps-sync", "ps-async"])
def test_the_server_search_finds_the_best_count(name):
    site = Site(nodes=16, ranks_per_node=8, cores_per_node=8, bits_per_s=25e9, latency_s=5e-5)
    speeds = {count: predict(CTR, site, name, count).samples_per_s for count in range(1, 128)}
    assert speeds[best_servers(CTR, site, name)] >= 0.99 * max(speeds.values())


def test_spare_nodes_make_a_crossover():
    sites = [slow(12, server_nodes=spare) for spare in (32, 1, 16)]
    names = ["sharded", "downpour"]
    [found] = crossovers([forecast(MLP, site, names) for site in sites])
    assert (found.loser, found.winner) == ("sharded", "downpour")
    assert (found.before.server_nodes, found.after.server_nodes) == (1, 16)


def test_the_command_labels_its_predictions(tmp_path, capsys):
    RECORD.write(path := tmp_path / "r.json")
    invoke("predict", path, "--nodes", "1,1024", "--ranks-per-node", "1", "--json")
    printed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert [len(entry["predictions"]) for entry in printed["forecasts"]] == [3, len(PREDICTABLE)]
    invoke("predict", path, "--nodes", "2,4", "--strategies", "sharded,allreduce")
    text = " ".join(capsys.readouterr().out.split())
    assert text.startswith("Predicted, not measured")
    assert f"{printed['measured_error']['median_error']:.0%} (median)" in text
    assert "sharded*" in text
    assert "allreduce*" not in text


@pytest.mark.parametrize(
    ("record", "flags", "expected"),
    [
        (OLD, [], "earlier psbench"),
        (replace(OLD, complete=False), [], "unfinished"),
        (replace(RECORD, config=RECORD.config | {"straggler": "1:4"}), [], "--straggler"),
        (replace(RECORD, cluster=replace(OLD.cluster, device="cuda")), [], "GPU"),
        (replace(RECORD, results=OLD.results[:1]), [], "2 ranks or more"),
        (RECORD, ["--nodes", "0"], "--nodes has '0'"),
        (RECORD, ["--bandwidth", "25"], "such as 10mbit"),
        (RECORD, ["--bandwidth", "0gbit"], "above 0"),
        (RECORD, ["--strategies", "hogwild"], "across nodes"),
        (RECORD, ["--price", "2"], "give --samples"),
        (RECORD, ["--samples", "nan"], "above 0"),
        (RECORD, ["--samples", "5e9", "--deadline", "12"], "--deadline has '12'"),
        (replace(RECORD, target=None), ["--samples", "5e9"], "no record has a target"),
    ],
)
def test_what_cannot_be_predicted_is_refused(tmp_path, record, flags, expected):
    record.write(tmp_path / "r.json")
    with pytest.raises(InputError, match=expected):
        invoke("predict", tmp_path / "r.json", *flags)
