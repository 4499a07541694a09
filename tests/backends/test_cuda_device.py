"""The `device` module, on a GPU or in the simulator; and what only the stand-in array catches."""

import numpy as np
import pytest

from backends.cuda_twins import usable_device
from psbench_kernels.hashing import FIRST_ROW

pytestmark = pytest.mark.cuda


@pytest.fixture
def device():
    return usable_device()


@pytest.fixture
def stream(device):
    if not device.SIMULATED:
        pytest.skip("needs NUMBA_ENABLE_CUDASIM=1")
    device.synchronize()
    return device.stream


@pytest.fixture
def twins(device):
    from psbench_kernels import cuda

    return cuda


def test_describes_the_device(device):
    device.use_device(0)
    assert device.device_name()
    assert device.free_bytes() > 0
    with pytest.raises(ValueError, match="no GPU"):
        device.use_device(device.device_count())


@pytest.mark.parametrize("shape", [(0, 3), (2, 3)])
def test_staging_through_pinned_bytes(device, shape):
    host = np.random.default_rng(0).normal(size=shape)
    pinned, copy = device.empty_pinned(host.nbytes), device.xp.empty(shape, host.dtype)
    device.start_copy_to_host(device.to_device(host), pinned)
    device.synchronize()
    assert pinned.tobytes() == host.tobytes()
    device.copy_to_device(pinned, copy)
    assert device.is_device_array(copy)
    assert not device.is_device_array(pinned)
    np.testing.assert_array_equal(device.to_host(copy), host)


def test_a_started_copy_arrives_with_the_next_wait(device):
    array, pinned = device.xp.ones(2, np.float32), device.empty_pinned(8).view(np.float32)
    device.start_copy_to_host(array, pinned)
    array += 1
    assert not device.SIMULATED or np.isnan(pinned).all()
    device.synchronize()
    assert pinned.tolist() == [1, 1]


def test_mismatched_copies_are_refused(device):
    array = device.xp.zeros((2, 2), np.float32)
    with pytest.raises(ValueError, match="16 bytes"):
        device.start_copy_to_host(array, np.zeros(3, np.float32))
    with pytest.raises(TypeError, match="int32"):
        device.copy_to_device(np.zeros(4, np.int32), array)
    with pytest.raises(ValueError, match="contiguous"):
        device.copy_to_device(np.zeros(2, np.float32), array[:, 0])
    with pytest.raises(ValueError, match="contiguous"):
        device.mpi_buffer(array[:, 0])
    with pytest.raises(TypeError, match="device array"):
        device.to_host(np.zeros(1))


def dense_layer(xp, inputs, weights):
    hidden = xp.empty((4, 2), np.float32)
    xp.matmul(inputs, weights.T, out=hidden)
    hidden += xp.ones(2, np.float32)
    active = xp.greater(hidden, 0, out=xp.zeros((4, 2), np.float32))
    xp.tanh(xp.maximum(hidden, 0), out=hidden)
    hidden[1] = 2
    hidden[2:, :1] = 1 - active[:2, 1:] / 3
    totals = xp.zeros(2, np.float32)
    hidden.sum(axis=0, out=totals)
    xp.copyto(active[0], xp.sqrt(xp.abs(totals)))
    picked = hidden[xp.arange(3, 0, -1)].astype(np.float64).reshape(-1)
    return xp.concatenate([picked, active.view(np.int32).view(np.float32).ravel(), totals.copy()])


def test_array_code_gives_what_numpy_gives(device):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in ((4, 3), (2, 3))]
    result = dense_layer(device.xp, *map(device.to_device, arrays))
    np.testing.assert_allclose(device.to_host(result), dense_layer(np, *arrays), atol=1e-5)


def test_twins_refuse_host_arrays(device, twins):
    rows = device.xp.zeros((2, 2), np.float32)
    with pytest.raises(TypeError, match="device arrays"):
        twins.gather(rows, np.zeros(2, np.int64), rows)


