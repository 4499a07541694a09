import errno
import gc
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from psbench import machine
from psbench.data import cache, conversion
from psbench.data.cache import cached
from psbench.data.dataset import Dataset
from psbench.data.prepare import prepared
from psbench.data.source import Bar, DataOptions, Source
from psbench.errors import InputError

TABLE = "x,city,label\n" + "5,a,0\n7,b,1\n" * 5


@pytest.fixture
def entry(write, tmp_path):
    """Enters an entry of one source, and `fill`s it if need be."""
    source = Source.at(write(TABLE))

    def entered(fill=lambda folder: (folder / "rows").write_text("whole"), details=None):
        return cached(str(tmp_path / "cache"), "rows", [source], details, fill)

    return entered


def test_a_file_is_converted_again_only_if_it_or_its_options_change(write, tmp_path, monkeypatch):
    path, conversions, read_table = write(TABLE), [], conversion.read_table
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(
        conversion, "read_table", lambda *a: conversions.append(a) or read_table(*a)
    )

    def load(**settings):
        with prepared(DataOptions(data=str(path), **settings)) as folder:
            assert folder.is_relative_to(tmp_path / "home" / "psbench" / "data")
            return Dataset.open(folder)

    first = load()
    assert load().train.labels.tolist() == first.train.labels.tolist()
    assert load(seed=1).train.labels.tolist() != first.train.labels.tolist()
    assert len(conversions) == 1
    assert (first.train.slots, load(categorical="x").train.slots) == (1, 2)

    before = path.stat()
    path.write_text(TABLE.replace("a,0", "a,2"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (first.test.labels.tolist(), load().test.labels.tolist()) == ([0, 1], [1, 0])


def test_an_old_state_is_removed_unless_it_is_in_use(entry):
    with entry(details=1) as first, entry(details=2) as second:
        assert (first / "rows").exists()
    with entry(details=3):
        assert not first.exists()
        assert not second.exists()


@pytest.mark.parametrize("mishap", ["killed", "cleaned", "cut"])
def test_what_is_not_whole_is_written_again(entry, mishap):
    with entry() as folder:
        pass
    if mishap == "cleaned":
        (folder / "rows").unlink()
    else:
        (folder / "rows").write_text("who")
    if mishap == "killed":
        shutil.move(folder, folder.with_name("partial"))
    with entry() as folder:
        assert (folder / "rows").read_text() == "whole"
    assert [path for path in folder.parent.iterdir() if path.is_dir()] == [folder]


def test_jobs_that_start_together_convert_once(entry):
    fills, started = [], threading.Barrier(4)

    def job(_):
        started.wait()
        with entry(lambda folder: fills.append((folder / "rows").write_text("whole"))) as folder:
            return (folder / "rows").read_text()

    with ThreadPoolExecutor(4) as jobs:
        assert (set(jobs.map(job, range(4))), len(fills)) == ({"whole"}, 1)


def test_a_failed_conversion_leaves_no_rows(entry, write, tmp_path):
    def fill_the_disk(folder):
        (folder / "rows").write_text("who")
        raise OSError(28, "No space left on device")

    def append(folder):
        (folder / "rows").write_text("who")
        write(TABLE + "5,a,0\n")

    for fill, message in [(fill_the_disk, "No space.*--cache-dir"), (append, "changed while")]:
        with pytest.raises(InputError, match=message), entry(fill):
            pass
        assert not list(tmp_path.rglob("rows"))


def test_the_bar_shows_each_stage_on_standard_error(write, monkeypatch, capsys):
    monkeypatch.setattr("psbench.data.source._INTERVAL_S", 0)
    with prepared(DataOptions(data=str(write(TABLE))), Bar()):
        output = capsys.readouterr()
    stages = [line.split()[-2:] for line in output.err.splitlines()]
    assert stages == [[f"{stage}:", "100%"] for stage in ("checking", "converting", "shuffling")]
    assert not output.out


def test_past_its_limit_it_drops_what_was_used_least_lately(tmp_path, monkeypatch):
    def use(kind):
        return cached(
            str(tmp_path), kind, [], None, lambda f: (f / "rows").write_bytes(bytes(10**6))
        )

    def kinds():
        return {path.parts[-3][0] for path in tmp_path.rglob("rows")}

    monkeypatch.setenv("PSBENCH_CACHE_LIMIT", "2.5MB")
    for kind in "abac":
        with use(kind):
            time.sleep(0.02)  # files' times are coarse
    assert kinds() == {"a", "c"}
    with use("a"), use("b"), use("d"):
        assert kinds() == {"a", "b", "d"}
    monkeypatch.setenv("PSBENCH_CACHE_LIMIT", "big")
    with pytest.raises(InputError, match="PSBENCH_CACHE_LIMIT has 'big'"), use("a"):
        pass


def test_jobs_share_a_folder_that_has_no_locks(entry, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def fill(folder):
        together.wait()
        (folder / "rows").write_text("whole")

    def job(_):
        with entry(fill) as folder:
            return (folder / "rows").read_text()

    monkeypatch.setattr("fcntl.flock", refuse)
    together = threading.Barrier(3)
    with ThreadPoolExecutor(3) as jobs:
        assert set(jobs.map(job, range(3))) == {"whole"}


def test_rows_stay_for_as_long_as_they_are_mapped(write, tmp_path):
    path = write(TABLE)

    def use(seed):
        options = DataOptions(data=str(path), cache_dir=str(tmp_path / "cache"), seed=seed)
        with prepared(options) as folder:
            return folder, Dataset.open(folder)

    folder, mapped = use(0)
    use(1)
    assert (folder / "train" / "labels").exists()
    del mapped
    gc.collect()
    use(2)
    assert not folder.exists()


def test_another_machines_entry_stays_while_its_job_lives_though_no_lock_shows_it(
    entry, monkeypatch
):
    def age(lease):
        os.utime(lease, (0, 0))
        os.utime(lease.with_name("contents.json"), (0, 0))

    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(machine, "boot_id", lambda: "another")
        elsewhere.setattr(cache, "_RENEWAL_S", 0.01)
        cache._leases.cache_clear()
        with entry(details=1) as theirs:
            age(lease := next(theirs.glob("used-by-*")))
        deadline = time.monotonic() + 30
        while not lease.stat().st_mtime and time.monotonic() < deadline:
            time.sleep(0.01)
    with entry(details=2):
        assert (theirs / "rows").exists()
    cache._leases().clear()  # that job ends, and a day passes
    time.sleep(0.05)
    age(lease)
    with entry(details=3):
        assert not theirs.exists()


def test_the_bar_says_what_is_left_of_a_long_stage(monkeypatch, capsys):
    clock = SimpleNamespace(now_s=0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr("psbench.data.source.time", clock)
    bar = Bar()
    for clock.now_s, stage, done in (500, "checking", 1), (560, "converting", 0.1):
        bar(stage, done)
    assert capsys.readouterr().err.endswith("converting: 10%, about 9 minutes left\n")
