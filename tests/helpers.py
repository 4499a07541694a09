"""Small data, plans and launches that several test files use."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from psbench.config import Settings
from psbench.data.batch import Batch
from psbench.data.dataset import Dataset
from psbench.errors import CannotRunError

# Never write this again: later releases must open it. 3 ranks trained it, 2 of them servers.
VERSION_1 = Path(__file__).parent / "fixtures" / "checkpoint-v1"


def random_rows(rows, seed=0, slots=3, features=2, ragged=True, ids=40):
    """Rows whose label follows their keys."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, 3, rows * slots) if ragged else np.ones(rows * slots, int)
    keys = rng.integers(0, ids, sizes.sum())
    owners = np.repeat(np.arange(rows), sizes.reshape(rows, slots).sum(axis=1))
    logits = np.bincount(owners, np.where(keys % 2, 2.0, -2.0), rows)
    return Batch(
        labels=(rng.logistic(size=rows) < logits).astype(np.float32),
        dense=rng.normal(size=(rows, features)).astype(np.float32),
        keys=keys.astype(np.uint64),
        slots=slots,
        offsets=np.concatenate(([0], np.cumsum(sizes))) if ragged else None,
    )


def small_plan(cluster, backend, rows=None, **settings):
    from psbench.bench.defaults import with_known_names
    from psbench.bench.plan import Plan

    train = rows or random_rows(600)
    dataset = Dataset(train=train, validation=train.slice(0, 0), test=random_rows(200, seed=1))
    named = with_known_names(Settings(**{"batch_size": 16, "samples": 600, "width": 4} | settings))
    return Plan(
        cluster=cluster, settings=replace(named, device="cpu"), dataset=dataset, backend=backend
    )


def entrant_or_skip(plan, kind):
    try:
        return plan.entrant(kind.__name__, kind)
    except CannotRunError as reason:
        pytest.skip(str(reason))


def launch(*arguments, ranks=None, cwd=None, env=None, program=("-m", "psbench"), prefix=()):
    """Run psbench as a user does."""
    mpirun = ["mpirun", "-n", str(ranks)] if ranks else []
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
    return subprocess.run(
        [*prefix, *mpirun, sys.executable, *program, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PATH": path, "MPIEXEC_TIMEOUT": "280"} | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )


def write_table(path, rows, seed=0):
    """A CSV file whose label follows its city and its size."""
    rng = np.random.default_rng(seed)
    cities, sizes = rng.integers(0, 12, rows), rng.normal(size=rows)
    labels = rng.logistic(size=rows) < np.where(cities % 2, 2, -2) + sizes
    labels[:2] = True, False
    lines = [f"{int(y)},{x:.3f},city{c}" for y, x, c in zip(labels, sizes, cities, strict=True)]
    path.write_text("\n".join(["label,size,city", *lines]) + "\n")
    return path


def quiet(doing, done):
    """A report of progress that goes nowhere."""


def probabilities(path):
    return np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2)[:, -1]


def saved_tables(folder):
    """A checkpoint's tables as docs/training.md says to read them: step, keys and whole rows."""
    manifest, tables = json.loads((folder / "manifest.json").read_text()), {}
    for name, table in manifest["tables"].items():
        pieces = [load_file(folder / manifest["generation"] / p["file"]) for p in table["pieces"]]
        if table["shape"]["sparse"]:
            keys, rows = (np.concatenate([p[part] for p in pieces]) for part in ("keys", "rows"))
        else:
            rows = np.concatenate([piece["planes"].T for piece in pieces])
            keys = np.arange(len(rows))
        tables[name] = table["step"], np.sort(keys), rows[np.argsort(keys)]
    return tables
