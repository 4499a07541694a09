"""A DLRM with tables of different widths.

    mpirun -n 4 python examples/torch_dlrm.py sharded

Its strategy may be any: hybrid, ps-sync, hogwild...
"""

import sys

import torch
from torch import nn

import psbench.torch

WIDTHS = (16, 8, 4)


class Dlrm(nn.Module):
    def __init__(self, features: int = 4, width: int = 16) -> None:
        super().__init__()
        self.tables = nn.ModuleList(psbench.torch.EmbeddingBag(own) for own in WIDTHS)
        self.widen = nn.ModuleList(nn.Linear(own, width, bias=False) for own in WIDTHS)
        self.bottom = nn.Sequential(nn.Linear(features, width), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(width + 6, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, dense: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        parts = [self.widen[i](table(keys[:, i])) for i, table in enumerate(self.tables)]
        vectors = torch.stack([self.bottom(dense), *parts], dim=1)
        left, right = torch.triu_indices(4, 4, offset=1)
        pairs = (vectors @ vectors.mT)[:, left, right]
        return self.top(torch.cat([vectors[:, 0], pairs], dim=1)).squeeze(1)


def clicks(batches: int, seed: int) -> list[tuple[torch.Tensor, ...]]:
    """Made-up rows, with keys far too large for an nn.Embedding."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(20, (batches, 128, len(WIDTHS)), generator=generator)
    dense = torch.randn(batches, 128, 4, generator=generator)
    labels = ((ids % 2 - 0.5).sum(dim=2) + dense[..., 0] / 4 > 0).float()
    return list(zip(dense, ids * 10**17, labels, strict=True))


def score(batch: tuple[torch.Tensor, ...]) -> tuple[dict[str, torch.Tensor], int]:
    dense, keys, labels = batch
    return {"accuracy": ((model(dense, keys) > 0) == labels).float().mean()}, len(labels)


torch.manual_seed(0)
model = Dlrm()
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
optimizer = psbench.torch.DistributedOptimizer(optimizer, model, strategy=sys.argv[1])

for dense, keys, labels in optimizer.share(clicks(250, seed=1)):
    optimizer.zero_grad()
    nn.functional.binary_cross_entropy_with_logits(model(dense, keys), labels).backward()
    optimizer.step()

metrics = optimizer.validate(optimizer.share(clicks(10, seed=2)), score)
if optimizer.index == 0:
    print(f"accuracy {metrics['accuracy']:.3f} on {optimizer.workers} worker(s)")
