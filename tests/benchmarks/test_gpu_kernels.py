"""The CUDA kernels' speed, each side measured in the same run. scripts/gpu-check has the aims.

Figures are printed and stored in `extra_info`, and never asserted. These need a GPU; with
NUMBA_ENABLE_CUDASIM=1 the kernels' side runs at a tiny size, which only checks the benchmark.
"""

import statistics
import time

import numpy as np
import pytest

from backends.cuda_twins import skewed_keys, usable_device
from psbench_kernels import reference
from psbench_kernels.hashing import mix

WIDTH, LR, EPS = 16, 0.1, 1e-3
ROUNDS, WARM_UP_ROUNDS = 10, 2

pytestmark = pytest.mark.cuda


class Stopwatch:
    """Times work from an idle device to an idle device, so a launch's cost is included."""

    def __init__(self, device, benchmark, capsys):
        self.device, self.benchmark, self.capsys = device, benchmark, capsys

    def median_s(self, work, prepare=lambda: None):
        times_s = []
        for _ in range(WARM_UP_ROUNDS + ROUNDS):
            prepare()
            self.device.synchronize()
            start_s = time.perf_counter()
            work()
            self.device.synchronize()
            times_s.append(time.perf_counter() - start_s)
        return statistics.median(times_s[WARM_UP_ROUNDS:])

    def record(self, work, prepare=lambda: None):
        """Run our side once more, for pytest-benchmark's table."""

        def setup():
            prepare()
            self.device.synchronize()

        def run():
            work()
            self.device.synchronize()

        self.benchmark.pedantic(run, setup=setup, rounds=ROUNDS)

    def report(self, name, figure):
        self.benchmark.extra_info["figure"] = figure
        with self.capsys.disabled():
            print(f"\n{self.benchmark.name}: {name} {figure:.3g}, {self.device.device_name()}")


@pytest.fixture
def device():
    return usable_device()


@pytest.fixture
def twins(device):
    from psbench_kernels import cuda

    return cuda


@pytest.fixture
def stopwatch(device, benchmark, capsys):
    return Stopwatch(device, benchmark, capsys)


def our_push(device, twins, ids, grads, table_rows):
    """Each `*_push` returns a step from repeated ids and their gradients, and a way to read w."""
    xp, count = device.xp, len(ids)
    keys, grads = device.to_device(ids.astype(np.uint64)), device.to_device(grads[:, None])
    rows, merged = xp.zeros((table_rows, 2 * WIDTH), "f4"), xp.empty((count, WIDTH), "f4")
    scratch, inverse = xp.empty(1 << (2 * count).bit_length(), "i4"), xp.empty(count, "i4")
    distinct, found = xp.empty(count, "u8"), xp.empty(1, "i8")

    def step():
        twins.deduplicate(keys, scratch, distinct, inverse, found)
        touched = device.to_host(found)[0]  # the rivals also wait for this number
        merged[:touched].fill(0)
        twins.merge(grads, inverse, None, None, 1.0, merged[:touched])
        twins.adagrad(rows, distinct[:touched].view("i8"), merged[:touched], 1.0, LR, EPS)

    return step, lambda: device.to_host(rows[:, :WIDTH])


def cupy_push(xp, ids, grads, table_rows):
    ids, grads = xp.asarray(ids), xp.asarray(grads)
    weights, squares = (xp.zeros((table_rows, WIDTH), "f4") for _ in range(2))

    def step():
        distinct, inverse = xp.unique(ids, return_inverse=True)
        merged = xp.zeros((len(distinct), WIDTH), "f4")
        xp.add.at(merged, inverse, grads)
        new_squares = squares[distinct] + merged * merged
        squares[distinct] = new_squares
        weights[distinct] -= LR * merged / (xp.sqrt(new_squares) + EPS)

    return step, lambda: weights.get()


def torch_push(torch, place, ids, grads, table_rows):
    ids, grads = torch.from_numpy(ids[None]).to(place), torch.from_numpy(grads).to(place)
    weights = torch.zeros((table_rows, WIDTH), device=place, requires_grad=True)
    optimizer = torch.optim.Adagrad([weights], lr=LR, eps=EPS)

    def step():
        with torch.sparse.check_sparse_tensor_invariants(False):
            weights.grad = torch.sparse_coo_tensor(ids, grads, weights.shape).coalesce()
            optimizer.step()

    return step, lambda: weights.detach().cpu().numpy()


