"""Your own model in the benchmark.

cd examples
mpirun -n 4 python -m psbench --model own_model:wide_and_deep --data clicks.csv
mpirun -n 4 python -m psbench --model own_model:spirals
"""

import torch
from torch import nn

import psbench
import psbench.torch


class WideAndDeep(nn.Module):
    def __init__(self, shape: psbench.DataShape) -> None:
        super().__init__()
        self.wide, self.embed = psbench.torch.EmbeddingBag(1), psbench.torch.EmbeddingBag(8)
        inputs = 8 * shape.slots + shape.dense_features
        self.deep = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch: psbench.torch.Batch) -> torch.Tensor:
        dense, *bags = batch
        wide, embedded = (table(*bags).reshape(len(dense), -1) for table in (self.wide, self.embed))
        return wide.sum(dim=1) + self.deep(torch.cat([embedded, dense], dim=1)).squeeze(1)


def wide_and_deep(shape: psbench.DataShape) -> psbench.torch.Task:
    """For --data or a workload."""
    torch.manual_seed(0)
    return psbench.torch.Task(WideAndDeep(shape))


def spirals() -> psbench.torch.Task:
    """With batches, a loss and a metric of its own."""
    torch.manual_seed(0)
    points = torch.randn(40, 256, 2)
    arms = (torch.atan2(points[..., 0], points[..., 1]) + points.norm(dim=2)) * 3 / torch.pi / 2
    batches = list(zip(points, arms.floor().long() % 3, strict=True))
    return psbench.torch.Task(
        nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)),
        loss=nn.functional.cross_entropy,
        metric=lambda outputs, arms: (outputs.argmax(axis=1) == arms).mean(),
        metric_name="accuracy",
        train=batches[:32],
        test=batches[32:],
    )
