"""The kernels for GPUs, in Numba CUDA on CuPy arrays. `reference` says what each one computes.

Kernels are queued on CuPy's current stream, and none waits for the device. Sums made with
atomics (`merge`, `interact`, `deepfm`, `rowwise_adagrad` on wide rows) may differ in their last
bits from run to run. `graphs` replays many launches as one, and `device` has all else that a
program needs from a GPU.
"""

from psbench_kernels.cuda import deepfm as deepfm
from psbench_kernels.cuda.bags import interact, interact_backward, pool
from psbench_kernels.cuda.cache import (
    cache_commit,
    cache_enter,
    cache_fill,
    cache_find,
    cache_leave,
)
from psbench_kernels.cuda.compression import (
    decode_bf16,
    decode_fp16,
    decode_nonzeros,
    encode_bf16,
    encode_fp16,
    encode_nonzeros,
    keep_largest,
)
from psbench_kernels.cuda.ctr import ctr_push
from psbench_kernels.cuda.index import find, find_or_insert, gather, reindex
from psbench_kernels.cuda.keys import deduplicate, split_by_shard
from psbench_kernels.cuda.layers import bias_relu, relu_backward
from psbench_kernels.cuda.merging import merge
from psbench_kernels.cuda.optimizers import (
    adagrad,
    adam,
    ftrl,
    momentum,
    rowwise_adagrad,
    sgd,
)

__all__ = [
    "adagrad",
    "adam",
    "bias_relu",
    "cache_commit",
    "cache_enter",
    "cache_fill",
    "cache_find",
    "cache_leave",
    "ctr_push",
    "decode_bf16",
    "decode_fp16",
    "decode_nonzeros",
    "deduplicate",
    "encode_bf16",
    "encode_fp16",
    "encode_nonzeros",
    "find",
    "find_or_insert",
    "ftrl",
    "gather",
    "interact",
    "interact_backward",
    "keep_largest",
    "merge",
    "momentum",
    "pool",
    "reindex",
    "relu_backward",
    "rowwise_adagrad",
    "sgd",
    "split_by_shard",
]
