"""Paddle Fleet's asynchronous parameter server: a static graph, fed by an in-memory dataset."""

import os
import sys
import time
from multiprocessing import get_context
from multiprocessing.connection import wait
from multiprocessing.synchronize import Barrier
from typing import Any

import numpy as np
import paddle
from job import BATCH, FEATURES, HIDDEN, INIT_SCALE, SLOTS, WIDTH, Job, serve
from paddle.distributed import fleet

FIRST_PORT = 36000  # the network namespace is ours alone
# Paddle's AdaGrad steps by lr * g * sqrt(G0 / (G0 + earlier squares)), where g is a mean over a
# key's occurrences. No values make that psbench's rule: these had the best AUC of those tried.
SPARSE_LR, INITIAL_G2SUM = 0.15, 1.0
DENSE_LR = 0.002  # for Adam: the servers refuse AdaGrad on dense weights


def deepfm(ids: Any, dense: Any) -> Any:
    rows = paddle.static.nn.sparse_embedding(ids, size=[2**24, 1 + WIDTH], param_attr="rows")
    # Slices, products and `dot` are much faster here than Paddle's `split` and `sum`.
    weights, flat = rows[:, :1].reshape([-1, SLOTS]), rows[:, 1:].reshape([-1, SLOTS * WIDTH])
    over_slots = paddle.assign(np.tile(np.eye(WIDTH, dtype=np.float32), (SLOTS, 1)))
    over_slots.stop_gradient = True
    sums = flat @ over_slots
    pairs = (paddle.dot(sums, sums) - paddle.dot(flat, flat)).reshape([-1, 1])
    top = paddle.concat([flat, dense], axis=1)
    for size in HIDDEN:
        top = paddle.static.nn.fc(top, size, activation="relu")
    zeros = paddle.nn.initializer.Constant(0)
    linear = paddle.static.nn.fc(dense, 1, weight_attr=zeros, bias_attr=False)
    return linear + weights.sum(1, keepdim=True) + 0.5 * pairs + paddle.static.nn.fc(top, 1)


def asynchronous() -> Any:
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    table: dict[str, Any] = {
        "sparse_accessor_class": "DownpourUnitAccessor",
        "sparse_embedx_dim": WIDTH,
        "sparse_embedx_threshold": 0,
        "sparse_shard_num": 10,
    }
    for part in ("embed_", "embedx_"):
        table |= {
            f"{part}sparse_optimizer": "std_adagrad",
            f"{part}sparse_learning_rate": SPARSE_LR,
            f"{part}sparse_initial_g2sum": INITIAL_G2SUM,
            f"{part}sparse_initial_range": INIT_SCALE,
        }
    strategy.fleet_desc_configs = {"rows": table, "use_cvm": False}
    return strategy


def text_file(job: Job, turns: list[slice], name: str) -> str:
    """These batches in Paddle's MultiSlot format, in which a count precedes each field."""
    path = job.folder / f"paddle-{name}.txt"
    if not path.exists():
        rows = job.rows("train")
        line = f"{SLOTS}{' %d' * SLOTS} {FEATURES}{' %.7g' * FEATURES} 1 %d\n"
        with path.open("w") as file:
            for turn in turns:  # id 0 would mean padding
                table = np.column_stack([rows.ids[turn] + 1, rows.dense[turn], rows.labels[turn]])
                file.writelines(line % tuple(row) for row in table.tolist())
    return str(path)


def play_role(job: Job, threads: int, role: dict[str, str], barrier: Barrier) -> None:
    os.environ |= role
    paddle.enable_static()
    paddle.seed(job.seed)
    fleet.init()
    ids = paddle.static.data("ids", [-1, 1], "int64", lod_level=1)  # all slots in one lookup
    dense = paddle.static.data("dense", [-1, FEATURES], "float32")
    labels = paddle.static.data("labels", [-1, 1], "float32")
    logits = deepfm(ids, dense)
    loss = paddle.nn.functional.binary_cross_entropy_with_logits(logits, labels)
    optimizer = paddle.optimizer.Adam(DENSE_LR)
    fleet.distributed_optimizer(optimizer, asynchronous()).minimize(loss)
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        return

    executor, program = paddle.static.Executor(paddle.CPUPlace()), loss.block.program
    executor.run(paddle.static.default_startup_program())
    fleet.init_worker()
    worker, workers = fleet.worker_index(), fleet.worker_num()
    name = f"{job.samples}-{worker}-of-{workers}"
    dataset = paddle.distributed.InMemoryDataset()
    dataset.init(batch_size=BATCH, thread_num=threads, use_var=[ids, dense, labels])
    dataset.set_filelist([text_file(job, job.turns(worker, workers), name)])
    dataset.load_into_memory()
    barrier.wait()
    started = time.perf_counter()
    executor.train_from_dataset(program, dataset)
    barrier.wait()
    seconds = time.perf_counter() - started
    if worker == 0:
        test = job.rows("test")
        lengths, place = [[SLOTS] * len(test.ids)], paddle.CPUPlace()
        test_ids = paddle.base.create_lod_tensor(test.ids.reshape(-1, 1) + 1, lengths, place)
        feed = {"ids": test_ids, "dense": test.dense, "labels": test.labels[:, None]}
        job.finish(
            seconds, np.array(executor.run(program, feed, [logits], return_numpy=False)[0]).ravel()
        )
    barrier.wait()


def train(job: Job, workers: int, threads: int) -> None:
    endpoints = [f"127.0.0.1:{FIRST_PORT + 1 + worker}" for worker in range(workers)]
    os.environ |= {
        "PADDLE_PSERVERS_IP_PORT_LIST": f"127.0.0.1:{FIRST_PORT}",
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_TRAINERS_NUM": str(workers),
        "PADDLE_PORT": str(FIRST_PORT),
        "POD_IP": "127.0.0.1",
        "CPU_NUM": str(threads),
    }
    roles = [{"TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": str(w)} for w in range(workers)]
    roles.append({"TRAINING_ROLE": "PSERVER"})
    context = get_context("fork")
    barrier = context.Barrier(workers)  # Fleet's own holds nobody unless gloo is set up
    processes = [context.Process(target=play_role, args=(job, threads, r, barrier)) for r in roles]
    for process in processes:
        process.start()
    wait([process.sentinel for process in processes])
    # The first worker has handed in its result, or something has failed.
    for process in processes:
        process.kill()
        process.join()
    if not any(process.exitcode == 0 for process in processes):
        sys.exit("a process of Paddle failed")


serve(train)
