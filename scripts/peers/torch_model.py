"""DeepFM and its training step in PyTorch, for every peer that is built on PyTorch."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from job import BATCH, EPS, FEATURES, HIDDEN, INIT_SCALE, LR, SLOTS, WARM_UP_STEPS, WIDTH, Job
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

torch.sparse.check_sparse_tensor_invariants.disable()


def tensors(job: Job, part: str) -> list[Tensor]:
    return [torch.from_numpy(array) for array in job.rows(part)]


class Head(nn.Module):
    """From looked-up rows to logits. A row is a key's embedding and then its linear weight."""

    def __init__(self) -> None:
        super().__init__()
        first, second = HIDDEN
        layers = nn.Linear(SLOTS * WIDTH + FEATURES, first), nn.Linear(first, second)
        for layer in layers:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        relu = nn.ReLU(inplace=True)
        self.deep = nn.Sequential(layers[0], relu, layers[1], relu, nn.Linear(second, 1))
        self.linear = nn.Parameter(torch.zeros(FEATURES))

    def forward(self, rows: Tensor, dense: Tensor) -> Tensor:
        embeddings, weights = rows.view(-1, SLOTS, WIDTH + 1).split([WIDTH, 1], dim=2)
        embeddings = embeddings.contiguous()
        sums, flat = embeddings.sum(1), embeddings.flatten(1)
        pairs = (sums * sums).sum(1) - (flat * flat).sum(1)
        deep = self.deep(torch.cat([flat, dense], dim=1)).squeeze(1)
        return weights.sum((1, 2)) + dense @ self.linear + 0.5 * pairs + deep


class DeepFm(nn.Module):
    """All slots share one table, so that a step makes one lookup and one sparse update."""

    def __init__(self, job: Job, deduplicate: bool = True) -> None:
        super().__init__()
        torch.manual_seed(job.seed)
        rows = torch.empty(job.table_rows, WIDTH + 1).uniform_(-INIT_SCALE, INIT_SCALE)
        self.table = nn.Embedding.from_pretrained(rows, freeze=False, sparse=True)
        self.head, self._deduplicate = Head(), deduplicate

    def forward(self, ids: Tensor, dense: Tensor) -> Tensor:
        if not self._deduplicate:
            return self.head(self.table(ids), dense)
        distinct, inverse = ids.flatten().unique(return_inverse=True)
        return self.head(self.table(distinct).index_select(0, inverse), dense)

    @torch.no_grad()
    def test_logits(self, job: Job) -> np.ndarray:
        ids, dense, _ = tensors(job, "test")
        return self(ids, dense).numpy()


class RowAdagrad:
    """AdaGrad by indexing, which is faster than torch.optim's on sparse tensors."""

    def __init__(self, weights: Tensor) -> None:
        self.weights, self.squares = weights, torch.zeros_like(weights)

    @torch.no_grad()
    def update(self, ids: Tensor, grads: Tensor) -> None:
        """`ids` must be distinct."""
        squares = self.squares.index_select(0, ids).addcmul_(grads, grads)
        self.squares.index_copy_(0, ids, squares)
        rows = self.weights.index_select(0, ids)
        rows.addcdiv_(grads, squares.sqrt_().add_(EPS), value=-LR)
        self.weights.index_copy_(0, ids, rows)

    def step(self) -> None:
        self.update(self.weights.grad._indices()[0], self.weights.grad._values())

    def zero_grad(self) -> None:
        self.weights.grad = None

    def share_memory(self) -> None:
        self.squares.share_memory_()


Optimizers = Sequence[RowAdagrad | torch.optim.Adagrad]


def optimizers_for(model: DeepFm, by_index: bool = True) -> Optimizers:
    """The table's and the head's. Updating by index needs a model that deduplicates."""
    table = model.table.weight
    sparse = RowAdagrad(table) if by_index else torch.optim.Adagrad([table], lr=LR, eps=EPS)
    return sparse, torch.optim.Adagrad(model.head.parameters(), lr=LR, eps=EPS, fused=True)


def fit(
    model: Callable[..., Tensor], optimizers: Optimizers, rows: list[Tensor], turns: list[slice]
) -> None:
    ids, dense, labels = rows
    for turn in turns:
        log_loss(model(ids[turn], dense[turn]), labels[turn]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def warm_up(model: Callable[..., Tensor], optimizers: Optimizers, rows: list[Tensor]) -> None:
    """Steps whose gradients are zero, under which AdaGrad changes nothing."""
    ids, dense, _ = (part[:BATCH] for part in rows)
    for _ in range(WARM_UP_STEPS):
        (0 * model(ids, dense).sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
