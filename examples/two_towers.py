"""A retrieval model with an in-batch softmax, from a file to an exported model.

The item is the column with the most values, and the other categorical columns are the query.

cd examples
mpirun -n 4 python -m psbench --model two_towers:task --data clicks.csv
mpirun -n 4 python two_towers.py clicks.csv sharded towers.safetensors
"""

import sys

import numpy as np
import torch
from torch import nn

import psbench
import psbench.torch

WIDTH, NEGATIVES = 16, 8


class TwoTowers(nn.Module):
    def __init__(self, shape: psbench.DataShape) -> None:
        super().__init__()
        self.item_slot = int(np.argmax(shape.vocabulary_sizes))
        self.query_slots = [slot for slot in range(shape.slots) if slot != self.item_slot]
        self.items = nn.Embedding(max(shape.vocabulary_sizes), WIDTH, sparse=True)
        nn.init.normal_(self.items.weight, std=0.1)
        self.features = psbench.torch.EmbeddingBag(WIDTH, init_scale=0.1)
        self.query = nn.Sequential(nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH))

    def forward(self, batch: psbench.torch.Batch) -> torch.Tensor:
        """Each query's score for each item of the batch and, in training, for some others."""
        ids = batch.ids[:, self.item_slot]
        slots = self.features(batch.keys, batch.offsets).view(len(ids), -1, WIDTH)
        items = self.items(ids)
        if self.training:
            negatives = torch.randint(self.items.num_embeddings, (NEGATIVES,), device=ids.device)
            items = torch.cat([items, self.items(negatives)])
        return self.query(slots[:, self.query_slots].sum(dim=1)) @ items.T


def loss(scores: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def rank(scores: np.ndarray, _: np.ndarray) -> float:
    """The share of the batch's other items that score below a query's own. Ties count half."""
    return (np.sign(scores.diagonal()[:, None] - scores).mean() + 1) / 2


def build(shape: psbench.DataShape) -> tuple[TwoTowers, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = TwoTowers(shape)
    return model, torch.optim.Adagrad(model.parameters(), lr=0.05)


def task(shape: psbench.DataShape) -> psbench.torch.Task:
    model, optimizer = build(shape)
    return psbench.torch.Task(model, optimizer=optimizer, loss=loss, metric=rank)


def main(path: str, strategy: str, out: str) -> None:
    data = psbench.Data(path)
    model, plain = build(data.shape)
    with psbench.torch.DistributedOptimizer(plain, model, strategy=strategy) as optimizer:
        own = psbench.torch.batches(data, 64, "train", optimizer.index, optimizer.workers)
        for batch, labels in optimizer.ahead(own, lambda pair: pair[0]):
            optimizer.zero_grad()
            optimizer.samples = len(labels)
            loss(model(batch), labels).backward()
            optimizer.step()
        optimizer.export(out)
    if optimizer.index == 0:
        served = psbench.torch.load_exported(build(data.shape)[0], out)
        batch, labels = next(psbench.torch.batches(data, 1024, "test"))
        print(f"rank {rank(served(batch).detach().numpy(), labels):.4f} from {out}")


if __name__ == "__main__":
    main(*sys.argv[1:])
