"""PyTorch's DistributedDataParallel on gloo, which gathers and sums the sparse gradients."""

import time

import torch
import torch._dynamo  # optimizers import it on first use: once here spares each worker that
import torch.distributed as dist
from job import Job, serve
from torch.nn.parallel import DistributedDataParallel
from torch_model import DeepFm, fit, optimizers_for, tensors, warm_up

FIRST_PORT = 29500  # the network namespace is ours alone


def work(worker: int, workers: int, job: Job) -> None:
    address = f"tcp://127.0.0.1:{FIRST_PORT + workers}"
    dist.init_process_group("gloo", init_method=address, rank=worker, world_size=workers)
    model, rows = DeepFm(job), tensors(job, "train")
    replica = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizers = optimizers_for(model)
    warm_up(replica, optimizers, rows)
    dist.barrier()
    started = time.perf_counter()
    fit(replica, optimizers, rows, job.turns(worker, workers))
    dist.barrier()
    if worker == 0:
        job.finish(time.perf_counter() - started, model.test_logits(job))
    dist.destroy_process_group()


def train(job: Job, workers: int) -> None:
    torch.multiprocessing.start_processes(work, (workers, job), workers, start_method="fork")


torch.set_num_threads(1)
serve(train)
