"""Programs made of everyday PyTorch habits, at random: each equals one process."""

import copy
import os
import random
from contextlib import nullcontext

import pytest
import torch
from lion_pytorch import Lion
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, WeightedRandomSampler
from torch_rechub.basic.layers import MLP, CrossNetwork

import psbench.torch
from library.workers import SYNCHRONOUS, on_workers, servers

pytestmark = pytest.mark.mpi
PROGRAMS = int(os.environ.get("PSBENCH_PROGRAMS", "48"))
FOUND_FAULTS = 172, 276, 312, 488
STEPS, ROWS = 8, 12

LAYERS = {
    "linear": lambda: nn.Linear(4, 4),
    "batch norm": lambda: nn.Sequential(
        nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4, momentum=None)
    ),
    "rechub's perceptron": lambda: MLP(4, False, [4], activation="prelu"),
    "rechub's crosses": lambda: CrossNetwork(4, 2),
}


class Model(nn.Module):
    def __init__(self, sparse, layer, recomputes):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items, self.seldom = (nn.Embedding(15, 4, sparse=sparse) for _ in "123")
        self.late, self.middle, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.layer, self.recomputes = LAYERS[layer](), recomputes
        for module in self.layer.modules():
            if isinstance(module, nn.Linear) and module.bias is not None:
                module.bias.requires_grad_(False)  # before a BatchNorm, it would get only rounding
        self.double()

    def forward(self, ids, step):
        x = self.users(ids[:, 0]) * self.items(ids[:, 1:]).sum(dim=1)
        if step % 3 == 0:
            x = x + self.seldom(ids[:, 2])
        x = self.layer(self.late(x).tanh())
        if self.recomputes:
            x = checkpoint(
                self.middle, checkpoint(self.middle, x, use_reentrant=True), use_reentrant=True
            )
        return (self.head(self.middle(x).tanh())[:, 0] - ids[:, 0] / 8).square().mean()

    def tables(self):
        return [self.users.weight, self.items.weight, self.seldom.weight]

    def layers(self):
        own = *self.middle.parameters(), *self.head.parameters(), *self.layer.parameters()
        return [parameter for parameter in own if parameter.requires_grad]


# By name: whether the tables are sparse, and the optimizers of the tables and the layers.
OPTIMIZERS = {
    "sgd": (True, lambda t, d: [optim.SGD(t + d, 0.05)]),
    "sgd, dense tables": (False, lambda t, d: [optim.SGD(t + d, 0.05)]),
    "momentum": (True, lambda t, d: [optim.SGD(t + d, 0.02, momentum=0.9)]),
    "adagrad": (True, lambda t, d: [optim.Adagrad(t + d, 0.05, eps=1e-4)]),
    "adagrad, dense tables": (False, lambda t, d: [optim.Adagrad(t + d, 0.05, eps=1e-4)]),
    "sparse adam": (True, lambda t, d: [optim.SparseAdam(t, 0.02), optim.Adam(d, 0.01)]),
    "adamw": (False, lambda t, d: [optim.AdamW(t + d, 0.01, weight_decay=0.1)]),
    "prodigy": (False, lambda t, d: [Prodigy(t + d, d0=0.01)]),
    "schedule-free": (False, lambda t, d: [optim.SGD(t, 0.05), AdamWScheduleFree(d, 0.02)]),
    "lion": (False, lambda t, d: [optim.Adagrad(t, 0.05, eps=1e-4), Lion(d, 0.01)]),
}
SCHEDULES = [
    lambda o: lr_scheduler.MultiStepLR(o, [2, 4], 0.5),
    lambda o: lr_scheduler.CosineAnnealingLR(o, STEPS),
]
HABITS = (
    *("accumulation", "clip_norm", "clip the norm", "clip values", "amp", "schedule", "average"),
    *("penalty", "clamp", "load a layer", "reload", "skip", "thaw", "new group", "reset state"),
    *("keep zeros", "declared passes", "no overlap", "ahead", "gradient hooks", "step hooks"),
    *("nesterov", "loader", "sampler", "recompute", "closure", "model's zero_grad", "centre"),
)


