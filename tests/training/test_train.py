"""What train promises about its folder, its settings and its schedule."""

import errno
import fcntl
import json
import os
import resource
import shutil
import signal
import time
from dataclasses import replace

import numpy as np
import pytest

from helpers import VERSION_1, quiet, saved_tables, write_table
from psbench import machine
from psbench.checkpoint import lock
from psbench.checkpoint.folder import Manifest
from psbench.cluster.preemption import warning
from psbench.data.dataset import Dataset
from psbench.errors import DivergedError, InputError, PsbenchError, SaveError
from psbench.training.schedule import Schedule
from psbench.training.train import Stopped, train

DATA = str(VERSION_1 / "clicks.csv")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1 / "model", tmp_path / "model")


@pytest.fixture
def resume(cluster, folder):
    given = {"checkpoint": folder, "resume": True, "strategy": "single", "data": DATA, "epochs": 5}
    return lambda progress=quiet, **more: train(cluster, given | more, progress)


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_version_1_checkpoint_trains_on_with_its_own_settings(folder, resume):
    score = resume()
    manifest = Manifest.read(folder)
    assert (score.samples, score.rows, manifest.tables["rows"].step) == (400, 20, 25)
    assert score.score > 0.7
    assert manifest.training.settings["lr"] == 0.05
    finished = files(folder)
    assert resume() == score
    assert files(folder) == finished


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"resume": False}, "already holds a checkpoint. Add --resume"),
        ({"width": 3}, "trained with --width 2, and cannot go on with --width 3"),
        ({"optimizer": "ftrl"}, "trained with --optimizer adam"),
        ({"table": "ctr"}, "trained with --table plain"),
        ({"shrink_every": 10}, "add --table ctr"),
        ({"seed": 1}, "trained with --seed 0"),
        ({"epochs": 3}, "is at 320 samples, past this run's 240"),
        ({"warmup_samples": 401}, "more than the run's 400 samples"),
        ({"lr_schedule": "cosin"}, "Did you mean cosine"),
        ({"strategy": "ps-sync"}, "--strategy ps-sync cannot run here"),
        ({"checkpoint": __file__}, "cannot use .* as a folder"),
        ({"checkpoint": None}, "needs --checkpoint"),
    ],
)
def test_bad_settings_are_refused_and_change_nothing(folder, resume, given, message):
    with pytest.raises(InputError, match=message):
        resume(**given)
    assert files(folder) == files(VERSION_1 / "model")


def test_other_rows_are_refused(resume, tmp_path):
    with pytest.raises(InputError, match="training rows differ"):
        resume(data=str(write_table(tmp_path / "other.csv", 100, seed=1)))


def no_locks(descriptor, how):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(lock, "_HEARTBEAT_S", 0.02)
    monkeypatch.setattr(lock, "_LEASE_S", 1.0)


@pytest.mark.parametrize(
    "flock", [fcntl.flock, no_locks, lambda *_: None], ids=["locks", "none", "local to a node"]
)
@pytest.mark.usefixtures("short_lease")
def test_two_trainings_cannot_share_a_folder(folder, resume, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    with monkeypatch.context() as other_node:
        other_node.setattr(lock, "_host", lambda: "other")
        with lock.held(folder):
            other_node.undo()
            with pytest.raises(InputError, match="another training"):
                resume()
    assert files(folder) == files(VERSION_1 / "model")


@pytest.mark.usefixtures("short_lease")
def test_the_lock_of_a_killed_job_is_taken_over(folder, resume, monkeypatch):
    with lock.held(folder):
        left = (folder / ".lock").read_text()
    (folder / ".lock").write_text(left)
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", lambda _: pytest.fail("on its own host, there is no wait"))
        with lock.held(folder):
            pass
    (folder / ".lock").write_text(left)
    monkeypatch.setattr(fcntl, "flock", no_locks)
    assert resume().samples == 400


def test_a_job_whose_folder_was_taken_over_changes_nothing(folder, resume):
    theirs = {}

    def take_over(doing, done):
        if done > 0.5 and not theirs:
            (folder / ".lock").write_text("other token\n")
            (folder / "generation-000002").mkdir()
            (folder / "generation-000002" / "unfinished").touch()
            theirs.update(files(folder))

    with pytest.raises(SaveError, match="another has taken over"):
        resume(take_over)
    assert files(folder) == theirs


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*.json", lambda text: text[:200], "manifest.json is damaged"),
        ("*.json", lambda text: text.replace(b": 320", b": 321"), "manifest.json is damaged"),
        ("*.json", lambda text: text.replace(b'"version": 1', b'"version": 4'), "has version 4"),
        ("*.json", lambda text: b"[]", "not the manifest of a psbench checkpoint"),
        ("*/table0-shard1*", lambda content: content[:-4], "shard1-piece0.safetensors is damaged"),
        ("*/table1-shard0*", None, "cannot read .*table1-shard0-piece0.safetensors"),
    ],
)
def test_damage_is_refused_by_name(folder, resume, pattern, change, message):
    [path] = folder.glob(pattern)
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(InputError, match=message):
        resume()


def test_another_hash_or_row_layout_is_refused(folder, resume):
    saved = Manifest.read(folder)
    encoding = replace(saved.training.encoding, key_version=0)
    replace(saved, training=replace(saved.training, encoding=encoding)).write(folder)
    with pytest.raises(InputError, match="hash version 0"):
        resume()
    rows = saved.tables["rows"]
    saved.tables["rows"] = replace(rows, shape=replace(rows.shape, columns=7))
    saved.write(folder)
    with pytest.raises(InputError, match=r"table 'rows' has columns 7 .* but 9"):
        resume()


