"""`--model module:function` on GPUs. In the simulator, tensors on the host stand for theirs."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import torch
from numba import config

import psbench.jax
import psbench.torch
from backends.cuda_twins import device_backend, usable_device
from helpers import random_rows, write_table
from psbench.bench import RunSettings
from psbench.bench.checks import check
from psbench.bench.runner import checked, run
from psbench.bench.sweeping import sweep
from psbench.cluster.devices import Devices
from psbench.data.vocabulary import Vocabulary
from psbench.errors import InputError, PsbenchError
from psbench.record import Record
from psbench.runtime.plan import make_plan
from psbench.strategies import STRATEGIES
from psbench.tables.backend import reference_backend
from psbench.training import InferSettings
from psbench.training.infer import infer
from psbench.training.train import train

pytestmark = [pytest.mark.mpi, pytest.mark.cuda]
HERE, SIMULATED = "library.test_own_models_on_gpus", config.ENABLE_CUDASIM
# `auto` leaves the simulator alone.
DEVICE, KIND = ("cuda", "cuda-sim") if SIMULATED else ("auto", "cuda")
ROWS, BATCH = (30, 4) if SIMULATED else (2000, 64)


@pytest.fixture
def folder(cluster, tmp_path):
    usable_device()
    shared = Path(cluster.everyone.broadcast(str(tmp_path)))
    cluster.everyone.on_first(lambda: write_table(shared / "t.csv", ROWS))
    return shared


class Mixed(torch.nn.Module):
    """Both kinds of embedding, a buffer, a frozen parameter, and perhaps random numbers."""

    def __init__(self, shape, dropout):
        super().__init__()
        self.table = torch.nn.Embedding(max(shape.vocabulary_sizes), 2, sparse=True)
        self.bags = psbench.torch.EmbeddingBag(2, init_scale=0.1)
        self.register_buffer("shift", torch.ones(2))
        self.gain = torch.nn.Parameter(torch.full((2,), 0.5), requires_grad=False)
        inputs = 2 + shape.dense_features
        self.top = torch.nn.Sequential(torch.nn.Dropout(dropout), torch.nn.Linear(inputs, 1))

    def forward(self, batch):
        bags = self.bags(batch.keys, batch.offsets).view(len(batch.dense), -1, 2)
        pooled = (self.table(batch.ids) + bags).sum(dim=1) * self.gain + self.shift
        return self.top(torch.cat([pooled, batch.dense], dim=1))[:, 0]


def in_torch(shape, dropout=0.0):
    torch.manual_seed(0)
    model = Mixed(shape, dropout)
    trained = [own for own in model.parameters() if own.requires_grad]
    loss = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([2.0]))
    return psbench.torch.Task(model, optimizer=torch.optim.Adagrad(trained, 0.1), loss=loss)


def with_dropout(shape):
    return in_torch(shape, dropout=0.3)


def built_there(shape):
    """It puts itself on the device, and reads all of its embedding."""
    task = in_torch(shape)
    model = task.module.to(shape.device)
    model.register_forward_hook(lambda _, __, out: out + model.table.weight.square().mean())
    return task


def misplaced(shape):
    task, stray = in_torch(shape), torch.ones(2, device="meta" if SIMULATED else "cpu")
    return replace(task, loss=lambda outputs, _: (outputs[:, None] * stray).mean())


def in_jax(shape):
    def apply(params, batch):
        return batch.embeddings.sum(axis=1) @ params["rows"] + batch.dense @ params["dense"]

    params = {"rows": jax.numpy.ones(2), "dense": np.zeros(shape.dense_features)}
    return psbench.jax.Task(apply, params, width=2, optimizer=optax.adam(0.05))


def own_batches():
    x = np.random.default_rng(0).normal(size=(5, ROWS // 5, 2))
    batches = list(zip(x, x @ [1.0, -2.0], strict=True))
    return {
        "loss": lambda outputs, targets: ((outputs.reshape(-1) - targets) ** 2).mean(),
        "metric": lambda outputs, targets: -np.abs(outputs.ravel() - targets).mean(),
        "train": batches[:4],
        "test": batches[4:],
    }


def torch_regression():
    torch.manual_seed(0)
    return psbench.torch.Task(torch.nn.Linear(2, 1), **own_batches())


def jax_regression():
    return psbench.jax.Task(lambda w, x: x @ w, np.zeros(2), **own_batches())


def settings_for(folder, model, **more):
    data = None if model.endswith("regression") else str(folder / "t.csv")
    small = {"batch_size": BATCH, "epochs": 1, "repeats": 1, "threads": 1, "device": DEVICE}
    return RunSettings.of(**small | more, model=f"{HERE}:{model}", data=data)


def plan_for(cluster, folder, model, **more):
    return make_plan(cluster, checked(settings_for(folder, model, **more), cluster.size))


def quiet(*_):
    pass


def test_ids_on_a_gpu_equal_those_on_the_host():
    backend, vocabulary = device_backend(), Vocabulary(random_rows(4))
    # These have unknown keys, empty bags, and a bag that is longer than any in training.
    rows = replace(random_rows(6, seed=1), offsets=np.array([0, 5, *[5] * 8, *range(6, 15)]))
    rows = replace(rows, keys=np.resize(random_rows(4).keys, 14))
    expected = vocabulary.ids(rows, reference_backend())
    assert expected.any()
    np.testing.assert_array_equal(
        backend.to_host(vocabulary.ids(rows.on(backend), backend)), expected
    )


CHECKED = [
    ("with_dropout", "sharded", {}),
    ("built_there", "single", {}),
    ("in_jax", "ps-sync", {"server_device": "cpu"}),
]
if not SIMULATED:  # which would take many minutes
    CHECKED += [(model, name, {}) for model in ("with_dropout", "in_jax") for name in STRATEGIES]


@pytest.mark.parametrize(("model", "strategy", "more"), CHECKED)
def test_checks_pass(cluster, folder, model, strategy, more):
    plan = plan_for(cluster, folder, model, **more)
    if strategy == "hogwild" and (model == "in_jax" or plan.devices.gpus > 1):
        pytest.skip("hogwild needs one GPU, and a rule of psbench's")
    placement = plan.place(strategy, STRATEGIES[strategy])
    assert not placement.backend.on_host or not placement.team.workers
    verdict = check(plan, placement)
    assert verdict.passed, verdict.detail


class Halving(STRATEGIES["single"]):
    def commit(self, push):
        super().commit(push._replace(lr_scale=0.5))


@pytest.mark.parametrize("model", ["torch_regression", "jax_regression"])
def test_a_check_can_fail(cluster, folder, model):
    plan = plan_for(cluster, folder, model)
    assert "off by" in check(plan, plan.place("halving", Halving)).detail


@pytest.mark.parametrize(
    "model", ["torch_regression", "jax_regression", *["in_torch", "in_jax"] * (not SIMULATED)]
)
def test_a_run_scores_as_on_the_cpu(cluster, folder, model):
    def result(device):
        out = str(folder / f"{device}.json")
        more = {"strategies": "allreduce", "out": out, "simulate": "none", "device": device}
        return run(cluster, settings_for(folder, model, **more), quiet).results[0]

    on_gpu, on_cpu = result(DEVICE), result("cpu")
    assert (on_gpu.device, on_gpu.check.passed) == (KIND, True)
    if on_gpu.workers == on_cpu.workers:
        losses = ([point.loss for point in own.repeats[0].curve] for own in (on_gpu, on_cpu))
        np.testing.assert_allclose(*losses, rtol=1e-2)


def test_a_sweep_goes_to_the_gpu_and_back(cluster, folder):
    given = {"model": f"{HERE}:torch_regression", "strategies": "single", "batch_size": BATCH}
    given |= {"epochs": 1, "repeats": 1, "simulate": "none"}
    paths = sweep(cluster, given, f"device={DEVICE},cpu", "strong", folder / "sweep", quiet)
    on_gpu, on_cpu = (Record.read(path).results[0] for path in paths)
    assert (on_gpu.device, on_cpu.device) == (KIND, "cpu")
    assert on_gpu.loss == pytest.approx(on_cpu.loss, rel=1e-2)


@pytest.mark.parametrize("model", ["in_torch", "in_jax"])
def test_training_resumes_and_predicts_as_on_the_cpu(cluster, folder, model):
    def predictions(device):
        given = {"model": f"{HERE}:{model}", "data": str(folder / "t.csv"), "device": device}
        given |= {"checkpoint": str(folder / device)}
        training = given | {"strategy": "ps-sync", "global_batch": 2 * BATCH}
        train(cluster, training | {"samples": 2 * BATCH}, quiet)
        train(cluster, training | {"samples": 5 * BATCH, "resume": True}, quiet)
        infer(cluster, InferSettings(**given, out=str(folder / f"{device}.csv")), quiet)
        return np.loadtxt(folder / f"{device}.csv", delimiter=",", skiprows=1, usecols=1)

    np.testing.assert_allclose(predictions(DEVICE), predictions("cpu"), atol=2e-3)


def test_adagrad_works_where_only_its_constructor_makes_state(cluster, folder, monkeypatch):
    """As in PyTorch 2.11, which GPU hosts often have."""
    step = torch.optim.Adagrad.step

    def strict(optimizer):
        assert all(optimizer.state[p] for group in optimizer.param_groups for p in group["params"])
        step(optimizer)

    strict.hooked = True  # or PyTorch would wrap it
    monkeypatch.setattr(torch.optim.Adagrad, "step", strict)
    plan = plan_for(cluster, folder, "in_torch")
    assert check(plan, plan.place("single", STRATEGIES["single"])).passed


def test_a_tensor_on_another_device_is_explained(cluster, folder):
    from psbench.runtime.loop import train
    from psbench.runtime.placement import run_job

    plan = plan_for(cluster, folder, "misplaced")
    placement, model = plan.place("single", STRATEGIES["single"]), plan.model()
    job, batch = plan.job(placement, model, 0), plan.dataset.samples(0, 2, plan.backend)
    if placement.is_first_worker:
        with pytest.raises(PsbenchError, match=r"has a tensor elsewhere.*--device cpu"):
            run_job(placement.kind, job, lambda strategy: train(strategy, model, [batch]))


@pytest.mark.parametrize(
    ("model", "cause"), [("torch_regression", "without CUDA"), ("jax_regression", "start CUDA")]
)
def test_a_framework_without_cuda_is_named(cluster, folder, monkeypatch, model, cause):
    if torch.version.cuda if "torch" in model else jax.devices()[0].platform != "cpu":
        pytest.skip("this build has CUDA")
    real = Devices(kind="cuda", gpu_of=dict.fromkeys(range(cluster.size), "gpu"), number=0)
    monkeypatch.setattr("psbench.runtime.plan.devices_for", lambda *_: real)
    plan = plan_for(cluster, folder, model, device="auto")
    assert plan.settings.device == "cpu"
    assert cause in plan.devices.warnings[0]
    with pytest.raises(InputError, match=f"cannot use the GPU: .*{cause}"):
        plan_for(cluster, folder, model, device="cuda")