HOST_ACCESSES = {
    "asarray": np.asarray,
    "float": lambda array: float(array.sum()),
    "int": lambda array: int(array[0]),
    "bool": lambda array: bool(array[0] > 0),
    "item": lambda array: array[0].item(),
    "iterate": list,
    "buffer": memoryview,
    "slice bound": lambda array: array[: array.astype(np.int64)[0]],
    "mask": lambda array: array[array > 0],
    "add": lambda array: array + np.ones(3),
    "add to host": lambda array: np.ones(3) + array,
    "host out": lambda array: np.add(array, array, out=np.ones(3)),
    "host index": lambda array: array[np.arange(2)],
    "assign": lambda array: array.__setitem__(..., np.ones(3)),
    "assign to host": lambda array: np.ones(3).__setitem__(..., array),
    "concatenate": lambda array: np.concatenate([array, np.ones(3)]),
}


@pytest.mark.usefixtures("stream")
@pytest.mark.parametrize("access", HOST_ACCESSES)
def test_the_stand_in_refuses_host_access(device, access):
    with pytest.raises(TypeError):
        HOST_ACCESSES[access](device.xp.ones(3))


@pytest.mark.usefixtures("stream")
@pytest.mark.parametrize("work", ["kernel", "operation", "assignment", "copy"])
def test_mpi_gets_no_buffer_until_the_device_is_done(device, twins, work):
    rows, numbers = device.xp.ones((1, 2)), device.xp.zeros(1, np.int64)
    device.synchronize()
    assert device.mpi_buffer(rows[0].reshape(2, 1)).shape == (2, 1)  # a view is no work
    {
        "kernel": lambda: twins.sgd(rows, numbers, rows, 1.0, -1.0),
        "operation": lambda: device.xp.add(rows, 1, out=rows),
        "assignment": lambda: rows.__setitem__(0, 2),
        "copy": lambda: device.copy_to_device(np.full(2, 2.0), rows),
    }[work]()
    with pytest.raises(RuntimeError, match="synchronize"):
        device.mpi_buffer(rows)
    device.synchronize()
    assert device.mpi_buffer(rows).tolist() == [[2, 2]]


@pytest.mark.usefixtures("stream")
def test_a_staging_buffer_reused_too_early_is_caught(device):
    pinned = device.empty_pinned(4)
    device.copy_to_device(pinned, device.xp.empty(1, np.float32))
    pinned += 1
    with pytest.raises(RuntimeError, match="changed while"):
        device.synchronize()


@pytest.mark.usefixtures("stream")
def test_a_row_is_filled_in_before_another_process_can_find_it(device, twins):
    xp, published = device.xp, []
    index, size, numbers = xp.zeros((4, 2), "u8"), xp.zeros(1, "i8"), xp.zeros(1, "i8")

    class Watched(np.ndarray):
        def __setitem__(self, place, value):
            published.append(index.memory[:, 1].max() >= FIRST_ROW)

    rows = xp.ndarray(np.zeros((1, 3)).view(Watched))
    twins.find_or_insert(index, size, rows, xp.ones(1, "u8"), None, numbers, 3, np.uint64(0), 0.1)
    assert published == [False] * 3


def test_a_step_makes_few_launches_and_never_waits(device, twins, stream):
    xp = device.xp
    keys, inverse, scratch = xp.arange(6, dtype=np.uint64), *map(xp.empty, (6, 16), [np.int32] * 2)
    distinct, grouped, index = xp.empty_like(keys), xp.empty_like(keys), xp.zeros((16, 2), "u8")
    count, size, counts, numbers = (xp.zeros(length, np.int64) for length in (1, 1, 2, 6))
    rows, pulled, pooled = xp.zeros((6, 4)), xp.empty((6, 2)), xp.empty((2, 3, 2))
    before = stream.launches, stream.operations, stream.synchronisations

    twins.deduplicate(keys, scratch, distinct, inverse, count)
    twins.split_by_shard(distinct, count, inverse, scratch, grouped, counts)
    twins.find_or_insert(index, size, rows, grouped, count, numbers, 2, np.uint64(0), 0.1)
    twins.gather(rows, numbers, pulled)
    twins.pool(pulled, inverse, None, None, pooled)
    twins.merge(pooled, inverse, None, None, 1.0, pulled)
    twins.adagrad(rows, numbers, pulled, 1.0, 0.1, 1e-8)

    after = stream.launches, stream.operations, stream.synchronisations
    assert np.subtract(after, before).tolist() == [13, 0, 0]
    assert device.to_host(rows).all()
