"""Lightning trains a sparse embedding. Each worker is a Trainer with one device.

    mpirun -n 3 python examples/with_lightning.py ps-sync

After the strategy may come a checkpoint to resume from. See docs/library.md.
"""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader

import psbench.torch

BATCH, PASSES, EPOCHS, CLIP_NORM = 16, 2, 3, 0.2


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.top = nn.Embedding(50, 8, sparse=True), nn.Linear(8, 1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.top(self.words(ids).mean(dim=1)).squeeze(1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        ids, labels = batch
        return nn.functional.binary_cross_entropy_with_logits(self(ids), labels)

    def configure_optimizers(self) -> dict[str, object]:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.97)
        return {
            "optimizer": self.optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


def sentences() -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Made-up rows of three words, labelled by whether most are odd."""
    ids = torch.randint(50, (384, 3), generator=torch.Generator().manual_seed(1))
    labels = ((ids % 2).sum(dim=1) > 1).to(torch.get_default_dtype())
    return list(zip(ids, labels, strict=True))


def train(
    strategy: str, folder: Path, resume: str | None = None, **options: object
) -> tuple[Classifier, psbench.torch.DistributedOptimizer]:
    torch.manual_seed(0)
    model = Classifier()
    model.optimizer = optimizer = psbench.torch.DistributedOptimizer(
        torch.optim.Adagrad(model.parameters(), lr=0.3),
        model,
        strategy=strategy,
        backward_passes_per_step=PASSES,
        **options,
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        plugins=LightningEnvironment(),  # or Lightning would take its ranks from MPI or Slurm
        max_epochs=EPOCHS,
        accumulate_grad_batches=PASSES,
        gradient_clip_val=CLIP_NORM,
        # Every worker must save, so each has its own folder.
        callbacks=ModelCheckpoint(folder / f"worker-{optimizer.index}", "{epoch}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with optimizer:
        loader = DataLoader(list(optimizer.share(sentences())), BATCH)
        trainer.fit(model, loader, ckpt_path=resume)
    return model, optimizer


if __name__ == "__main__":
    model, optimizer = train(sys.argv[1], Path("checkpoints/lightning"), *sys.argv[2:])
    if optimizer.index == 0:
        ids, labels = torch.utils.data.default_collate(sentences())
        accuracy = ((model(ids) > 0) == labels).float().mean()
        print(f"accuracy {accuracy:.3f} on {optimizer.workers} worker(s)")
