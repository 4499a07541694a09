"""An optax optimizer on one server's share of the leaves."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.interpreters.partial_eval import dce_jaxpr

from psbench.errors import InputError
from psbench.jax.pytrees import Structure, named
from psbench.library.bundles import Bundle
from psbench.tables.optimizers import Step
from psbench_kernels import Array


def dependencies(
    optimizer: Any, structure: Structure, own: Collection[str]
) -> tuple[set[str], set[str]]:
    """The parameters, and the parts of the state, that can ever affect these parameters."""
    params = structure.tree(structure.leaves)
    try:
        state = jax.eval_shape(optimizer.init, params)
        program = jax.make_jaxpr(optimizer.update)(params, state, params).jaxpr
    except TypeError as error:
        raise InputError(
            f"the optimizer needs more than gradients and parameters ({error}). Choose another."
        ) from error
    leaves, slots = list(structure.leaves), list(named(state, "state"))
    needed: set[str] = set()
    while True:
        used = dce_jaxpr(program, [n in own for n in leaves] + [slot in needed for slot in slots])[
            1
        ]
        inputs = {
            name for name, is_used in zip(leaves + slots + leaves, used, strict=True) if is_used
        }
        if inputs.intersection(slots) <= needed:
            return inputs.intersection(leaves), needed
        needed |= inputs.intersection(slots)


class OwnOptimizer:
    """It sees the whole tree, for masks and labels, but others' leaves as single zeros."""

    def __init__(
        self, optimizer: Any, structure: Structure, bundle: Bundle, weights: Array
    ) -> None:
        self._optimizer, self._structure, self._bundle = optimizer, structure, bundle
        self._weights = bundle.views(weights)
        self._slots = dependencies(optimizer, structure, self._weights)[1]
        self._state: Any = None  # made at first use, when the weights have come
        self._step = jax.jit(self._stepped, donate_argnums=3)

    def update(self, grads: Array, scale: float, step: Step) -> None:
        own = self._bundle.views(grads)
        fresh, self._state = jax.block_until_ready(
            self._step(self._weights, own, scale, self._current())
        )
        for name, view in self._weights.items():
            view[...] = fresh[name]

    def state(self) -> dict[str, Array]:
        slots = named(self._current(), "state").items()
        return {slot: _portable(leaf) for slot, leaf in slots if slot in self._slots}

    def load(self, state: Mapping[str, Array]) -> None:
        self._state = None
        slots = named(self._current(), "state")
        leaves = [
            _like(v, state[s]) if s in self._slots and s in state else v for s, v in slots.items()
        ]
        self._state = jax.tree.structure(self._state).unflatten(leaves)

    def _current(self) -> Any:
        if self._state is None:
            # Copies: the state is donated, so it must share memory with nothing.
            self._state = jax.tree.map(jnp.copy, self._optimizer.init(self._whole(self._weights)))
        return self._state

    def _whole(self, own: Mapping[str, Any]) -> Any:
        return self._structure.tree(
            {
                name: jnp.asarray(own[name] if name in own else np.zeros((1,) * t.ndim), t.dtype)
                for name, t in self._structure.leaves.items()
            }
        )

    def _stepped(self, weights: Any, grads: Any, scale: float, state: Any) -> tuple[Any, Any]:
        params, mean = self._whole(weights), self._whole({n: g * scale for n, g in grads.items()})
        updates, state = self._optimizer.update(mean, state, params)
        fresh = named(optax.apply_updates(params, updates))
        return {name: fresh[name] for name in weights}, state


def _portable(leaf: Any) -> Array:
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return np.array(jax.random.key_data(leaf))
    return np.array(leaf, np.float32 if leaf.dtype == jnp.bfloat16 else None)


def _like(leaf: Any, saved: Array) -> Any:
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(leaf))
    return jnp.array(saved, leaf.dtype)