class Program:
    """Without a strategy, it is plain PyTorch on whole batches."""

    def __init__(self, seed, strategy=None, **keywords):
        draw = random.Random(seed)
        self.kind, self.layer = draw.choice(list(OPTIMIZERS)), draw.choice(list(LAYERS))
        self.habits = habits = {habit for habit in HABITS if draw.random() < 0.25}
        self.due = {habit: draw.randrange(1, STEPS - 1) for habit in HABITS}
        sparse, make = OPTIMIZERS[self.kind]
        # Leave out what plain PyTorch cannot do either.
        habits -= {"penalty"} if self.kind in ("sparse adam", "momentum") else set()
        habits -= {"clip the norm", "clip values", "centre"} if sparse else set()
        habits -= (
            {"new group"} if habits & {"schedule", "thaw"} or self.kind == "prodigy" else set()
        )
        habits -= {"new group"} if "adagrad" in self.kind and torch.__version__ < "2.13" else set()
        habits -= {"closure"} if habits & {"amp", "skip"} else set()
        self.model = model = Model(sparse, self.layer, "recompute" in habits)
        model.late.requires_grad_("thaw" not in habits)
        late = [] if "new group" in habits else list(model.late.parameters())
        self.optimizers = self.plain = plain = make(model.tables(), model.layers() + late)
        getattr(plain[-1], "train", tuple)()
        schedule = draw.choice(SCHEDULES)
        self.schedules = [schedule(own) for own in plain if "schedule" in habits]
        self.passes, self.worker = 1 + 2 * ("accumulation" in habits), None
        if "gradient hooks" in habits:
            model.head.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        if strategy:
            self.worker = psbench.torch.DistributedOptimizer(
                plain,
                model,
                strategy=strategy,
                clip_norm=0.3 if "clip_norm" in habits else None,
                backward_passes_per_step=draw.choice([2, 3, 4])
                if "declared passes" in habits
                else 1,
                overlap="no overlap" not in habits,
                **keywords,
            )
            self.optimizers = [self.worker]
        if "gradient hooks" in habits:
            model.users.weight.register_hook(
                lambda grad: grad * grad.to_dense().norm().tanh().item()
            )
        if "step hooks" in habits:
            self.optimizers[-1].register_step_post_hook(
                lambda *_: model.items.weight.data.mul_(0.9)
            )
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled="amp" in habits)
        self.average = swa_utils.AveragedModel(model) if "average" in habits else None

    def run(self):
        with self.worker or nullcontext(), torch.sparse.check_sparse_tensor_invariants(False):
            for step, ids in enumerate(self.batches()):
                self.between_steps(step)
                self.step(step, ids)
        states = [self.optimizers[-1].state.get(p, {}) for p in self.model.layers()]
        return self.model.state_dict(), self.average and self.average.state_dict(), states

    def now(self, habit, step):
        return habit in self.habits and self.due[habit] == step

    def batches(self):
        worker, ahead = self.worker, self.worker and "ahead" in self.habits
        ids = torch.randint(15, (STEPS * ROWS, 3), generator=torch.Generator().manual_seed(0))
        if not self.habits & {"loader", "sampler"}:
            own = [
                part.tensor_split(worker.workers)[worker.index] if worker else part
                for part in ids.split(ROWS)
            ]
            yield from worker.ahead(own, lambda ids: (ids, 0)) if ahead else own
            return
        torch.manual_seed(worker.index if worker else 0)
        rows = ids[: 3 * ROWS + 3]  # the last step has fewer rows than there may be workers
        sampler = (
            WeightedRandomSampler(rows[:, 0] + 1.0, len(rows)) if "sampler" in self.habits else None
        )
        loader = DataLoader(rows, ROWS // (worker.workers if worker else 1), not sampler, sampler)
        loader = worker.share(loader) if worker else loader
        for _ in range(2):
            yield from worker.ahead(loader, lambda ids: (ids, 0)) if ahead else loader

    def step(self, step, ids):
        if "closure" in self.habits:
            self.optimizers[0].step(lambda: self.gradients(step, ids))
            for optimizer in self.optimizers[1:]:
                optimizer.step()
        elif self.gradients(step, ids) is None:
            return
        for optimizer in self.optimizers if "closure" not in self.habits else []:
            self.scaler.step(optimizer)
        self.scaler.update()
        for schedule in self.schedules:
            schedule.step()
        if self.average:
            self.average.update_parameters(self.model)

    @torch.enable_grad()
    def gradients(self, step, ids):
        model, habits = self.model, self.habits
        for owner in [model] if "model's zero_grad" in habits else self.optimizers:
            owner.zero_grad(set_to_none="keep zeros" not in habits)
        for _ in range(self.passes):
            loss = model(ids, step) / self.passes
            if "penalty" in habits:
                loss = loss + 0.01 * model.items.weight.square().sum()
            self.scaler.scale(loss * (torch.inf if self.now("amp", step) else 1)).backward()
        if self.now("skip", step):
            return None
        if habits & {"clip_norm", "clip the norm", "clip values", "centre"}:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
        trained = [p for own in self.plain for group in own.param_groups for p in group["params"]]
        if "clip the norm" in habits:
            nn.utils.clip_grad_norm_(trained if "amp" in habits else model.parameters(), 0.1)
        if "clip values" in habits:
            nn.utils.clip_grad_value_(trained, 0.02)
        if "centre" in habits:
            model.items.weight.grad -= model.items.weight.grad.mean(dim=1, keepdim=True)
        if "clip_norm" in habits and not self.worker:
            grads = [own.grad for own in trained if own.grad is not None]
            norm = torch.cat([grad.to_dense().ravel() for grad in grads]).norm().item()
            for grad in grads:
                grad *= min(1, 0.3 / (norm + 1e-6))
        return loss

    def between_steps(self, step):
        model, last = self.model, self.optimizers[-1]
        if self.now("clamp", step):
            model.head.weight.data.clamp_(-0.2, 0.2)
            with torch.no_grad():
                model.users.weight.clamp_(-1, 1)
        if self.now("load a layer", step):
            model.middle.load_state_dict({"weight": torch.eye(4), "bias": torch.ones(4)})
        if self.now("thaw", step):
            model.late.requires_grad_(True)
        if self.now("new group", step):
            model.late.zero_grad()
            last.add_param_group({"params": list(model.late.parameters()), "lr": 0.003})
            getattr(self.plain[-1], "train", tuple)()
        if self.now("nesterov", step) and self.kind == "sgd, dense tables":
            last.param_groups[0] |= {"momentum": 0.5, "nesterov": True}
        if self.now("reset state", step):
            for part in last.state[model.head.weight].values():
                if torch.is_tensor(part) and part.ndim:
                    part.mul_(0.5)
        if self.now("reload", step):
            saved = copy.deepcopy([own.state_dict() for own in (model, *self.optimizers)])
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.zero_()
            for own, state in zip((model, *self.optimizers), saved, strict=True):
                own.load_state_dict(state)


@pytest.mark.filterwarnings("ignore:.*(travel whole|lr_scheduler.step)")
@pytest.mark.parametrize("seed", sorted({*range(PROGRAMS), *FOUND_FAULTS}))
def test_a_program_equals_one_process(cluster, seed, monkeypatch):
    monkeypatch.setattr(psbench.torch.describing, "LARGE_VALUES", 60)
    monkeypatch.setattr(psbench.torch.link, "BUNDLE_VALUES", 16 if seed % 2 else 2**20)
    strategy = SYNCHRONOUS[seed // 2 % len(SYNCHRONOUS)]
    if program := on_workers(Program, seed, strategy, **servers(cluster)):
        torch.testing.assert_close(
            program.run(),
            Program(seed).run(),
            rtol=1e-6,
            atol=1e-8,
            msg=lambda text: (
                f"{strategy}, {program.kind}, {program.layer}, {program.habits}: {text}"
            ),
        )
