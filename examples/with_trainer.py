"""Hugging Face's Trainer trains a tiny Llama. Each worker is a Trainer with one process.

    mpirun -n 3 python examples/with_trainer.py ps-sync

After the strategy may come a checkpoint to resume from. See docs/library.md.
"""

import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import psbench.torch

BATCH, PASSES, CLIP_NORM = 4, 2, 0.5
ARGUMENTS = {
    "num_train_epochs": 3,
    "gradient_accumulation_steps": PASSES,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 2,
    "train_sampling_strategy": "sequential",
    "dataloader_pin_memory": False,
    "report_to": "none",
    "disable_tqdm": True,
}


class TokenTrainer(Trainer):
    """The loss is a mean over tokens, so a worker counts for as many as its step has."""

    worker: psbench.torch.DistributedOptimizer

    def get_batch_samples(self, *arguments: object) -> tuple[list, torch.Tensor]:
        batches, tokens = super().get_batch_samples(*arguments)
        self.worker.samples = int(tokens)
        return batches, tokens


def llama() -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 32}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2))


def texts() -> list[dict[str, torch.Tensor]]:
    """Made-up texts that count upwards. They end after 3 to 8 tokens."""
    generator, places = torch.Generator().manual_seed(1), torch.arange(8)
    ids = (torch.randint(20, (96, 1), generator=generator) + places) % 20
    labels = ids.masked_fill(places >= torch.randint(3, 9, (96, 1), generator=generator), -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]


def train(
    strategy: str, folder: Path, resume: str | None = None, **options: object
) -> tuple[LlamaForCausalLM, psbench.torch.DistributedOptimizer]:
    model = llama()
    optimizer = psbench.torch.DistributedOptimizer(
        torch.optim.AdamW(model.parameters(), lr=0.03),
        model,
        strategy=strategy,
        backward_passes_per_step=PASSES,
        **options,
    )
    # Not use_cpu=True, with which the Trainer would start torch.distributed on MPI's ranks.
    arguments = TrainingArguments(
        str(folder / f"worker-{optimizer.index}"),  # every worker must save
        save_strategy="epoch",
        max_grad_norm=CLIP_NORM,
        per_device_train_batch_size=BATCH,
        **ARGUMENTS,
    )
    own = list(optimizer.share(texts()))
    trainer = TokenTrainer(model, arguments, train_dataset=own, optimizers=(optimizer, None))
    trainer.worker = optimizer
    with optimizer:
        trainer.train(resume_from_checkpoint=resume)
    return model, optimizer


if __name__ == "__main__":
    model, optimizer = train(sys.argv[1], Path("checkpoints/trainer"), *sys.argv[2:])
    if optimizer.index == 0:
        ids = torch.stack([text["input_ids"] for text in texts()])
        accuracy = (model(ids).logits.argmax(dim=2) == (ids + 1) % 20).float().mean()
        print(f"accuracy {accuracy:.3f} on {optimizer.workers} worker(s)")
