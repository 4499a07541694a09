"""A pytree's leaves, by name."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from psbench.errors import InputError
from psbench.library.bundles import Tensor
from psbench_kernels import Array


def named(tree: Any, prefix: str = "params") -> dict[str, Any]:
    return {
        prefix + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


class Structure:
    """What a tree of parameters is, without its values."""

    def __init__(self, params: Any) -> None:
        self._tree = jax.tree.structure(params)
        self.leaves = {n: jax.eval_shape(jnp.asarray, leaf) for n, leaf in named(params).items()}
        for name, leaf in self.leaves.items():
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                raise InputError(f"{name} is {leaf.dtype}, and has no gradient. Keep it outside.")
        self.dtype = (
            "float64" if any(t.dtype == np.float64 for t in self.leaves.values()) else "float32"
        )

    def tensors(self, dtype: str | None = None) -> list[Tensor]:
        return [Tensor(name, leaf.shape, dtype or self.dtype) for name, leaf in self.leaves.items()]

    def tree(self, leaves: Mapping[str, Any]) -> Any:
        return self._tree.unflatten(leaves[name] for name in self.leaves)

    def copied(self, arrays: Mapping[str, Array]) -> Any:
        """JAX takes arrays to be immutable, and a table is not."""
        return self.tree(
            {n: jnp.asarray(np.array(arrays[n], t.dtype)) for n, t in self.leaves.items()}
        )
