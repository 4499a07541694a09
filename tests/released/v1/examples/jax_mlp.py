"""A perceptron in JAX, with optax's Adam on the servers.

mpirun -n 4 python examples/jax_mlp.py ps-sync
"""

import sys

import jax
import numpy as np
import optax

import psbench.jax


def logits(params: dict, x: jax.Array) -> jax.Array:
    return jax.nn.relu(x @ params["hidden"]["w"] + params["hidden"]["b"]) @ params["out"]


@jax.jit
@jax.grad
def gradient(params: dict, x: jax.Array, y: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits(params, x), y).mean()


def score(batch: tuple) -> tuple[dict, int]:
    x, y = batch
    return {"accuracy": ((logits(optimizer.params, x) > 0) == y).mean()}, len(y)


rng = np.random.default_rng(0)
batches = [(x, x[:, 0] * x[:, 1] > 0) for x in rng.standard_normal((310, 64, 2), np.float32)]
first = {"hidden": {"w": rng.normal(size=(2, 32)), "b": np.zeros(32)}, "out": np.zeros(32)}

optimizer = psbench.jax.DistributedOptimizer(optax.adam(0.02), first, strategy=sys.argv[1])
for x, y in optimizer.share(batches[:300]):
    optimizer.step(gradient(optimizer.params, x, y), samples=len(y))

metrics = optimizer.validate(optimizer.share(batches[300:]), score)
if optimizer.index == 0:
    print(f"accuracy {metrics['accuracy']:.3f} on {optimizer.workers} worker(s)")
