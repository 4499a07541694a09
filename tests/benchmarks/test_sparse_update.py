"""Deduplicate, merge and AdaGrad on a batch of the ctr workload, beside plain NumPy."""

import itertools
import time

import numpy as np

from psbench.data.generated import WORKLOADS, HiddenModel
from psbench.tables.keys import Merger
from psbench.tables.optimizers import Optimizer, Step
from psbench.tables.spec import TableSpec

WIDTH, BATCHES, ROUNDS = 16, 64, 300
CTR = WORKLOADS["ctr"]


def test_sparse_update_beside_numpy(benchmark, backend, capsys):
    # Both sides get row numbers as keys, so that neither pays for a hash table.
    chunks = HiddenModel(CTR, seed=0).chunks(BATCHES * CTR.batch_size, stream=1)
    distinct, numbers = np.unique(np.concatenate([b.keys for b, _ in chunks]), return_inverse=True)
    batches = itertools.cycle(numbers.reshape(BATCHES, -1))
    grads = np.random.default_rng(0).standard_normal((len(numbers) // BATCHES, WIDTH), np.float32)
    rows = np.zeros((len(distinct), 2 * WIDTH), np.float32)
    weights, squares = np.zeros((2, len(distinct), WIDTH), np.float32)
    adagrad = Optimizer(name="adagrad", lr=0.01)
    merger = Merger(TableSpec(name="rows", sparse=True, width=WIDTH), backend)
    numpy_times_s = []

    def ours(keys):
        touched, sums = merger.merge(keys.view(np.uint64), [grads], [1.0])
        adagrad.apply(backend, rows, touched.view(np.int64), sums, 1.0, Step(1))

    def numpy_first():
        """The rival takes each batch just before we do, so that noise meets both alike."""
        keys, started = next(batches), time.perf_counter()
        touched, inverse = np.unique(keys, return_inverse=True)
        sums = np.zeros((len(touched), WIDTH), np.float32)
        np.add.at(sums, inverse, grads)
        squares[touched] = total = squares[touched] + sums * sums
        weights[touched] -= 0.01 * sums / (np.sqrt(total) + 1e-8)
        numpy_times_s.append(time.perf_counter() - started)
        return (keys,), {}

    benchmark.pedantic(ours, setup=numpy_first, rounds=ROUNDS, warmup_rounds=BATCHES)
    np.testing.assert_allclose(rows[:, :WIDTH], weights, atol=1e-4)
    ratio = np.median(numpy_times_s[BATCHES:]) / benchmark.stats["median"]
    benchmark.extra_info["times_numpy"] = ratio
    with capsys.disabled():
        print(f"\ndeduplicate + merge + AdaGrad: {ratio:.1f} times NumPy")
