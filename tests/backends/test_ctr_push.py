"""Every backend's push to CTR rows, on worked examples and against the reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.cuda_twins import OnHostArrays
from psbench_kernels import cpu, reference
from psbench_kernels.ctr_row import HAS_X, SEED, STATE_WIDTH, UNSEEN, W_SQUARES, X_SQUARES, W, X
from psbench_kernels.hashing import DRAW_RANGE

BACKENDS = {"reference": lambda: reference, "cpu": lambda: cpu, "cuda": OnHostArrays}


@pytest.fixture(
    scope="module", params=["reference", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
)
def kernels(request):
    return BACKENDS[request.param]()


def new_row():
    """A row with an x of width 2, and views of its weights and its state."""
    rows = np.zeros((1, X + 2 + STATE_WIDTH), np.float32)
    return rows, rows[0, : X + 2], rows[0, X + 2 :]


def push(kernels, rows, *sums):
    terms = 1.0, 0.05, 3.0, 10.0, 0.1, 10.0, 0.0
    kernels.ctr_push(rows, np.zeros(1, np.int64), np.float32([sums]), *terms)


@pytest.mark.parametrize(
    ("x", "pushes", "expected"),
    [
        ((0.1, -0.2), [(2, 2, -6)], (0.05, -0.05, 5)),
        ((0.1, -0.2), [(2, 2, -6), (1, -1, 4)], (0.0806186, -0.1724745, 13.5)),
        ((9.99, 0), [(1, -2, 1)], (10, -0.05, 2.5)),
    ],
)
def test_sparse_adagrad_by_hand(kernels, x, pushes, expected):
    rows, weights, state = new_row()
    weights[X:], state[HAS_X] = x, 1
    for shows, *grad in pushes:
        push(kernels, rows, shows, 0, 0, *grad)
    assert [*weights[X:], state[X_SQUARES]] == pytest.approx(expected, abs=1e-5)


def test_a_new_row_earns_its_embedding_by_hand(kernels):
    rows, weights, state = new_row()
    for sums, expected, has_x in [
        ((20, 2, 4, 8, 8), (20, 2, -0.01, 0, 0, 0.04, 0), 0),
        ((30, 5, -9, 8, 8), (50, 7, 0.004901, 0, 0, 0.13, 0), 1),
        ((4, 1, 2, 2, -4), (54, 8, -0.0195743, -0.025, 0.05, 0.38, 0.625), 1),
    ]:
        push(kernels, rows, *sums)
        assert [*weights, state[W_SQUARES], state[X_SQUARES]] == pytest.approx(expected, abs=1e-5)
        assert state[HAS_X] == has_x


def test_a_push_without_shows_changes_nothing(kernels):
    rows, _, state = new_row()
    state[UNSEEN] = 4
    before = rows.copy()
    push(kernels, rows, 0, 0, 1, 1, 1)
    np.testing.assert_array_equal(rows, before)


def test_the_bounds_do_not_hide_divergence(kernels):
    rows, weights, state = new_row()
    state[HAS_X] = 1
    push(kernels, rows, 1, 0, np.nan, np.nan, 1)
    assert np.isnan(weights[W : X + 1]).all()


@given(
    seed=st.integers(0, 2**32),
    touched=st.integers(0, 6),
    x_width=st.sampled_from([0, 1, 8, 17]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_pushes_match_the_reference(kernels, seed, touched, x_width, dtype):
    results = []
    for twins in (reference, kernels):
        rng, width = np.random.default_rng(seed), X + x_width
        rows = np.zeros((6, width + STATE_WIDTH), dtype)
        rows[:, width + UNSEEN] = 3
        rows[:, width + SEED :] = rng.integers(-DRAW_RANGE, DRAW_RANGE, (6, 2))
        for _ in range(4):
            sums = rng.normal(size=(touched, width))
            sums[:, 0] = rng.integers(0, 4, touched)
            sums[:, 1] = rng.integers(0, sums[:, 0] + 1)
            numbers, means = rng.permutation(np.arange(-1, 6))[:touched], (sums / 7).astype(dtype)
            twins.ctr_push(rows, numbers, means, 7.0, 0.5, 3.0, 0.8, 0.1, 1.25, 0.3)
        results.append(rows)
    tolerance = 2e-5 if dtype == np.float32 else 1e-12
    np.testing.assert_allclose(results[1], results[0], rtol=tolerance, atol=tolerance)
    np.testing.assert_array_equal(results[1][:, :W], results[0][:, :W])
