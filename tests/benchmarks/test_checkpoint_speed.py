"""Saving and loading a table, beside a plain write and read of as many bytes."""

import os
import time

import numpy as np

from helpers import spread
from psbench.checkpoint.folder import Manifest, Training
from psbench.runtime.saving import load, save
from psbench.tables.optimizers import Optimizer, Step
from psbench.tables.spec import TableSpec
from psbench.tables.store import Holding, Store
from psbench_kernels.hashing import mix

ROWS, ROUNDS = 2_000_000, 5
SPEC = TableSpec(
    name="rows", sparse=True, width=16, init_scale=0.01, optimizer=Optimizer(name="adagrad", lr=1)
)
TRAINING = Training(ranks=1)


def seconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def saved_whole(group, holding, folder):
    save(group, holding, folder, TRAINING, compact=True).result()


def plain_write(path, content):
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def drop_from_cache(*paths):
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def test_checkpoint_beside_plain_files(cluster, backend, tmp_path, capsys):
    group, plain, folder = cluster.everyone, tmp_path / "plain", tmp_path / "checkpoint"
    folder.mkdir()
    source = Holding(Store.private([SPEC], backend))
    keys = mix(np.arange(ROWS, dtype=np.uint64))
    source.store.sparse["rows"].find_or_insert(keys, np.empty(ROWS, np.int64))
    saved_whole(group, source, folder)
    size_bytes = sum(path.stat().st_size for path in folder.glob("*/*"))
    content = np.random.default_rng(0).bytes(size_bytes)

    times_s = {"save": [], "load from disk": [], "load from cache": []}
    for _ in range(ROUNDS):  # in turn, so that noise meets both alike
        times_s["save"].append(
            (seconds(plain_write, plain, content), seconds(saved_whole, group, source, folder))
        )
        drop_from_cache(plain, *folder.glob("*/*"))
        for name in ("load from disk", "load from cache"):
            target, manifest = Holding(Store.private([SPEC], backend)), Manifest.read(folder)
            times_s[name].append(
                (
                    seconds(np.fromfile, plain, np.uint8),
                    seconds(load, group, target, folder, manifest, True),
                )
            )

    np.testing.assert_equal(target.store.contents(), source.store.contents())
    with capsys.disabled():
        print(f"\n{size_bytes / 1e6:.0f} MB; the target is 0.5 times plain")
        for name, pairs in times_s.items():
            plain_s, ours_s = np.median(pairs, axis=0)
            print(
                f"{name}: {size_bytes / ours_s / 1e6:.0f} MB/s, {plain_s / ours_s:.2f} times plain"
            )


def test_a_save_of_few_changes_beside_a_whole_one(cluster, backend, tmp_path, capsys):
    rows, group, rng = 8_000_000, cluster.everyone, np.random.default_rng(0)
    source = Holding(Store.private([SPEC], backend))
    table = source.store.sparse["rows"]
    table.find_or_insert(mix(np.arange(rows, dtype=np.uint64)), np.empty(rows, np.int64))

    def newest_bytes():
        generation = tmp_path / Manifest.read(tmp_path).generation
        files = [tmp_path / "manifest.json", *generation.iterdir()]
        return sum(path.stat().st_size for path in files)

    sizes, pauses, wholes_s = [], [], []
    for _ in range(ROUNDS):
        wholes_s.append(seconds(saved_whole, group, source, tmp_path))
        whole_bytes, changed = newest_bytes(), rng.choice(rows, rows // 100, replace=False)
        table.update(changed, np.ones((len(changed), SPEC.width), "f4"), 1.0, Step(1, 1, 1.0, ()))
        started = time.perf_counter()
        saving = save(group, source, tmp_path, TRAINING)
        pauses.append((time.perf_counter() - started) / wholes_s[-1])
        saving.result()
        sizes.append(newest_bytes() / whole_bytes)

    target = Holding(Store.private([SPEC], backend))
    load(group, target, tmp_path, Manifest.read(tmp_path), True)
    np.testing.assert_equal(target.store.contents(), source.store.contents())
    with capsys.disabled():
        print(
            f"\n1% of {whole_bytes / 1e6:.0f} MB changed: {max(sizes):.4f} of all bytes; "
            f"training pauses for {spread(pauses)} of its {np.median(wholes_s):.2f} s"
        )
