"""PyTorch in one process, with sparse embeddings."""

import time

import torch
from job import Job, serve
from torch_model import DeepFm, fit, optimizers_for, tensors, warm_up


def train(job: Job, threads: int, by_index: bool) -> None:
    torch.set_num_threads(threads)
    model, rows = DeepFm(job, deduplicate=by_index), tensors(job, "train")
    optimizers = optimizers_for(model, by_index)
    warm_up(model, optimizers, rows)
    started = time.perf_counter()
    fit(model, optimizers, rows, job.turns())
    job.finish(time.perf_counter() - started, model.test_logits(job))


serve(train)
