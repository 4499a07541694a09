"""JAX: any pytree of parameters, with any optax optimizer."""

from psbench.jax.optimizer import DistributedOptimizer
from psbench.jax.task import Batch, Task

__all__ = ["Batch", "DistributedOptimizer", "Task"]
