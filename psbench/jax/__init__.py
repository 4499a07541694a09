"""JAX: any pytree of parameters, with any optax optimizer."""

import os

# JAX reads this at its first computation. Otherwise each rank's takes three quarters of a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from psbench.jax.optimizer import DistributedOptimizer
from psbench.jax.task import Batch, Task

__all__ = ["Batch", "DistributedOptimizer", "Task"]
