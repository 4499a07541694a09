"""A loaded model: one request, a batch beside `infer`, and opening beside reading."""

import csv
import os
import shutil
import time
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import psbench
from benchmarks.criteo import write_criteo
from helpers import quiet, spread
from psbench.checkpoint.folder import Manifest
from psbench.runtime.saving import load, save
from psbench.tables.optimizers import Optimizer
from psbench.tables.spec import TableSpec
from psbench.tables.store import Holding, Store
from psbench.training import InferSettings
from psbench.training.infer import infer
from psbench.training.train import train
from psbench_kernels.hashing import mix

ROWS, BATCH, ROUNDS = 400_000, 1024, 5
NAMES = ["label", *(f"i{n}" for n in range(1, 14)), *(f"c{n}" for n in range(1, 27))]


def seconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def trained(cluster, folder, rows):
    path = write_criteo(folder / "clicks.tsv", rows)
    given = {"data": str(path), "checkpoint": str(folder / "model"), "device": "cpu"}
    train(cluster, given | {"strategy": "single"}, quiet)
    with path.open() as file:
        texts = list(islice(csv.DictReader(file, NAMES, delimiter="\t"), 20 * BATCH))
    numbers = [{n: int(t) if t else None for n, t in row.items() if n[0] == "i"} for row in texts]
    rows = [row | own for row, own in zip(texts, numbers, strict=True)]
    return given, [{name.upper(): value for name, value in row.items()} for row in rows]


def test_requests_beside_infer(cluster, tmp_path, capsys):
    given, rows = trained(cluster, tmp_path, ROWS)
    model, asked = psbench.load(given["checkpoint"], mapped=True), InferSettings(**given)
    batches = [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]
    forms = {"dicts": batches, "a data frame": list(map(pd.DataFrame, batches))}
    ones_ms, infer_rates, shares = [], [], {name: [] for name in forms}
    for number in range(ROUNDS):  # each converts its file, as for new rows
        own = replace(asked, out=str(tmp_path / "p.csv"), cache_dir=str(tmp_path / str(number)))
        infer_rates.append(ROWS / seconds(infer, cluster, own, quiet))
        with threadpool_limits(1):
            ones_ms.append(1e3 * np.median([seconds(model.predict, row) for row in rows[:2000]]))
            for name, form in forms.items():
                batch_s = np.median([seconds(model.predict, batch) for batch in form])
                shares[name].append(BATCH / batch_s / infer_rates[-1])
    expected = np.loadtxt(tmp_path / "p.csv", delimiter=",", skiprows=1, max_rows=len(rows))[:, 1]
    np.testing.assert_allclose(model.predict(rows), expected, rtol=1e-4)
    with capsys.disabled():
        print(f"\none request: {spread(ones_ms)} ms; the target is 0.2")
        print(f"infer: {np.median(infer_rates):,.0f} rows/s; the target is 0.5 times that")
        for name, own in shares.items():
            print(f"{BATCH} rows as {name}: {spread(own)} times infer")


def test_opening_beside_reading(cluster, backend, tmp_path, capsys):
    _, rows = trained(cluster, tmp_path, 100_000)
    folder, group, rule = tmp_path / "model", cluster.everyone, Optimizer(name="adagrad", lr=1)
    expected, manifest = psbench.load(folder).predict(rows[0]), Manifest.read(folder)
    specs = [
        TableSpec(name=name, sparse=own.shape.sparse, width=own.shape.width, optimizer=rule)
        for name, own in manifest.tables.items()
    ]
    holding, more = Holding(Store.private(specs, backend)), mix(np.arange(14_000_000, dtype="u8"))
    load(group, holding, folder, manifest, True)
    holding.store.sparse["rows"].find_or_insert(more, np.empty(len(more), np.int64))
    save(group, holding, folder, manifest.training, compact=True).result()
    paths = [piece.path(folder) for piece in Manifest.read(folder).pieces]

    def read():
        for path in paths:
            path.read_bytes()

    def opened():
        assert psbench.load(folder).predict(rows[0]) == expected

    def from_the_disk(action):
        for path in paths:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return seconds(action)

    lines = [f"\n{sum(path.stat().st_size for path in paths) / 1e9:.2f} GB; the target is 0.1"]
    for name, timed in {"the disk": from_the_disk, "the file cache": seconds}.items():
        pairs = np.array([(timed(opened), timed(read)) for _ in range(ROUNDS)])
        lines.append(
            f"from {name}: opening and a prediction take {np.median(pairs[:, 0]) * 1e3:.0f} ms, "
            f"{spread(pairs[:, 0] / pairs[:, 1])} of reading"
        )
    shutil.rmtree(folder)
    with capsys.disabled():
        print("\n".join(lines))
