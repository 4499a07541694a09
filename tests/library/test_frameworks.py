"""The recipes for Lightning, Accelerate and Trainer, against each framework in one process.

The frameworks take seconds to import, so only the ranks that train import them.
"""

import importlib
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader

from library.workers import on_workers

pytestmark = [
    pytest.mark.mpi(min_size=3),
    pytest.mark.filterwarnings("ignore:::lightning"),  # advice on loaders and folders
]
EXAMPLES = Path(__file__).parents[2] / "examples"


def dense_classifier(example):
    """PyTorch cannot clip a sparse gradient. Adagrad treats a dense one alike."""
    torch.manual_seed(0)
    model = example.Classifier()
    model.words.sparse = False
    return model, optim.Adagrad(model.parameters(), lr=0.3)


def lightning_alone(example, workers, folder):
    model, model.optimizer = dense_classifier(example)
    example.lightning.Trainer(
        accelerator="cpu",
        plugins=example.LightningEnvironment(),
        max_epochs=example.EPOCHS,
        accumulate_grad_batches=example.PASSES,
        gradient_clip_val=example.CLIP_NORM,
        default_root_dir=folder,
        barebones=True,
    ).fit(model, DataLoader(example.sentences(), example.BATCH * workers))
    return model


def accelerate_alone(example, workers, folder):
    accelerator = example.Accelerator(gradient_accumulation_steps=example.PASSES)
    model, optimizer = dense_classifier(example)
    model, optimizer, scheduler, loader = accelerator.prepare(
        model,
        optimizer,
        optim.lr_scheduler.ExponentialLR(optimizer, 0.97),
        DataLoader(example.sentences(), example.BATCH * workers),
    )
    for _ in range(example.EPOCHS):
        for ids, labels in loader:
            with accelerator.accumulate(model):
                loss = nn.functional.binary_cross_entropy_with_logits(model(ids), labels)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), example.CLIP_NORM)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    return model


def trainer_alone(example, workers, folder):
    model = example.llama()
    arguments = example.TrainingArguments(
        str(folder),
        save_strategy="no",
        max_grad_norm=example.CLIP_NORM,
        per_device_train_batch_size=example.BATCH * workers,
        **example.ARGUMENTS,
    )
    optimizers = optim.AdamW(model.parameters(), lr=0.03), None
    example.Trainer(model, arguments, train_dataset=example.texts(), optimizers=optimizers).train()
    return model


# By name: the plain training, the first epoch's checkpoint, and the tolerance. Llama computes its
# norms and its loss in float32, whatever its weights are.
RECIPES = {
    "lightning": (lightning_alone, "epoch=0.ckpt", 1e-10),
    "accelerate": (accelerate_alone, "0", 1e-10),
    "trainer": (trainer_alone, "checkpoint-6", 1e-5),
}


@pytest.fixture
def three_ranks(cluster, monkeypatch):
    """Their communicator, or None on the other ranks."""
    from mpi4py import MPI

    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.set_default_dtype(torch.float64)
    yield MPI.COMM_WORLD.Split(0 if cluster.rank < 3 else MPI.UNDEFINED) or None
    torch.set_default_dtype(torch.float32)
    cluster.everyone.barrier()


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_equals_one_process_and_resumes(name, three_ranks, tmp_path):
    if three_ranks is None:
        return
    example = importlib.import_module(f"with_{name}")
    alone, checkpoint, tolerance = RECIPES[name]
    options = {"comm": three_ranks, "servers": 1}
    whole = on_workers(example.train, "ps-sync", tmp_path, **options)
    resume = whole and str(tmp_path / f"worker-{whole[1].index}" / checkpoint)
    resumed = on_workers(example.train, "ps-sync", tmp_path / "again", resume, **options)
    if whole:
        assert whole[1].workers == 2
        assert not torch.distributed.is_initialized()
        assert len(list((tmp_path / "again").glob("*/*"))) == 2  # of three epochs
        expected = alone(example, 2, tmp_path / "alone").state_dict()
        for model, _ in (whole, resumed):
            torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=tolerance)
