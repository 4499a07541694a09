"""Saving and loading a table, beside a plain write and read of as many bytes."""

import os
import time

import numpy as np

from psbench.checkpoint.folder import Manifest, Training
from psbench.runtime.saving import load, save
from psbench.tables.optimizers import Optimizer
from psbench.tables.spec import TableSpec
from psbench.tables.store import Holding, Store
from psbench_kernels.hashing import mix

ROWS, ROUNDS = 2_000_000, 5
SPEC = TableSpec(
    name="rows", sparse=True, width=16, init_scale=0.01, optimizer=Optimizer(name="adagrad", lr=1)
)
TRAINING = Training(samples=0, ranks=1, settings={}, encoding=None, data_crc32=None)


def seconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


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
    save(group, source, folder, TRAINING)
    size_bytes = sum(path.stat().st_size for path in folder.glob("*/*"))
    content = np.random.default_rng(0).bytes(size_bytes)

    times_s = {"save": [], "load from disk": [], "load from cache": []}
    for _ in range(ROUNDS):  # in turn, so that noise meets both alike
        times_s["save"].append(
            (seconds(plain_write, plain, content), seconds(save, group, source, folder, TRAINING))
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
