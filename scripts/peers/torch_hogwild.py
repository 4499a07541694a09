"""PyTorch processes that update one model and its AdaGrad state in shared memory, unlocked."""

import time
from multiprocessing import get_context

import torch
from job import Job, serve
from torch_model import DeepFm, fit, optimizers_for, tensors, warm_up


def train(job: Job, workers: int) -> None:
    model, rows = DeepFm(job).share_memory(), tensors(job, "train")
    optimizers = optimizers_for(model)
    for optimizer in optimizers:
        optimizer.share_memory()
    barrier = get_context("fork").Barrier(workers)

    def work(worker: int) -> None:
        for shared in (model.table.weight, optimizers[0].squares):
            shared.sum()  # maps its pages into this process, off the clock
        warm_up(model, optimizers, rows)
        barrier.wait()
        started = time.perf_counter()
        fit(model, optimizers, rows, job.turns(worker, workers))
        barrier.wait()
        if worker == 0:
            job.finish(time.perf_counter() - started, model.test_logits(job))

    torch.multiprocessing.start_processes(work, nprocs=workers, start_method="fork")


torch.set_num_threads(1)
serve(train)
