"""The kernels of compression against the NumPy reference, bit for bit."""

import numpy as np
import pytest

from backends.cuda_twins import OnHostArrays
from psbench_kernels import cpu, reference
from psbench_kernels.reference.compression import SCRATCH, is_listed

EDGES = {
    "zeros": [0, -0.0],
    "denormal": [1e-45, -3e-39, 0],
    "tiny": [2e-34, -1e-36],
    "largest": [-3.4e38, 1e30, 1],
    "ties": [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, -1 - 3 * 2**-8, 2**-39, 3 * 2**-39, 2 - 2**-23],
    "infinite": [1e-5, -np.inf, 7],
    "nan": [1e-5, np.nan, 0, np.inf],
}


class WithAlignedPayloads(OnHostArrays):
    def _to_device(self, array):
        is_payload = array.dtype == np.uint8
        return self.device.to_device(array) if is_payload else super()._to_device(array)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def twins(request):
    return cpu if request.param == "cpu" else WithAlignedPayloads()


@pytest.fixture
def many(twins):
    """Enough values for several chunks, and on a GPU for several rounds in each."""
    if twins is cpu:
        return 3003
    return 301 if twins.device.SIMULATED else 5_000_011


def scratch():
    return np.full(SCRATCH, 5, np.int64)


def gradients(shape, share=1.0, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=shape) * 10 ** rng.uniform(-9, -2, shape) * (rng.random(shape) < share)
    return values.astype(np.float32)


def encoded(kernels, form, values):
    payload = np.full(9 + 33 * len(values) // 8, 171, np.uint8)
    getattr(kernels, f"encode_{form}")(values, *[scratch()] * (form != "bf16"), payload)
    return payload


def decoded(kernels, form, payload, length):
    out = np.full(length, 9, np.float32)
    getattr(kernels, f"decode_{form}")(payload, *[scratch()] * (form == "nonzeros"), out)
    return out


def assert_as_the_reference(twins, form, values):
    ours, expected = (encoded(kernels, form, values) for kernels in (twins, reference))
    if not (form == "fp16" and np.isnan(values).any()):  # a GPU has its own bits for that
        np.testing.assert_array_equal(ours, expected)
    np.testing.assert_array_equal(
        decoded(twins, form, ours, len(values)), decoded(reference, form, expected, len(values))
    )


@pytest.mark.parametrize("form", ["fp16", "bf16", "nonzeros"])
@pytest.mark.parametrize("edge", EDGES)
def test_payloads_of_extreme_values(twins, form, edge):
    assert_as_the_reference(twins, form, np.array(EDGES[edge], np.float32))


@pytest.mark.parametrize(
    ("form", "share"), [("fp16", 1), ("bf16", 1), *(("nonzeros", s) for s in (0, 0.01, 0.3, 1))]
)
def test_payloads_of_many_values(twins, many, form, share):
    values = gradients(many, share)
    values[-1] = share  # the largest lies in the last chunk
    assert is_listed(np.count_nonzero(values), many) == (share < 0.3)
    assert_as_the_reference(twins, form, values)


def assert_keeps_as_the_reference(twins, grads, held, count):
    expected = grads.copy(), held.copy()
    reference.keep_largest(*expected, count, None, None)
    twins.keep_largest(grads, held, count, np.full(grads.size, 5, np.int32), scratch())
    np.testing.assert_array_equal((grads, held), expected)


@pytest.mark.parametrize("share", [0, 0.1, 1])
def test_keep_largest_of_many_in_some_columns(twins, many, share):
    grads, held = (gradients((many // 3, 5), seed=seed)[:, 2:] for seed in (1, 2))
    assert_keeps_as_the_reference(twins, grads, held, max(1, int(share * grads.size)))


@pytest.mark.parametrize(
    ("values", "count", "kept"),
    [
        ([1 + 2**-23, 1, -1 - 2**-22, 1 + 2**-15], 2, 2),
        ([3, -2, 2, 1], 2, 3),
        ([0, 0, 1e-45, 0], 2, 4),
        ([1, np.nan, -np.inf, 2], 2, 2),
        ([1, np.nan, -np.nan, 2], 1, 4),
    ],
)
def test_keep_largest_of_close_equal_and_non_finite_values(twins, values, count, kept):
    grads, held = np.array([values], np.float32), np.zeros((1, 4), np.float32)
    assert_keeps_as_the_reference(twins, grads, held, count)
    assert np.count_nonzero(held) == 4 - kept