def test_divergence_keeps_the_good_checkpoint(folder, resume):
    with pytest.raises(DivergedError, match="checkpoint at 320 samples is kept"):
        resume(lr=1e300, save_every=1)
    assert files(folder) == files(VERSION_1 / "model")


def test_a_write_that_fails_half_way_keeps_the_good_checkpoint(folder, resume):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(doing, done):
        if done > 0.5:  # room for the dense table, but not for the sparse one
            resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))

    try:
        with pytest.raises(PsbenchError, match=r"cannot save a checkpoint .* File too large"):
            resume(fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(folder) == files(VERSION_1 / "model")


@pytest.mark.parametrize("place", ["checkpoint.pieces.sync", "runtime.saving.begin_generation"])
@pytest.mark.parametrize("room_again", [True, False])
def test_a_failed_save_is_reported_and_the_next_is_tried(
    folder, resume, monkeypatch, capsys, place, room_again
):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def preempt(doing, done):
        if "saving" in doing:
            deadline = time.monotonic() + 30
            while "Warning: cannot save" not in capsys.readouterr().err:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            if room_again:
                full.undo()
            signal.raise_signal(signal.SIGUSR1)

    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    monkeypatch.setattr(warning, "here", False)  # so that they are put back afterwards
    monkeypatch.setattr(warning, "anywhere", False)
    try:
        with monkeypatch.context() as full:
            full.setattr(f"psbench.{place}", no_room)
            if room_again:
                assert resume(preempt, save_every=16) == Stopped(352)
            else:
                with pytest.raises(SaveError, match="No space left"):
                    resume(preempt, save_every=16)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert Manifest.read(folder).training.samples == (352 if room_again else 320)


def test_tables_that_cannot_fit_are_refused_before_training(resume, monkeypatch):
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: 100)
    monkeypatch.setattr(Dataset, "samples", lambda *_: pytest.fail("it trains"))
    with pytest.raises(InputError, match=r"its tables would take .* smaller --width"):
        resume()


def test_a_long_training_soon_says_how_long_it_will_take(resume, monkeypatch):
    def stop_at_the_estimate(doing, done):
        lines.append(doing)
        if "left" in doing or len(lines) > 6:
            raise InputError(doing)

    lines = []
    monkeypatch.setattr("psbench.training.train._REPORT_AFTER_S", (0.01, 0.05, 1.0))
    with pytest.raises(InputError, match=r"about [\d,]+ (days|years) left"):
        resume(stop_at_the_estimate, epochs=None, samples=10**13)


def test_a_kill_at_any_sync_leaves_the_old_checkpoint_or_the_new(
    folder, resume, tmp_path, monkeypatch
):
    moments, sync = [], os.fsync

    def photograph(descriptor):
        moments.append(files(folder))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", photograph)
        resume()
    positions = set()
    for number, moment in enumerate(moments):
        left = tmp_path / str(number)
        for path, content in moment.items():
            (left / path).parent.mkdir(parents=True, exist_ok=True)
            (left / path).write_bytes(content)
        positions.add(Manifest.read(left).training.samples)
        resume(checkpoint=left)
        np.testing.assert_equal(saved_tables(left), saved_tables(folder))
    assert positions == {320, 400}


def test_saving_removes_old_pieces_and_nothing_else(folder, resume):
    for own in ("notes.txt", "generation-000001/mine.safetensors"):
        (folder / own).write_text("mine")
    resume(save_every=16)
    generation = json.loads((folder / "manifest.json").read_text())["generation"]
    others = {str(path) for path in files(folder) if path.parent.name != generation}
    assert others == {"manifest.json", "notes.txt", "generation-000001/mine.safetensors"}


@pytest.mark.parametrize(
    ("decay", "factors"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25]),
    ],
)
def test_schedules(decay, factors):
    schedule = Schedule(decay=decay, warmup_samples=20, samples=50)
    assert [schedule.lr_scale(at, at + 10) for at in range(0, 50, 10)] == pytest.approx(factors)


def test_a_schedule_scales_the_updates(cluster, tmp_path):
    def trained(name, **given):
        given |= {"strategy": "single", "data": DATA, "model": "logistic", "optimizer": "sgd"}
        given |= {"checkpoint": tmp_path / name, "global_batch": 80, "resume": True}
        train(cluster, given, quiet)
        return saved_tables(tmp_path / name)

    trained("by hand", lr=0.25, epochs=1)
    np.testing.assert_equal(
        trained("scheduled", lr=0.5, epochs=2, warmup_samples=160),
        trained("by hand", lr=0.5, epochs=2),
    )


def test_pieces_without_their_manifest_are_not_removed(folder, resume):
    (folder / "manifest.json").unlink()
    before = files(folder)
    with pytest.raises(InputError, match="generation-000001 holds a saved model"):
        resume()
    assert files(folder) == before


def test_what_a_killed_first_save_left_is_removed(resume, tmp_path, monkeypatch):
    def photograph(descriptor):
        if not (tmp_path / "killed").exists():
            shutil.copytree(tmp_path / "whole", tmp_path / "killed")

    with monkeypatch.context() as patch:
        patch.setattr("psbench.checkpoint.folder.sync", photograph)
        resume(checkpoint=tmp_path / "whole")
    assert not (tmp_path / "killed" / "manifest.json").exists()
    resume(checkpoint=tmp_path / "killed")
    assert len(list(tmp_path.glob("killed/generation-*"))) == 1


@pytest.mark.parametrize("every", ["0", "-5", "1.5", "soon", "0s"])
def test_an_interval_that_is_neither_samples_nor_a_time_is_refused(resume, every):
    with pytest.raises(InputError, match="--save-every"):
        resume(save_every=every)
