"""FBGEMM's table-batched embedding on the CPU: lookup, and backward with AdaGrad fused in."""

import time

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from job import (
    BATCH,
    EPS,
    LR,
    SLOTS,
    WARM_UP_STEPS,
    WIDTH,
    Job,
    numbered_by_slot,
    serve,
    upstream_gradients,
)


def train(job: Job, threads: int, table_per_slot: bool) -> None:
    torch.set_num_threads(threads)
    ids, sizes = job.rows("train").ids, [job.table_rows]
    if table_per_slot:
        ids, sizes = numbered_by_slot(ids, job.table_rows)
    bags = SplitTableBatchedEmbeddingBagsCodegen(
        [(size, WIDTH, EmbeddingLocation.HOST, ComputeDevice.CPU) for size in sizes],
        feature_table_map=None if table_per_slot else [0] * SLOTS,
        optimizer=EmbOptimType.EXACT_ADAGRAD,
        learning_rate=LR,
        eps=EPS,
        stochastic_rounding=False,
        bounds_check_mode=BoundsCheckMode.NONE,
    )
    bags.init_embedding_weights_uniform(0, 0)
    batches = [torch.from_numpy(ids[turn].T.flatten()) for turn in job.turns()]  # slot after slot
    offsets = torch.arange(BATCH * SLOTS + 1)
    grads = torch.from_numpy(upstream_gradients()).flatten(1)
    for batch in batches[:WARM_UP_STEPS]:
        bags(batch, offsets).backward(0 * grads)
    started = time.perf_counter()
    for batch in batches:
        bags(batch, offsets).backward(grads)
    job.finish(time.perf_counter() - started, bags(batches[0], offsets).detach().numpy())


serve(train)
