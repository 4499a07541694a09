"""Programs that follow the second release's manual. That release ran them to write this folder.

    mpirun -n 3 python programs.py
"""

import numpy as np
import torch
from torch import nn

import psbench
import psbench.torch

BATCHES = 8


class Counter:
    def __init__(self):
        self.steps = 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items = nn.Embedding(5, 2, sparse=True), nn.Embedding(7, 2, sparse=True)
        self.tags = psbench.torch.EmbeddingBag(2)
        self.top = nn.Linear(6, 1)

    def forward(self, ids):
        parts = self.users(ids % 5), self.items(ids % 7), self.tags(ids[:, None] - 3)
        return self.top(torch.cat(parts, 1)).squeeze(1)


def arrays(folder, batches, strategy="ps-sync"):
    """Every worker pushes the same gradient for a step, so their number changes no weight."""
    weights = {"w": np.ones((2, 3)), "b": np.zeros(())}
    with psbench.ArrayWorker(
        weights, {"rows": 2}, strategy=strategy, optimizer="adam", lr=0.5
    ) as worker:
        worker.register("counter", counter := Counter())
        taken = []
        for batch in worker.resumable(range(batches), folder, save_every=3):
            keys = np.array([counter.steps, 2**64 - 1], np.uint64)
            grads = {"w": worker.weights["w"] + 1, "rows": (keys, worker.rows("rows", keys) + 1)}
            worker.step(grads)
            counter.steps += 1
            taken.append(batch)
        return taken, worker.get_state()


def pytorch(folder, batches, export=None, strategy="ps-sync"):
    model = Net()
    plain = torch.optim.Adagrad(model.parameters(), 0.1)
    with psbench.torch.DistributedOptimizer(plain, model, strategy=strategy) as optimizer:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        optimizer.register("scheduler", scheduler)
        for _ in optimizer.resumable(range(batches), folder, save_every=3):
            optimizer.zero_grad()
            (model(torch.arange(4) + scheduler.last_epoch) - 1).square().mean().backward()
            optimizer.step()
            scheduler.step()
        return optimizer.export(export), optimizer.get_state()


def task(shape):
    """For --model programs:task."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(sum(shape.vocabulary_sizes), 2, sparse=True)
            self.top = nn.Linear(2 * shape.slots + shape.dense_features, 1)

        def forward(self, batch):
            rows = self.table(batch.ids).reshape(len(batch.dense), -1)
            return self.top(torch.cat([rows, batch.dense], 1)).squeeze(1)

    torch.manual_seed(0)
    model = Model()
    return psbench.torch.Task(model, optimizer=torch.optim.Adagrad(model.parameters(), 0.1))


def flat(state):
    found = {f"{part}/{n}": a for part in ("weights", "optimizer") for n, a in state[part].items()}
    for name, rows in state["rows"].items():
        found |= {f"rows/{name}/{part}": array for part, array in rows.items()}
    return {name: np.array(array) for name, array in found.items()}


if __name__ == "__main__":
    from safetensors.numpy import save_file

    _, state = arrays("arrays", BATCHES)
    save_file(flat(state), "arrays-state.safetensors")
    plain, state = pytorch("pytorch", BATCHES, "export.safetensors")
    outputs = {"outputs": plain(torch.arange(12)).detach().numpy()}
    save_file(flat(state) | outputs, "pytorch-state.safetensors")
