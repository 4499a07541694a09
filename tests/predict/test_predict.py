import json
from dataclasses import replace

import numpy as np
import pytest

from helpers import RECORD_1, invoke, random_rows, small_plan
from psbench.cluster.hardware import Hardware
from psbench.errors import InputError
from psbench.predict.calibration import Calibration
from psbench.predict.keys import Keys, distinct_keys
from psbench.predict.rehearsal import Entry
from psbench.predict.speed import Predictor, Site, crossovers
from psbench.record import Record, TableFacts, Work
from psbench.runtime.footprint import model_facts
from psbench.strategies import STRATEGIES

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
SMALL = {"merge_steps": 2, "pull_every": 1, "geo_steps": 2, "pass_steps": 2, "cache_steps": 2}
RECORD = replace(OLD, tables=[DENSE, ROWS], config=OLD.config | SMALL | {"batch_size": 32})
CTR = Calibration([RECORD])
ACROSS_NODES = [name for name, kind in STRATEGIES.items() if kind.crosses_nodes]
HUGE = 1.6e9  # bytes of dense weights, which can only be rehearsed in a miniature


def dense_job(size_bytes, **config):
    tables = [replace(DENSE, row_bytes=int(size_bytes))]
    return Calibration([replace(RECORD, tables=tables, config=RECORD.config | config)])


def forecasts(job, names, *hardware, **site):
    entries = [Entry(name, STRATEGIES[name], job.settings()) for name in names]
    return Predictor(job).forecasts([Site(hardware=own, **site) for own in hardware], entries)


def predicted(job, name, hardware, **site):
    return forecasts(job, [name], hardware, **site)[0].predictions[0]


def round_s(prediction, batch=32):
    return prediction.workers * batch / prediction.samples_per_s


def slow(nodes, **more):
    """A kilobyte a second, so that only the wire counts."""
    return Hardware(nodes=nodes, bandwidth=8e3, **more)


def test_a_record_counts_distinct_keys(cluster, backend):
    rows = random_rows(40_000, ragged=False, ids=100_000)
    plan = small_plan(cluster, backend, rows)
    [table] = [table for table in model_facts(plan)[0] if table.sparse]
    exact = [len(np.unique(rows.keys[: 3 * samples])) for samples in table.samples]
    assert (table.samples[-1], table.keys_per_sample, table.row_bytes) == (40_000, 3, 20)
    assert table.distinct_keys[:12] == exact[:12]
    assert table.distinct_keys == pytest.approx(exact, rel=0.03)


def test_overlap_is_extended_by_its_last_slope():
    root = replace(ROWS, samples=[100, 400, 1600], distinct_keys=[10_000, 20_000, 40_000])
    assert distinct_keys(root, 900) == pytest.approx(30_000, rel=1e-3)
    assert distinct_keys(root, 160_000) == pytest.approx(400_000, rel=1e-3)


@pytest.mark.parametrize("scale", [1, 8])
def test_a_stand_ins_keys_repeat_as_the_datas(scale):
    keys = Keys(ROWS)
    for samples, distinct in zip(ROWS.samples[1:5], ROWS.distinct_keys[1:5], strict=True):
        own = keys.of(samples, scale)
        assert len(own) * scale == 26 * samples
        assert len(np.unique(own)) * scale == pytest.approx(distinct, rel=0.05)


@pytest.mark.parametrize(
    ("name", "hardware", "servers", "size_bytes", "arrays"),
    [
        ("allreduce", slow(8), None, 1e5, 2 * 7 / 8),
        ("allreduce", slow(4, ranks_per_node=2), None, HUGE, 2 * 3 / 4),
        ("allreduce", slow(2, ranks_per_node=2, gpus_per_node=2, protocol="rdma"), None, HUGE, 1.5),
        ("ps-sync", slow(2), 1, 1e5, 2),
        ("ps-sync", slow(1, spare_nodes=1), 1, HUGE, 1 + 1 / 16),  # pieces fill both directions
        ("ps-async", slow(2), 1, 1e5, 2),
    ],
)
def test_a_slow_wire_gives_the_textbook_times(name, hardware, servers, size_bytes, arrays):
    job = dense_job(size_bytes, pull_ahead=0)
    found = predicted(job, name, hardware, servers=servers, batch_size=32)
    assert round_s(found) == pytest.approx(arrays * size_bytes / 1e3, rel=0.05)
    assert found.doubts["network"].high > 1.3


