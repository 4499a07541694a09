"""Accelerate trains a sparse embedding. Each worker is an Accelerator with one process.

    mpirun -n 3 python examples/with_accelerate.py ps-sync

After the strategy may come a checkpoint to resume from. See docs/library.md.
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

import psbench.torch

BATCH, PASSES, EPOCHS, CLIP_NORM = 16, 2, 3, 0.2


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.top = nn.Embedding(50, 8, sparse=True), nn.Linear(8, 1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.top(self.words(ids).mean(dim=1)).squeeze(1)


def sentences() -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Made-up rows of three words, labelled by whether most are odd."""
    ids = torch.randint(50, (384, 3), generator=torch.Generator().manual_seed(1))
    labels = ((ids % 2).sum(dim=1) > 1).to(torch.get_default_dtype())
    return list(zip(ids, labels, strict=True))


def train(
    strategy: str, folder: Path, resume: str | None = None, **options: object
) -> tuple[Classifier, psbench.torch.DistributedOptimizer]:
    # Not cpu=True, with which Accelerate would start torch.distributed on MPI's ranks.
    accelerator = Accelerator(gradient_accumulation_steps=PASSES)
    torch.manual_seed(0)
    model = accelerator.prepare(Classifier())  # it may move the model, so it comes first
    worker = psbench.torch.DistributedOptimizer(
        torch.optim.Adagrad(model.parameters(), lr=0.3),
        model,
        strategy=strategy,
        backward_passes_per_step=PASSES,
        **options,
    )
    optimizer, scheduler, loader = accelerator.prepare(
        worker,
        torch.optim.lr_scheduler.ExponentialLR(worker, 0.97),
        DataLoader(list(worker.share(sentences())), BATCH),
    )
    with worker:
        if resume:
            accelerator.load_state(resume)
        for epoch in range(int(Path(resume).name) + 1 if resume else 0, EPOCHS):
            for ids, labels in loader:
                with accelerator.accumulate(model):
                    loss = nn.functional.binary_cross_entropy_with_logits(model(ids), labels)
                    accelerator.backward(loss)
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), CLIP_NORM)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            # Every worker must save, so each has its own folder.
            accelerator.save_state(folder / f"worker-{worker.index}" / str(epoch))
    return model, worker


if __name__ == "__main__":
    model, worker = train(sys.argv[1], Path("checkpoints/accelerate"), *sys.argv[2:])
    if worker.index == 0:
        ids, labels = torch.utils.data.default_collate(sentences())
        accuracy = ((model.cpu()(ids) > 0) == labels).float().mean()
        print(f"accuracy {accuracy:.3f} on {worker.workers} worker(s)")
