"""Parts of a step alone, on one thread: psbench's sparse kernels, BLAS, and a copy of memory."""

import time
from itertools import pairwise

import numpy as np
from job import (
    BATCH,
    EPS,
    FEATURES,
    HIDDEN,
    LR,
    SLOTS,
    WARM_UP_STEPS,
    WIDTH,
    Job,
    upstream_gradients,
)
from outcome import Outcome
from threadpoolctl import threadpool_limits

from psbench.data.dataset import Dataset
from psbench.tables.backend import Buffer, cpu_backend
from psbench.tables.optimizers import Optimizer
from psbench.tables.spec import TableSpec
from psbench.tables.store import Store

_COPY_BYTES, _COPIES = 256 * 2**20, 8


def kernels(job: Job) -> Outcome:
    """Deduplicate, find or make rows, gather, pool, merge and AdaGrad, from an empty table."""
    backend, upstream = cpu_backend(), upstream_gradients()
    adagrad = Optimizer(name="adagrad", lr=LR, eps=EPS)
    spec = TableSpec(name="rows", sparse=True, width=WIDTH, optimizer=adagrad)
    keys = np.array(Dataset.open(job.folder).train.keys).reshape(-1, BATCH * SLOTS)
    pooled, sums = np.empty_like(upstream), Buffer(backend, "float32")

    def step(store: Store, batch: np.ndarray) -> int:
        values, inverse = store.pull({"rows": batch}, create=True).rows["rows"]
        backend.kernels.pool(values, inverse, None, None, pooled)
        grads = sums.zeros(*values.shape)
        backend.kernels.merge(upstream, inverse, None, None, 1.0, grads)
        store.update({"rows": grads}, store.next_step(BATCH, 1.0))
        return len(values)

    scrap, store = Store.private([spec], backend), Store.private([spec], backend)
    for batch in keys[:WARM_UP_STEPS]:
        step(scrap, batch)
    started = time.perf_counter()
    distinct = sum(step(store, batch) for batch in keys[: job.samples // BATCH])
    seconds = time.perf_counter() - started
    step(store, keys[0])  # pools the trained rows
    # The least that must move. Each key is read, its row written out and its gradient read; each
    # distinct row's weights and state are read and written.
    row_bytes = WIDTH * 4
    moved_bytes = job.samples * SLOTS * (8 + 2 * row_bytes) + distinct * 4 * row_bytes
    return Outcome(
        samples_per_s=job.samples / seconds,
        bytes_per_s=moved_bytes / seconds,
        norm=float(np.linalg.norm(pooled)),
    )


def matrix_products(job: Job) -> Outcome:
    """Three for each layer: its outputs, its weights' gradient and its inputs' gradient."""
    rng, products = np.random.default_rng(job.seed), []
    for fan_in, fan_out in pairwise([SLOTS * WIDTH + FEATURES, *HIDDEN, 1]):
        inputs, weights, upstream = (
            rng.standard_normal(shape, np.float32)
            for shape in ((BATCH, fan_in), (fan_in, fan_out), (BATCH, fan_out))
        )
        learned = weights[: SLOTS * WIDTH]  # dense features need no gradient
        products += [(inputs, weights), (inputs.T, upstream)]
        if fan_out > 1:  # for the last layer that is only a scaling
            products.append((upstream, learned.T))
    with threadpool_limits(1):
        outputs = [left @ right for left, right in products]
        started = time.perf_counter()
        for _ in job.turns():
            for (left, right), out in zip(products, outputs, strict=True):
                np.matmul(left, right, out=out)
        return Outcome(samples_per_s=job.samples / (time.perf_counter() - started))


def memory_copy(job: Job) -> Outcome:
    """Bytes read and bytes written both count."""
    source, target = np.ones((2, _COPY_BYTES), np.uint8)
    started = time.perf_counter()
    for _ in range(_COPIES):
        np.copyto(target, source)
    return Outcome(bytes_per_s=2 * _COPIES * _COPY_BYTES / (time.perf_counter() - started))
