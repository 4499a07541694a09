"""The kernels for CPUs, in Numba. `reference` says what each one computes."""

from psbench_kernels.cpu import deepfm as deepfm
from psbench_kernels.cpu import dlrm as dlrm
from psbench_kernels.cpu import threads as threads
from psbench_kernels.cpu import waiting as waiting
from psbench_kernels.cpu.bags import interact, interact_backward, merge, pool
from psbench_kernels.cpu.cache import cache_commit, cache_enter, cache_fill, cache_find, cache_leave
from psbench_kernels.cpu.compression import (
    decode_bf16,
    decode_fp16,
    decode_nonzeros,
    encode_bf16,
    encode_fp16,
    encode_nonzeros,
    keep_largest,
)
from psbench_kernels.cpu.ctr import ctr_push
from psbench_kernels.cpu.index import find, find_or_insert, gather, reindex
from psbench_kernels.cpu.keys import deduplicate, split_by_shard
from psbench_kernels.cpu.layers import bias_relu, relu_backward
from psbench_kernels.cpu.optimizers import (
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
