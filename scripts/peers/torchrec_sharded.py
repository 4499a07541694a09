"""TorchRec's sharded embeddings on gloo: a table for each slot, with AdaGrad fused in."""

import time

import numpy as np
import torch
import torch._dynamo  # optimizers import it on first use: once here spares each worker that
import torch.distributed as dist
import torchrec
from job import (
    BATCH,
    EPS,
    INIT_SCALE,
    LR,
    SLOTS,
    WIDTH,
    Job,
    numbered_by_slot,
    serve,
)
from torch import Tensor, nn
from torch_model import Head, fit, tensors, warm_up
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

FIRST_PORT = 29500  # the network namespace is ours alone
NAMES = [f"slot{slot}" for slot in range(SLOTS)]
PADDED = WIDTH + 4  # its kernels want a multiple of 4, and the linear weight needs one more


class DeepFm(nn.Module):
    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        tables = [
            torchrec.EmbeddingBagConfig(
                name=name,
                embedding_dim=PADDED,
                num_embeddings=size,
                feature_names=[name],
                weight_init_min=-INIT_SCALE,
                weight_init_max=INIT_SCALE,
            )
            for name, size in zip(NAMES, sizes, strict=True)
        ]
        self.bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.head = Head()

    def forward(self, ids: Tensor, dense: Tensor) -> Tensor:
        keys = torchrec.KeyedJaggedTensor(
            NAMES,
            ids.T.flatten(),
            lengths=torch.ones(ids.numel(), dtype=torch.int32),
            length_per_key=[len(ids)] * SLOTS,
        )
        # The slots come in another order than the tables, but always in the same.
        rows = self.bags(keys).values().view(len(ids), SLOTS, PADDED)
        return self.head(rows[:, :, : WIDTH + 1], dense)


def work(worker: int, workers: int, job: Job) -> None:
    address = f"tcp://127.0.0.1:{FIRST_PORT + workers}"
    dist.init_process_group("gloo", init_method=address, rank=worker, world_size=workers)
    torch.manual_seed(job.seed)
    rows, test = tensors(job, "train"), tensors(job, "test")
    ids, sizes = numbered_by_slot(np.concatenate([rows[0], test[0]]), job.table_rows)
    rows[0], test[0] = torch.from_numpy(ids).split([len(rows[0]), len(test[0])])
    model, sharders = DeepFm(sizes), [EmbeddingBagCollectionSharder()]
    apply_optimizer_in_backward(
        torch.optim.Adagrad, model.bags.parameters(), {"lr": LR, "eps": EPS}
    )
    whole_tables = ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
    planner = EmbeddingShardingPlanner(
        Topology(workers, "cpu"), BATCH, constraints=dict.fromkeys(NAMES, whole_tables)
    )
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    sharded = DistributedModelParallel(
        model, device=torch.device("cpu"), plan=plan, sharders=sharders
    )
    optimizers = [torch.optim.Adagrad(model.head.parameters(), lr=LR, eps=EPS, fused=True)]
    warm_up(sharded, optimizers, rows)
    dist.barrier()
    started = time.perf_counter()
    fit(sharded, optimizers, rows, job.turns(worker, workers))
    dist.barrier()
    seconds = time.perf_counter() - started
    with torch.no_grad():
        logits = sharded(*test[:2]).numpy()
    if worker == 0:
        job.finish(seconds, logits)
    dist.destroy_process_group()


def train(job: Job, workers: int) -> None:
    torch.multiprocessing.start_processes(work, (workers, job), workers, start_method="fork")


torch.set_num_threads(1)
serve(train)
