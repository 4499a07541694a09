"""Checkpoints under every registered strategy, on however many ranks this runs."""

import os
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from helpers import (
    VERSION_1,
    placed_or_skip,
    probabilities,
    quiet,
    random_rows,
    saved_tables,
    small_plan,
)
from psbench.checkpoint.folder import Manifest, Training
from psbench.data.dataset import Dataset
from psbench.errors import InputError
from psbench.runtime import loop
from psbench.runtime.saving import save
from psbench.strategies import STRATEGIES
from psbench.training import InferSettings
from psbench.training.infer import infer
from psbench.training.resuming import in_session
from psbench.training.train import train
from psbench_kernels.hashing import mix, shard_of

pytestmark = pytest.mark.mpi
CTR = {"table": "ctr", "embedx_threshold": 1.0, "shrink_every": 60, "delete_threshold": 1.3}
TRAINING = Training(ranks=1)


@pytest.fixture
def folder(cluster, tmp_path):
    """One that all ranks share."""
    return Path(cluster.everyone.broadcast(str(tmp_path)))


@pytest.fixture
def three_ranks(cluster):
    if cluster.size != 3:
        pytest.skip("whole commands are slow, so they run on 3 ranks only")


def assert_holds_its_share(holding, saved):
    for name, held in holding.store.contents().items():
        step, keys, rows = saved[name]
        shard, shards = holding.shards.get(name, (0, 1))
        if name in holding.store.sparse:
            own = shard_of(mix(keys), np.uint64(shards)) == shard
        else:
            own = slice(len(keys) * shard // shards, len(keys) * (shard + 1) // shards)
        np.testing.assert_array_equal(held.keys, keys[own])
        np.testing.assert_array_equal(np.hstack([held.weights, held.state]), rows[own])
        assert 0 < holding.store.updates[0] <= step


@pytest.mark.parametrize("name", STRATEGIES)
def test_what_one_strategy_saves_the_next_ones_load(cluster, backend, folder, name):
    rows = random_rows(300, ids=500)

    def plan_with(servers):
        servers = max(1, min(servers, cluster.size - 1))
        return small_plan(cluster, backend, rows, model="fm", optimizer="adam", servers=servers)

    plan = plan_with(servers=3)
    placement, model = placed_or_skip(plan, STRATEGIES[name]), plan.model()

    def learn(strategy):
        bounds = loop.turns(strategy, 0, len(rows), placement.global_batch)
        loop.train(strategy, model, (rows.slice(*batch) for batch in bounds))

    def check(session):
        # Rows that were never trained on: predicting must not create them.
        session.run(lambda strategy: loop.predict(strategy, model, random_rows(50, ids=900), 16))
        if session.holding:
            assert_holds_its_share(session.holding, saved_tables(folder))

    def learn_and_save(session):
        session.run(learn)
        save(placement.team.members, session.holding, folder, TRAINING, piece_bytes=2000).result()
        check(session)

    in_session(plan, placement, model, folder, None, learn_and_save)
    np.testing.assert_array_equal(saved_tables(folder)["rows"][1], np.unique(rows.keys))
    plan = plan_with(servers=2)
    names = [*STRATEGIES] * 2
    for other in names[names.index(name) + 1 :][:3]:
        try:
            reader = placed_or_skip(plan, STRATEGIES[other])
        except pytest.skip.Exception:
            continue
        in_session(plan, reader, model, folder, Manifest.read(folder), check)


@pytest.mark.parametrize("name", [name for name, kind in STRATEGIES.items() if kind.synchronous])
@pytest.mark.parametrize("tables", [{}, CTR], ids=["plain", "ctr"])
@pytest.mark.usefixtures("three_ranks")
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(
    cluster, backend, folder, name, tables
):
    placed_or_skip(small_plan(cluster, backend), STRATEGIES[name])
    given = {"strategy": name, "data": str(VERSION_1 / "clicks.csv"), "optimizer": "adam"}
    given |= {"global_batch": 23, "epochs": 3, "lr_schedule": "cosine", "warmup_samples": 50}
    given |= {"model": "fm", "pass_steps": 4} | tables
    whole, broken, serial = folder / "whole", folder / "broken", folder / "serial"
    train(cluster, given | {"checkpoint": whole}, quiet)

    def interrupt(doing, done):
        if done > 0.55:
            raise InputError("interrupted")

    with pytest.raises(InputError, match="interrupted"):
        train(cluster, given | {"checkpoint": broken, "save_every": 40}, interrupt)
    assert cluster.everyone.broadcast(Manifest.read(broken).training.samples) == 138
    train(cluster, {"checkpoint": broken, "resume": True}, quiet)
    np.testing.assert_equal(saved_tables(broken), saved_tables(whole))

    train(cluster, given | {"checkpoint": serial, "strategy": "single"}, quiet)
    for table, (step, _, rows) in saved_tables(serial).items():
        assert saved_tables(whole)[table][0] == step
        np.testing.assert_allclose(saved_tables(whole)[table][2], rows, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.usefixtures("three_ranks")
def test_a_shrink_decays_each_row_once_and_evicts_the_weak(cluster, backend, folder, name):
    placed_or_skip(small_plan(cluster, backend), STRATEGIES[name])
    given = {"strategy": name, "data": str(VERSION_1 / "clicks.csv"), "checkpoint": folder}
    # One update, so that racing workers lose no counts.
    given |= {"table": "ctr", "global_batch": 80, "shrink_every": 80, "show_decay": 0.5}
    train(cluster, given | {"delete_threshold": 1.52}, quiet)
    lines = [line.split(",") for line in (VERSION_1 / "clicks.csv").read_text().split()[1:81]]
    shows = Counter(city for _, _, city in lines)
    clicks = Counter(city for label, _, city in lines if label == "1")
    halved = [[shows[city] / 2, clicks[city] / 2] for city in shows]
    kept = [[show, click] for show, click in halved if 0.1 * (show - click) + click >= 1.52]
    assert 0 < len(kept) < len(halved)
    np.testing.assert_allclose(
        sorted(saved_tables(folder)["rows"][2][:, :2].tolist()), sorted(kept)
    )


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.usefixtures("three_ranks")
def test_a_version_1_checkpoint_predicts_as_it_always_did(cluster, backend, folder, name):
    placed_or_skip(small_plan(cluster, backend), STRATEGIES[name])
    data, out = folder / "rows.csv", folder / "out.csv"
    if cluster.rank == 0:  # enough rows for several workers
        header, rows = (VERSION_1 / "clicks.csv").read_text().split("\n", 1)
        data.write_text(f"{header}\n{rows * 25}")
    asked = InferSettings(checkpoint=VERSION_1 / "model", data=data, out=out, strategy=name)
    assert infer(cluster, asked, quiet) == 2500
    expected = np.tile(probabilities(VERSION_1 / "predictions.csv"), 25)
    np.testing.assert_allclose(probabilities(out), expected, rtol=1e-5)


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_damaged_piece_is_refused_on_every_rank(cluster, backend, folder, name):
    rows = random_rows(10, slots=1, features=1)
    plan = small_plan(cluster, backend, rows, model="fm", width=2, optimizer="adam")
    placement, manifest = placed_or_skip(plan, STRATEGIES[name]), Manifest.read(VERSION_1 / "model")
    piece = folder / manifest.generation / manifest.tables["rows"].pieces[-1].file
    if cluster.rank == 0:
        shutil.copytree(VERSION_1 / "model", folder, dirs_exist_ok=True)
        content = piece.read_bytes()
        piece.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    cluster.everyone.barrier()
    with pytest.raises(InputError, match=f"{piece.name} is damaged"):
        in_session(plan, placement, plan.model(), folder, manifest, pytest.fail)


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_save_adds_only_changed_rows_until_it_compacts(cluster, backend, folder, name):
    rows = random_rows(400, ids=3000)
    plan = small_plan(cluster, backend, rows, model="fm", optimizer="adam")
    placement, model = placed_or_skip(plan, STRATEGIES[name]), plan.model()
    members, spans = placement.team.members, [(0, 380), (370, 390), (0, 30), (0, 400)]

    def learn(span, strategy):
        bounds = loop.turns(strategy, *span, placement.global_batch)
        loop.train(strategy, model, (rows.slice(*batch) for batch in bounds))

    def newest_rows():
        manifest = Manifest.read(folder)
        newest = [p for p in manifest.tables["rows"].pieces if p.generation == manifest.generation]
        assert {*folder.glob("*/*")} == {piece.path(folder) for piece in manifest.pieces}
        return sum(piece.rows for piece in newest)

    def leg(span, session):
        session.run(partial(learn, span))
        save(members, session.holding, folder, TRAINING, piece_bytes=2000).result()
        assert newest_rows() == len(np.unique(rows.slice(*span).keys))
        if session.holding:
            assert_holds_its_share(session.holding, saved_tables(folder))
        members.barrier()

    for part, resumes in [(spans[:2], False), (spans[2:], True)]:
        cluster.everyone.barrier()
        manifest = Manifest.read(folder) if resumes else None
        in_session(
            plan, placement, model, folder, manifest, lambda s, part=part: [leg(p, s) for p in part]
        )
    assert len(list(folder.glob("generation-*"))) == 1


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("ranks_per_trainer", [1, 2])
@pytest.mark.usefixtures("three_ranks")
def test_saving_by_the_clock_trains_each_sample_once(
    cluster, backend, folder, monkeypatch, name, ranks_per_trainer
):
    if ranks_per_trainer > 1 and name not in ("ps-sync", "ps-async"):
        pytest.skip("one strategy of each kind will do")
    placed_or_skip(small_plan(cluster, backend), STRATEGIES[name])
    given = {"strategy": name, "data": str(VERSION_1 / "clicks.csv"), "model": "fm"}
    given |= {"batch_size": 4, "epochs": 5, "pass_steps": 2, "ranks_per_trainer": ranks_per_trainer}
    seen, lines, samples = [], [], Dataset.samples
    with monkeypatch.context() as patch:
        patch.setattr(Dataset, "samples", lambda *a: seen.extend(range(*a[1:3])) or samples(*a))
        often = {"checkpoint": folder / "often", "save_every": "0.000001s"}
        train(cluster, given | often, lambda line, _: lines.append(line))
    assert sorted(n for own in cluster.everyone.allgather(seen) for n in own) == [*range(400)]
    assert cluster.everyone.broadcast(sum("saving" in line for line in lines)) > 10  # the reports
    if STRATEGIES[name].synchronous:
        train(cluster, given | {"checkpoint": folder / "once"}, quiet)
        np.testing.assert_equal(saved_tables(folder / "often"), saved_tables(folder / "once"))


@pytest.mark.usefixtures("three_ranks")
def test_other_ranks_do_not_look_for_the_folder_before_it_is_made(cluster, folder, monkeypatch):
    """NFS would remember that it is missing."""
    model, early = folder / "new" / "model", []

    def watched(look):
        def looking(path, **more):
            if str(path).startswith(str(model.parent)) and not os.access(model, os.F_OK):
                early.append(path)
            return look(path, **more)

        return looking

    for name in ("stat", "lstat"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    given = {"strategy": "allreduce", "data": str(VERSION_1 / "clicks.csv"), "model": "fm"}
    train(cluster, given | {"checkpoint": model, "resume": True}, quiet)
    assert cluster.everyone.allgather(bool(early)) == [True, False, False]
