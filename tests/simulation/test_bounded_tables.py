"""Bounded tables under every registered strategy, on simulated clusters of several shapes."""

import numpy as np
import pytest

from helpers import VERSION_1, quiet, random_rows, saved_tables, small_plan
from psbench.bench.checks import check
from psbench.bench.measure import measure
from psbench.checkpoint.folder import Manifest
from psbench.cluster.hardware import Hardware
from psbench.cluster.simulated import simulate
from psbench.errors import CannotRunError, InputError
from psbench.runtime import footprint
from psbench.strategies import STRATEGIES
from psbench.tables.bounds import Bounds
from psbench.training.train import train

BOUNDS = {"admit_after": 2, "capacity": 40, "expire_after": 2, "shrink_every": 72}
SYNCHRONOUS = [name for name, kind in STRATEGIES.items() if kind.synchronous]
REFUSING = {"geo": "copy of every row", "ps-cached": "caches", "hogwild": "--admit-after"}
ROWS = random_rows(360, ids=150)
CLICKS = {"data": str(VERSION_1 / "clicks.csv"), "model": "fm", "global_batch": 6, "device": "cpu"}
TIGHT = {"admit_after": 3, "capacity": 4, "shrink_every": 36}


def on(nodes, ranks_per_node, work):
    """What the first rank returns."""
    results = {}
    hardware = Hardware(nodes=nodes, ranks_per_node=ranks_per_node, schedule=1)
    simulate(hardware, lambda own: results.update({own.rank: work(own)}))
    return results[0]


def measured(backend, name, shape, **settings):
    def work(cluster):
        sizes = {"batch_size": None, "global_batch": 24, "samples": len(ROWS), "pass_steps": 2}
        plan = small_plan(cluster, backend, ROWS, model="fm", **sizes | settings)
        placement = plan.place(name, STRATEGIES[name])
        run = measure(plan, placement, plan.model(), [168, len(ROWS)], 0)
        census = vars(run.bounded_tables["rows"])
        return run.curve[-1].loss, {n: count for n, count in census.items() if n != "size_bytes"}

    return on(*shape, work)


@pytest.mark.parametrize("name", SYNCHRONOUS)
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1, 3), {}),
        ((1, 5), {"servers": 3, "admit_after": 1}),
        ((2, 2), {"servers": 2, "table": "ctr", "delete_threshold": 0.15}),
    ],
)
def test_synchronous_training_drops_what_one_process_drops(backend, name, shape, settings):
    loss, census = measured(backend, name, shape, **BOUNDS | settings)
    serial_loss, serial = measured(backend, "single", (1, 1), **BOUNDS | settings)
    assert census.pop("most_rows") >= serial.pop("most_rows") > 40
    assert census == serial
    assert (serial["rows"], serial["evicted"] > 0) == (40, True)
    assert loss == pytest.approx(serial_loss, rel=1e-4)


@pytest.mark.parametrize("name", [name for name in STRATEGIES if name not in SYNCHRONOUS])
def test_an_asynchronous_strategy_keeps_to_the_capacity_or_is_refused(backend, name):
    if name in REFUSING:
        with pytest.raises(CannotRunError, match=REFUSING[name]):
            measured(backend, name, (1, 1), **BOUNDS)
    if not STRATEGIES[name].obstacle_to(Bounds(capacity=40)):
        bounds = BOUNDS | {"admit_after": 1} if name in REFUSING else BOUNDS
        census = measured(backend, name, (1, 3), **bounds)[1]
        assert (census["rows"], census["evicted"] > 0) == (40, True)


def checked(backend, kind):
    def work(cluster):
        plan = small_plan(cluster, backend, ROWS, model="fm", **BOUNDS)
        return check(plan, plan.place("checked", kind))

    return on(1, 3, work)


@pytest.mark.parametrize("name", [*SYNCHRONOUS, "ps-async"])
def test_the_check_of_a_run_covers_the_bounds(backend, name):
    verdict = checked(backend, STRATEGIES[name])
    assert verdict.passed, verdict.detail


def test_the_check_fails_if_each_shard_keeps_its_own_capacity(backend, monkeypatch):
    cutoff = Bounds.cutoff
    monkeypatch.setattr(Bounds, "cutoff", lambda *a: cutoff(*a[:2], lambda counts: counts))
    verdict = checked(backend, STRATEGIES["sharded"])
    assert not verdict.passed
    assert "extra" in verdict.detail


def trained(folder, ranks, progress=quiet, **given):
    on(1, ranks, lambda own: train(own, given | {"checkpoint": folder}, progress))
    return saved_tables(folder)["rows"]


@pytest.mark.parametrize("name", SYNCHRONOUS)
def test_counts_and_usage_survive_saves_and_another_number_of_ranks(tmp_path, name):
    given = CLICKS | TIGHT | {"samples": 144, "pass_steps": 2}

    def interrupt(doing, done):
        if done > 0.45:
            raise InputError("interrupted")

    with pytest.raises(InputError, match="interrupted"):
        trained(tmp_path / "broken", 3, interrupt, strategy=name, save_every=6, **given)
    table = Manifest.read(tmp_path / "broken").tables["rows"]
    extended = {piece.generation for piece in table.pieces}
    assert table.waiting
    assert len(extended) > 1 or name == "heter"
    _, keys, rows = trained(tmp_path / "broken", 4, resume=True, strategy="sharded")
    _, serial_keys, serial_rows = trained(tmp_path / "once", 1, strategy="single", **given)
    np.testing.assert_array_equal(keys, serial_keys)
    np.testing.assert_allclose(rows, serial_rows, rtol=1e-3, atol=1e-5)


def test_a_table_can_get_bounds_later_and_ends_within_them(tmp_path):
    lines = []
    assert len(trained(tmp_path, 1, strategy="single", samples=60, **CLICKS)[1]) > 4
    more = {"resume": True, "samples": 90, "capacity": 4}
    assert len(trained(tmp_path, 1, lambda line, _: lines.append(line), **more)[1]) == 4
    assert any("table rows: 4 rows" in line and "beyond the capacity" in line for line in lines)


def test_the_memory_estimate_knows_the_bounds(backend):
    def keys(**bounds):
        def work(cluster):
            plan = small_plan(cluster, backend, ROWS, samples=len(ROWS), **bounds)
            held = footprint.keys_held(plan)
            placement = plan.place("single", STRATEGIES["single"])
            return held["rows"], footprint.table_bytes(plan, placement, held)

        return on(1, 2, work)

    counts = np.unique(ROWS.keys, return_counts=True)[1]
    (all_rows, all_bytes), (admitted, fewer_bytes) = keys(), keys(admit_after=8)
    assert (all_rows, admitted) == (len(counts), (counts >= 8).sum())
    assert fewer_bytes < all_bytes
    assert keys(capacity=50, shrink_every=5)[0] == 50


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"capacity": 9, "compress": "topk:0.1", "strategy": "allreduce"}, "top-k"),
        ({"capacity": 9, "strategy": "geo"}, "geo cannot run here: it cannot bound its tables"),
        ({"show_decay": 0.5}, "add --table ctr or --capacity"),
        ({"admit_after": 128}, "from 1 to 127"),
        ({"capacity": 9, "workload": "dense", "data": None, "model": None}, "no table that grows"),
    ],
)
def test_bounds_that_cannot_be_kept_are_refused(tmp_path, given, message):
    with pytest.raises(InputError, match=message):
        trained(tmp_path, 1, **CLICKS | {"strategy": "single"} | given)
