"""Programs made of everyday PyTorch habits, at random: each equals one process, or is refused."""

import copy
import os
import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import psbench.torch
from library.workers import SYNCHRONOUS, on_workers, servers
from psbench import InputError

pytestmark = pytest.mark.mpi
PROGRAMS = int(os.environ.get("PSBENCH_PROGRAMS", "48"))
STEPS, ROWS = 7, 12


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items, self.seldom = (nn.Embedding(15, 4, sparse=sparse) for _ in "123")
        self.late, self.middle, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.double()

    def forward(self, ids, step):
        x = self.users(ids[:, 0]) * self.items(ids[:, 1:]).sum(dim=1)
        if step % 3 == 0:
            x = x + self.seldom(ids[:, 2])
        return (self.head(self.middle(self.late(x)).tanh())[:, 0] - ids[:, 0] / 8).square().mean()

    def tables(self):
        return [self.users.weight, self.items.weight, self.seldom.weight]

    def layers(self):
        return [*self.middle.parameters(), *self.head.parameters()]


# By name: whether the tables are sparse, and the optimizers of the tables and the layers.
OPTIMIZERS = {
    "sgd": (True, lambda t, d: [optim.SGD(t + d, 0.05)]),
    "sgd, dense tables": (False, lambda t, d: [optim.SGD(t + d, 0.05)]),
    "momentum": (True, lambda t, d: [optim.SGD(t + d, 0.02, momentum=0.9)]),
    "adagrad": (True, lambda t, d: [optim.Adagrad(t + d, 0.05, eps=1e-4)]),
    "adagrad, dense tables": (False, lambda t, d: [optim.Adagrad(t + d, 0.05, eps=1e-4)]),
    "sparse adam": (True, lambda t, d: [optim.SparseAdam(t, 0.02), optim.Adam(d, 0.01)]),
    "adamw": (False, lambda t, d: [optim.AdamW(t + d, 0.01, weight_decay=0.1)]),
}
SCHEDULES = [
    lambda o: lr_scheduler.MultiStepLR(o, [2, 4], 0.5),
    lambda o: lr_scheduler.CosineAnnealingLR(o, STEPS),
]
HABITS = (
    *("accumulation", "clip_norm", "clipping by hand", "amp", "unscale", "schedule", "average"),
    *("penalty", "clamp", "load a layer", "reload", "skip", "thaw", "new group", "reset state"),
    *("keep zeros", "declared passes", "no overlap", "ahead"),
)


class Program:
    """Without a strategy, it is plain PyTorch on whole batches."""

    def __init__(self, seed, strategy=None, **keywords):
        draw = random.Random(seed)
        self.kind = draw.choice(list(OPTIMIZERS))
        self.habits = habits = {habit for habit in HABITS if draw.random() < 0.3}
        self.due = {habit: draw.randrange(1, STEPS - 1) for habit in HABITS}
        sparse, make = OPTIMIZERS[self.kind]
        # Leave out what plain PyTorch cannot do either.
        habits -= {"penalty"} if self.kind in ("sparse adam", "momentum") else set()
        habits -= {"clipping by hand"} if sparse or "amp" in habits else set()
        habits -= {"new group"} if "schedule" in habits or "thaw" in habits else set()
        habits -= {"clip_norm"} if strategy_of(seed) == "hybrid" else set()
        self.model = model = Model(sparse)
        model.late.requires_grad_("thaw" not in habits)
        late = [] if "new group" in habits else list(model.late.parameters())
        self.optimizers = plain = make(model.tables(), model.layers() + late)
        schedule = draw.choice(SCHEDULES)
        self.schedules = [schedule(own) for own in plain if "schedule" in habits]
        self.passes, self.worker = 1 + 2 * ("accumulation" in habits), None
        if strategy:
            self.worker = psbench.torch.DistributedOptimizer(
                plain,
                model,
                strategy=strategy,
                clip_norm=0.3 if "clip_norm" in habits else None,
                backward_passes_per_step=self.passes if "declared passes" in habits else 1,
                overlap="no overlap" not in habits or "clipping by hand" in habits,
                **keywords,
            )
            self.optimizers = [self.worker]
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled="amp" in habits)
        self.average = swa_utils.AveragedModel(model) if "average" in habits else None

    def run(self):
        steps = range(STEPS)
        with self.worker or nullcontext(), torch.sparse.check_sparse_tensor_invariants(False):
            if self.worker and "ahead" in self.habits:
                steps = self.worker.ahead(steps, lambda step: (self.batch(step), step))
            for step in steps:
                self.between_steps(step)
                self.step(step)
        states = [self.optimizers[-1].state.get(p, {}) for p in self.model.layers()]
        return self.model.state_dict(), self.average and self.average.state_dict(), states

    def now(self, habit, step):
        return habit in self.habits and self.due[habit] == step

    def batch(self, step):
        ids = torch.randint(15, (ROWS, 3), generator=torch.Generator().manual_seed(step))
        return ids.tensor_split(self.worker.workers)[self.worker.index] if self.worker else ids

    def step(self, step):
        model, ids = self.model, self.batch(step)
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none="keep zeros" not in self.habits)
        if self.worker:
            self.worker.samples = len(ids)
        for _ in range(self.passes):
            loss = model(ids, step) / self.passes
            if "penalty" in self.habits:
                loss = loss + 0.01 * model.items.weight.square().sum()
            overflows = "amp" in self.habits and self.due["amp"] == step
            self.scaler.scale(loss * (torch.inf if overflows else 1)).backward()
        if self.now("skip", step):
            return
        if "clipping by hand" in self.habits:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        clips = "clip_norm" in self.habits and not self.worker
        for optimizer in self.optimizers if clips or "unscale" in self.habits else []:
            self.scaler.unscale_(optimizer)
        if clips:
            grads = [
                p.grad for own in self.optimizers for g in own.param_groups for p in g["params"]
            ]
            grads = [grad for grad in grads if grad is not None]
            norm = torch.cat([grad.to_dense().ravel() for grad in grads]).norm().item()
            for grad in grads:
                grad *= min(1, 0.3 / (norm + 1e-6))
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        for schedule in self.schedules:
            schedule.step()
        if self.average:
            self.average.update_parameters(model)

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
        if self.now("reset state", step):
            for part in last.state[model.head.weight].values():
                part.mul_(0.5 if part.ndim else 1)
        if self.now("reload", step):
            saved = copy.deepcopy([own.state_dict() for own in (model, *self.optimizers)])
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.zero_()
            for own, state in zip((model, *self.optimizers), saved, strict=True):
                own.load_state_dict(state)


def strategy_of(seed):
    return SYNCHRONOUS[seed % len(SYNCHRONOUS)]


@pytest.mark.filterwarnings("ignore:.*(travel whole|lr_scheduler.step)")
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_program_equals_one_process_or_is_refused_by_name(cluster, seed, monkeypatch):
    monkeypatch.setattr(psbench.torch.describing, "LARGE_VALUES", 60)
    monkeypatch.setattr(psbench.torch.link, "BUNDLE_VALUES", 16 if seed % 2 else 2**20)
    strategy = strategy_of(seed)
    if not (program := on_workers(Program, seed, strategy, **servers(cluster))):
        return
    if "clipping by hand" in program.habits and program.worker.workers > 1:
        with pytest.raises(InputError, match="clip_norm"):
            program.run()
        program.worker.close()
        return
    torch.testing.assert_close(
        program.run(),
        Program(seed).run(),
        rtol=1e-7,
        atol=1e-9,
        msg=lambda text: f"{strategy}, {program.kind}, {program.habits}: {text}",
    )