@pytest.mark.parametrize("rival", ["cupy", "torch"])
def test_merge_and_adagrad(device, twins, stopwatch, rival):
    count, rng = 40 if device.SIMULATED else 3_700_000, np.random.default_rng(0)
    distinct, ids = np.unique(skewed_keys(rng, count), return_inverse=True)
    grads = rng.integers(-2, 3, (count, WIDTH), np.int8).astype("f4")  # their sums are exact
    batch = ids, grads, len(distinct)
    ours, our_weights = our_push(device, twins, *batch)
    our_s = stopwatch.median_s(ours)
    if device.SIMULATED:
        pytest.skip("the rivals need a GPU")

    # Both rivals queue their work on the default stream, as we do.
    if rival == "cupy":
        theirs, their_weights = cupy_push(device.xp, *batch)
    else:
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")
        theirs, their_weights = torch_push(torch, "cuda", *batch)
    their_s = stopwatch.median_s(theirs)
    np.testing.assert_allclose(our_weights(), their_weights(), rtol=1e-4, atol=1e-6)
    stopwatch.record(ours)
    stopwatch.report(f"times_faster_than_{rival}", their_s / our_s)


@pytest.mark.parametrize("kernel", ["gather", "adagrad"])
def test_share_of_copy_bandwidth(device, twins, stopwatch, kernel):
    count, rng = 20 if device.SIMULATED else 4_000_000, np.random.default_rng(0)
    rows, grads = (rng.random((n * count, n * WIDTH), "f4") for n in (2, 1))
    numbers = rng.permutation(len(rows))[:count]
    on_host = [rows, numbers, grads]
    on_device = [device.to_device(array) for array in on_host]
    # Per weight, a gather reads and writes it; a step does so with its state too, and reads g.
    terms, passes = {"gather": ((), 2), "adagrad": ((1.0, LR, EPS), 5)}[kernel]

    def ours():
        getattr(twins, kernel)(*on_device, *terms)

    ours()
    getattr(reference, kernel)(*on_host, *terms)
    for actual, expected in zip(on_device, on_host, strict=True):
        assert np.allclose(device.to_host(actual), expected, rtol=1e-5, atol=1e-6)

    our_bytes_per_s = (passes * grads.nbytes + numbers.nbytes) / stopwatch.median_s(ours)
    copy = device.xp.empty_like(on_device[0])
    copy_s = stopwatch.median_s(lambda: device.xp.copyto(copy, on_device[0]))
    copy_bytes_per_s = 2 * rows.nbytes / copy_s
    stopwatch.record(ours)
    stopwatch.benchmark.extra_info["copy_bytes_per_s"] = copy_bytes_per_s
    stopwatch.report("share_of_copy_bandwidth", our_bytes_per_s / copy_bytes_per_s)


@pytest.mark.parametrize("new_share", [0, 1], ids=["known keys", "new keys"])
def test_find_or_insert_at_half_load(device, twins, stopwatch, new_share):
    # The index is many times the GPU's cache, and one call barely changes its load.
    count, capacity = (8, 128) if device.SIMULATED else (2**20, 2**26)
    xp, held = device.xp, capacity // 2
    all_keys = device.to_device(mix(np.arange(held + count, dtype=np.uint64)))
    index, size = xp.zeros((capacity, 2), "u8"), xp.zeros(1, "i8")
    rows, numbers = xp.zeros((held + count, WIDTH), "f4"), xp.empty(held, "i8")

    def enter(keys):
        making = WIDTH, np.uint64(1), 0.1
        twins.find_or_insert(index, size, rows, keys, None, numbers[: len(keys)], *making)

    # Known keys are drawn from all that are held: the first to arrive have the shortest probes.
    enter(all_keys[:held])
    half_full = index.copy()
    keys = all_keys[held:] if new_share else all_keys[: held : held // count].copy()

    def restore():
        index[...] = half_full
        size.fill(held)

    our_s = stopwatch.median_s(lambda: enter(keys), restore)
    stopwatch.record(lambda: enter(keys), restore)
    found = xp.empty(count, "i8")
    twins.find(index, keys, found)
    assert device.to_host(size)[0] == held + new_share * count
    assert np.array_equal(device.to_host(found), device.to_host(numbers[:count]))
    assert len(np.unique(device.to_host(found))) == count
    stopwatch.report("billion_keys_per_s", count / our_s / 1e9)