def test_a_cluster_too_large_to_simulate_is_fitted(monkeypatch):
    monkeypatch.setattr("psbench.predict.speed._MOST_RANKS", 16)
    near, far = (own.predictions[0] for own in forecasts(CTR, ["sharded"], slow(16), slow(64)))
    assert (near.own_costs, far.own_costs, far.workers) == (True, False, 64)
    assert near.samples_per_s < far.samples_per_s <= 4 * near.samples_per_s
    assert far.doubts["size"].high > 1
    assert far.update_samples == 64 * 32


def test_shards_divide_the_memory_of_real_tables_and_lookups_in_those_take_longer():
    huge, names = Calibration([RECORD], rows=2e9), ["allreduce", "sharded"]
    sizes = [Hardware(nodes=nodes) for nodes in (1, 4)]
    (_, whole), (copied, dealt) = (own.predictions for own in forecasts(huge, names, *sizes))
    assert 2e9 * 157 < whole.node_bytes < 1.3 * 2e9 * 157
    assert copied.node_bytes == pytest.approx(4 * dealt.node_bytes, rel=0.01)
    # With a GPU, all is rehearsed in a miniature, where the servers' kernels are counted.
    node = Hardware(spare_nodes=1, gpus_per_node=1, bandwidth=1e12, protocol="rdma")
    small, large = (predicted(job, "ps-sync", node, batch_size=2**18) for job in (CTR, huge))
    assert large.samples_per_s < 0.9 * small.samples_per_s


def test_servers_get_the_share_that_is_fastest():
    """The servers' links carry what all workers' links do, so the usual quarter is too few."""
    best, usual = (predicted(dense_job(1e5), "ps-sync", slow(8), servers=n) for n in (None, 2))
    assert best.servers > 2
    assert best.samples_per_s > 1.3 * usual.samples_per_s


def test_spare_nodes_make_a_crossover():
    sites = [slow(4, spare_nodes=spare) for spare in (8, 1)]
    job = dense_job(1e5)
    found = next(crossovers(forecasts(job, ["sharded", "ps-async"], *sites)))
    assert (found.loser, found.winner) == ("sharded", "ps-async")
    assert (found.before.hardware.spare_nodes, found.after.hardware.spare_nodes) == (1, 8)


def test_a_gpus_step_comes_from_its_own_record_or_else_from_a_data_sheet():
    a100, t4 = (Hardware(ranks_per_node=2, gpus_per_node=1, gpu=gpu) for gpu in ("a100", "t4"))
    heavy = replace(RECORD, work=Work(flops=1e9, touched_bytes=0))
    counted = Calibration([heavy]).step(a100)
    assert counted == (512, pytest.approx(512e9 / (19.5e12 / 2)), "data-sheet")
    [single, *_] = heavy.results
    timed = replace(single, device="cuda", samples=3200, phases_s={"compute": 1.0})
    cluster = replace(heavy.cluster, device="cuda", gpu="NVIDIA A100-SXM4-80GB", gpus=1)
    job = Calibration([heavy, replace(heavy, cluster=cluster, results=[timed])])
    assert job.step(a100) == (32, pytest.approx(0.01), "gpu")
    assert job.step(t4) == (32, pytest.approx(0.01 * 19.5 / 8.1), "other-gpu")
    assert job.step(Hardware()) == CTR.step(Hardware())


def test_a_gpu_that_serves_is_no_worker():
    node = Hardware(ranks_per_node=4, gpus_per_node=4)
    found = predicted(CTR, "ps-sync", node, servers=1, batch_size=32)
    assert (found.workers, found.servers, found.update_samples) == (3, 1, 3 * 32)


