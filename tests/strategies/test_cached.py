"""ps-cached: no gradient is lost however its cache is used, and the cache keeps to its size."""

import tracemalloc

import numpy as np
import pytest

from helpers import bare_job, measured, sent_bytes, small_plan
from psbench.bench.checks.tables import assemble
from psbench.runtime.placement import run_job
from psbench.strategies import STRATEGIES
from psbench.tables.cache import RowCache
from psbench.tables.spec import TableSpec

KEYS = 60


@pytest.mark.mpi
@pytest.mark.parametrize("seed", range(6))
def test_any_use_leaves_the_start_minus_all_gradients(cluster, backend, seed):
    width = (3, 4096)[seed % 2]  # a megabyte has room for only 30 of the wide rows
    tables = [TableSpec(name="rows", sparse=True, width=width)]
    job = bare_job(cluster, backend, "ps-cached", tables, cache_mb=1, cache_steps=2 + seed)

    def work(strategy):
        rng, pushed, opened = np.random.default_rng([seed, strategy.workers.rank]), 0, []
        for _ in range(80):
            while len(opened) < rng.choice([1, 1, 1, 2]):
                keys = (rng.zipf(1.3, rng.integers(60)) % KEYS).astype(np.uint64)
                opened.append(strategy.pull({"rows": keys}))
                if rng.random() < 0.5:
                    opened[-1].wait()
            pull = opened.pop(rng.integers(len(opened)))
            params = pull.wait()
            keys = params.keys["rows"].astype(int)
            assert (keys[params.rows["rows"].inverse] == pull.keys["rows"]).all()
            fate = rng.choice(["push", "close"], p=[0.8, 0.2])
            if fate != "close":
                grads = rng.integers(1, 9, len(keys)).astype(np.float32)
                strategy.push({"rows": np.repeat(grads[:, None], width, 1)}, pull, samples=1)
                strategy.end_step()
                pushed += np.bincount(keys, grads, KEYS)
            pull.close()
        for pull in opened:
            pull.close()
        return sum(strategy.workers.gather(pushed))

    pushed, held = run_job(STRATEGIES["ps-cached"], job, work, keep=True)
    held = assemble(job, held)
    if cluster.rank == 0:
        keys, weights, _ = held["rows"]
        assert (weights == -pushed[keys.astype(int), None]).all()
        assert weights[:, 0].sum() == -pushed.sum()


@pytest.mark.mpi
def test_it_sends_fewer_bytes_than_downpour_and_learns_as_much(cluster, backend):
    plan = small_plan(cluster, backend, model="logistic", samples=6000, cache_steps=16)
    cached, plain = (measured(plan, name) for name in ("ps-cached", "downpour"))
    assert sent_bytes(cached) < 0.9 * sent_bytes(plain)
    assert cached.curve[-1].loss == pytest.approx(plain.curve[-1].loss, rel=0.1)


@pytest.mark.parametrize("width", [1, 17, 300])
def test_a_cache_takes_the_memory_that_it_is_given(backend, width):
    tracemalloc.start()
    cache = RowCache(TableSpec(name="rows", sparse=True, width=width), backend, 10**7, bound=16)
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0.99e7 < taken < 1.002e7
    assert not len(cache.drain()[0])
