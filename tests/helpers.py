"""Small data, plans and launches that several test files use."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import median

import numpy as np
import pytest
from safetensors.numpy import load_file

from psbench.bench import RunSettings
from psbench.data.batch import Batch
from psbench.data.dataset import Dataset
from psbench.errors import CannotRunError
from psbench.record import Check, Repeat, Result

# Never write this again: later releases must open it. 3 ranks trained it, 2 of them servers.
VERSION_1 = Path(__file__).parent / "fixtures" / "checkpoint-v1"
RECORD_1 = VERSION_1.with_name("record-v1.json")  # nor this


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


def small_plan(cluster, backend, rows=None, devices=None, **settings):
    from psbench.bench.runner import checked
    from psbench.cluster.devices import Devices
    from psbench.runtime.plan import Plan

    train = rows or random_rows(600)
    dataset = Dataset(train=train, validation=train.slice(0, 0), test=random_rows(200, seed=1))
    small = {"batch_size": 16, "samples": 600, "width": 4, "geo_steps": 2, "merge_steps": 2}
    small["cache_steps"] = 4
    named = checked(RunSettings.of(**small | {"device": "cpu"} | settings), cluster.size)
    return Plan(
        cluster=cluster,
        settings=named,
        dataset=dataset,
        backend=backend,
        devices=devices or Devices(),
    )


def bare_job(cluster, backend, name, tables, initial=None, **settings):
    """A job with these tables, and no model."""
    from psbench.strategies import STRATEGIES

    plan = small_plan(cluster, backend, **settings)
    return placed_or_skip(plan, STRATEGIES[name]).job(tables, initial or {})


def assert_passes(plan, name):
    from psbench.bench.checks import check
    from psbench.strategies import STRATEGIES

    verdict = check(plan, placed_or_skip(plan, STRATEGIES[name]))
    assert verdict.passed, verdict.detail


def measured(plan, name):
    """A sound measurement of all the plan's samples, in two legs."""
    from psbench.bench.checks import audit
    from psbench.bench.measure import measure
    from psbench.strategies import STRATEGIES

    placement, samples = placed_or_skip(plan, STRATEGIES[name]), plan.settings.samples
    measurement = measure(
        plan, placement, plan.model(placement.backend), [samples // 2, samples], 0
    )
    assert audit(measurement, samples) is None
    return measurement


def sent_bytes(measurement):
    return sum(tally.sent_bytes for tally in measurement.workers + measurement.servers)


def placed_or_skip(plan, kind):
    """It skips only where the ranks do not suit, so that no strategy passes by never running."""
    try:
        return plan.place(kind.__name__, kind)
    except CannotRunError as reason:
        cluster = plan.cluster
        too_few = kind.uses_servers and cluster.size <= (plan.settings.servers or 1)
        if not (too_few or (len(cluster.nodes) > 1 and not kind.crosses_nodes)):
            raise
        pytest.skip(str(reason))


def step(strategy, keys, grads, samples=1):
    """Pull these keys, and push these gradients, each with a row for every distinct key."""
    pull = strategy.pull(keys)
    params = pull.wait()
    strategy.push(grads, pull, samples)
    strategy.end_step()
    pull.close()
    return params


def shrunk(table):
    """Shrink a table that is whole in this process. Returns how many rows it lost."""
    worth = table.age()
    table.evict(worth, table.spec.bounds.cutoff(worth, lambda counts: counts))
    return len(worth) - len(table)


def launch(
    *arguments,
    ranks=None,
    cwd=None,
    env=None,
    program=("-m", "psbench"),
    prefix=(),
    page=False,
    core_each=False,
):
    """Run psbench as a user does, but without the page and a simulated round: both take seconds."""
    if not arguments or str(arguments[0]).startswith("--"):
        arguments = ("--html", "none") * (not page) + arguments
        arguments = ("--simulate", "none") * (not core_each) + arguments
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


def invoke(*arguments):
    """Run a command in this process, which is far quicker. Bad input raises InputError."""
    from psbench.cli import app

    return app(list(map(str, arguments)), standalone_mode=False) or 0


def write_table(path, rows, seed=0):
    """A CSV file whose label follows its city and its size."""
    rng = np.random.default_rng(seed)
    cities, sizes = rng.integers(0, 12, rows), rng.normal(size=rows)
    labels = rng.logistic(size=rows) < np.where(cities % 2, 2, -2) + sizes
    labels[:2] = True, False
    lines = [f"{int(y)},{x:.3f},city{c}" for y, x, c in zip(labels, sizes, cities, strict=True)]
    path.write_text("\n".join(["label,size,city", *lines]) + "\n")
    return path


def made_up_result(name, times, seeds=None, **rest):
    """With these times to the target. None is a miss, after 10 s."""
    blank = {"seconds": 10, "samples_per_s": 1, "score": 0.8, "loss": 0.4, "curve": []}
    repeats = [
        Repeat(seed=seed, time_to_target_s=time, **blank)
        for seed, time in zip(seeds or range(len(times)), times, strict=True)
    ]
    middle = median(time or np.inf for time in times)
    return Result(
        **{"strategy": name, "samples_per_s": 1, "check": Check(passed=True, detail="")} | rest,
        repeats=repeats,
        time_to_target_s=middle if middle < np.inf else None,
    )


def quiet(doing, done):
    """A report of progress that goes nowhere."""


def probabilities(path):
    return np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2)[:, -1]


def saved_tables(folder):
    """A checkpoint's tables as docs/formats.md says to read them: step, keys and whole rows."""
    manifest, tables = json.loads((folder / "manifest.json").read_text()), {}
    for name, table in manifest["tables"].items():
        files = [
            Path(p.get("generation", manifest["generation"]), p["file"]) for p in table["pieces"]
        ]
        pieces = [load_file(folder / file) for file in files]
        if table["shape"]["sparse"]:
            keys, rows = (np.concatenate([p[part] for p in pieces]) for part in ("keys", "rows"))
        else:
            rows = np.concatenate([piece["planes"].T for piece in pieces])
            keys = np.arange(len(rows))
        distinct, lasts = np.unique(keys[::-1], return_index=True)
        tables[name] = table["step"], distinct, rows[::-1][lasts]
    return tables


def strict_json(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def the_message(done, exit_code):
    assert done.returncode == exit_code, done.stderr
    assert "Traceback" not in done.stderr
    [message] = [line for line in done.stderr.splitlines() if line.startswith("psbench: ")]
    return message


def benchmark_plan(cluster, **settings):
    """As a run makes it."""
    from psbench.bench import runner
    from psbench.runtime.plan import make_plan

    asked = RunSettings.of(**{"device": "cpu", "threads": 1} | settings)
    return make_plan(cluster, runner.checked(asked, cluster.size))


def netlab_bytes_per_s():
    """Of each link, under scripts/netlab."""
    number, unit = re.search(r"(\d+)([mg])bit", os.environ["PSBENCH_NETWORK"]).groups()
    return int(number) * {"m": 1e6, "g": 1e9}[unit] / 8


def spread(ratios):
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
