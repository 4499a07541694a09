"""JAX under the strategies, against optax alone."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from library.workers import on_workers, own_rows, servers
from psbench import InputError
from psbench.jax import DistributedOptimizer

pytestmark = pytest.mark.mpi
STEPS = 4
OPTIMIZERS = {
    "sgd": optax.sgd(0.05),
    "adam": optax.adam(optax.linear_schedule(0.1, 0.01, STEPS)),
    "masked": optax.lamb(0.1, weight_decay=0.1, mask={"layers": [(True, False)], "out": True}),
    "global": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5, momentum=0.9)),
}


@pytest.fixture(autouse=True)
def in_float64():
    with jax.enable_x64(True):
        yield


def first_params(seed=0):
    rng = np.random.default_rng(seed)
    return {"layers": [(rng.normal(size=(3, 4)), np.zeros(4))], "out": rng.normal(size=4)}


@jax.jit
@jax.grad
def gradient(params, rows, shares):
    [(w, b)] = params["layers"]
    return (jnp.tanh(rows @ w + b) @ params["out"] - rows[:, 0]) ** 2 @ shares


def gradient_at(params, step, own=slice(0, 12)):
    shares = np.zeros(12)
    shares[own] = 1 / max(own.stop - own.start, 1)
    return gradient(params, np.random.default_rng(step).normal(size=(12, 3)), shares)


def assert_equals_optax(params, optimizer):
    expected = first_params()
    state, update = optimizer.init(expected), jax.jit(optimizer.update)
    for step in range(STEPS):
        updates, state = update(gradient_at(expected, step), state, expected)
        expected = optax.apply_updates(expected, updates)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9), params, expected)


def train(cluster, optimizer, strategy, steps, state=None):
    first = first_params(cluster.rank)
    with DistributedOptimizer(optimizer, first, strategy=strategy, **servers(cluster)) as worker:
        if state:
            worker.load(state)
        for step in steps:
            own = own_rows(worker, step)
            worker.step(gradient_at(worker.params, step, own), own.stop - own.start)
        state = worker.get_state()
    return worker.params, state


@pytest.mark.parametrize("strategy", ["allreduce", "ps-sync"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_equals_optax(cluster, name, strategy):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        done = on_workers(train, cluster, OPTIMIZERS[name], strategy, range(STEPS))
    if done:
        assert_equals_optax(done[0], OPTIMIZERS[name])
    on_one_server = (name, strategy, cluster.rank) == ("global", "ps-sync", 0) and servers(cluster)
    assert len(caught) == bool(on_one_server)


@pytest.mark.parametrize("strategy", ["ps-ssp", "downpour", "geo", "hybrid"])
def test_other_strategies_apply_every_step(cluster, strategy):
    def program():
        with DistributedOptimizer(optax.sgd(1.0), [np.zeros(2)], strategy=strategy) as worker:
            for _ in range(3):
                worker.step([np.ones(2)])
        steps = 3 if strategy in ("geo", "hybrid") else 3 * worker.workers
        assert worker.params[0].tolist() == pytest.approx([-steps] * 2)

    on_workers(program)


def test_state_from_servers_goes_on_under_allreduce(cluster):
    done = on_workers(train, cluster, OPTIMIZERS["adam"], "ps-sync", range(2))
    state = done[1] if done else {"only": "the first worker's counts"}
    params, _ = train(cluster, OPTIMIZERS["adam"], "allreduce", range(2, STEPS), state)
    assert_equals_optax(params, OPTIMIZERS["adam"])


@pytest.mark.parametrize(
    ("optimizer", "params", "named"),
    [
        (optax.sgd(1), {"count": np.arange(2)}, r"params\['count'\] is int"),
        (optax.polyak_sgd(), {"w": np.ones(2)}, "more than gradients"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(cluster, optimizer, params, named):
    with pytest.raises(InputError, match=named):
        DistributedOptimizer(optimizer, params)
