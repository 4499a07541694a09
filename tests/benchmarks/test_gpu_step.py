"""`single` on a GPU at its default batch: Python's share of a step, and its speed beside PyTorch.

In the simulator both run at a tiny size, which only checks the benchmarks.
"""

import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import numpy as np
import pytest

from backends.cuda_twins import usable_device
from psbench.bench import RunSettings
from psbench.bench.measure import measure
from psbench.data.metrics import auc
from psbench.runtime.loop import train
from psbench.runtime.placement import run_job
from psbench.runtime.plan import make_plan
from psbench.runtime.settings import with_known_names
from psbench.strategies import STRATEGIES

pytestmark = pytest.mark.cuda


def test_share_of_a_step_in_python(benchmark, cluster, capsys):
    device = usable_device()
    size = (
        {"batch_size": 2, "samples": 8, "model": "fm"} if device.SIMULATED else {"samples": 2**20}
    )
    plan = make_plan(cluster, with_known_names(RunSettings.of(device="cuda", **size)))
    placement, model = plan.place("single", STRATEGIES["single"]), plan.model()
    batch_size, issuing_s = placement.batch_size, []

    def one_step(strategy):
        """The device is idle at first, so the host's time is that of issuing the work."""
        start = len(issuing_s) * batch_size
        started = time.perf_counter()
        yield plan.dataset.samples(start, start + batch_size, plan.backend)
        issuing_s.append(time.perf_counter() - started)

    def work(strategy):
        rounds = 2 if device.SIMULATED else 40
        benchmark.pedantic(
            lambda: train(strategy, model, one_step(strategy)), rounds=rounds, warmup_rounds=2
        )
        assert strategy.holding.store.is_finite()

    run_job(placement.kind, plan.job(placement, model, seed=0), work)
    share = median(issuing_s[2:]) / benchmark.stats["median"]
    benchmark.extra_info["figure"] = share
    with capsys.disabled():
        print(f"\nsingle on {device.device_name()}: Python is busy for {share:.0%} of a step")


def pytorch_training(torch, place, plan, batch_size, by_index):
    """Seconds and AUC of the peers' DeepFM. Its keys are row numbers, which spares it an index."""
    from torch_model import EPS, LR, DeepFm, RowAdagrad, fit, warm_up

    train, test = plan.dataset.train, plan.dataset.test
    keys = torch.from_numpy(np.concatenate([train.keys, test.keys]).view("i8"))
    distinct, ids = keys.to(place).unique(return_inverse=True)
    train_ids, test_ids = ids.view(-1, train.slots).split([len(train), len(test)])
    rows = [train_ids, *(torch.tensor(part, device=place) for part in (train.dense, train.labels))]
    model = DeepFm(SimpleNamespace(seed=0, table_rows=len(distinct)), by_index).to(place)
    table = model.table.weight
    optimizers = [
        RowAdagrad(table) if by_index else torch.optim.Adagrad([table], lr=LR, eps=EPS),
        torch.optim.Adagrad(model.head.parameters(), lr=LR, eps=EPS),
    ]
    warm_up(model, optimizers, rows)
    turns = [slice(start, start + batch_size) for start in range(0, len(train), batch_size)]
    table[0, 0].item()  # waits for the device
    started = time.perf_counter()
    fit(model, optimizers, rows, turns)
    table[0, 0].item()
    seconds = time.perf_counter() - started
    with torch.no_grad():
        logits = model(test_ids, torch.tensor(test.dense, device=place))
    return seconds, auc(test.labels, logits.cpu().numpy())


def test_single_against_pytorch(benchmark, cluster, capsys, monkeypatch):
    """The same model, rows and optimizer. PyTorch counts with the faster of its two ways."""
    device, torch = usable_device(), pytest.importorskip("torch")
    if not (device.SIMULATED or torch.cuda.is_available()):
        pytest.skip("this PyTorch has no CUDA")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts" / "peers")
    place, rounds, size = "cuda", 3, {"samples": 2**20}
    if device.SIMULATED:
        place, rounds, size = "cpu", 1, {"batch_size": 2, "samples": 4, "eval_rows": 16}
    plan = make_plan(cluster, with_known_names(RunSettings.of(device="cuda", **size)))
    placement, model = plan.place("single", STRATEGIES["single"]), plan.model()
    ours, theirs = [], []

    def one_round():
        run = measure(plan, placement, model, [len(plan.dataset.train)], repeat=0)
        ours.append((run.seconds, run.curve[-1].score))
        ways = [
            pytorch_training(torch, place, plan, placement.batch_size, way) for way in (True, False)
        ]
        theirs.append(min(ways))

    benchmark.pedantic(one_round, rounds=rounds, warmup_rounds=1)
    our_s, their_s = (median(seconds for seconds, _ in side[-rounds:]) for side in (ours, theirs))
    benchmark.extra_info.update(figure=their_s / our_s, psbench=ours, pytorch=theirs)
    with capsys.disabled():
        print(f"\nsingle on {device.device_name()}: {their_s / our_s:.3g} times PyTorch's speed")
    assert device.SIMULATED or ours[-1][1] == pytest.approx(theirs[-1][1], abs=0.02)