def test_pushes_to_servers_cross_pcie_unless_mpi_is_cuda_aware():
    node = Hardware(spare_nodes=1, gpus_per_node=1, gpu="t4", bandwidth=1e12, speed=1000)
    staged, direct = (
        round_s(predicted(dense_job(HUGE), "ps-sync", node, batch_size=32, cuda_aware=aware))
        for aware in (False, True)
    )
    assert staged - direct == pytest.approx(2 * HUGE / (0.8 * 16e9), rel=0.15)


def test_the_command_covers_every_strategy_and_labels_its_predictions(tmp_path, capsys):
    RECORD.write(path := tmp_path / "r.json")
    flags = path, "--nodes", 2, "--ranks-per-node", 2, "--servers", 1
    names = "all,sharded+fp16,ps-sync+topk:0.1,psbench.strategies.sharded:Sharded"
    invoke("predict", *flags, "--strategies", names, "--json")
    printed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    speeds = {p["strategy"]: p["samples_per_s"] for p in printed["forecasts"][0]["predictions"]}
    assert len(speeds) == len(ACROSS_NODES) + 3
    assert all(speeds[name] > 0 for name in (*ACROSS_NODES, "sharded+fp16", "ps-sync+topk"))
    invoke("predict", *flags, "--strategies", "ps-sync", "--ranks-per-trainer", 2)
    text = " ".join(capsys.readouterr().out.split())
    assert text.startswith("Predicted, not measured")
    assert f"{printed['measured_error']['median_error']:.0%} (median)" in text


def test_no_module_is_imported_because_a_record_names_it():
    foreign = replace(RECORD.results[1], strategy="this:Zen")
    assert "this:Zen" not in Calibration([replace(RECORD, results=[foreign])]).names()


@pytest.mark.parametrize(
    ("record", "flags", "expected"),
    [
        (OLD, [], "earlier psbench"),
        (replace(OLD, complete=False), [], "unfinished"),
        (replace(RECORD, cluster=replace(OLD.cluster, device="cuda"), results=[]), [], "on CPUs"),
        (replace(RECORD, config=RECORD.config | {"geo_steps": "x"}), [], "whole number"),
        (
            replace(RECORD, config=RECORD.config | {"geo_steps": 10**9}),
            ["--strategies", "geo"],
            "at most 1,024",
        ),
        (replace(RECORD, tables=[DENSE]), ["--rows", "2e9"], "this run had none"),
        (RECORD, ["--nodes", "0"], "--nodes has '0'"),
        (RECORD, ["--bandwidth", "25"], "such as 10mbit"),
        (RECORD, ["--bandwidth", "0gbit"], "above 0"),
        (RECORD, ["--strategies", "hogwild"], "across nodes"),
        (RECORD, ["--gpu", "a100"], "add --gpus-per-node"),
        (RECORD, ["--gpus-per-node", 8, "--ranks-per-node", 4], "each GPU needs a rank"),
        (RECORD, ["--profile", "absent.json"], "cannot read the profile"),
        (RECORD, ["--nodes", 2, "--server-nodes", 4096], "too many to simulate"),
        (RECORD, ["--price", "2"], "give --samples"),
        (RECORD, ["--samples", "nan"], "above 0"),
        (RECORD, ["--samples", "5e9", "--deadline", "12"], "--deadline has '12'"),
        (RECORD, ["--samples", "5e9", "--machines", "m.toml", "--price", 1], "drop --price"),
    ],
)
def test_what_cannot_be_predicted_is_refused(tmp_path, record, flags, expected):
    record.write(tmp_path / "r.json")
    with pytest.raises(InputError, match=expected):
        invoke("predict", tmp_path / "r.json", *flags)


def test_records_of_two_jobs_are_refused():
    with pytest.raises(InputError, match="differ in --width"):
        Calibration([RECORD, replace(RECORD, config=RECORD.config | {"width": 8})])
