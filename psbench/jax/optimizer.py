"""The optimizer wrapper."""

import warnings
from functools import partial
from typing import Any

import numpy as np

from psbench.errors import InputError
from psbench.jax.pytrees import Structure, named
from psbench.jax.rules import OwnOptimizer, dependencies
from psbench.library.bundles import bundled
from psbench.library.worker import Worker, placed
from psbench.strategies.base import Strategy


class DistributedOptimizer(Worker):
    """Trains a pytree under a strategy. The optax optimizer runs where the weights are."""

    params: Any  # as of the last step, load or validation

    def __init__(
        self,
        optimizer: Any,
        params: Any,
        *,
        strategy: str | type[Strategy] = "allreduce",
        comm: object = None,
        **options: Any,
    ) -> None:
        placement = placed(strategy, comm, options)
        if placement.kind.racy:
            raise InputError(
                f"{placement.name} keeps optimizer state in shared memory, and optax's cannot lie "
                "there. Choose another strategy."
            )
        self._structure = structure = placement.cluster.everyone.together(lambda: Structure(params))
        placement.cluster.everyone.require_same(
            {name: f"{t.shape} {t.dtype}" for name, t in structure.leaves.items()}
        )
        bundles = bundled(structure.tensors(), len(placement.team.roles.servers))
        shares = [{tensor.name for tensor in bundle.tensors} for bundle in bundles]
        if not all(dependencies(optimizer, structure, own)[0] <= own for own in shares):
            bundles = bundled(structure.tensors(), 1)
            if placement.cluster.rank == 0:
                warnings.warn(
                    "the optimizer looks at all parameters at once, so one server holds them all.",
                    stacklevel=2,
                )
        rule, weights = partial(OwnOptimizer, optimizer, structure), named(params)
        first = placement.is_first_worker
        initial = {bundle.name: bundle.packed(weights) for bundle in bundles if first}
        self._join(placement, bundles, placement.job([b.spec(rule) for b in bundles], initial))
        self._grads = {bundle.name: bundle.zeros() for bundle in bundles}
        self._refresh()

    def step(self, grads: Any, samples: int = 1) -> Any:
        """Take the mean gradient over so many samples, and return the new parameters."""
        leaves = named(grads)
        for name in self._structure.leaves | leaves:
            ours, theirs = (
                np.shape(t[name]) if name in t else "absent"
                for t in (self._structure.leaves, leaves)
            )
            if ours != theirs:
                raise InputError(f"{name} is {ours}, but its gradient is {theirs}.")
        for bundle in self._bundles:
            for name, view in bundle.views(self._grads[bundle.name]).items():
                view[...] = leaves[name]
        self._step(self._grads, samples)
        return self.params

    def _refresh(self, train: bool = True) -> None:
        self.params = self._structure.copied(self._pull_weights(train))
