"""Steps that are replayed as graphs, against the same steps on the NumPy reference."""

from dataclasses import replace

import numpy as np
import pytest

from backends.cuda_twins import device_backend, usable_device
from helpers import random_rows, small_plan
from psbench.data.objectives import BINARY, Classes, Number
from psbench.models import MODELS
from psbench.models.base import Design
from psbench.runtime.loop import predict, train
from psbench.runtime.placement import run_job
from psbench.strategies import STRATEGIES
from psbench.tables.backend import reference_backend
from psbench.tables.ctr import Ctr
from psbench.tables.optimizers import RULES, Optimizer

pytestmark = pytest.mark.cuda

SMALL_MODELS = sorted(MODELS.keys() - {"mlp"})
# A repeated size is replayed. The short batch comes between, and the long one makes buffers grow.
SIZES = [3, 3, 3, 2, 3, 9, 3, 3]


@pytest.fixture(autouse=True)
def queue(monkeypatch):
    """A fresh one, so that each test captures its own graphs."""
    usable_device()
    from psbench_kernels.cuda import graphs

    monkeypatch.setattr(graphs.this_thread, "queue", graphs.Queue())
    return graphs.this_thread.queue


@pytest.fixture
def driver():
    from psbench_kernels.cuda import graphs

    return graphs._driver()


def rows_of(layout, count=40):
    rows = random_rows(count, ragged=layout != "one key", ids=200)
    values = np.linspace(-1, 2, len(rows.keys), dtype=np.float32)
    return replace(rows, values=values) if layout == "valued" else rows


def trained(cluster, backend, model, rows, *, sizes=SIZES, width=2, ctr=None, **more):
    """The weights, their state, the predictions and the changed rows, after a falling rate."""
    design = Design(rows, backend, "float64", width, ctr, more.pop("objective", BINARY))
    model, strategy = MODELS[model](design), more.pop("strategy", "single")
    optimizer = Optimizer(**{"name": "adam", "lr": 0.05} | more)
    placement = small_plan(cluster, reference_backend(), rows).place("", STRATEGIES[strategy])
    tables = [replace(table, optimizer=optimizer) for table in model.tables]
    job = replace(placement.job(tables, model.initial_weights(0)), backend=backend)
    resident, ends = rows.on(backend), np.cumsum(sizes).tolist()
    batches = [resident.slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]

    def work(strategy):
        table = strategy.holding.store.sparse["rows"]
        train(strategy, model, batches[:-2], (1 / step for step in range(1, 99)))
        table.track_changes("save")
        logits = predict(strategy, model, rows.slice(0, 12), 12)
        train(strategy, model, batches[-2:])
        keys = [part for part, _ in table.export(10**6, table.changed_since("save"))]
        return logits, np.sort(np.concatenate(keys))

    (logits, changed), held = run_job(placement.kind, job, work, keep=True)
    return [logits, changed, *held["dense"], *held["rows"]]


def assert_equals_the_reference(cluster, *args, **options):
    actual, expected = (
        trained(cluster, backend, *args, **options)
        for backend in (device_backend(), reference_backend())
    )
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("layout", ["one key", "valued"])
@pytest.mark.parametrize("name", SMALL_MODELS)
def test_every_model(cluster, queue, name, layout):
    assert_equals_the_reference(cluster, name, rows_of(layout))
    assert queue.failure is None


@pytest.mark.parametrize(
    "options",
    [*({"name": name} for name in RULES), {"weight_decay": 0.1}, {"strategy": "hogwild"}],
    ids=str,
)
def test_every_optimizer(cluster, queue, options):
    assert_equals_the_reference(cluster, "logistic", rows_of("ragged"), **options)
    assert queue.failure is None


@pytest.mark.parametrize(
    "options",
    [
        {"ctr": Ctr(embedx_threshold=0.15)},
        {"objective": Number(0.3, 2)},
        {"objective": Classes(("a", "b"))},
        {"width": 5},  # wider than a simulated block
    ],
    ids=str,
)
def test_deepfm_of_every_kind(cluster, queue, options):
    assert_equals_the_reference(cluster, "deepfm", rows_of("ragged"), sizes=[3] * 4, **options)
    assert queue.failure is None


@pytest.mark.parametrize("layout", ["one key", "valued"])
@pytest.mark.parametrize(("model", "width"), [(name, 16) for name in MODELS] + [("deepfm", 300)])
def test_batches_of_many_blocks(cluster, queue, model, width, layout):
    if usable_device().SIMULATED:
        pytest.skip("too slow for the simulator")
    sizes = [9000, 9000, 9000, 701, 9000, 9000] if (model, width) == ("deepfm", 16) else [300] * 4
    rows = rows_of(layout, sum(sizes))
    assert_equals_the_reference(cluster, model, rows, sizes=sizes, width=width, name="momentum")
    assert queue.failure is None


@pytest.mark.parametrize("frozen", ["scalar", "array"])
def test_an_argument_that_is_frozen_at_capture_is_noticed(cluster, driver, monkeypatch, frozen):
    """The fault: the dense update keeps its first rate, or deduplication its first batch."""
    from psbench_kernels.cuda import graphs

    launch, first = graphs.Queue.launch, {}
    kernel, place = {"scalar": ("_adam", -1), "array": ("_elect_firsts", 0)}[frozen]

    def faulty(queue, function, grid, args):
        args = list(args)
        if function.__name__ == kernel and queue.depth:
            args[place] = first.setdefault(getattr(args[place], "shape", ()), args[place])
        launch(queue, function, grid, tuple(args))

    monkeypatch.setattr(graphs.Queue, "launch", faulty)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_equals_the_reference(cluster, "logistic", rows_of("one key"), sizes=[3] * 5)


def test_a_model_that_replays_a_stale_address_is_noticed(cluster, monkeypatch):
    """The fault: a recording outlives the buffers that it wrote to."""
    from psbench.models.replayed import Replayed

    monkeypatch.setattr(Replayed, "_forget_if_grown", lambda model, growths: None)
    monkeypatch.setattr(usable_device(), "address", lambda array: 0)
    if not usable_device().SIMULATED:
        pytest.skip("on a GPU it would write to memory that is not its own")
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_equals_the_reference(
            cluster, "logistic", rows_of("one key", 120), sizes=[3, 3, 90, 3, 3]
        )


def test_where_a_capture_fails_the_steps_are_launched_and_it_says_why(cluster, driver, monkeypatch):
    def refuse(steps):
        raise RuntimeError("not on this driver")

    monkeypatch.setattr(driver, "Graph", refuse)
    assert_equals_the_reference(cluster, "fm", rows_of("ragged"))
    assert device_backend().graph_failure() == "RuntimeError: not on this driver"


def test_the_simulator_refuses_an_operation_that_would_overtake_held_launches():
    device, backend = usable_device(), device_backend()
    if not device.SIMULATED:
        pytest.skip("only the simulator can tell")
    rows = backend.xp.ones((2, 2))
    with backend.graph(), pytest.raises(device.UnsynchronisedError, match="overtake"):  # noqa: PT012
        backend.clear(rows)
        rows += 1


def test_the_weights_of_rows_are_not_frozen(cluster):
    rows = replace(rows_of("one key"), weights=np.linspace(0, 3, 40, dtype=np.float32))
    assert_equals_the_reference(cluster, "deepfm", rows)
